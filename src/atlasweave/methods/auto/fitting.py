"""What `auto` learns from a library: which networks to use, their weights, and what to expect."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from atlasweave.learning.samples import TrainingCase
from atlasweave.learning.training import Phase, train_unet
from atlasweave.library.library import Learned, Library
from atlasweave.library.model_labelled import by_model
from atlasweave.methods.auto.correction import train_corrector
from atlasweave.methods.auto.leave_one_out import (
    LeftOutCase,
    case_count,
    evenly_spread,
    leave_one_out,
    voter_count,
    with_bent_votes,
)
from atlasweave.methods.auto.model import Model
from atlasweave.methods.auto.network import Network
from atlasweave.methods.auto.quality import Dice, QualityEstimator, projected
from atlasweave.methods.auto.trials import (
    Surveys,
    Trial,
    held_out_of,
    in_one_piece,
    sound_among,
    surveyed,
)
from atlasweave.runtime.threads import thread_map

_FIRST_SHARE, _HANDOVER_RATE = 0.6, 0.5
"""Of the training, before the held-out atlases join it; and of the learning rate, by then."""
_MOST_VOXELS = 2.6e8
# By how much a choice must win, as a few held-out cases and a half-trained network say little.
_VOTE_MARGIN, _ALONE_MARGIN = 0.01, 0.005
_NOISY_SHARE = 0.4
"""Of the effort. Longer training learns a lone subject, or the model's own errors, by heart."""
_LEAST_PERSONS_SHARE = 0.25
"""Of the patches, however many atlases are model-labelled."""
_MOST_GROWTH = 1.5
"""Of the number of atlases, beyond which a library learns from the start again."""
_FURTHER_SHARE, _FURTHER_RATE = 0.12, 0.15
"""Of the effort and of the learning rate, when atlases are added."""
_FEWEST_REHEARSED = 6


def learn(library: Library) -> Learned:
    """Let the atlases vote on each other, and learn from their errors."""
    voters = voter_count(library)
    cases = leave_one_out(library, voters, evenly_spread(library, case_count(library)))
    if len({case.subject for case in cases}) < 2:
        return _learned_alone(library)
    surveys = surveyed(cases)
    sound = sound_among(surveys)
    model, trial = _trained(library, sound)
    dice = projected({case: surveys[case].dice for case in cases}, trial.dice)
    quality = _quality(surveys, sound, dice, trial)
    model = replace(model, voters=voters, quality=quality, atlas_count=len(library.atlases))
    return Learned(model.arrays(), _by_name(dice))


