from itertools import permutations, product

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from atlasweave.image.grid import Grid, affine_of, bounding_box, overlap, transform_points
from atlasweave.image.orientation import Orientation


def reordered(voxels, grid, order, flips):
    change = np.eye(4)[:, [*order, 3]]
    for axis in np.flatnonzero(flips):
        change[:, 3] += change[:, axis] * (voxels.shape[order[axis]] - 1)
        change[:, axis] *= -1
    turned = np.flip(voxels.transpose(order), tuple(np.flatnonzero(flips)))
    return turned, Grid(turned.shape, grid.affine @ change)


@pytest.mark.parametrize("shear", [0, 0.3])
def test_all_48_axis_orders_give_one_canonical_volume(shear):
    voxels = np.arange(4 * 5 * 6).reshape(4, 5, 6)
    tilt = Rotation.from_euler("xyz", [10, -15, 20], degrees=True).as_matrix()
    steps = np.array([[0.7, 0, 0], [0, 1.3, shear], [0, 0, 2.5]])
    grid = Grid(voxels.shape, affine_of(tilt @ steps, [300, -20, 5]))
    first = Orientation.of(grid)
    assert first.grid.is_regular == (shear == 0)
    for order, flips in product(permutations(range(3)), product([0, 1], repeat=3)):
        stored, stored_grid = reordered(voxels, grid, order, flips)
        orientation = Orientation.of(stored_grid)
        assert np.array_equal(orientation.turn(stored), voxels.T)
        assert np.array_equal(orientation.grid.affine, first.grid.affine)
        assert np.array_equal(orientation.turn_back(orientation.turn(stored)), stored)
        world = stored_grid.to_mm(np.argwhere(stored == 77)[0])
        there = orientation.grid.to_mm(np.argwhere(voxels.T == 77)[0])
        assert transform_points(orientation.from_world, world) == pytest.approx(there, abs=1e-3)


def test_coarsening_keeps_thick_slices_and_the_centre():
    grid = Grid.regular((9, 200, 100), (10, 0.5, 1.9), (5, 6, 7))
    coarse = grid.coarsened(2)
    assert coarse.shape == (9, 50, 100)
    assert coarse.centre_mm == pytest.approx(grid.centre_mm)


def test_boxes():
    mask = np.zeros((5, 6, 7), bool)
    assert bounding_box(mask) is None
    mask[1, 2, 3] = mask[3, 2, 5] = True
    box = bounding_box(mask)
    assert box == np.s_[1:4, 2:3, 3:6]
    assert overlap(box, np.s_[2:9, 0:9, 0:4]) == (np.s_[1:3, 0:1, 0:1], np.s_[0:2, 2:3, 3:4])
    grid = Grid.regular(mask.shape, 2)
    assert grid.box_around(grid.crop(box).corners_mm) == box
    assert grid.box_around([[99, 0, 0], [120, 5, 5]]) is None
