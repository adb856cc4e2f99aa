"""One labelled scan, in a folder of plain arrays."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from atlasweave.image.grid import Grid
from atlasweave.image.upright import Upright
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.library.settings import digest
from atlasweave.runtime.atomic import published

Arrays = Mapping[str, np.ndarray]


def save_arrays(folder: Path, arrays: Arrays) -> None:
    folder.mkdir()
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array, allow_pickle=False)


def load_arrays(folder: Path) -> Arrays:
    # Mapped copy-on-write: read-only arrays would make Numba compile every kernel twice.
    return {path.stem: np.asarray(np.load(path, mmap_mode="c")) for path in folder.glob("*.npy")}


@dataclass(frozen=True, eq=False)
class Atlas:
    """The original voxels, labels and geometry, and whatever methods derive from them."""

    name: str
    folder: Path
    structure_ids: tuple[int, ...]
    """The library's label ids, in the order of its structure indices."""
    _unsaved: dict[str, Arrays] = field(default_factory=dict, repr=False)

    @staticmethod
    def write(folder: Path, scan: Scan, labels: LabelMap) -> None:
        """Store a scan, and the user's label ids on the same grid."""
        ids = np.union1d(labels.voxels[labels.voxels != 0], [0]).astype(np.int64)
        turn = Upright.of(scan.grid).turn
        indices = np.searchsorted(ids, turn(labels.voxels)).astype(np.uint16)
        facts = {"shape": scan.grid.shape, "affine": scan.grid.affine.tolist(), "ids": ids.tolist()}
        with published(folder) as draft:
            draft.mkdir()
            np.savez_compressed(draft / "original.npz", voxels=turn(scan.voxels), labels=indices)
            (draft / "atlas.json").write_text(json.dumps(facts), encoding="utf-8")

    @cached_property
    def _facts(self) -> dict[str, list]:
        return json.loads((self.folder / "atlas.json").read_text(encoding="utf-8"))

    @cached_property
    def upright(self) -> Upright:
        return Upright.of(Grid(tuple(self._facts["shape"]), np.array(self._facts["affine"])))

    @cached_property
    def indices(self) -> tuple[int, ...]:
        """The structures that this atlas has labelled. It abstains on all others."""
        return tuple(self.structure_ids.index(own) + 1 for own in self._facts["ids"][1:])

    def scan(self) -> Scan:
        """The original intensities, upright. Each call reads them from disk."""
        with np.load(self.folder / "original.npz") as stored:
            return Scan(np.ascontiguousarray(stored["voxels"]), self.upright.grid)

    def labels(self) -> LabelMap:
        """Structure indices, upright. Each call reads them from disk."""
        with np.load(self.folder / "original.npz") as stored:
            voxels = np.array([0, *self.indices], np.uint16)[stored["labels"]]
        return LabelMap(np.ascontiguousarray(voxels), self.upright.grid)

    def derived(self, kind: str, recipe: object, compute: Callable[[], Arrays]) -> Arrays:
        """Arrays that are computed when first asked for, and then mapped from disk.

        `recipe` is everything that they depend on besides the atlas, such as its settings.
        """
        name = f"{kind}-{digest(recipe, self.indices)}"
        folder = self.folder / "derived" / name
        if name in self._unsaved:
            return self._unsaved[name]
        if not folder.is_dir():
            arrays = compute()
            try:
                with published(folder) as draft:
                    save_arrays(draft, arrays)
            except OSError:  # the library is read-only, or another process was quicker
                self._unsaved[name] = arrays
                return arrays
        return load_arrays(folder)
