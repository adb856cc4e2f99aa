"""Training the U-Net."""

from collections.abc import Sequence

import numpy as np

from atlasweave.learning.optimisers import adam, muon, pace_at
from atlasweave.learning.unet.layers import Gradients, UNet
from atlasweave.learning.unet.lessons import Exercise, Lesson
from atlasweave.runtime.progress import report
from atlasweave.runtime.threads import thread_map

_BATCH = 2
_PATCHES_PER_SHEET = 12
_FEWEST_PATCH_VOXELS, _MOST_PATCH_VOXELS = 4000, 14_000
_MUON_RATE, _ADAM_RATE = 0.02, 0.01
_DECAY = 0.03
_DICE_WEIGHT = np.float32(0.17)
_DICE_SLACK_VOXELS = 100


def train_unet(
    start: UNet, lessons: Sequence[Lesson], steps: int, *, seed: int, pace: float = 1, title: str
) -> UNet:
    """Muon for the convolutions and Adam for the rest, at `pace` times their usual rates."""
    unet = UNet.from_arrays(start.arrays())
    moments = {name: np.zeros((2, own.size), np.float32) for name, own in unet.weights.items()}
    shape = _patch_shape(unet, lessons)

    def study(number: int) -> Gradients:
        random = np.random.default_rng([seed, number])
        exercise = lessons[int(random.integers(len(lessons)))].exercise(unet, shape, random)
        probabilities, backward = unet.run(exercise.patch)
        return backward(errors_of(probabilities, exercise))

    for step in range(steps):
        studies = thread_map(study, range(step * _BATCH, (step + 1) * _BATCH))
        gradients = {name: np.sum([own[name] for own in studies], axis=0) for name in unet.weights}
        norm = np.sqrt(sum(np.vdot(own, own) for own in gradients.values()))
        now = pace * pace_at(step, steps, warm_up=30)
        for name, values in unet.weights.items():
            gradient = gradients[name] / np.float32(max(norm, _BATCH))
            if name.endswith("_kernel"):
                momentum = moments[name][0].reshape(values.shape)
                muon(values, gradient, momentum, _MUON_RATE * now, _DECAY)
            else:
                adam(values.ravel(), gradient.ravel(), moments[name], _ADAM_RATE * now, 0.0)
        report(title, step + 1, steps)
    return unet


def errors_of(probabilities: np.ndarray, exercise: Exercise) -> np.ndarray:
    """The gradient, by the logits, of the mean cross-entropy less each structure's soft Dice."""
    inside, unsaid = exercise.inside.astype(np.float32), exercise.unsaid
    answers, given = exercise.answers * inside, probabilities * inside
    answers[unsaid] = answers[0] * probabilities[unsaid] / probabilities[unsaid].sum(axis=0)
    sizes = (given + answers).sum(axis=1, keepdims=True) + _DICE_SLACK_VOXELS
    dice = 2 * np.einsum("sv,sv->s", given, answers)[:, None] / sizes
    slopes = (dice - 2 * answers) * (_DICE_WEIGHT * ~unsaid[:, None] / sizes)
    slopes -= np.einsum("sv,sv->v", slopes, given)
    return (given - answers) / len(inside) + given * slopes


def _patch_shape(unet: UNet, lessons: Sequence[Lesson]) -> tuple[int, ...]:
    """About as long in mm along each axis."""
    voxels = np.median([own.sheet.scan.voxels.size for own in lessons]) / _PATCHES_PER_SHEET
    volume = np.clip(voxels, _FEWEST_PATCH_VOXELS, _MOST_PATCH_VOXELS) * unet.spacing_mm.prod()
    cells = np.maximum(np.rint(np.cbrt(volume) / unet.spacing_mm / unet.stride), 2)
    return tuple((cells * unet.stride).astype(int).tolist())
