"""A set of atlases, with what was learned from them."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from atlasweave.image.volumes import Structure
from atlasweave.library.arrays import Arrays
from atlasweave.library.atlas import Atlas
from atlasweave.library.settings import Settings
from atlasweave.library.subjects import grouped_by_subject
from atlasweave.runtime.hashes import digest, fingerprint


@dataclass(frozen=True)
class Learned:
    """What `auto` learns by labelling each atlas from the others."""

    arrays: Arrays = field(default_factory=dict)
    """The networks, the clean-up rules and the confidence model."""
    atlas_dice: dict[str, dict[int, float]] = field(default_factory=dict)
    """Out-of-fold Dice, by atlas name and label id."""

    @property
    def fingerprint(self) -> str:
        return fingerprint(*(np.asarray(self.arrays[name]) for name in sorted(self.arrays)))


@dataclass(frozen=True, eq=False)
class Library:
    atlases: tuple[Atlas, ...]
    structures: tuple[Structure, ...]
    settings: Settings
    learned: Learned = field(default_factory=Learned)

    @property
    def labelled(self) -> dict[int, Structure]:
        """The structures that at least one atlas has, by index."""
        values = {value for atlas in self.atlases for value in atlas.ids}
        return {n: s for n, s in enumerate(self.structures, 1) if s.values & values}

    @cached_property
    def by_subject(self) -> list[tuple[Atlas, ...]]:
        """The atlases, in groups that must never vouch for each other."""
        return grouped_by_subject(self.atlases)

    @property
    def fingerprint(self) -> str:
        """A name for all that a result depends on."""
        atlases = [(atlas.name, atlas.fingerprint) for atlas in self.atlases]
        return digest(atlases, self.structures, self.settings, self.learned.fingerprint)
