import doctest

import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage
from scipy.ndimage import find_objects, label

from atlasweave.correspondence import supervoxels
from atlasweave.correspondence.supervoxels import Supervoxels, slic
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import ByteImage
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import use_threads


def blobs(shape, seed=0, noise=0.05):
    rng = np.random.default_rng(seed)
    regions = ndimage.gaussian_filter(rng.normal(size=shape), 3) > 0
    return regions + rng.normal(0, noise, shape), regions


def purity(indices, regions):
    _, dense = np.unique(indices, return_inverse=True)
    supervoxels = Supervoxels(dense.astype(np.int32), Grid.regular(indices.shape, 1))
    return (supervoxels.majority(regions.astype(np.uint8))[supervoxels.indices] == regions).mean()


def test_documented_example():
    assert doctest.testmod(supervoxels) == (0, 1)


@pytest.mark.parametrize("seed", range(12))
def test_indices_have_no_gaps_and_each_is_one_piece(seed):
    rng = np.random.default_rng(seed)
    voxels, _ = blobs(rng.integers(1, 30, 3), seed, noise=0.5)
    indices = slic(voxels, size_mm=rng.uniform(0.5, 14), spacing_mm=rng.uniform(0.5, 3, 3))
    assert np.array_equal(np.unique(indices), np.arange(indices.max() + 1))
    for index, box in enumerate(find_objects(indices + 1)):
        assert label(indices[box] == index)[1] == 1


def test_follows_boundaries_as_well_as_itk():
    voxels, regions = blobs((36, 36, 36))
    ours = slic(voxels, size_mm=6)
    theirs = sitk.GetArrayFromImage(sitk.SLIC(sitk.GetImageFromArray(voxels), [6] * 3, 0.2))
    theirs = theirs.astype(int)
    assert abs(ours.max() - 216) < 50
    assert purity(ours, regions) > max(purity(theirs, regions) - 0.01, 0.95)


def test_one_round_equals_the_nearest_centre_by_brute_force():
    rng = np.random.default_rng(0)
    values = rng.random((9, 10, 11), np.float32)
    centres = rng.random((20, 4)) * [8, 9, 10, 1]
    step, scale = np.array([4.0, 5, 6]), np.array([0.3, 0.2, 0.1])
    labels = np.zeros(values.shape, np.int32)
    sums = supervoxels._assign(values, centres, step, scale, np.arange(9), 1, labels)
    voxels = np.column_stack([np.indices(values.shape).reshape(3, -1).T, values.ravel()])
    gaps = voxels[:, None] - centres
    distances = np.square(gaps * [*scale, 1]).sum(axis=2)
    distances[(np.abs(gaps[..., :3]) > step).any(axis=2)] = np.inf
    assert np.array_equal(labels.ravel(), distances.argmin(axis=1))
    expected = [np.bincount(labels.ravel(), column, 20) for column in (*voxels.T, None)]
    np.testing.assert_allclose(sums.T, expected, rtol=1e-5)


def test_supervoxels_are_cubes_in_millimetres():
    indices = slic(np.zeros((8, 40, 20)), size_mm=10, spacing_mm=(5, 1, 2))
    assert {indices[box].shape for box in ndimage.find_objects(indices + 1)} == {(2, 10, 5)}


def test_neither_threads_nor_intensity_scale_matter():
    voxels, _ = blobs((40, 20, 20))
    with use_threads(1):
        alone = slic(voxels, size_mm=6)
    with use_threads(3):
        assert np.array_equal(slic(1024 * voxels, size_mm=6), alone)


def test_centres_samples_and_majorities():
    voxels, _ = blobs((12, 14, 16))
    supervoxels = Supervoxels.of(ByteImage(voxels, Grid.regular(voxels.shape, (2, 1, 1), 5)), 6)
    numbers = np.arange(len(supervoxels.sizes))
    centres = ndimage.center_of_mass(np.ones(voxels.shape), supervoxels.indices, numbers)
    np.testing.assert_allclose(supervoxels.centres_mm, supervoxels.grid.to_mm(centres))
    assert np.all(supervoxels.indices[tuple(supervoxels.sample(5).T)] == numbers)
    labels = np.random.default_rng(0).integers(0, 3, voxels.shape, np.uint16)
    expected = [np.bincount(labels[supervoxels.indices == n]).argmax() for n in numbers]
    assert supervoxels.majority(labels).tolist() == expected


@pytest.mark.parametrize(
    ("voxels", "size_mm"),
    [(np.zeros((4, 4)), 2), (np.full((4, 4, 4), np.nan), 2), (np.zeros((4, 4, 4)), 0)],
)
def test_bad_input_is_refused(voxels, size_mm):
    with pytest.raises(InputError, match="SLIC"):
        slic(voxels, size_mm=size_mm)
