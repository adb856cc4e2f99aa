"""What a method gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from atlasweave.image.soft_labels import SoftLabels


@dataclass(frozen=True, eq=False)
class Estimate:
    """A method's answer, on any grid in the target's canonical orientation."""

    probabilities: SoftLabels
    atlases_used: tuple[str, ...]
    confidence: Mapping[int, float] = field(default_factory=dict)
    """The Dice to expect, by structure index, where the method can tell."""
    doubts: tuple[str, ...] = ()
    """Reasons to distrust the result, in the user's words."""
    doubted: frozenset[int] = frozenset()
    """The indices of the structures that the doubts concern, if they concern only some."""
