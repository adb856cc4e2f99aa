"""Spreading corrections, on a noisy ball."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from atlasweave.evaluation.phantom import phantom_cohort
from atlasweave.fusion.propagation.corrections import spread_corrections
from atlasweave.fusion.propagation.regression import Regression, covariance
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import Scan

Z, Y, X = np.ogrid[-20:20, -20:20, -20:20]
BALL = (Z**2 + Y**2 + X**2 < 14**2).astype(np.uint8)
IMAGE = (100 * BALL + np.random.default_rng(0).normal(0, 15, BALL.shape)).astype(np.float32)
SCAN = Scan(IMAGE, Grid.regular(BALL.shape, 1))


def corrected(labels, truth, axis, slices):
    edited = labels.copy()
    np.moveaxis(edited, axis, 0)[slices] = np.moveaxis(truth, axis, 0)[slices]
    return edited


def share_left(labels, edited, truth=BALL):
    return (labels != truth).sum() / (edited != truth).sum()


def test_the_covariance_is_a_sum_of_exponential_kernels():
    random = np.random.default_rng(0)
    a, b, scales = random.normal(size=(7, 3)), random.normal(size=(5, 3)), random.random((2, 3))
    expected = sum(np.exp(-cdist(a * scale, b * scale)) for scale in scales)
    assert np.allclose(covariance(scales, a, b), expected, atol=1e-4)


def test_a_bound_that_holds_anyway_has_no_pull():
    samples, is_lower = np.array([[0.0], [50.0]]), np.array([True, True])
    fit = Regression.fit_bounds(np.ones((1, 1)), samples, np.array([2, -3.0]), is_lower, noise=1e-3)
    assert np.allclose(fit(samples), [2, 0], atol=0.01)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_missing_part_is_restored_from_three_slices(axis):
    model = BALL * (X < 4)
    edited = corrected(model, BALL, axis, [12, 20, 28])
    refined = spread_corrections(SCAN, model, edited).labels
    assert np.array_equal(corrected(refined, BALL, axis, [12, 20, 28]), refined)
    assert share_left(refined, edited) < 0.3


def test_what_a_structure_loses_goes_to_the_label_that_the_edit_gave():
    truth, model = BALL * np.where(X > 0, 700, 3), BALL * np.where(X > 6, 700, 3)
    edited = corrected(model, truth, 0, [15, 25])
    refined = spread_corrections(SCAN, model, edited).labels
    assert np.array_equal(refined > 0, BALL > 0)
    assert share_left(refined, edited, truth) < 0.6


def test_a_stroke_grows_up_to_the_edge():
    model = BALL * (X < 0)
    edited = model.copy()
    edited[20, 10:30, 25:27] = 1
    refined = spread_corrections(SCAN, model, edited).labels
    assert refined[edited > 0].all()
    assert share_left(refined, edited) < 0.6
    assert (refined > BALL).sum() < 20


def test_a_structure_that_the_model_missed_is_drawn_between_its_slices():
    edited = corrected(0 * BALL, BALL, 0, [14, 20, 26])
    assert spread_corrections(SCAN, 0 * BALL, edited).labels[14:27, 15:25, 15:25].all()


def test_known_voxels_stay_and_unmeasured_ones_are_not_labelled():
    model, known = BALL * (X < 4), np.broadcast_to(Z == 1, BALL.shape)
    scan = Scan(np.where(Z == -1, np.float32(np.nan), IMAGE), SCAN.grid)
    refined = spread_corrections(scan, model, corrected(model, BALL, 0, [17, 20]), known).labels
    assert np.array_equal(refined[[19, 21]], model[[19, 21]])
    assert refined[18].sum() > model[18].sum()


@pytest.mark.parametrize("image", [IMAGE, 0 * IMAGE, np.nan * IMAGE])
def test_one_voxel_changes_little_else(image):
    edited = BALL.copy()
    edited[20, 20, 20], edited[0, 0, 0] = 0, 1
    refined = spread_corrections(Scan(image, SCAN.grid), BALL, edited).labels
    assert (refined[20, 20, 20], refined[0, 0, 0]) == (0, 1)
    assert (refined != edited).sum() < 30


@pytest.mark.parametrize("half_width", [1, 2, 4])
def test_a_wide_stroke_spares_the_structures_that_it_crosses(half_width):
    ((scan, truth),) = phantom_cohort(1, size=32)
    x, y, z = np.argwhere(truth.voxels == 8).mean(axis=0).round().astype(int)
    edited = truth.voxels.copy()
    edited[x - 7 : x + 8, y - half_width : y + half_width + 1, z] = 1
    refined = spread_corrections(scan, truth.voxels, edited).labels
    assert np.array_equal(refined[edited > 1], edited[edited > 1])


def test_a_thin_structure_is_not_worn_away_far_from_an_edit():
    vessel = np.broadcast_to((abs(Y + 0.5) < 1) & (abs(X + 0.5) < 1), BALL.shape).astype(np.uint8)
    edited = corrected(vessel, 0 * vessel, 0, [20])
    refined = spread_corrections(Scan(IMAGE * 0 + vessel, SCAN.grid), vessel, edited).labels
    assert np.array_equal(refined[:15], vessel[:15])


def test_an_outline_that_is_too_tight_everywhere_is_widened_far_from_the_edits():
    model = (Z**2 + Y**2 + X**2 < 13**2).astype(np.uint8)
    edited = corrected(model, BALL, 0, [15, 20, 25])
    refined = spread_corrections(SCAN, model, edited).labels
    assert share_left(refined, edited) < 0.5
    assert refined[:12].sum() > model[:12].sum()
