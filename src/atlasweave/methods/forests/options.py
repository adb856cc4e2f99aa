"""The options of the supervoxel-forest paper's methods, and their presets."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from atlasweave.correspondence.forest import ForestSettings
from atlasweave.image.grid import Grid
from atlasweave.library.settings import Settings
from atlasweave.localisation.voting import MOST_SCALES, Scale, box_sides_mm
from atlasweave.runtime.errors import InputError, require_positive


@dataclass(frozen=True)
class AffineOptions:
    atlases: int = 20
    """How many of the atlases nearest by SSD vote."""
    alignment: Literal["template", "forest"] = "template"
    """By intensities through a template, or from the supervoxel forests' votes."""

    def __post_init__(self) -> None:
        require_positive(self, "atlases")


@dataclass(frozen=True)
class ForestOptions:
    """What the three forests share. A length of None is derived from the library."""

    atlases: int = 20
    """How many of the atlases nearest by SSD vote."""
    posed: bool = True
    """Locate the atlases first; turn their offsets to suit, and vote only near their labels."""
    focused: bool = True
    """Draw most examples from around an atlas's labels."""
    voxel_mm: float | None = None
    supervoxels: int | None = None
    """About how many an image has. With None, their size follows the labelled region's."""
    compactness: float = 0.1
    trees: int = 3
    depth: int = 32
    leaf_size: int = 4
    candidates: int = 40
    thresholds: int = 15
    examples: int | None = 50_000
    scored: int | None = 128
    reach_mm: float | None = None
    distortion: float = 0.1

    def __post_init__(self) -> None:
        require_positive(self, "atlases", "voxel_mm", "supervoxels", "compactness", "reach_mm")
        self._forest(1.0, 1.0, 1)

    def scale(self, settings: Settings, grid: Grid) -> Scale:
        """The sizes for one scan of a library."""
        voxel_mm, region_mm = self.voxel_mm or settings.medium_mm, settings.region_mm
        size_mm = max(region_mm / 14, 2.5 * voxel_mm)
        if self.supervoxels:
            size_mm = max(float(np.cbrt(grid.extent_mm.prod() / self.supervoxels)), voxel_mm)
        voxel_count = int(np.prod(grid.with_spacing(voxel_mm).shape, dtype=float))
        forest = self._forest(voxel_mm, region_mm, voxel_count)
        return Scale(region_mm, voxel_mm, size_mm, forest, self.compactness)

    def _forest(self, voxel_mm: float, region_mm: float, voxel_count: int) -> ForestSettings:
        return ForestSettings(
            trees=self.trees,
            depth=self.depth,
            leaf_size=self.leaf_size,
            candidates=self.candidates,
            thresholds=self.thresholds,
            examples=self.examples and min(self.examples, voxel_count),
            scored=self.scored,
            features=int(np.clip(40 * self.candidates, 2048, 2**16)),
            reach_mm=self.reach_mm or region_mm,
            boxes_mm=box_sides_mm(voxel_mm),
            distortion=self.distortion,
        )


@dataclass(frozen=True)
class VoxelForestOptions(ForestOptions):
    svpre: bool = False
    """Give each supervoxel its most frequent label, in each atlas's prediction."""
    svpost: bool = False
    """The same, after the atlases' vote."""


@dataclass(frozen=True)
class SvfOptions(ForestOptions):
    voters: int | None = 16
    """Voxels that vote in each supervoxel. With None, as many as the average one holds."""
    matches: int = 8
    """How many matches of each supervoxel share an atlas's vote."""
    balance: float = 0.2
    """Votes for a label are divided by its total to this power, or small structures vanish."""
    mutual: bool = False
    """Train a forest on the scan too, and keep only the matches that are found both ways."""
    scales: int = 1
    """Sizes of the atlases' supervoxels, each with a quarter as many as the last."""
    guided: bool = False
    """Mark down matches that are far from where the atlas was located."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "voters")
        if not (1 <= self.matches <= 64 and 1 <= self.scales <= MOST_SCALES):
            raise InputError(f"svf takes 1 to 64 matches and 1 to {MOST_SCALES} scales.")
        if not 0 <= self.balance <= 1:
            raise InputError(f"Option balance must be from 0 to 1, not {self.balance}.")
        if self.guided and not self.posed:
            raise InputError("Option guided needs the atlases located. Set posed=true too.")


_PAPER: dict[str, Any] = {
    "posed": False,
    "focused": False,
    "voxel_mm": 2.0,
    "supervoxels": 2000,
    "trees": 5,
    "candidates": 500,
    "examples": None,
    "scored": None,
    "reach_mm": 200.0,
    "distortion": 0.0,
}
_PAPER_SVF = SvfOptions(**_PAPER, voters=None, matches=1, balance=0.0)
_VOXEL_PRESETS = {
    "default": VoxelForestOptions(),
    "paper": VoxelForestOptions(**_PAPER),
    "paper-svpre": VoxelForestOptions(**_PAPER, svpre=True),
    "paper-svpost": VoxelForestOptions(**_PAPER, svpost=True),
}
PRESETS: dict[str, dict[str, Any]] = {
    "svf": {
        "default": SvfOptions(),
        "paper": _PAPER_SVF,
        "paper-1000": replace(_PAPER_SVF, supervoxels=1000),
        "paper-500": replace(_PAPER_SVF, supervoxels=500),
    },
    "label-forest": _VOXEL_PRESETS,
    "regression-forest": _VOXEL_PRESETS,
    "affine": {"default": AffineOptions(), "paper": AffineOptions()},
}
