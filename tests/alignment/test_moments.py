import numpy as np
import pytest

from atlasweave.alignment.affine import rotation_about
from atlasweave.alignment.moments import Moments, common_frame, fit_moments, stack_regularisation
from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.volumes import LabelMap


def moments(seed=0, count=5):
    rng = np.random.default_rng(seed)
    roots = rng.normal(0, 5, (count, 3, 3))
    centres = rng.normal(0, 40, (count, 3))
    return Moments(rng.uniform(5, 50, count), centres, roots @ roots.mT + 9 * np.eye(3))


def test_moments_of_a_box_are_a_solid_box_s():
    voxels = np.zeros((6, 10, 10), np.uint16)
    voxels[1:2, 2:8, 3:7] = 2
    found = Moments.of(LabelMap(voxels, Grid.regular(voxels.shape, (5, 1, 2), 10)), 3)
    np.testing.assert_allclose(found.volumes_ml, [0, 0.24, 0])
    np.testing.assert_allclose(found.centres_mm[1], [15, 14.5, 19])
    np.testing.assert_allclose(found.covariances_mm2[1], np.diag([25, 36, 64]) / 12, atol=1e-9)


@pytest.mark.parametrize("degrees", [0, 40, 100])
def test_a_known_affine_is_recovered(degrees):
    truth = affine_of(rotation_about(0, degrees) * [1.1, 0.9, 1.2], (30, -200, 7))
    found = fit_moments(moments(), moments().moved(truth), regularisation=0.01)
    np.testing.assert_allclose(found, truth, atol=0.05)


def test_a_lone_structure_gives_its_shift_and_stretch():
    single = Moments(np.ones(1), np.zeros((1, 3)), np.diag([25.0, 100, 400])[None])
    truth = affine_of(np.diag([1.2, 0.8, 1]), (5, 6, 7))
    np.testing.assert_allclose(
        fit_moments(single, single.moved(truth), regularisation=0.01), truth, atol=0.01
    )


def test_absent_structures_do_not_count():
    other = moments()
    other.volumes_ml[0], other.centres_mm[0] = 0, 999
    np.testing.assert_allclose(fit_moments(moments(), other), np.eye(4), atol=1e-6)
    other.volumes_ml[:] = 0
    assert np.array_equal(fit_moments(moments(), other), np.eye(4))


def test_the_common_frame_undoes_each_pose():
    poses = [affine_of(rotation_about(0, d), (d, 0, 9)) for d in (80, 0, 10, -10, 5)]
    frames = common_frame([moments().moved(pose) for pose in poses], regularisation=0.01)
    rests = np.linalg.inv(poses) @ frames
    np.testing.assert_allclose(rests, rests[[0] * 5], atol=0.02)
    np.testing.assert_allclose(frames[4][:3, :3], np.eye(3), atol=0.02)


def test_only_a_thin_stack_is_regularised_more():
    assert np.all(stack_regularisation(Grid.regular((40, 50, 50), 1), 2) == 2)
    thin = stack_regularisation(Grid.regular((8, 200, 200), (10, 2, 2)), 2)
    assert thin[0].min() == thin[:, 0].min() > 10 and np.all(thin[1:, 1:] == 2)
