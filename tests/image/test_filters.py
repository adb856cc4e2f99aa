import numpy as np
import pytest
from scipy import ndimage

from atlasweave.image.filters import blend_axis, convolve, edge_padded, gaussian

# Rows shorter than the vector lanes, as long, and longer by a part of them.
SHAPES = [(1, 1, 1), (3, 5, 2), (4, 17, 16), (19, 3, 37), (5, 6, 7, 3)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
def test_convolution_agrees_with_scipy(shape, dtype):
    random = np.random.default_rng(0)
    voxels = random.uniform(0, 255, shape).astype(dtype)
    taps, expected = [random.random(size) for size in (3, 9, 5)], voxels.astype(float)
    for axis, axis_taps in enumerate(taps):
        expected = ndimage.correlate1d(expected, axis_taps, axis, mode="nearest")
    assert convolve(voxels, taps) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("axis", range(3))
def test_blending_agrees_with_indexing(shape, axis):
    random = np.random.default_rng(1)
    voxels = random.random(shape, np.float32)
    firsts, weights = random.integers(-3, shape[axis] + 2, 23), random.random((23, 2), np.float32)
    pairs = np.moveaxis(voxels, axis, -1).take(firsts[:, None] + [0, 1], -1, mode="clip")
    expected = np.moveaxis((pairs * weights).sum(axis=-1), -1, axis)
    assert blend_axis(voxels, axis, firsts, weights) == pytest.approx(expected, rel=1e-5)


def test_no_smoothing_still_gives_a_copy():
    voxels = np.ones((2, 2, 2), np.float32)
    assert not np.shares_memory(gaussian(voxels, 0), voxels)


@pytest.mark.parametrize("shape", SHAPES[:4])
def test_padding_agrees_with_numpy(shape):
    voxels = np.random.default_rng(2).integers(0, 256, shape, np.uint8)
    expected = np.pad(voxels, [(2, 2), (0, 0), (3, 3)], "edge")
    assert np.array_equal(edge_padded(voxels, np.array([2, 0, 3])), expected)
