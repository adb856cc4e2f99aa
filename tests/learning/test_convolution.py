import numpy as np
import pytest
from scipy import ndimage

from atlasweave.learning.convolution import convolved, filters_of, turned, weight_gradient
from atlasweave.learning.products import Windows


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def correlated(volume, kernels):
    """`kernels` by slice, row, column, input and output."""
    outputs = [
        sum(
            ndimage.correlate(volume[..., n], kernels[..., n, output], mode="constant")
            for n in range(volume.shape[3])
        )
        for output in range(kernels.shape[4])
    ]
    return np.stack(outputs, axis=3)


@pytest.mark.parametrize(
    ("shape", "slices"),
    [((5, 7, 11, 16), 3), ((1, 1, 1, 32), 3), ((9, 16, 14, 16), 1), ((70, 4, 5, 48), 3)],
)
def test_winograd_matches_scipy_and_its_gradients_are_its_adjoints(shape, slices):
    width = shape[3]
    volume, base, upstream = noise(3, *shape)
    weights, biases = noise(9, slices, width, width, seed=1) / 9, noise(width, seed=2)
    linear = correlated(volume, np.moveaxis(weights, 1, 0).reshape(slices, 3, 3, width, width))
    found = convolved(volume, filters_of(weights), biases, 0.0, base)
    assert np.abs(found - base - np.maximum(linear + biases, 0)).max() < 1e-3
    product = pytest.approx(np.vdot(linear, upstream), rel=1e-3)
    assert np.vdot(weight_gradient(volume, upstream, slices), weights) == product
    back = convolved(upstream, filters_of(turned(weights)), 0 * biases, -np.inf, 0 * base)
    assert np.vdot(back, volume) == product


@pytest.mark.parametrize(
    ("shape", "sides"), [((5, 7, 11, 1), (3, 3, 3)), ((9, 8, 7, 2), (1, 3, 3))]
)
def test_windows_match_scipy(shape, sides):
    volume, weights = noise(*shape), noise(np.prod(sides) * shape[3], 32, seed=1)
    windows = Windows.around(volume, sides)
    result, upstream = windows.times(weights), noise(*shape[:3], 32, seed=2)
    assert np.abs(result - correlated(volume, weights.reshape(*sides, -1, 32))).max() < 1e-4
    product = pytest.approx(np.vdot(result, upstream), rel=1e-3)
    assert np.vdot(windows.gradient(upstream), weights) == product


def test_adding_to_tiles_undoes_tiling():
    volume, sides, same = noise(3, 4, 6, 16), (1, 2, 2), np.eye(64, dtype=np.float32)
    result = np.ones_like(volume)
    Windows.tiling(result, sides).add(Windows.tiling(volume, sides).times(same), same)
    assert np.array_equal(result, volume + 1)
