"""One labelled scan, in a folder of plain arrays."""

import shutil
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal
from zipfile import BadZipFile, ZipFile

import numpy as np
from msgspec import Meta, Struct

from atlasweave.formats.datasets.checks import fingerprint
from atlasweave.formats.labels.reading import label_ids
from atlasweave.image.annotation import Annotation
from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.grid import Grid
from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import UNANNOTATED, LabelMap, Modality, Scan
from atlasweave.library.arrays import (
    UNREADABLE,
    ArrayCache,
    Arrays,
)
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import digest
from atlasweave.runtime.json_files import decoded, encoded
lazy from atlasweave.fusion.propagation.gaps import fill_gaps

__all__ = ["Arrays", "Atlas"]

DERIVED = "derived"

_DESCRIPTION = "atlas.json"
_ORIGINAL = "original.npz"

type Labeller = Literal["person", "model"]

_Row = tuple[float, float, float, float]


class _Description(Struct, frozen=True):
    """`atlas.json`. The defaults describe an atlas of format 1."""

    shape: tuple[int, int, int]
    affine: tuple[_Row, _Row, _Row, _Row]
    ids: tuple[int, ...]
    """The label value that each stored index stands for, starting with the background's."""
    modality: Modality | None = None
    channels: Annotated[int, Meta(ge=1)] = 1
    absent_ids: tuple[int, ...] = ()
    is_fully_annotated: bool = True
    channel_names: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Atlas:
    """A scan and its annotation as they were given, and whatever methods derive from them."""

    name: str
    folder: Path
    structure_ids: tuple[int, ...]
    """The library's label values, in the order of their indices."""
    subject: str | None = None
    labelled_by: Labeller = "person"
    added: bool = False
    """Whether it came by `add`, so that the library's data set may not hold it."""
    axis_order: AxisOrder = field(default_factory=AxisOrder)
    """What makes its anatomy lie like the other atlases', where its header does not."""
    exchanged: Mapping[int, int] | None = None
    """For a mirror image, what the stored label values that lie on one side become."""
    _cache: ArrayCache = field(default_factory=ArrayCache, init=False, repr=False)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Another process gets the atlas's address, and reads the rest from the shared disk."""
        fields = self.structure_ids, self.subject, self.labelled_by, self.added, self.axis_order
        return Atlas, (self.name, self.folder.absolute(), *fields, self.exchanged)

    @staticmethod
    def write(folder: Path, scan: Scan, labels: Annotation | LabelMap) -> None:
        """Fill a new folder with a scan, and the user's label values on the same grid."""
        annotation = labels if isinstance(labels, Annotation) else Annotation(labels)
        ids = label_ids(annotation.labels.voxels).astype(np.int64).tolist()
        turn = Orientation.of(scan.grid).turn
        volumes = {_channel_name(n): turn(channel) for n, channel in enumerate(scan.channels)}
        volumes["labels"] = to_indices(turn(annotation.labels.voxels), ids)
        if annotation.annotated is not None:
            volumes["annotated"] = turn(annotation.annotated)
        rows, columns, slices = scan.grid.shape
        description = _Description(
            (rows, columns, slices),
            scan.grid.affine.tolist(),
            (0, *ids),
            scan.modality,
            len(scan.channels),
            annotation.absent_ids,
            annotation.annotated is None,
            scan.channel_names,
        )
        folder.mkdir(parents=True)
        _save_npz(folder / _ORIGINAL, **volumes)
        (folder / _DESCRIPTION).write_bytes(encoded(description))

    def copy_to(self, folder: Path) -> None:
        """Fill a new folder with the same atlas, less what was derived from it."""
        folder.mkdir(parents=True)
        for name in _ORIGINAL, _DESCRIPTION:
            shutil.copyfile(self.folder / name, folder / name)

    @property
    def fingerprint(self) -> str:
        """In a library, an atlas's folder is named after its contents."""
        return self.folder.name

    @cached_property
    def _description(self) -> _Description:
        with self._reading(_DESCRIPTION) as path:
            return decoded(path.read_bytes(), _Description)

    @cached_property
    def orientation(self) -> Orientation:
        return self._header_orientation.reordered(self.axis_order)

    @cached_property
    def _header_orientation(self) -> Orientation:
        return Orientation.of(Grid(self._description.shape, np.array(self._description.affine)))

    def reordered(self, order: AxisOrder) -> Atlas:
        return self if order == self.axis_order else replace(self, axis_order=order)

    @property
    def as_given(self) -> Atlas:
        """In the orientation that its header states."""
        return self.reordered(AxisOrder())

    @property
    def modality(self) -> Modality | None:
        """What the scan's source stated, if it did."""
        return self._description.modality

    @property
    def channel_count(self) -> int:
        return self._description.channels

    @property
    def channel_names(self) -> tuple[str, ...]:
        """What its data set called its channels, if anything."""
        return self._description.channel_names

    @property
    def ids(self) -> tuple[int, ...]:
        """The user's label values that occur in this atlas."""
        return self._as_seen(self._description.ids[1:])

    @property
    def absent_ids(self) -> tuple[int, ...]:
        """The structures that were looked for, and are not there."""
        return self._as_seen(self._description.absent_ids)

    def _as_seen(self, values: tuple[int, ...]) -> tuple[int, ...]:
        return tuple((self.exchanged or {}).get(value, value) for value in values)

    @cached_property
    def indices(self) -> tuple[int, ...]:
        """The structures and overlaps that this atlas has labelled."""
        with self._reading(_DESCRIPTION):
            return tuple(self.structure_ids.index(value) + 1 for value in self.ids)

    @cached_property
    def known_indices(self) -> tuple[int, ...]:
        """Those that it speaks for: its `indices`, and those that are known to be absent."""
        absent = (n for n, value in enumerate(self.structure_ids, 1) if value in self.absent_ids)
        return *self.indices, *absent

    def scan(self) -> Scan:
        """The original intensities, in canonical orientation. Each call reads them from disk."""
        names = map(_channel_name, range(self._description.channels))
        first, *further = map(self._original, names)
        return Scan(first, self.orientation.grid, self.modality, tuple(further), self.channel_names)

    def annotation(self) -> Annotation:
        """The user's label values, likewise."""
        values = np.array((0, *self.ids), np.min_scalar_type(max(self.ids, default=0)))
        labels = LabelMap(values[self._original("labels")], self.orientation.grid)
        return Annotation(labels, self.annotated(), self.absent_ids)

    def annotated(self) -> np.ndarray | None:
        """The mask of the voxels that were drawn, likewise. None stands for all."""
        return None if self._description.is_fully_annotated else self._original("annotated")

    def labels(self, *, unknown: int = 0) -> LabelMap:
        """Structure indices, likewise, with the gaps between drawn slices filled.

        Where a gap is too wide for that, they are `unknown`: the background, unless the caller
        can abstain and asks for `UNANNOTATED`.
        """
        table = np.zeros(UNANNOTATED + 1, np.uint16)
        table[1 : len(self.indices) + 1], table[UNANNOTATED] = self.indices, unknown
        if self._description.is_fully_annotated:
            return LabelMap(table[self._original("labels")], self.orientation.grid)
        filled = self.axis_order.voxels(self._filled())
        return LabelMap(np.ascontiguousarray(table[filled]), self.orientation.grid)

    def _filled(self) -> np.ndarray:
        """The stored indices with their gaps filled, in the header's orientation."""
        atlas = self.as_given

        def fill() -> Arrays:
            drawn = atlas._original("labels"), atlas._original("annotated")
            return {"indices": fill_gaps(atlas.scan(), *drawn)}

        return self._cache.get(self.folder / DERIVED / "filled-1", fill)["indices"]

    def scan_fingerprint(self) -> bytes:
        """The same for copies of a scan, whatever their labels."""

        def compute() -> Arrays:
            return {
                "digest": np.frombuffer(bytes.fromhex(fingerprint(self.as_given.scan())), np.uint8)
            }

        return self.derived("scan-fingerprint", 1, compute)["digest"].tobytes()

    def verify(self, *, thorough: bool = False) -> None:
        """Refuse missing or cut-off files and, if thorough, any changed byte."""
        with self._reading(_ORIGINAL) as path, ZipFile(path) as stored:
            if not self.ids or (thorough and stored.testzip()):
                raise ValueError

    def is_whole(self) -> bool:
        try:
            self.verify(thorough=True)
        except InputError:
            return False
        return True

    def derived(self, kind: str, recipe: object, compute: Callable[[], Arrays]) -> Arrays:
        """Arrays that are computed when first asked for, and then mapped from disk.

        `recipe` is everything that they depend on besides the atlas, such as its settings.
        """
        name = f"{kind}-{digest(recipe, self.indices, self.axis_order)}"
        return self._cache.get(self.folder / DERIVED / name, compute)

    def _original(self, name: str) -> np.ndarray:
        with self._reading(_ORIGINAL) as path, path.open("rb") as file:
            voxels = np.load(file, allow_pickle=False)[name]
            voxels = voxels.reshape(self._header_orientation.grid.shape)
            return np.ascontiguousarray(self.axis_order.voxels(voxels))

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


def channel_names(atlases: Sequence[Atlas]) -> tuple[str, ...]:
    """One for each channel. They are empty if no atlas names its channels."""
    names = next((atlas.channel_names for atlas in atlases if atlas.channel_names), ())
    return names or ("",) * atlases[0].channel_count


def to_indices(voxels: np.ndarray, ids: Sequence[int]) -> np.ndarray:
    """Labels, all of them 0 or among `ids`, as positions in `ids` counted from 1."""
    known = np.array([0, *ids])
    order = np.argsort(known).astype(np.uint16)
    indices = np.zeros(voxels.shape, np.uint16)
    for plane, values in zip(indices, voxels, strict=True):
        plane[values != 0] = order[np.searchsorted(known[order], values[values != 0])]
    return indices


def _channel_name(channel: int) -> str:
    return f"channel{channel}" if channel else "voxels"


def _save_npz(path: Path, **arrays: np.ndarray) -> None:
    """`np.savez_compressed` at zlib's quickest level."""
    with ZipFile(path, "w", zlib.DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, np.ascontiguousarray(array), allow_pickle=False)
