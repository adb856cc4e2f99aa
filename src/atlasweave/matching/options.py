"""The options of `match`, and its presets."""

from dataclasses import dataclass

from atlasweave.alignment.affine import Model
from atlasweave.localisation.voting import MOST_SCALES
from atlasweave.runtime.errors import InputError, require_positive


@dataclass(frozen=True)
class MatchOptions:
    model: Model = "affine"
    """The kind of linear transform. The field holds the whole mapping whichever it is."""
    deformable: bool = True
    voxel_mm: float | None = None
    """The voxel size at which the forest looks. With None, it follows the scans' size."""
    supervoxels: int | None = None
    """About how many the source has. With None, they are four voxels across."""
    trees: int = 6
    mutual: bool = False
    """Train a forest on the target too, and keep only the matches that are found both ways."""
    scales: int = 1
    """Sizes of supervoxel. A match counts for more if coarser ones agree with it."""

    def __post_init__(self) -> None:
        require_positive(self, "voxel_mm", "supervoxels", "trees", "scales")
        if self.scales > MOST_SCALES:
            raise InputError(f"Option scales can be at most {MOST_SCALES}, not {self.scales}.")


PRESETS = {
    "default": MatchOptions(),
    "paper": MatchOptions(deformable=False, supervoxels=2000, trees=5),
    "thorough": MatchOptions(mutual=True, scales=3),
}
