from dataclasses import astuple

import numpy as np
import pytest
import SimpleITK as sitk
from scipy.ndimage import binary_erosion, gaussian_filter
from scipy.spatial.distance import cdist

from atlasweave.evaluation.scores import Score, score_labels
from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.volumes import LabelMap


def slow_score(label, predicted, truth, grid):
    masks = predicted == label, truth == label
    first, second = (grid.to_mm(np.argwhere(m & ~binary_erosion(m))) for m in masks)
    distances = cdist(first, second)
    there, back = distances.min(axis=1), distances.min(axis=0)
    return (
        label,
        2 * (masks[0] & masks[1]).sum() / (masks[0].sum() + masks[1].sum()),
        max(np.percentile(there, 95), np.percentile(back, 95)),
        (there.sum() + back.sum()) / (len(there) + len(back)),
        *(m.sum() * abs(np.linalg.det(grid.affine)) / 1000 for m in masks),
    )


def blobs(random, ids, shape=(13, 11, 9)):
    fields = gaussian_filter(random.normal(size=(len(ids), *shape)), (0, 1.5, 1.5, 1.5))
    return np.array(ids)[fields.argmax(axis=0)]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("ids", [(0, 1, 2), (0, 17, 614454277), (0, -3, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_brute_force_on_a_sheared_grid(seed, ids, order):
    random = np.random.default_rng(seed)
    predicted, truth = (np.asarray(blobs(random, ids), order=order) for _ in range(2))
    linear = np.diag([0.7, -1.3, 4]) + random.normal(0, 0.2, (3, 3))
    grid = Grid(truth.shape, affine_of(linear, [9, -300, 20]))
    scores = score_labels(LabelMap(predicted, grid), LabelMap(truth, grid))
    expected = [slow_score(label, predicted, truth, grid) for label in sorted(ids[1:])]
    assert np.allclose([astuple(score) for score in scores], expected)


def test_dice_equals_simpleitk():
    random = np.random.default_rng(0)
    maps = [blobs(random, (0, 1, 2)).astype(np.uint8) for _ in range(2)]
    peer = sitk.LabelOverlapMeasuresImageFilter()
    peer.Execute(*map(sitk.GetImageFromArray, maps))
    scores = score_labels(*(LabelMap(each, Grid.regular(each.shape, 1)) for each in maps))
    assert [s.dice for s in scores] == pytest.approx([peer.GetDiceCoefficient(n) for n in (1, 2)])


def test_empty_identical_and_single_voxel_structures():
    grid = Grid.regular((1, 2, 9), (10, 10, 10))
    predicted = np.array([[[1, 0, 3, 3, 0, 5, 0, 0, 0]] * 2], np.uint16)
    truth = np.array([[[0, 2, 3, 3, 0, 0, 0, 0, 5]] * 2], np.uint16)
    scores = score_labels(LabelMap(predicted, grid), LabelMap(truth, grid))
    expected = [
        Score(1, 0, None, None, 2, 0),
        Score(2, 0, None, None, 0, 2),
        Score(3, 1, 0, 0, 4, 4),
        Score(5, 0, 30, 30, 2, 2),
    ]
    assert [astuple(s) for s in scores] == [pytest.approx(astuple(s)) for s in expected]
    assert score_labels(*[LabelMap(truth * 0, grid)] * 2) == ()
