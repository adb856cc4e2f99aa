"""What left-out atlases tell: of their own labels, and of a model that has not seen them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.library.library import Library
from atlasweave.methods.auto.clean_up import is_one_piece
from atlasweave.methods.auto.leave_one_out import LeftOutCase
from atlasweave.methods.auto.model import Model
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.outline import redrawn
from atlasweave.methods.auto.quality import Dice, Traits, traits_of
from atlasweave.runtime.threads import thread_map

_SOUND_SHARE = 0.6
"""Of the median Dice. Labels that the vote misses by more are likely wrong."""
_ONE_PIECE_SHARE = 0.75
"""Of the atlases."""
_HELD_OUT_EVERY = 4

type Surveys = Mapping[LeftOutCase, Survey]


@dataclass(frozen=True, eq=False)
class Survey:
    """What a case's own labels tell."""

    dice: Dice
    """The vote's."""
    wrong_voxels: float
    traits: Mapping[int, Traits]
    in_one_piece: Mapping[int, bool]

    @classmethod
    def of(cls, case: LeftOutCase) -> Survey:
        voted, dice, truth = case.voted, case.dice(case.voted.vote), case.truth()
        fine = truth.resampled(voted.channels[0].grid)
        sizes = {index: float(region.values.sum()) for index, region in fine.regions.items()}
        wrong = sum(2 * (1 - dice.get(index, 1)) * size for index, size in sizes.items())
        pieces = {index: is_one_piece(region) for index, region in truth.regions.items()}
        return cls(dice, wrong, traits_of(voted, fine), pieces)


@dataclass(frozen=True, eq=False)
class Trial:
    """How a model does on cases that it has not seen."""

    model: Model
    dice: Mapping[LeftOutCase, Dice]
    traits: Sequence[Mapping[int, Traits]]

    @classmethod
    def of(cls, library: Library, model: Model, cases: Sequence[LeftOutCase]) -> Trial:
        def test(case: LeftOutCase) -> tuple[Dice, Mapping[int, Traits]]:
            found = redrawn(library, case.voted, model, AutoOptions())
            return case.dice(found), traits_of(case.voted, found)

        dice, traits = zip(*thread_map(test, cases), strict=True)
        return cls(model, dict(zip(cases, dice, strict=True)), traits)

    @property
    def mean_dice(self) -> float:
        return float(np.mean([value for dice in self.dice.values() for value in dice.values()]))


def surveyed(cases: Sequence[LeftOutCase]) -> Surveys:
    return dict(zip(cases, thread_map(Survey.of, cases), strict=True))


def sound_among(surveys: Surveys) -> Surveys:
    """Those fit to learn from, unless that would leave a single subject."""
    means = {case: np.mean(list(survey.dice.values())) for case, survey in surveys.items()}
    least = _SOUND_SHARE * np.median(list(means.values()))
    sound = {case: survey for case, survey in surveys.items() if means[case] >= least}
    return sound if len({case.subject for case in sound}) > 1 else surveys


def held_out_of(cases: Sequence[LeftOutCase]) -> list[LeftOutCase]:
    """Some subjects' cases. A structure that none of the others has stays in training."""
    made = [case for case in cases if case.atlas.labelled_by == "model"]
    # Beside model-labelled atlases, the few that persons drew are too precious to hold out.
    subjects = sorted({case.subject for case in made or cases})
    chosen: list[int] = []
    for subject in subjects[::_HELD_OUT_EVERY]:
        taught = {n for c in cases if c.subject not in (*chosen, subject) for n in c.atlas.indices}
        if all(taught.issuperset(c.atlas.indices) for c in cases if c.subject == subject):
            chosen.append(subject)
    return [case for case in cases if case.subject in (chosen or subjects[-1:])]


def in_one_piece(surveys: Surveys) -> tuple[int, ...]:
    answers = [survey.in_one_piece for survey in surveys.values()]
    return tuple(
        index
        for index in sorted(set().union(*answers))
        if np.mean([answer[index] for answer in answers if index in answer]) >= _ONE_PIECE_SHARE
    )
