import numpy as np
import pytest
from scipy import ndimage

from atlasweave.alignment.affine import rotation_about
from atlasweave.alignment.fields import inverse, inverse_points, jacobian, unfolded
from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.resample import Warp

GRID = Grid.regular((12, 14, 10), (3, 2, 4), -5)
AFFINE = affine_of(1.1 * rotation_about(1, 30), 7)


def random_warp(seed, most_mm):
    shifts = np.random.default_rng(seed).normal(size=(*GRID.shape, 3))
    shifts = ndimage.gaussian_filter(shifts, (1.5, 1.5, 1.5, 0))
    return Warp(AFFINE, (shifts * most_mm / np.abs(shifts).max()).astype(np.float32), GRID)


def random_points(seed):
    return GRID.to_mm(np.random.default_rng(seed).uniform(-2, np.add(GRID.shape, 1), (4000, 3)))


def local_determinants(warp, points):
    columns = [warp.apply(points + step) - warp.apply(points - step) for step in 0.01 * np.eye(3)]
    return np.linalg.det(np.stack(columns, axis=-1) / 0.02)


def test_the_jacobian_equals_central_differences():
    warp = random_warp(0, 3)
    slopes = np.stack(np.gradient(warp.shifts_mm, *GRID.spacing_mm, axis=(0, 1, 2)), axis=-1)
    expected = 1.1**3 * np.linalg.det(np.eye(3) + slopes)
    inner = (slice(1, -1),) * 3
    np.testing.assert_allclose(jacobian(warp)[inner], expected[inner], atol=1e-4)


@pytest.mark.parametrize(("seed", "most_mm"), [(0, 10), (1, 15), (2, 30), (3, 100)])
def test_folds_go_and_the_warp_can_then_be_inverted(seed, most_mm):
    folded, points = random_warp(seed, most_mm), random_points(seed)
    warp = unfolded(folded)
    assert local_determinants(folded, points).min() < 0 < local_determinants(warp, points).min()
    misses = np.linalg.norm(warp.apply(inverse_points(warp, points)) - points, axis=1)
    assert misses.max() < 0.01


def test_a_warp_without_folds_is_left_alone():
    warp = random_warp(0, 2)
    assert np.array_equal(unfolded(warp).shifts_mm, warp.shifts_mm)


def test_the_inverse_undoes_the_warp_between_its_nodes_too():
    warp, points = random_warp(1, 3), random_points(1)
    backwards = inverse(warp, Grid.regular((50, 50, 50), 2, -45 + warp.apply(GRID.centre_mm)))
    assert np.linalg.norm(backwards.apply(warp.apply(points)) - points, axis=1).mean() < 0.1


def test_composing_equals_applying_in_turn():
    warp, first = random_warp(2, 3), random_warp(3, 3).shifts_mm
    nodes = GRID.to_mm(np.moveaxis(np.indices(GRID.shape), 0, 3))
    np.testing.assert_allclose(
        warp.after(first, GRID).apply(nodes), warp.apply(nodes + first), atol=1e-4
    )
