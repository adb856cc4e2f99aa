"""What the stages of `auto` hand to each other."""

from dataclasses import dataclass

from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import ByteImage
from atlasweave.localisation.locate import Location


@dataclass(frozen=True, eq=False)
class Voted:
    """A scan's labelled region, and the atlases' vote on it."""

    location: Location
    is_evened: bool
    """Whether weak shading was removed too."""
    channels: tuple[ByteImage, ...]
    """On the fine grid."""
    voters: tuple[str, ...]
    """The atlases' names, best first."""
    mismatch: float
    """How unlike the scan the aligned atlases remain, in descriptor grey levels."""
    vote: SoftLabels
    asymmetry: float = 1
    """By how much it correlates better with the atlases than its mirror image does.

    It is 1 where the forests' votes leave no doubt.
    """

    @property
    def order(self) -> AxisOrder:
        """What has turned the scan's canonical frame into that of the channels and the vote."""
        return self.location.order
