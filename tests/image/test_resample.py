import numpy as np
import pytest
from scipy import ndimage

from atlasweave.image.filters import box_mean, dilate, gaussian
from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.intensity import matched, own_window, to_bytes
from atlasweave.image.resample import Warp, rescale, warp_labels, warp_scan
from atlasweave.image.soft_labels import Region, SoftLabels, label_boxes
from atlasweave.image.volumes import OUTSIDE, LabelMap, Scan


def points_of(grid):
    return grid.to_mm(np.moveaxis(np.indices(grid.shape), 0, 3))


@pytest.mark.parametrize("shape", [(7, 9, 11), (1, 6, 2), (5, 4, 1)])
def test_filters_match_scipy(shape):
    voxels = np.random.default_rng(0).random(shape, np.float32)
    expected = ndimage.gaussian_filter(voxels, (0.8, 0, 2), mode="nearest", radius=(2, 0, 5))
    assert gaussian(voxels, (0.8, 0, 2)) == pytest.approx(expected, abs=1e-5)
    expected = ndimage.uniform_filter(voxels, (3, 5, 1), mode="nearest")
    assert box_mean(voxels, (1, 2, 0)) == pytest.approx(expected, abs=1e-5)
    assert np.array_equal(dilate(voxels > 0.95, 1), ndimage.maximum_filter(voxels > 0.95, 3))


@pytest.mark.parametrize("seed", range(4))
def test_warps_match_scipy(seed):
    random = np.random.default_rng(seed)
    source = Grid.regular((8, 1 + 3 * seed, 10), random.uniform(1, 3, 3))
    target = Grid.regular((6, 7, 9), random.uniform(1, 3, 3), random.normal(0, 2, 3))
    shifts = random.normal(0, 1, (3, 2, 4, 3)).astype(np.float32)
    cells = Grid.regular((3, 2, 4), 5, 1)
    warp = Warp(affine_of(np.eye(3) + random.normal(0, 0.1, (3, 3)), 0.3), shifts, cells)

    def sample(voxels, grid, points, **options):
        return ndimage.map_coordinates(voxels, np.moveaxis(grid.to_index(points), 3, 0), **options)

    linear, points = {"order": 1, "mode": "nearest"}, points_of(target)
    moved = points + np.stack(
        [sample(shifts[..., n], cells, points, **linear) for n in range(3)], 3
    )
    moved = moved @ warp.affine[:3, :3].T + warp.affine[:3, 3]
    assert warp.apply(points) == pytest.approx(moved, abs=1e-4)
    voxels = random.integers(0, 256, source.shape).astype(np.float32)
    expected = sample(voxels, source, moved, **linear)
    assert warp_scan(Scan(voxels, source), target, warp).voxels == pytest.approx(expected, abs=0.01)
    as_bytes = warp_scan(Scan(voxels.astype(np.uint8), source), target, warp).voxels
    assert as_bytes == pytest.approx(expected, abs=0.51)
    labels = voxels.astype(np.uint16)
    expected = sample(labels, source, moved, order=0, mode="grid-constant", cval=OUTSIDE)
    assert np.array_equal(warp_labels(LabelMap(labels, source), target, warp).voxels, expected)


def test_rescaling_interpolates_upwards_and_averages_downwards():
    grid = Grid.regular((6, 8, 40), (3, 2, 1))
    voxels = np.random.default_rng(0).random(grid.shape, np.float32)
    finer = grid.with_spacing(0.7)
    expected = warp_scan(Scan(voxels, grid), finer).voxels
    assert rescale(voxels, grid, finer) == pytest.approx(expected, abs=1e-4)
    stripes = np.broadcast_to(np.arange(40, dtype=np.float32) % 2, grid.shape)
    assert rescale(stripes, grid, grid.with_spacing(4))[..., 1:-1] == pytest.approx(0.5)


def test_soft_labels_round_trip():
    labels = np.random.default_rng(0).integers(0, 4, (5, 6, 7)).astype(np.uint16)
    labels[:2] = 0
    grid = Grid.regular(labels.shape, 2)
    assert list(label_boxes(labels).values()) == ndimage.find_objects(labels)
    soft = SoftLabels.of(LabelMap(labels, grid))
    assert np.array_equal(soft.labels().voxels, labels)
    finer = soft.resampled(grid.with_spacing(2 / 3)).labels().voxels
    assert np.array_equal(finer[1::3, 1::3, 1::3], labels)


def test_dice_and_blend_of_soft_labels():
    grid = Grid.regular((1, 1, 8), 1)
    first, second = (
        SoftLabels(grid, {1: Region(np.s_[0:1, 0:1, start : start + 4], np.ones((1, 1, 4), "f"))})
        for start in (0, 3)
    )
    assert first.dice(second) == {1: 0.25}
    assert first.blended(second).total().ravel().tolist() == [0.5, 0.5, 0.5, 1, 0.5, 0.5, 0.5, 0]


def test_a_scans_own_window_ignores_scale_padding_and_hot_voxels():
    voxels = np.random.default_rng(0).uniform(10, 200, (20, 20, 20)).astype(np.float32)
    spoiled = np.pad(voxels, 10) * 1e4
    spoiled[0, 0, :3] = np.nan, 1e12, 1e12
    clean, other = (
        to_bytes(Scan(values, Grid.regular(values.shape, 1)), own_window(values)).voxels
        for values in (voxels, spoiled)
    )
    assert other[10:-10, 10:-10, 10:-10].astype(int) == pytest.approx(clean, abs=1)
    assert other[0, 0, 0] == 0


def test_matching_undoes_a_change_of_contrast():
    voxels = np.random.default_rng(0).integers(20, 230, (10, 10, 10)).astype(np.uint8)
    grid = Grid.regular(voxels.shape, 1)
    dimmed = Scan((voxels * 0.6 + 30).astype(np.uint8), grid)
    restored = matched(dimmed, Scan(voxels, grid), np.arange(1000)).voxels
    assert np.abs(restored.astype(int) - voxels).mean() < 1.5
