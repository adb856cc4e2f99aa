import numpy as np
import pytest
from scipy import ndimage

from atlasweave.image.bias import without_bias
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import Scan


def tissues(shape, spacing_mm):
    random = np.random.default_rng(0)
    blobs = ndimage.gaussian_filter(random.normal(size=shape), 4 / np.array(spacing_mm)) > 0
    voxels = np.where(blobs, 300, 100) * random.normal(1, 0.03, shape)
    return Scan(voxels.astype(np.float32), Grid.regular(shape, spacing_mm))


@pytest.mark.parametrize(
    ("shape", "spacing_mm"), [((50, 60, 40), (1, 1, 1)), ((6, 90, 80), (8, 1, 1))]
)
def test_a_strong_field_goes_and_holes_stay(shape, spacing_mm):
    scan = tissues(shape, spacing_mm)
    i, j, k = np.ix_(*(np.linspace(-1, 1, size) for size in shape))
    shaded = (scan.voxels * np.exp(0.9 * j + 0.5 * i * k - 0.4 * k**2)).astype(np.float32)
    shaded[:, :5], shaded[:, -5:] = 0, np.nan
    even = without_bias(Scan(shaded, scan.grid)).voxels
    assert np.log((even / scan.voxels)[:, 5:-5]).std() < 0.06
    assert not even[:, :5].any()
    assert np.isnan(even[:, -5:]).all()


@pytest.mark.parametrize("shape", [(50, 60, 40), (2, 3, 2), (1, 1, 1)])
def test_a_scan_without_shading_is_left_alone(shape):
    scan = tissues(shape, (1, 1, 1))
    assert without_bias(scan) is scan
