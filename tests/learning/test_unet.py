from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage, special

from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.learning.optimisers import orthogonalised
from atlasweave.learning.unet import inference
from atlasweave.learning.unet.convolution import Windows, turned, untiled
from atlasweave.learning.unet.layers import Patch, UNet
from atlasweave.learning.unet.samples import Sample, TrainingCase
from atlasweave.learning.unet.training import loss_gradient, train_unet

SPACINGS = [(1, 1, 1), (2, 1, 1), (1, 9, 1), (7, 7, 1)]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def misplaced_ball(seed, spacing=(1, 1, 1)):
    """A bright ball, a prior for it that is 3 mm off, and the truth."""
    grid = Grid.regular(np.ceil(np.divide(28, spacing)), spacing)
    points, off = grid.to_mm(np.moveaxis(np.indices(grid.shape), 0, 3)) - 14, noise(3, seed=seed)
    truth, guess = (
        np.linalg.norm(points - centre, axis=3) < 8 for centre in (0, 3 * off / np.linalg.norm(off))
    )
    scan = Scan((80 + 60 * truth + 8 * noise(*grid.shape, seed=seed)).astype(np.uint8), grid)
    prior = SoftLabels(grid, {1: Region(grid.whole, gaussian(guess, 1 / grid.spacing_mm))})
    return scan, prior, SoftLabels.of(LabelMap(truth.astype(np.uint16), grid))


@pytest.mark.parametrize(
    ("shape", "sides", "outputs"),
    [
        ((5, 7, 11, 1), (3, 3, 3), 16),
        ((1, 1, 1, 32), (3, 3, 3), 32),
        ((9, 8, 7, 16), (1, 3, 3), 48),
    ],
)
def test_convolution_matches_scipy_and_its_gradients_are_its_adjoints(shape, sides, outputs):
    volume, weights = noise(*shape), noise(np.prod(sides) * shape[3], outputs, seed=1)
    windows, kernels = Windows.around(volume, sides), weights.reshape(*sides, shape[3], outputs)
    result = windows.times(weights)
    for output in range(outputs):
        expected = sum(
            ndimage.correlate(volume[..., n], kernels[..., n, output], mode="constant")
            for n in range(shape[3])
        )
        assert result[..., output] == pytest.approx(expected, abs=1e-3)
    upstream = noise(*result.shape, seed=2)
    product = pytest.approx(np.vdot(result, upstream), rel=1e-3)
    assert np.vdot(windows.gradient(upstream), weights) == product
    if shape[3] > 1:
        assert (
            np.vdot(Windows.around(upstream, sides).times(turned(weights, sides)), volume)
            == product
        )


def test_untiling_undoes_tiling():
    volume, sides, same = noise(3, 4, 6, 16), (1, 2, 2), np.eye(64, dtype=np.float32)
    assert np.array_equal(untiled(Windows.tiling(volume, sides).times(same), same, sides), volume)


