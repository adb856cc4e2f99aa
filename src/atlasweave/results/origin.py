"""What a scan's result was made from. No field holds a path."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from atlasweave.image.grid import Grid
from atlasweave.library.library import Library
from atlasweave.runtime.hashes import digest, fingerprint


@dataclass(frozen=True)
class LibraryIdentity:
    """Enough to tell a library that has changed from another library."""

    location: str
    """A hash of its folder's path."""
    atlases: tuple[str, ...]
    """Their fingerprints."""
    structures: dict[int, str]

    @classmethod
    def of(cls, library: Library, folder: Path) -> LibraryIdentity:
        atlases = tuple(atlas.fingerprint for atlas in library.atlases)
        names = {structure.id: structure.name for structure in library.structures}
        return cls(location_of(folder), atlases, names)

    def continues(self, earlier: LibraryIdentity) -> bool:
        """Whether this is the earlier library: edited, built again in place, or moved and grown."""
        same_names = earlier.structures.items() <= self.structures.items()
        if self.location == earlier.location:
            return same_names or not set(earlier.atlases).isdisjoint(self.atlases)
        return same_names and set(earlier.atlases) <= set(self.atlases)


@dataclass(frozen=True)
class Origin:
    """Release 0.2.0 wrote only the first four fields."""

    source: str = ""
    """A hash of the scan's path, channel and series. Empty for a scan in memory."""
    scan: str = ""
    """A hash of its voxels and geometry."""
    recipe: str = ""
    """A hash of the library, the method and the user's help. Empty for a correction."""
    correction: str = ""
    """A hash of the edited file that the record describes, if it describes one."""
    labels: str = ""
    """The `labels_fingerprint` of the labels that the record describes."""
    shape: tuple[int, ...] = ()
    affine: tuple[float, ...] = ()
    """With `shape`, the scan's grid."""
    library: LibraryIdentity | None = None

    @property
    def grid(self) -> Grid | None:
        return Grid(self.shape, np.reshape(self.affine, (4, 4))) if self.shape else None


def location_of(path: Path, *picks: object) -> str:
    """A hash of a path, and of what was picked there."""
    return digest(path.resolve(), *picks)


def labels_fingerprint(voxels: np.ndarray) -> str:
    """The same for equal label ids on one grid, whatever file or type they came in."""
    return fingerprint(voxels.astype(np.min_scalar_type(int(voxels.max())), copy=False).T)
