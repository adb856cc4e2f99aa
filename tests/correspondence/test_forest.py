import doctest
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage
from scipy.stats import entropy

from atlasweave.correspondence import forest as module
from atlasweave.correspondence.features import NO_BOX, POINT
from atlasweave.correspondence.forest import ForestSettings, train_forest
from atlasweave.correspondence.matches import Matches
from atlasweave.correspondence.supervoxels import slic
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import use_threads

SETTINGS = ForestSettings(trees=3, examples=3000, reach_mm=12, boxes_mm=(3, (1, 5, 3)))
TEXTURE = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(14, 16, 18)), 1.5)
IMAGE = np.interp(TEXTURE, (TEXTURE.min(), TEXTURE.max()), (0, 255)).astype(np.uint8)
POINTS = np.indices(IMAGE.shape).reshape(3, -1).T


@pytest.fixture(scope="module")
def classes():
    return slic(IMAGE, size_mm=5)


@pytest.fixture(scope="module")
def forest(classes):
    return train_forest(IMAGE, classes, SETTINGS)


def slow_responses(feature, points):
    def box(index, *offset):
        if index == NO_BOX:
            return 0
        side = (1, *SETTINGS.boxes_mm)[int(index) - POINT]
        means = np.round(ndimage.uniform_filter(IMAGE.astype(float), side, mode="nearest"))
        at = np.clip(points + np.rint(offset).astype(int), 0, np.array(IMAGE.shape) - 1)
        return means[tuple(at.T)]

    return box(*feature[0]) - box(*feature[1])


def slow_leaf(forest, node, point):
    feature, threshold, left = forest.nodes[node]
    if left == node:
        return node
    right = slow_responses(forest.features[feature], point) >= threshold
    return slow_leaf(forest, left + right, point)


def test_documented_example():
    assert doctest.testmod(module) == (0, 5)


def test_all_four_feature_types_are_drawn(forest):
    kinds = {
        (first[0] == POINT, first[1:].any(), second[0] == NO_BOX)
        for first, second in forest.features
    }
    assert kinds >= {(0, 0, 1), (1, 0, 0), (0, 0, 0), (0, 1, 0)}


def test_descent_equals_a_slow_twin(forest):
    points = POINTS[::201]
    expected = [[slow_leaf(forest, root, point) for point in points] for root in forest.roots]
    assert forest.leaves(SETTINGS.box_means(IMAGE), points).tolist() == expected


