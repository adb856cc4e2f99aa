import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from atlasweave.alignment.affine import (
    Pairs,
    fit_affine,
    fit_robustly,
    likeliest_shifts,
    rotation_about,
)
from atlasweave.image.grid import affine_of, transform_points


def noisy_pairs(seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(100, 40, (50, 3))
    matches = Rotation.random(rng=rng).apply(points) + rng.normal(30, 5, (50, 3))
    return Pairs(points, matches, rng.random(50))


@pytest.mark.parametrize("seed", range(5))
def test_affine_equals_weighted_least_squares(seed):
    pairs = noisy_pairs(seed)
    roots = np.sqrt(pairs.weights)[:, None]
    rows = np.column_stack([pairs.points_mm, np.ones(50)])
    expected = np.linalg.lstsq(roots * rows, roots * pairs.matches_mm)[0].T
    np.testing.assert_allclose(fit_affine(pairs)[:3], expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_rigid_equals_scipy(seed):
    pairs = noisy_pairs(seed)
    a, b = (
        points - np.average(points, 0, pairs.weights)
        for points in (pairs.matches_mm, pairs.points_mm)
    )
    expected = Rotation.align_vectors(a, b, pairs.weights)[0].as_matrix()
    np.testing.assert_allclose(fit_affine(pairs, model="rigid")[:3, :3], expected, atol=1e-6)


def test_similarity_finds_the_scale_and_never_mirrors():
    points = noisy_pairs(0).points_mm
    truth = affine_of(1.3 * rotation_about(1, 70), (4, 5, 6))
    pairs = Pairs(points, transform_points(truth, points), np.ones(50))
    np.testing.assert_allclose(fit_affine(pairs, model="similarity"), truth, atol=1e-4)
    assert np.linalg.det(fit_affine(Pairs(points, -points, np.ones(50)), model="similarity")) > 0


def test_the_prior_settles_what_a_plane_leaves_open():
    points = noisy_pairs(0).points_mm * [0, 1, 1]
    found = fit_affine(Pairs(points, 2 * points, np.ones(50)))
    np.testing.assert_allclose(found, np.diag([1, 2, 2, 1]), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_four_wrong_pairs_in_five_do_no_harm(seed):
    rng = np.random.default_rng(seed)
    truth = affine_of(np.eye(3) + rng.normal(0, 0.08, (3, 3)), rng.normal(0, 200, 3))
    points = rng.uniform(0, 300, (3000, 3))
    matches = transform_points(truth, points) + rng.normal(0, 4, points.shape)
    matches[600:] = rng.permutation(matches[600:])
    pairs = Pairs(points, matches, np.ones(3000))
    found = fit_robustly(
        pairs, *likeliest_shifts(pairs, np.eye(3), 20, 1), [80, 60, 40, 30, 20, 20]
    )
    assert np.abs(transform_points(found, points) - transform_points(truth, points)).mean() < 1


def test_no_pairs_leave_the_start():
    none = Pairs(np.zeros((0, 3)), np.zeros((0, 3)), np.zeros(0))
    assert np.array_equal(
        fit_robustly(none, *likeliest_shifts(none, np.eye(3), 5, 3), [9]), np.eye(4)
    )


def test_rotations_are_right_handed():
    for axis in range(3):
        expected = Rotation.from_rotvec(25 * np.eye(3)[axis], degrees=True).as_matrix()
        np.testing.assert_allclose(rotation_about(axis, 25), expected, atol=1e-12)


def test_each_crowd_of_pairs_gives_a_shift_and_the_largest_comes_first():
    random = np.random.default_rng(0)
    points, shifts = random.uniform(0, 100, (600, 3)), np.array([[0, 70, 0], [-60, 0, 20]])
    matches = points + np.repeat(shifts, [200, 400], axis=0) + random.normal(0, 3, points.shape)
    found = likeliest_shifts(Pairs(points, matches, np.ones(600)), np.eye(3), 5, 2)
    assert np.array(found)[:, :3, 3] == pytest.approx(shifts[::-1], abs=5)
