"""Carrying masks from slice to slice, and what that does for the gaps between drawn ones."""

from itertools import product

import numpy as np
import pytest

from atlasweave.fusion.propagation import carry
from atlasweave.fusion.propagation.gaps import fill_gaps
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import Scan

Z, Y, X = np.ogrid[:17, :24, :40]
VESSEL = (X - 6 - 1.6 * Z) ** 2 + (Y - 12) ** 2 < 3**2
DRAWN = np.broadcast_to(Z % 8 == 0, VESSEL.shape)


def slowly_matched(source, target, values):
    source, target = (np.pad(each, 3, "edge") for each in (source, target))
    window, result = np.outer([1, 2, 1], [1, 2, 1]) / 16, np.zeros(values.shape)
    values, shifts = np.pad(values, 2, "edge"), list(product(range(-2, 3), repeat=2))
    for i, j in np.ndindex(result.shape):
        weights = []
        for di, dj in shifts:
            patches = target[i + 2 :, j + 2 :], source[i + 2 + di :, j + 2 + dj :]
            mismatch = (window * (patches[0][:3, :3] - patches[1][:3, :3]) ** 2).sum()
            nearness = np.exp(-carry._SHIFT_COST * (di**2 + dj**2))
            weights.append(nearness / (mismatch + carry._NOISE) ** 3)
        shifted = [values[i + 2 + di, j + 2 + dj] for di, dj in shifts]
        result[i, j] = np.average(shifted, weights=weights)
    return result


@pytest.mark.parametrize("shape", [(2, 6, 19), (2, 1, 1)])
def test_carrying_equals_its_slow_twin(shape):
    random = np.random.default_rng(0)
    image, mask = random.normal(size=shape).astype(np.float32), random.random(shape) < 0.5
    annotated = np.broadcast_to(np.arange(2)[:, None, None] == 0, shape)
    expected = carry._FADING * slowly_matched(*image, np.where(mask[0], 1, -1))
    assert np.allclose(carry.carried(image, mask, annotated, 0)[1], expected, atol=1e-5)


@pytest.mark.parametrize("axis", range(3))
def test_a_slanting_vessel_is_followed_though_its_drawn_slices_do_not_overlap(axis):
    image = 100 * VESSEL + np.random.default_rng(0).normal(0, 10, VESSEL.shape)
    image, truth, drawn = (np.moveaxis(each, 0, axis) for each in (image, VESSEL, DRAWN))
    scan = Scan(image.astype(np.float32), Grid.regular(truth.shape, 1))
    assert (fill_gaps(scan, truth & drawn, drawn) != truth).sum() < 0.1 * truth.sum()


@pytest.mark.parametrize("value", [0, np.nan])
def test_an_outline_that_the_image_does_not_show_is_filled_by_its_shape(value):
    rod = np.broadcast_to((X - 20) ** 2 + (Y - 12) ** 2 < 7**2, VESSEL.shape)
    scan = Scan(np.full(rod.shape, value, np.float32), Grid.regular(rod.shape, 1))
    assert (fill_gaps(scan, rod & DRAWN, DRAWN) != rod).sum() < 0.25 * rod.sum()
