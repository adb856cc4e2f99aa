"""What the stages of `auto` hand to each other."""

from dataclasses import dataclass

import numpy as np

from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.methods.auto.regions import View


@dataclass(frozen=True, eq=False)
class Labelling:
    """One scan's segmentation so far."""

    order: AxisOrder
    """What has turned the scan's canonical frame into that of all the other fields."""
    view: View
    affines: dict[str, np.ndarray]
    """From the scan's mm to those of each atlas that voted, best first."""
    agreement: float
    """The share of the forests' votes that agree on where the region is."""
    mismatch: float
    """How unlike the scan the aligned atlases remain, in descriptor grey levels."""
    majority: SoftLabels
    """The atlases' unweighted vote."""
    vote: SoftLabels
    """Their latest weighted vote."""
    context: tuple[SoftLabels, ...]
    """The earlier maps that the next corrector sees beside `probabilities`."""
    uncorrected: SoftLabels
    """What the last corrector was given."""
    probabilities: SoftLabels
    """The best estimate."""
    may_be_mirrored: bool = False
    """Its mirror image fits a little better, but not by enough to overrule the header."""