@pytest.mark.parametrize("regression", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_root_takes_the_best_evenly_spaced_threshold(classes, regression, seed):
    settings = replace(SETTINGS, trees=1, depth=1, examples=None, scored=None, features=5)
    settings = replace(settings, candidates=100, leaf_size=1)
    stump = train_forest(IMAGE, None if regression else classes, settings, seed=seed)

    def impurity(side):
        if regression:
            return side.sum() * POINTS[side].var(axis=0).sum()
        return side.sum() * entropy(np.bincount(classes.ravel()[side]))

    def cost(left):
        return impurity(left) + impurity(~left) if 0 < left.sum() < len(left) else np.inf

    responses = [slow_responses(feature, POINTS) for feature in stump.features]
    best = min(
        cost(response < threshold)
        for response in responses
        for threshold in np.linspace(response.min(), response.max() + 1, 17)[1:-1]
    )
    feature, threshold, _ = stump.nodes[0]
    assert cost(responses[feature] < threshold) == pytest.approx(best)


def test_leaves_hold_the_histogram_of_their_voxels(classes):
    settings = replace(SETTINGS, trees=1, examples=None, scored=None, leaf_size=6)
    tree = train_forest(IMAGE, classes, settings)
    (leaves,) = tree.leaves(settings.box_means(IMAGE), POINTS)
    for leaf in np.unique(leaves):
        labels, counts = np.unique(classes.ravel()[leaves == leaf], return_counts=True)
        entries = slice(tree.starts[leaf], tree.starts[leaf + 1])
        assert counts.sum() >= 6
        assert np.array_equal(tree.classes[entries], labels)
        np.testing.assert_allclose(tree.values[entries], counts / counts.sum(), rtol=1e-6)


def test_votes_are_mean_posteriors(forest, classes):
    image, groups = SETTINGS.box_means(IMAGE), POINTS[:600].reshape(-1, 6, 3)
    winners, shares = forest.vote(image, groups, keep=3)
    for group, group_winners, group_shares in zip(groups, winners, shares, strict=True):
        total = np.zeros(classes.max() + 1)
        for leaf in forest.leaves(image, group).ravel():
            entries = slice(forest.starts[leaf], forest.starts[leaf + 1])
            total[forest.classes[entries]] += forest.values[entries] / 18
        np.testing.assert_allclose(group_shares, np.sort(total)[::-1][:3], atol=1e-6)
        voted = group_shares > 0
        np.testing.assert_allclose(group_shares[voted], total[group_winners[voted]], atol=1e-6)


def test_a_pose_undoes_a_turn(classes):
    settings = replace(SETTINGS, boxes_mm=(3,))
    forest = train_forest(IMAGE, classes, settings)
    turned = settings.box_means(np.ascontiguousarray(IMAGE.transpose(1, 2, 0)))
    found = forest.leaves(turned, POINTS[:, [1, 2, 0]], pose=np.eye(3)[[1, 2, 0]])
    assert np.array_equal(found, forest.leaves(settings.box_means(IMAGE), POINTS))


def test_regression_gives_millimetres():
    spacing_mm = 2, 1, 1
    forest = train_forest(IMAGE, None, SETTINGS, spacing_mm=spacing_mm)
    found = forest.regress(SETTINGS.box_means(IMAGE, spacing_mm), POINTS)
    assert np.linalg.norm(found - POINTS * spacing_mm, axis=1).mean() < 2


def test_only_the_seed_changes_a_forest(classes):
    def nodes(threads, seed):
        with use_threads(threads):
            return train_forest(IMAGE, classes, replace(SETTINGS, distortion=0.2), seed=seed).nodes

    assert np.array_equal(nodes(1, 0), nodes(3, 0))
    assert not np.array_equal(nodes(1, 0), nodes(1, 1))


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 3), (6, 6, 6)])
def test_a_flat_image_gives_single_leaves(shape):
    flat = np.zeros(shape, np.uint8)
    assert len(train_forest(flat, None, SETTINGS).nodes) == SETTINGS.trees


def test_mutual_matches():
    forth = Matches(np.array([[1, 0], [0, 1]]), np.array([[0.6, 0.4], [1, 0]]))
    back = Matches(np.array([[5, 3], [3, 5]]), np.array([[1, 0], [0.5, 0.5]]))
    assert forth.mutual(back, np.array([3, 5])).tolist() == [[True, False], [True, False]]


def test_bad_input_is_refused(forest, classes):
    image = SETTINGS.box_means(IMAGE)
    for call in (
        lambda: train_forest(IMAGE.astype(float), classes, SETTINGS),
        lambda: train_forest(IMAGE, classes[1:], SETTINGS),
        lambda: train_forest(IMAGE, -classes, SETTINGS),
        lambda: train_forest(IMAGE, classes, SETTINGS, importance=np.zeros(IMAGE.shape)),
        lambda: replace(SETTINGS, trees=0),
        lambda: forest.leaves(image, np.array([[0, 16, 0]])),
        lambda: forest.leaves(image, np.array([[-1, 0, 0]])),
        lambda: forest.vote(image, POINTS),
        lambda: forest.vote(image, POINTS[:, None], keep=0),
        lambda: forest.regress(image, POINTS),
        lambda: train_forest(IMAGE, None, SETTINGS).vote(image, POINTS[:, None]),
        lambda: forest.leaves(replace(SETTINGS, boxes_mm=(3,)).box_means(IMAGE), POINTS),
    ):
        with pytest.raises(InputError):
            call()


def test_the_manual_s_example():
    page = (Path(__file__).parents[2] / "docs/forests.md").read_text(encoding="utf-8")
    names = {}
    exec(page.split("```python")[-1].split("```")[0], names)
    assert names["shares"].shape == (1, 3)
