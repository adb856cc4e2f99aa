"""What a method takes, and what it gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.upright import Upright
from atlasweave.image.volumes import LabelMap, Scan


@dataclass(frozen=True, eq=False)
class Target:
    """A scan to label, with any help that the user gave. All of it is in the upright frame."""

    scan: Scan
    upright: Upright
    rough_labels: LabelMap | None = None
    """Structure indices to start from."""
    landmarks_mm: Mapping[str, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, scan: Scan) -> "Target":
        upright = Upright.of(scan.grid)
        return cls(Scan(upright.turn(scan.voxels), upright.grid), upright)


@dataclass(frozen=True, eq=False)
class Estimate:
    """A method's answer, on any grid of the target's upright frame."""

    probabilities: SoftLabels
    atlases_used: tuple[str, ...]
    confidence: Mapping[int, float] = field(default_factory=dict)
    """The Dice to expect, by structure index, where the method can tell."""
    doubts: tuple[str, ...] = ()
    """Reasons to distrust the whole result, in the user's words."""
