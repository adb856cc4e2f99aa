"""Atlases in the role of new scans, each voted on by those of other subjects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from atlasweave.formats.labels.sparse import where_annotated
from atlasweave.fusion.votes import has_vote
from atlasweave.image.resample import Warp
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.image.volumes import UNANNOTATED, LabelMap
from atlasweave.learning.shares import VOTE_RANKS, ShareMap
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.regions import AtlasRegion
from atlasweave.methods.auto.state import Voted
from atlasweave.methods.auto.voting import FEW_VOTERS, MANY_VOTERS, vote_on
from atlasweave.runtime.execution import spread
from atlasweave.runtime.threads import thread_map

_FEWEST_CASES, _MOST_CASES = 8, 64
_CASES_FOR_VOTERS, _LEAST_GAIN = 4, 0.01
_GOOD_VOTE_DICE = 0.8
"""Above it, the networks make up for what further voters would add."""
_VOXELS_IN_HAND = 1e8
"""A case holds about 8 bytes for each voxel of its region."""
_BENT_VOTES = 8
_BEND, _BEND_LENGTH = 0.035, 0.2
"""Shares of the region's side: about what one atlas misses another subject by, and over how far."""


@dataclass(frozen=True, eq=False)
class LeftOutCase:
    atlas: Atlas
    subject: int
    """Cases of one subject share this number, and are always held out together."""
    voted: Voted

    def truth(self) -> SoftLabels:
        return SoftLabels.of(self.atlas.labels()).turned(self.voted.order)

    def dice(self, probabilities: SoftLabels) -> dict[int, float]:
        """By structure index, on the atlas's own grid. Only voxels that were drawn count."""
        truth, drawn = self.atlas.labels(), self.atlas.annotated()
        found = probabilities.turned(self.voted.order.inverse).resampled(truth.grid).labels()
        found_soft, true_soft = (SoftLabels.of(where_annotated(m, drawn)) for m in (found, truth))
        return found_soft.dice(true_soft)

    def annotated(self) -> LabelMap | None:
        """1 where the truth is drawn or filled in. None stands for everywhere."""
        if self.atlas.annotated() is None:
            return None
        labels = self.atlas.labels(unknown=UNANNOTATED)
        return self.voted.order.volume(
            LabelMap(has_vote(labels.voxels).view(np.uint8), labels.grid)
        )


def case_count(library: Library) -> int:
    """How many atlases to label from the others: as many as fit in memory together."""
    regions = (AtlasRegion.of(atlas, library.settings) for atlas in library.atlases)
    voxels = np.mean([region.labels.voxels.size for region in regions])
    return int(np.clip(_VOXELS_IN_HAND / voxels, _FEWEST_CASES, _MOST_CASES))


def voter_count(library: Library) -> int:
    """Many voters take time, which pays only where anatomy varies much."""
    if len(library.atlases) <= FEW_VOTERS + 1:
        return MANY_VOTERS

    def mean_dice(voters: int) -> float:
        cases = leave_one_out(library, voters, evenly_spread(library, _CASES_FOR_VOTERS))
        scores = thread_map(lambda case: case.dice(case.voted.vote), cases)
        return float(np.mean([value for dice in scores for value in dice.values()] or [0]))

    with_few = mean_dice(FEW_VOTERS)
    pays = with_few < _GOOD_VOTE_DICE and mean_dice(MANY_VOTERS) > with_few + _LEAST_GAIN
    return MANY_VOTERS if pays else FEW_VOTERS


def evenly_spread(library: Library, most: int) -> list[Atlas]:
    """At most so many atlases, spread evenly over the subjects."""
    atlases = [atlas for group in library.by_subject for atlas in group]
    places = np.linspace(0, len(atlases) - 1, min(len(atlases), most)).round()
    return [atlases[int(place)] for place in places]


def leave_one_out(library: Library, voters: int, atlases: Sequence[Atlas]) -> list[LeftOutCase]:
    """A case for each of some atlases that the others find. A lone subject has none."""
    groups = library.by_subject
    if len(groups) < 2:
        return []
    subject_of = {atlas.name: n for n, group in enumerate(groups) for atlas in group}
    label = partial(_label_from_others, library, AutoOptions(atlases=voters), subject_of)
    votes = spread("Labelling atlases from each other", label, atlases)
    pairs = zip(atlases, votes, strict=True)
    return [LeftOutCase(atlas, subject_of[atlas.name], voted) for atlas, voted in pairs if voted]


def with_bent_votes(library: Library) -> list[LeftOutCase]:
    """Cases for a library with no other subject: each atlas's vote on itself, bent at random."""
    atlases, region_mm = evenly_spread(library, _BENT_VOTES), library.settings.region_mm
    random, cases = np.random.default_rng(library.settings.seed), []
    for atlas in atlases:
        target, alone = Target(atlas.scan(), atlas.orientation), replace(library, atlases=(atlas,))
        if voted := vote_on(alone, target, AutoOptions()):
            vote = ShareMap.of(voted.vote, VOTE_RANKS)
            knots = vote.grid.coarsened(_BEND_LENGTH * region_mm)
            for _ in range(_BENT_VOTES // len(atlases)):
                bend_mm = _BEND * region_mm * random.uniform(0.5, 1.5)
                shifts_mm = random.normal(0, bend_mm, (*knots.shape, 3)).astype(np.float32)
                shares = vote.sampled(vote.grid, Warp(np.eye(4), shifts_mm, knots))
                bent = replace(vote, shares=shares).soft()
                cases.append(LeftOutCase(atlas, 0, replace(voted, vote=bent)))
    return cases


def _label_from_others(
    library: Library, options: AutoOptions, subject_of: dict[str, int], atlas: Atlas
) -> Voted | None:
    subject = subject_of[atlas.name]
    others = tuple(other for other in library.atlases if subject_of[other.name] != subject)
    target = Target(atlas.scan(), atlas.orientation)
    return vote_on(replace(library, atlases=others), target, options)
