"""The CT window that `auto` draws boundaries in."""

import numpy as np
import pytest

from atlasweave.image.grid import Grid
from atlasweave.image.intensity import soft_tissue_bytes, to_bytes
from atlasweave.image.volumes import Volume

HU = np.arange(-1500, 1500, dtype=np.float32)
RAMP = Volume(HU[None, None], Grid.regular((1, 1, len(HU)), 1))


def test_soft_tissues_get_half_of_a_wide_window():
    expected = np.interp(HU, [-1150, -150, 250, 1250], [0, 63.75, 191.25, 255])
    assert soft_tissue_bytes(RAMP, (-1150, 1250)).voxels.ravel() == pytest.approx(
        expected, abs=0.51
    )


@pytest.mark.parametrize("window", [(-150, 250), (-300, 400), (-1100, -400), (300, 1400)])
def test_other_windows_stay_linear(window):
    assert np.array_equal(soft_tissue_bytes(RAMP, window).voxels, to_bytes(RAMP, window).voxels)
