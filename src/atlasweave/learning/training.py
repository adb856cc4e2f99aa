"""Training the U-Net."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasweave.learning.head import loss_gradient
from atlasweave.learning.inference import likeliest
from atlasweave.learning.optimisers import adam, muon
from atlasweave.learning.samples import Sample, TrainingCase
from atlasweave.learning.unet import Gradients, UNet
from atlasweave.runtime.progress import report
from atlasweave.runtime.threads import thread_map

_PATCH_VOXELS = 10_000
_FEWEST_STEPS, _WARM_UP_STEPS = 20, 30
_STEPS_BEFORE_LARGER_BATCH = 2500
_MUON_RATE, _ADAM_RATE = 0.02, 0.01
_DECAY = 0.03
_DICE_WEIGHT = 0.35
_RECYCLED = 0.2
"""The share of patches whose vote is the network's own answer, so that it can run again on it."""
_AVERAGED_SHARE, _AVERAGED_COUNT = 0.15, 30


@dataclass(frozen=True)
class Phase:
    title: str
    voxels: float
    """How many to train on."""
    rates: tuple[float, float]
    """At its start and its end, as shares of the full learning rate."""
    seed: int


def train_unet(start: UNet, cases: Sequence[TrainingCase], phase: Phase) -> UNet:
    """Muon for the convolutions and Adam for the rest. The last steps' weights are averaged."""
    unet, shape = UNet.from_arrays(start.arrays()), _patch_shape(start)
    patches = phase.voxels / np.prod(shape)
    size = 4 if patches > 2 * _STEPS_BEFORE_LARGER_BATCH else 2
    steps = max(int(patches / size), _FEWEST_STEPS)
    moments = {name: np.zeros((2, array.size), np.float32) for name, array in unet.weights.items()}

    def gradients_at(number: int) -> tuple[Gradients, float]:
        random = np.random.default_rng([phase.seed, number])
        sample = cases[int(random.integers(len(cases)))].sample(unet, shape, random)
        # All of a batch or none, so that no thread waits for another.
        if np.random.default_rng(number // size).random() < _RECYCLED:
            vote = likeliest(unet, sample.patch, sample.indices)
            sample = replace(sample, patch=replace(sample.patch, vote=vote))
        found = gradients(unet, sample)
        norm = np.sqrt(sum(np.vdot(part, part) for part in found.values()))
        return found, 1 / (size * max(float(norm), 1))

    def update(name: str) -> None:
        values, gradient = unet.weights[name], np.zeros_like(unet.weights[name])
        for found, scale in batch:
            gradient += scale * found[name]
        if name.endswith("_kernel"):
            muon(values, gradient, moments[name][0], _MUON_RATE * rate, _DECAY)
            unet.refresh(name)
        else:
            adam(values.ravel(), gradient.ravel(), moments[name], _ADAM_RATE * rate)

    largest_first = sorted(unet.weights, key=lambda name: -unet.weights[name].size)
    averaged = np.linspace((1 - _AVERAGED_SHARE) * steps, steps - 1, _AVERAGED_COUNT).astype(int)
    kept = []
    for step, scheduled in enumerate(np.linspace(*phase.rates, steps).tolist()):
        batch = thread_map(gradients_at, range(step * size, (step + 1) * size))
        rate = scheduled * min((step + 1) / _WARM_UP_STEPS, 1)
        thread_map(update, largest_first)
        if step in averaged:
            kept.append({name: array.copy() for name, array in unet.weights.items()})
        report(phase.title, step + 1, steps)
    return UNet(unet.spacing_mm, {n: np.mean([w[n] for w in kept], axis=0) for n in unet.weights})


def gradients(unet: UNet, sample: Sample) -> Gradients:
    features, through_features = unet.features(sample.patch)
    values, through_head = unet.probabilities(features, sample.patch.vote, sample.indices)
    unlabelled = np.zeros(values.shape[1], np.float32)
    unlabelled[: len(sample.indices)] = sample.unlabelled
    columns = unet.columns_of(sample.indices)
    loss_gradient(values, *sample.truth.flat(), columns, unlabelled, _DICE_WEIGHT)
    found: Gradients = {}
    through_features(through_head(values, found), found)
    return found


def _patch_shape(unet: UNet) -> tuple[int, ...]:
    """About as long in mm along each axis. Small patches in many steps beat large ones in few."""
    side_mm, stride = np.cbrt(_PATCH_VOXELS * unet.spacing_mm.prod()), unet.stride
    strides = np.maximum(np.rint(side_mm / unet.spacing_mm / stride), 2)
    strides[0] = max(round(_PATCH_VOXELS / strides[1:].prod() / stride.prod()), 2)
    return tuple((strides * stride).astype(int).tolist())
