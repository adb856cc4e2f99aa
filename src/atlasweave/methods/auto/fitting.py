"""What `auto` learns from a library: which networks to use, their weights, and what to expect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from atlasweave.learning.samples import TrainingCase
from atlasweave.learning.training import Phase, train_unet
from atlasweave.library.library import Learned, Library
from atlasweave.methods.auto.clean_up import is_one_piece
from atlasweave.methods.auto.correction import train_corrector
from atlasweave.methods.auto.leave_one_out import (
    LeftOutCase,
    case_count,
    leave_one_out,
    voter_count,
)
from atlasweave.methods.auto.model import Model
from atlasweave.methods.auto.network import Network
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.outline import finished, redrawn
from atlasweave.methods.auto.quality import Dice, QualityEstimator, Traits, projected, traits_of
from atlasweave.runtime.threads import thread_map

_SOUND_SHARE = 0.6
"""Of the median Dice. Labels that the vote misses by more are likely wrong."""
_ONE_PIECE_SHARE = 0.75
"""Of the atlases."""
_HELD_OUT_EVERY = 4
_FIRST_SHARE, _HANDOVER_RATE = 0.6, 0.5
"""Of the training, before the held-out atlases join it; and of the learning rate, by then."""
_MOST_VOXELS = 2.6e8
_SMALL_VOXELS = 1e6
"""In a larger region a second pass costs too much, and the U-Net learns enough to be kept."""
# By how much a choice must win, as a few held-out cases and a half-trained network say little.
_VOTE_MARGIN, _ALONE_MARGIN, _SECOND_PASS_MARGIN = 0.01, 0.003, 0.001


@dataclass(frozen=True, eq=False)
class _Survey:
    """What a case's own labels tell."""

    dice: Dice
    """The vote's."""
    wrong_voxels: float
    traits: Mapping[int, Traits]
    in_one_piece: Mapping[int, bool]

    @classmethod
    def of(cls, case: LeftOutCase) -> _Survey:
        voted, dice, truth = case.voted, case.dice(case.voted.vote), case.truth()
        fine = truth.resampled(voted.channels[0].grid)
        sizes = {index: float(region.values.sum()) for index, region in fine.regions.items()}
        wrong = sum(2 * (1 - dice.get(index, 1)) * size for index, size in sizes.items())
        pieces = {index: is_one_piece(region) for index, region in truth.regions.items()}
        return cls(dice, wrong, traits_of(voted, fine), pieces)


@dataclass(frozen=True, eq=False)
class _Trial:
    """How a model does on cases that it has not seen."""

    model: Model
    dice: Mapping[LeftOutCase, Dice]
    traits: Sequence[Mapping[int, Traits]]

    @classmethod
    def of(cls, library: Library, model: Model, cases: Sequence[LeftOutCase]) -> _Trial:
        def test(case: LeftOutCase) -> tuple[Dice, Mapping[int, Traits]]:
            voted, options = case.voted, AutoOptions()
            found = redrawn(library, voted, model, options)
            dice = case.dice(finished(library, voted, found, model, options))
            return dice, traits_of(voted, found)

        dice, traits = zip(*thread_map(test, cases), strict=True)
        return cls(model, dict(zip(cases, dice, strict=True)), traits)

    @property
    def mean_dice(self) -> float:
        return float(np.mean([value for dice in self.dice.values() for value in dice.values()]))


def learn(library: Library) -> Learned:
    """Let the atlases vote on each other, and learn from their errors."""
    voters = voter_count(library)
    cases = leave_one_out(library, AutoOptions(atlases=voters), case_count(library))
    if len({case.subject for case in cases}) < 2:
        return Learned()
    surveys = dict(zip(cases, thread_map(_Survey.of, cases), strict=True))
    sound = _sound(surveys)
    model, trial = _trained(library, {case: surveys[case] for case in sound})
    dice = projected({case: surveys[case].dice for case in cases}, trial.dice)
    ids = library.atlases[0].structure_ids
    quality = QualityEstimator.fit(
        [dice[case] for case in sound],
        [surveys[case].traits for case in sound],
        trial.traits,
        [(c.voted.location.agreement, c.voted.mismatch, c.voted.asymmetry) for c in cases],
        len(ids),
    )
    by_name = {c.atlas.name: {ids[n - 1]: value for n, value in dice[c].items()} for c in cases}
    return Learned(replace(model, voters=voters, quality=quality).arrays(), by_name)


