"""Atlases in the role of new scans, each labelled from those of other subjects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import numpy as np

from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.methods.auto.initial import initial_labelling
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.regions import AtlasRegion
from atlasweave.methods.auto.state import Labelling
from atlasweave.runtime.execution import spread
from atlasweave.runtime.threads import thread_map

_FEWEST_CASES, _MOST_CASES = 8, 64
_BOXED_VOXELS_IN_HAND = 8e7
"""A case holds about 20 bytes for each voxel in the box of each structure."""
_SOUND_SHARE = 0.6
"""Of the median Dice. Labels that fusion misses by more are likely wrong."""

type Scores = Sequence[dict[int, float]]
"""For each case, Dice by structure index."""


@dataclass(frozen=True, eq=False)
class LeftOutCase:
    atlas: Atlas
    subject: int
    """Cases of one subject share this number, and always fall into one fold."""
    labelling: Labelling

    def truth(self) -> SoftLabels:
        return SoftLabels.of(self.atlas.labels()).turned(self.labelling.order)

    def dice(self) -> dict[int, float]:
        """On the atlas's own grid."""
        truth = self.truth()
        return self.labelling.probabilities.resampled(truth.grid).dice(truth)

    def wrong_voxels(self) -> int:
        """On the fine grid."""
        grid, maps = self.labelling.view.fine.grid, (self.labelling.probabilities, self.truth())
        found, true = (soft.resampled(grid).labels() for soft in maps)
        return int(np.count_nonzero(found.voxels != true.voxels))


@dataclass(frozen=True, eq=False)
class Training:
    """The left-out cases, after the stages that have been learned so far."""

    cases: Sequence[LeftOutCase]
    scores: Scores
    training_atlases: frozenset[str]
    """Those whose labels are sound enough to learn from."""
    refined: Sequence[LeftOutCase] = ()
    """The few that also went through the U-Net, before it had seen them."""

    @classmethod
    def of(cls, cases: Sequence[LeftOutCase]) -> Training:
        scores = thread_map(LeftOutCase.dice, cases)
        means = np.array([np.mean(list(dice.values())) for dice in scores])
        sound = compress(cases, means >= _SOUND_SHARE * np.median(means))
        return cls(cases, scores, frozenset(case.atlas.name for case in sound))

    def with_cases(self, cases: Sequence[LeftOutCase]) -> Training:
        return replace(self, cases=cases, scores=thread_map(LeftOutCase.dice, cases))

    @property
    def dice_by_structure(self) -> dict[int, float]:
        return {
            index: float(np.mean([dice[index] for dice in self.scores if index in dice]))
            for index in sorted(set().union(*self.scores))
        }

    @property
    def mean_dice(self) -> float:
        return float(np.mean(list(self.dice_by_structure.values())))

    def dice_by_atlas(self, library: Library) -> dict[str, dict[int, float]]:
        """By name and label id."""
        return {
            case.atlas.name: {library.structures[index - 1].id: dice[index] for index in dice}
            for case, dice in zip(self.cases, self.scores, strict=True)
        }


def case_count(library: Library) -> int:
    """How many atlases to label from the others: as many as fit in memory together."""
    regions = (AtlasRegion.of(atlas, library.settings) for atlas in library.atlases)
    boxed = float(np.mean([region.boxed_voxels for region in regions]))
    return int(np.clip(_BOXED_VOXELS_IN_HAND / max(boxed, 1), _FEWEST_CASES, _MOST_CASES))


def leave_one_out(library: Library, options: AutoOptions, most: int) -> list[LeftOutCase]:
    """At most so many cases, spread evenly over the subjects. A lone subject has none."""
    groups = library.by_subject
    if len(groups) < 2:
        return []
    subject_of = {atlas.name: n for n, group in enumerate(groups) for atlas in group}
    atlases = [atlas for group in groups for atlas in group]
    places = np.linspace(0, len(atlases) - 1, min(len(atlases), most)).round()
    label = partial(_label_from_others, library, options, subject_of)
    found = spread("Labelling atlases from each other", label, [atlases[int(n)] for n in places])
    cases = [case for case in found if case]
    numbers = sorted({case.subject for case in cases})
    return [replace(case, subject=numbers.index(case.subject)) for case in cases]


def _label_from_others(
    library: Library, options: AutoOptions, subject_of: dict[str, int], atlas: Atlas
) -> LeftOutCase | None:
    subject = subject_of[atlas.name]
    others = tuple(other for other in library.atlases if subject_of[other.name] != subject)
    target = Target(atlas.scan(), atlas.orientation)
    labelling = initial_labelling(replace(library, atlases=others), target, options)
    return LeftOutCase(atlas, subject, labelling) if labelling else None