def slow_logits(weights, pools, patch):
    def convolved(values, kernel, sides):
        padded = np.pad(values, [*((side // 2,) * 2 for side in sides), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, sides, axis=(0, 1, 2))
        return np.moveaxis(windows, 3, -1).reshape(*values.shape[:3], -1) @ kernel

    def block(name, level, values):
        linear = convolved(values, weights[f"{name}{level}_kernel"], 2 * pools[level] - 1)
        return values + np.maximum(linear + weights[f"{name}{level}_bias"], 0)

    def through(level, values):
        values = block("in", level, values)
        if level + 1 < len(pools):
            taps = [
                tuple(map(slice, at, [None] * 3, pools[level], strict=False))
                for at in np.ndindex(*pools[level])
            ]
            tiles = np.concatenate([values[tap] for tap in taps], axis=3)
            deep = through(level + 1, tiles @ weights[f"down{level}_kernel"])
            parts = np.split(deep @ weights[f"up{level}_kernel"], len(taps), axis=3)
            for tap, part in zip(taps, parts, strict=True):
                values[tap] += part
        return block("out", level, values)

    first = convolved(patch.image[..., None], weights["image"], 2 * pools[0] - 1)
    first += (patch.priors.T @ weights["beliefs"][patch.indices]).reshape(first.shape)
    last = through(0, np.maximum(first, 0)).reshape(patch.image.size, -1)
    logits = weights["head"][patch.indices] @ last.T + weights["offsets"][patch.indices]
    return logits + weights["trust"] * np.log(patch.priors + 0.02)


@pytest.mark.parametrize("spacing", SPACINGS)
def test_the_network_and_every_gradient_match_a_slow_twin(spacing):
    unet = UNet.untrained(np.array(spacing, float), 4, seed=0)
    shape = tuple(unet.stride * [2, 1, 2])
    priors, targets = special.softmax(3 * noise(2, 3, np.prod(shape)), axis=1)
    patch, inside = Patch(noise(*shape), np.array([0, 1, 3]), priors), noise(np.prod(shape)) < 1
    targets[0], targets[2] = targets[0] + targets[2], 0
    sample = Sample(patch, targets, np.array([True, False, True]), inside)

    def loss(weights):
        given = special.softmax(slow_logits(weights, unet.pools, patch), axis=0)[:, inside]
        rest, wanted = targets[:2, inside]
        entropy = -(rest @ np.log(given[0] + given[2]) + wanted @ np.log(given[1])) / len(inside)
        return entropy - 0.17 * 2 * given[1] @ wanted / (given[1].sum() + wanted.sum() + 100)

    weights = {name: array.astype(float) for name, array in unet.weights.items()}
    probabilities, backward = unet.run(patch)
    expected = special.softmax(slow_logits(weights, unet.pools, patch), axis=0)
    assert probabilities == pytest.approx(expected, abs=1e-5)
    gradients, before = backward(loss_gradient(probabilities, sample)), loss(weights)
    for name, array in weights.items():
        step = noise(*array.shape).astype(float)
        slope = (loss(weights | {name: array + 1e-8 * step}) - before) / 1e-8
        assert np.vdot(gradients[name], step) == pytest.approx(slope, rel=0.01, abs=1e-6)


@pytest.mark.parametrize("shape", [(90, 16), (16, 90)])
def test_an_orthogonalised_matrix_is_the_polar_factor(shape):
    left, _, right = np.linalg.svd(noise(*shape), full_matrices=False)
    assert orthogonalised(noise(*shape)) == pytest.approx(left @ right, abs=1e-3)
    assert not orthogonalised(np.zeros(shape, np.float32)).any()


@pytest.mark.parametrize("spacing", SPACINGS)
def test_a_samples_targets_lie_on_its_image(spacing):
    case = TrainingCase.of(*misplaced_ball(0, spacing))
    unet = UNet.untrained(np.array(spacing, float), 1, seed=0)
    for seed in range(5):
        sample = case.sample(unet, tuple(3 * unet.stride), np.random.default_rng(seed))
        pair = sample.patch.image.ravel()[sample.inside], sample.targets[1, sample.inside]
        assert np.corrcoef(pair)[0, 1] > 0.9


@pytest.fixture(scope="module")
def trained():
    cases = [TrainingCase.of(*misplaced_ball(seed)) for seed in range(1, 4)]
    return train_unet(UNet.untrained(np.ones(3), 1, seed=0), cases, 80, seed=0, title="")


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.5, 0.6, 1.2), (1, 1, 2)])
def test_it_learns_to_move_a_boundary_onto_the_edge_at_any_voxel_size(trained, spacing):
    scan, prior, truth = misplaced_ball(0, spacing)
    assert prior.dice(truth)[1] < 0.8
    assert inference.predict(scan, prior, trained).dice(truth)[1] > 0.95


def test_tiles_leave_no_seams(trained, monkeypatch):
    scan, prior, _ = misplaced_ball(0)
    whole = inference.predict(scan, prior, trained)
    monkeypatch.setattr(inference, "_TILE_VOXELS", 1000)
    assert inference.predict(scan, prior, trained).dice(whole)[1] > 0.99


def test_an_empty_prior_gives_an_empty_prediction(trained):
    scan, prior, _ = misplaced_ball(0)
    assert not inference.predict(scan, replace(prior, regions={}), trained).regions
