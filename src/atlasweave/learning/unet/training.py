"""Training the U-Net."""

from collections.abc import Sequence

import numpy as np

from atlasweave.learning.optimisers import adam, muon, rate_share
from atlasweave.learning.unet.layers import Gradients, UNet
from atlasweave.learning.unet.samples import Sample, TrainingCase
from atlasweave.runtime.progress import report
from atlasweave.runtime.threads import thread_map

_BATCH = 2
_PATCHES_PER_SCAN = 12
_FEWEST_PATCH_VOXELS, _MOST_PATCH_VOXELS = 4000, 14_000
_MUON_RATE, _ADAM_RATE = 0.02, 0.01
_DECAY = 0.03
_DICE_WEIGHT = np.float32(0.17)
_DICE_SLACK_VOXELS = 100


def train_unet(
    start: UNet,
    cases: Sequence[TrainingCase],
    steps: int,
    *,
    seed: int,
    rate_scale: float = 1,
    title: str,
) -> UNet:
    """Muon for the convolutions and Adam for the rest, at `rate_scale` times their usual rates."""
    unet = UNet.from_arrays(start.arrays())
    moments = {name: np.zeros((2, array.size), np.float32) for name, array in unet.weights.items()}
    shape = _patch_shape(unet, cases)

    def gradients_of(number: int) -> Gradients:
        random = np.random.default_rng([seed, number])
        sample = cases[int(random.integers(len(cases)))].sample(unet, shape, random)
        probabilities, backward = unet.run(sample.patch)
        return backward(loss_gradient(probabilities, sample))

    for step in range(steps):
        batch = thread_map(gradients_of, range(step * _BATCH, (step + 1) * _BATCH))
        gradients = {
            name: np.sum([found[name] for found in batch], axis=0) for name in unet.weights
        }
        norm = np.sqrt(sum(np.vdot(part, part) for part in gradients.values()))
        now = rate_scale * rate_share(step, steps, warm_up=30)
        for name, values in unet.weights.items():
            gradient = gradients[name] / np.float32(max(norm, _BATCH))
            if name.endswith("_kernel"):
                momentum = moments[name][0].reshape(values.shape)
                muon(values, gradient, momentum, _MUON_RATE * now, _DECAY)
            else:
                adam(values.ravel(), gradient.ravel(), moments[name], _ADAM_RATE * now, 0.0)
        report(title, step + 1, steps)
    return unet


def loss_gradient(probabilities: np.ndarray, sample: Sample) -> np.ndarray:
    """The gradient, by the logits, of the mean cross-entropy less each structure's soft Dice."""
    inside, ignored = sample.inside.astype(np.float32), sample.ignored
    targets, given = sample.targets * inside, probabilities * inside
    targets[ignored] = targets[0] * probabilities[ignored] / probabilities[ignored].sum(axis=0)
    sizes = (given + targets).sum(axis=1, keepdims=True) + _DICE_SLACK_VOXELS
    dice = 2 * np.einsum("sv,sv->s", given, targets)[:, None] / sizes
    slopes = (dice - 2 * targets) * (_DICE_WEIGHT * ~ignored[:, None] / sizes)
    slopes -= np.einsum("sv,sv->v", slopes, given)
    return (given - targets) / len(inside) + given * slopes


def _patch_shape(unet: UNet, cases: Sequence[TrainingCase]) -> tuple[int, ...]:
    """About as long in mm along each axis."""
    voxels = np.median([case.network_input.scan.voxels.size for case in cases]) / _PATCHES_PER_SCAN
    volume = np.clip(voxels, _FEWEST_PATCH_VOXELS, _MOST_PATCH_VOXELS) * unet.spacing_mm.prod()
    strides = np.maximum(np.rint(np.cbrt(volume) / unet.spacing_mm / unet.stride), 2)
    return tuple((strides * unet.stride).astype(int).tolist())
