"""A set of atlases, with what was learned from them."""

from dataclasses import dataclass, field

from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.settings import Settings


@dataclass(frozen=True)
class Learned:
    """What `auto` learns by labelling each atlas from the others."""

    arrays: Arrays = field(default_factory=dict)
    """The corrector, the clean-up rules and the confidence model. Empty for a lone atlas."""
    atlas_dice: dict[str, dict[int, float]] = field(default_factory=dict)
    """Out-of-fold Dice, by atlas name and label id."""


@dataclass(frozen=True, eq=False)
class Library:
    atlases: tuple[Atlas, ...]
    structures: tuple[Structure, ...]
    settings: Settings
    learned: Learned = field(default_factory=Learned)
