"""One labelled scan, in a folder of plain arrays."""

import json
import shutil
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from atlasweave.formats.checks import fingerprint
from atlasweave.formats.labels import label_ids
from atlasweave.image.grid import Grid
from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.library.arrays import UNREADABLE, Arrays, StoredArray, save_arrays, verified
from atlasweave.runtime.atomic import published
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import digest

__all__ = ["Arrays", "Atlas"]

DERIVED = "derived"

_FACTS = "atlas.json"
_ORIGINAL = "original.npz"


@dataclass(frozen=True, eq=False)
class Atlas:
    """The original voxels, labels and geometry, and whatever methods derive from them."""

    name: str
    folder: Path
    structure_ids: tuple[int, ...]
    """The library's label ids, in the order of its structure indices."""
    _stored: dict[str, dict[str, StoredArray]] = field(default_factory=dict, init=False, repr=False)
    _unsaved: dict[str, Arrays] = field(default_factory=dict, init=False, repr=False)
    _locks: dict[str, Lock] = field(default_factory=dict, init=False, repr=False)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Another process gets the atlas's address, and reads the rest from the shared disk."""
        return Atlas, (self.name, self.folder.absolute(), self.structure_ids)

    @staticmethod
    def write(folder: Path, scan: Scan, labels: LabelMap) -> None:
        """Store a scan, and the user's label ids on the same grid."""
        ids = label_ids(labels.voxels).astype(np.int64).tolist()
        turn = Orientation.of(scan.grid).turn
        indices = to_indices(turn(labels.voxels), ids)
        facts = {"shape": scan.grid.shape, "affine": scan.grid.affine.tolist(), "ids": [0, *ids]}
        with published(folder) as draft:
            draft.mkdir()
            _save_npz(draft / _ORIGINAL, voxels=turn(scan.voxels), labels=indices)
            (draft / _FACTS).write_text(json.dumps(facts), encoding="utf-8")

    @property
    def fingerprint(self) -> str:
        """In a library, an atlas's folder is named after its contents."""
        return self.folder.name

    @cached_property
    def _facts(self) -> tuple[Grid, tuple[int, ...]]:
        with self._reading(_FACTS) as path:
            facts = json.loads(path.read_text(encoding="utf-8"))
            grid = Grid(tuple(facts["shape"]), np.array(facts["affine"], float).reshape(4, 4))
            return grid, tuple(facts["ids"][1:])

    @cached_property
    def orientation(self) -> Orientation:
        return Orientation.of(self._facts[0])

    @property
    def ids(self) -> tuple[int, ...]:
        """The user's label ids that occur in this atlas."""
        return self._facts[1]

    @cached_property
    def indices(self) -> tuple[int, ...]:
        """The structures that this atlas has labelled. It abstains on all others."""
        with self._reading(_FACTS):
            return tuple(self.structure_ids.index(own) + 1 for own in self.ids)

    def scan(self) -> Scan:
        """The original intensities, upright. Each call reads them from disk."""
        return Scan(self._original("voxels"), self.orientation.grid)

    def labels(self) -> LabelMap:
        """Structure indices, upright. Each call reads them from disk."""
        table = np.array([0, *self.indices], np.uint16)
        return LabelMap(table[self._original("labels")], self.orientation.grid)

    def scan_fingerprint(self) -> bytes:
        """The same for copies of a scan, whatever their labels."""

        def compute() -> Arrays:
            return {"digest": np.frombuffer(bytes.fromhex(fingerprint(self.scan())), np.uint8)}

        return self.derived("scan-fingerprint", 1, compute)["digest"].tobytes()

    def verify(self, *, thorough: bool = False) -> None:
        """Refuse missing or cut-off files and, if thorough, any changed byte."""
        with self._reading(_ORIGINAL) as path, ZipFile(path) as stored:
            if not self.ids or (thorough and stored.testzip()):
                raise ValueError

    def derived(self, kind: str, recipe: object, compute: Callable[[], Arrays]) -> Arrays:
        """Arrays that are computed when first asked for, and then mapped from disk.

        `recipe` is everything that they depend on besides the atlas, such as its settings.
        """
        name = f"{kind}-{digest(recipe, self.indices)}"
        with self._locks.setdefault(name, Lock()):
            if name in self._unsaved:
                return self._unsaved[name]
            folder = self.folder / DERIVED / name
            if (arrays := self._load(folder)) is not None:
                return arrays
            arrays = compute()
            # The library may be read-only or full, or another process may have been quicker.
            with suppress(OSError), published(folder, durable=False) as draft:
                save_arrays(draft, arrays)
            if (saved := self._load(folder)) is not None:
                return saved
            return self._unsaved.setdefault(name, arrays)

    def _load(self, folder: Path) -> Arrays | None:
        """Derived arrays, if they are whole. Damaged ones make way for new ones."""
        if not folder.is_dir():
            return None
        try:
            if folder.name not in self._stored:
                self._stored[folder.name] = verified(folder)
            return {name: stored.load() for name, stored in self._stored[folder.name].items()}
        except UNREADABLE:
            self._stored.pop(folder.name, None)
            shutil.rmtree(folder, ignore_errors=True)
            return None

    def _original(self, name: str) -> np.ndarray:
        with self._reading(_ORIGINAL) as path, path.open("rb") as file:
            voxels = np.load(file, allow_pickle=False)[name]
            return np.ascontiguousarray(voxels).reshape(self.orientation.grid.shape)

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.folder / name
        except InputError, PermissionError:
            raise
        except (*UNREADABLE, BadZipFile, zlib.error) as error:
            raise InputError(
                f"{self.folder / name}: the library is damaged, as atlas '{self.name}' cannot be "
                "read. Restore it from a copy, build it again, or `remove` that atlas."
            ) from error


def to_indices(voxels: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    """Labels, all of them 0 or among `ids`, as positions in `ids` counted from 1."""
    known = np.array([0, *ids])
    order = np.argsort(known).astype(np.uint16)
    indices = np.zeros(voxels.shape, np.uint16)
    for plane, own in zip(indices, voxels, strict=True):
        plane[own != 0] = order[np.searchsorted(known[order], own[own != 0])]
    return indices


def _save_npz(path: Path, **arrays: np.ndarray) -> None:
    """`np.savez_compressed` at zlib's quickest level."""
    with ZipFile(path, "w", zlib.DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, np.ascontiguousarray(array), allow_pickle=False)
