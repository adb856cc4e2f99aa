"""The U-Net's second opinion, and how much it counts beside the corrector's.

The two err in different ways, so their mix tends to beat both.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from atlasweave.image.soft_labels import Region, SoftLabels, side_by_side
from atlasweave.learning.corrector import centred
from atlasweave.learning.unet.inference import predict
from atlasweave.learning.unet.layers import UNet
from atlasweave.learning.unet.samples import TrainingCase
from atlasweave.learning.unet.training import train_unet
from atlasweave.library.arrays import Arrays
from atlasweave.library.library import Library
from atlasweave.methods.auto.leave_one_out import Training
from atlasweave.methods.auto.stage import LearnedStage
from atlasweave.methods.auto.state import Labelling
from atlasweave.runtime.threads import thread_map

_FEWEST_ERRORS_PER_CASE = 300
_ERRORS_PER_STEP = 5
_FEWEST_STEPS, _MOST_STEPS = 1200, 4500
_HELD_OUT_EVERY = 4
_SHARE_OF_STEPS_ON_ALL = 0.3
_LEAST_SHARE, _MOST_SHARE = 0.15, 0.7


class Refinement:
    name = "unet"

    def apply(self, library: Library, parameters: Arrays, labelling: Labelling) -> Labelling:
        weights = dict(parameters)
        shares = weights.pop("shares")
        return _mixed(labelling, _prediction(labelling, UNet.from_arrays(weights)), shares)

    def learn(self, library: Library, training: Training) -> LearnedStage | None:
        """None if the cases leave too little to learn, or if the U-Net is of no use on them."""
        cases = [case for case in training.cases if case.atlas.name in training.training_atlases]
        subjects = sorted({case.subject for case in cases})
        errors = thread_map(lambda case: case.wrong_voxels(), cases)
        if len(subjects) < 2 or np.mean(errors) < _FEWEST_ERRORS_PER_CASE:
            return None
        steps = int(np.clip(sum(errors) / _ERRORS_PER_STEP, _FEWEST_STEPS, _MOST_STEPS))
        unet_cases = thread_map(
            lambda case: TrainingCase.of(
                case.labelling.view.fine, case.labelling.vote, case.truth()
            ),
            cases,
        )
        spacing_mm = np.median([case.labelling.view.fine.grid.spacing_mm for case in cases], axis=0)
        seed, last_steps = library.settings.seed, int(_SHARE_OF_STEPS_ON_ALL * steps)
        is_held_out = np.isin([case.subject for case in cases], subjects[::_HELD_OUT_EVERY])
        others = list(compress(unet_cases, ~is_held_out))
        held_out = list(compress(cases, is_held_out))
        unet = UNet.untrained(spacing_mm, len(library.structures), seed)
        unet = train_unet(unet, others, steps - last_steps, seed=seed, title="Training the U-Net")

        tests = [(case, _prediction(case.labelling, unet)) for case in held_out]
        shares = best_shares(
            [(case.labelling.probabilities, found, case.truth()) for case, found in tests],
            len(library.structures),
        )
        if shares.max() < _LEAST_SHARE:
            return None
        refined = [
            replace(case, labelling=_mixed(case.labelling, found, shares)) for case, found in tests
        ]
        title = "Training it on all atlases"
        unet = train_unet(unet, unet_cases, last_steps, seed=seed + 1, rate_scale=0.5, title=title)
        return LearnedStage(unet.arrays() | {"shares": shares}, replace(training, refined=refined))


def best_shares(
    cases: Sequence[tuple[SoftLabels, SoftLabels, SoftLabels]], structure_count: int
) -> np.ndarray:
    """The second map's shares that bring its mix with the first nearest to the third, the truth.

    A few cases say little of one structure, so each share is drawn half-way to the common one.
    """
    gains, spreads = np.zeros((2, structure_count + 1))
    for first, second, truth in cases:
        first, truth = first.resampled(second.grid), truth.resampled(second.grid)
        for index, region in truth.regions.items():
            _, (old, new, right) = side_by_side([first, second, truth], index)
            gains[index] += np.vdot(right - old, new - old) / region.values.sum()
            spreads[index] += np.vdot(new - old, new - old) / region.values.sum()
    common = gains.sum() / (spreads.sum() + 1e-9)
    separate = np.clip((gains + 1e-9 * common) / (spreads + 1e-9), 0, 1)
    return np.clip((separate + common) / 2, 0, _MOST_SHARE)


def _prediction(labelling: Labelling, unet: UNet) -> SoftLabels:
    return centred(predict(labelling.view.fine, labelling.vote, unet))


def _mixed(labelling: Labelling, prediction: SoftLabels, shares: np.ndarray) -> Labelling:
    last, regions = labelling.probabilities.resampled(prediction.grid), {}
    for index in sorted(last.regions.keys() | prediction.regions.keys()):
        box, (old, new) = side_by_side([last, prediction], index)
        if mix := Region(box, old + np.float32(shares[index]) * (new - old)).trimmed():
            regions[index] = mix
    # Where the two disagree, their mix is unsure, and would otherwise be drawn too small.
    return replace(labelling, probabilities=centred(SoftLabels(last.grid, regions)))