def learn_further(library: Library, earlier: Learned, added: Collection[str]) -> Learned | None:
    """Go on from what the other atlases have taught. None if it is better to start again."""
    model = Model.from_arrays(earlier.arrays)
    is_new = ({atlas.name in added for atlas in group} for group in library.by_subject)
    # A network that has seen a subject cannot be tested on it.
    if len(library.atlases) > _MOST_GROWTH * model.atlas_count or {True, False} in is_new:
        return None
    new, old = (
        replace(library, atlases=tuple(a for a in library.atlases if (a.name in added) == side))
        for side in (True, False)
    )
    count = case_count(library)
    chosen = evenly_spread(new, count // 2)
    rehearsed = evenly_spread(old, min(max(len(chosen), _FEWEST_REHEARSED), count - len(chosen)))
    cases = leave_one_out(library, model.voters, [*chosen, *rehearsed])
    if not (fresh := [case for case in cases if case.atlas in chosen]):
        return None
    surveys, trial = surveyed(cases), Trial.of(library, model, fresh)
    sound = sound_among(surveys)
    if network := model.network:
        wrong = np.mean([survey.wrong_voxels for survey in sound.values()])
        voxels = _FURTHER_SHARE * effort(wrong * min(len(library.atlases), count))
        phase = Phase("Training the U-Net", voxels, (_FURTHER_RATE, 0), len(library.atlases))
        examples = thread_map(partial(_example, network), sound)
        model = replace(model, network=_further(network, examples, phase))
    surveys = {case: surveys[case] for case in fresh}
    quality = model.quality.joined(_quality(surveys, sound, trial.dice, trial))
    return Learned(
        replace(model, quality=quality).arrays(), earlier.atlas_dice | _by_name(trial.dice)
    )


def effort(wrong_voxels: float) -> float:
    """How many voxels to train on, for so many that the atlases' votes get wrong."""
    return float(min(1500 * wrong_voxels, 1e6 * wrong_voxels**0.365, _MOST_VOXELS))


def _trained(library: Library, surveys: Surveys) -> tuple[Model, Trial]:
    """The model, and its trial on some cases before those joined its training."""
    cases, seed = list(surveys), library.settings.seed
    held_out = held_out_of(cases)
    others = [case for case in cases if case not in held_out]
    network = Network.untrained(library, [case.voted for case in cases])
    examples = dict(zip(cases, thread_map(partial(_example, network), cases), strict=True))
    voxels = effort(sum(survey.wrong_voxels for survey in surveys.values()))
    voxels *= _NOISY_SHARE if by_model(library.atlases) else 1
    first = Phase("Training the U-Net", _FIRST_SHARE * voxels, (1, _HANDOVER_RATE), seed)
    network = _further(network, [examples[case] for case in _weighted(others)], first)

    plain = Model(in_one_piece=in_one_piece(surveys))
    corrected = replace(plain, corrector=train_corrector(library, others))
    margins = {
        replace(corrected, network=network): 0.0,
        replace(plain, network=network): _ALONE_MARGIN,
        corrected: _ALONE_MARGIN,
        plain: _VOTE_MARGIN,
    }
    trials = [Trial.of(library, model, held_out) for model in margins]
    best = max(trials, key=lambda trial: trial.mean_dice - margins[trial.model])

    model = replace(best.model, corrector=best.model.corrector and train_corrector(library, cases))
    if model.network:
        rest = Phase(
            "Training it on all atlases", voxels - first.voxels, (_HANDOVER_RATE, 0), seed + 1
        )
        # The held-out cases come twice as often, to catch up.
        chosen = [examples[case] for case in _weighted([*cases, *held_out])]
        model = replace(model, network=_further(network, chosen, rest))
    return model, best


def _learned_alone(library: Library) -> Learned:
    """Nothing is left to test on, so there are both networks, and no expected Dice."""
    if not (cases := with_bent_votes(library)):
        return Learned()
    surveys = surveyed(cases)
    network = Network.untrained(library, [case.voted for case in cases])
    voxels = _NOISY_SHARE * effort(sum(survey.wrong_voxels for survey in surveys.values()))
    phase = Phase("Training the U-Net", voxels, (1, 0), library.settings.seed)
    truths = {case.atlas: survey.traits for case, survey in surveys.items()}
    model = Model(
        network=_further(network, thread_map(partial(_example, network), cases), phase),
        corrector=train_corrector(library, cases),
        in_one_piece=in_one_piece(surveys),
        quality=QualityEstimator.fit(list(truths.values())),
    )
    return Learned(model.arrays())


def _weighted(cases: Sequence[LeftOutCase]) -> list[LeftOutCase]:
    drawn = [case for case in cases if case.atlas.labelled_by == "person"]
    wanted = (len(cases) - len(drawn)) * _LEAST_PERSONS_SHARE / (1 - _LEAST_PERSONS_SHARE)
    return [*cases, *drawn * (round(wanted / max(len(drawn), 1)) - 1)]


def _further(network: Network, examples: Sequence[TrainingCase], phase: Phase) -> Network:
    return replace(network, unet=train_unet(network.unet, examples, phase))


def _example(network: Network, case: LeftOutCase) -> TrainingCase:
    truth, annotated = case.truth().turned(network.order), case.annotated()
    annotated = annotated and network.order.volume(annotated)
    return TrainingCase.of(network.input_of(case.voted), truth, case.atlas.known_indices, annotated)


def _quality(
    surveys: Surveys, sound: Collection[LeftOutCase], dice: Mapping[LeftOutCase, Dice], trial: Trial
) -> QualityEstimator:
    votes = [case.voted for case in surveys]
    return QualityEstimator.fit(
        [survey.traits for case, survey in surveys.items() if case in sound],
        [dice[case] for case in surveys if case in sound],
        trial.traits,
        [(voted.location.agreement, voted.mismatch, voted.asymmetry) for voted in votes],
    )


def _by_name(dice: Mapping[LeftOutCase, Dice]) -> dict[str, dict[int, float]]:
    """And by label value."""
    return {
        case.atlas.name: {case.atlas.structure_ids[n - 1]: value for n, value in scores.items()}
        for case, scores in dice.items()
    }
