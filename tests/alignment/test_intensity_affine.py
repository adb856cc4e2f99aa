import numpy as np
import pytest
from scipy import ndimage

from atlasweave.alignment.affine import rotation_about
from atlasweave.alignment.intensity_affine import nearest_by_ssd, register_affine
from atlasweave.image.grid import Grid, affine_of, transform_points
from atlasweave.image.resample import Warp, warp_scan
from atlasweave.image.volumes import Scan


def texture(seed=0):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 40, 40)), 3)
    voxels = np.interp(values, (values.min(), values.max()), (0, 255)).astype(np.uint8)
    return Scan(voxels, Grid.regular(voxels.shape, 2))


@pytest.mark.parametrize("degrees", [8, 95])
def test_a_known_motion_is_recovered_at_another_contrast(degrees):
    moving, grid = texture(), Grid.regular((20, 28, 28), 2, 300)
    linear = 1.05 * rotation_about(0, degrees)
    truth = affine_of(linear, moving.grid.centre_mm + 6 - linear @ grid.centre_mm)
    fixed = Scan(warp_scan(moving, grid, Warp(truth)).voxels // 2 + 40, grid)
    found = register_affine(fixed, moving, [rotation_about(0, 90), rotation_about(0, -90)])
    misses = transform_points(found, grid.corners_mm) - transform_points(truth, grid.corners_mm)
    assert np.linalg.norm(misses, axis=1).max() < 2


def test_nearest_by_ssd_looks_through_the_affines():
    target = texture()
    shifted = Scan(target.voxels, Grid.regular(target.grid.shape, 2, 30))
    dimmer = Scan(target.voxels // 10 * 9, target.grid)
    affines = np.eye(4), np.eye(4), affine_of(np.eye(3), 30)
    assert nearest_by_ssd(target, [texture(1), dimmer, shifted], affines, 2) == [2, 1]