def effort(wrong_voxels: float) -> float:
    """How many voxels to train on, for so many that the atlases' votes get wrong."""
    return float(min(1500 * wrong_voxels, 1e6 * wrong_voxels**0.365, _MOST_VOXELS))


def _trained(library: Library, surveys: Mapping[LeftOutCase, _Survey]) -> tuple[Model, _Trial]:
    """The model, and its trial on some cases before those joined its training."""
    cases, seed = list(surveys), library.settings.seed
    held_out = _held_out(cases)
    plain = Model(in_one_piece=_in_one_piece(list(surveys.values())))
    if not (others := [case for case in cases if case not in held_out]):
        return plain, _Trial.of(library, plain, held_out)
    network = Network.untrained(library, [case.voted for case in cases])
    examples = dict(zip(cases, thread_map(partial(_example, network), cases), strict=True))
    voxels = effort(sum(survey.wrong_voxels for survey in surveys.values()))
    first = Phase("Training the U-Net", _FIRST_SHARE * voxels, (1, _HANDOVER_RATE), seed)
    network = replace(network, unet=train_unet(network.unet, [examples[c] for c in others], first))

    corrected = replace(plain, corrector=train_corrector(library, others))
    # Each model, with its margin.
    rivals = {
        replace(corrected, network=network): 0.0,
        replace(plain, network=network): _ALONE_MARGIN,
    }
    if np.median([case.voted.channels[0].voxels.size for case in cases]) < _SMALL_VOXELS:
        twice = replace(corrected, network=replace(network, passes=2))
        rivals |= {twice: _SECOND_PASS_MARGIN, corrected: _ALONE_MARGIN}
    rivals[plain] = _VOTE_MARGIN
    trials = [_Trial.of(library, model, held_out) for model in rivals]
    best = max(trials, key=lambda trial: trial.mean_dice - rivals[trial.model])

    model = replace(best.model, corrector=best.model.corrector and train_corrector(library, cases))
    if model.network:
        rest = Phase(
            "Training it on all atlases", voxels - first.voxels, (_HANDOVER_RATE, 0), seed + 1
        )
        # The held-out cases come twice as often, to catch up.
        unet = train_unet(network.unet, [examples[case] for case in (*cases, *held_out)], rest)
        model = replace(model, network=replace(model.network, unet=unet))
    return model, best


def _sound(surveys: Mapping[LeftOutCase, _Survey]) -> list[LeftOutCase]:
    means = {case: np.mean(list(survey.dice.values())) for case, survey in surveys.items()}
    least = _SOUND_SHARE * np.median(list(means.values()))
    return [case for case, mean in means.items() if mean >= least]


def _held_out(cases: Sequence[LeftOutCase]) -> list[LeftOutCase]:
    """Some subjects' cases. A structure that none of the others has stays in training."""
    subjects = sorted({case.subject for case in cases})
    chosen: list[int] = []
    for subject in subjects[::_HELD_OUT_EVERY]:
        taught = {n for c in cases if c.subject not in (*chosen, subject) for n in c.atlas.indices}
        if all(taught.issuperset(c.atlas.indices) for c in cases if c.subject == subject):
            chosen.append(subject)
    return [case for case in cases if case.subject in (chosen or subjects[-1:])]


def _example(network: Network, case: LeftOutCase) -> TrainingCase:
    truth, annotated = case.truth().turned(network.order), case.annotated()
    annotated = annotated and network.order.volume(annotated)
    return TrainingCase.of(network.input_of(case.voted), truth, case.atlas.known_indices, annotated)


def _in_one_piece(surveys: Sequence[_Survey]) -> tuple[int, ...]:
    answers = [survey.in_one_piece for survey in surveys]
    return tuple(
        index
        for index in sorted(set().union(*answers))
        if np.mean([answer[index] for answer in answers if index in answer]) >= _ONE_PIECE_SHARE
    )
