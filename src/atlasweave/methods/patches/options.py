"""The options of the patch methods."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

from atlasweave.runtime.errors import InputError

_RANGES = {
    "atlases": (1, 10_000),
    "misalignment_mm": (0, 1000),
    "voxel_mm": (0.01, 100),
    "patch": (1, 11),
    "sharpness": (0.01, 1000),
    "smoothness": (0, 100),
    "window": (1, 21),
    "levels": (1, 6),
    "coarsest_mm": (0.01, 1000),
    "band": (1, 20),
    "k": (1, 1000),
    "recall": (0.1, 1),
    "most_patches": (1000, 10**9),
    "coordinate_alpha": (0, 10**9),
    "alpha": (0, 10**9),
    "alpha_growth": (0.1, 100),
    "gamma_mm": (0, 10**6),
    "reach_mm": (0.01, 10_000),
}


@dataclass(frozen=True, kw_only=True)
class PatchOptions:
    atlases: int | None = 20
    """How many atlases vote: the nearest by SSD. None takes all."""
    atlas_landmarks: Path | None = None
    """A folder with a landmark file for each atlas, to align by instead of automatically."""
    misalignment_mm: float = 0.0
    """For experiments: move each aligned atlas this far, in a random direction of its own."""
    voxel_mm: float | None = None
    """The finest voxel size. By default, the library's."""
    patch: int = 5
    """The side of a patch, in voxels."""
    thin: bool = True
    """Whether patches and windows take fewer voxels across thick slices."""
    sharpness: float = 3.0
    """Divides h squared of equation 3."""
    graph_cut: bool = False
    smoothness: float = 1.0
    """The graph cut's cost of a face that shows no edge."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self) if field.name in _RANGES):
            value, (low, high) = getattr(self, name), _RANGES[name]
            if value is not None and not low <= value <= high:
                raise InputError(f"Option {name} must be from {low} to {high}, not {value}.")
            if name in ("patch", "window") and value % 2 == 0:
                raise InputError(f"Option {name} must be odd, so that it has a centre.")


@dataclass(frozen=True, kw_only=True)
class WindowOptions(PatchOptions):
    window: int = 7
    """The side of the search window, in voxels."""


@dataclass(frozen=True, kw_only=True)
class CoordinateOptions(PatchOptions):
    levels: int | None = None
    """How many levels the pyramid has. By default up to 3, as the structures' size allows."""
    coarsest_mm: float | None = None
    """The coarsest level's voxel size. By default, the finest level's is doubled at each."""
    band: int = 2
    """How many voxels to each side of a boundary are refined. The finest level takes half."""
    k: int = 40
    recall: float = 0.92
    """The share of the true k nearest patches to find. 1 is the exact search."""
    most_patches: int | None = 1_000_000
    """A level's atlas patches are sampled down to this many. None keeps all."""
    coordinate_alpha: float | None = None
    """In squared grey levels per squared mm. By default it is chosen at the coarsest level."""


@dataclass(frozen=True, kw_only=True)
class EuclideanOptions(CoordinateOptions):
    start: Literal["coordinates", "intersection"] = "coordinates"
    """Where the first distances are taken from, unless the user gives a rough segmentation."""
    alpha: float | None = None
    """As `coordinate_alpha`, for distances from structures."""
    alpha_growth: float = 4.0
    """The factor on `alpha` from each level to the next."""
    reach_mm: float | None = None
    """Where distances stop growing. By default, at six voxels of the coarsest level."""


@dataclass(frozen=True, kw_only=True)
class GeodesicOptions(EuclideanOptions):
    gamma_mm: float | None = None
    """The length of a step across the whole intensity window. By default, a third of the region."""
