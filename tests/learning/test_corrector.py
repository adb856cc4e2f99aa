import numpy as np
import pytest

from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Grid
from atlasweave.image.offsets import cube_offsets
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.learning.corrector import centred_for_dice, correct, examples_from
from atlasweave.learning.features import BoundaryFeatures, FeatureImages
from atlasweave.learning.perceptron import Examples, Perceptron, train_perceptron


def misplaced_ball(seed):
    """A bright ball, and a probability map of it that is two voxels off."""
    random, grid = np.random.default_rng(seed), Grid.regular((24, 24, 24), 1)
    points = np.moveaxis(np.indices(grid.shape), 0, 3) - 12
    off = random.normal(size=3)
    truth, guess = (
        np.linalg.norm(points - centre, axis=3) < 7 for centre in (0, 2 * off / np.linalg.norm(off))
    )
    scan = Scan((80 + 60 * truth + random.normal(0, 8, grid.shape)).astype(np.uint8), grid)
    prior = SoftLabels(grid, {1: Region(grid.whole, gaussian(guess, 1))})
    return FeatureImages([scan], prior, 1), SoftLabels.of(LabelMap(truth.astype(np.uint16), grid))


def test_gradients_match_finite_differences():
    random = np.random.default_rng(0)
    perceptron = Perceptron(
        tuple(random.normal(0, 0.5, shape).astype("f") for shape in [(4, 5), (5, 3), (3, 1)]),
        tuple(random.normal(0.3, 0.2, (2, size)).astype("f") for size in (5, 3, 1)),
        np.array([[-9] * 4, [9] * 4], "f"),
    )
    batch = Examples(
        random.normal(size=(9, 4)).astype("f"), np.arange(9, dtype="u2") % 2, random.random(9, "f")
    )

    def probabilities(parameters):
        values = batch.features.astype(float)
        for n in range(3):
            values = values @ parameters[n] + parameters[3 + n][batch.structures]
            values = np.maximum(values, 0) if n < 2 else 1 / (1 + np.exp(-values[:, 0]))
        return values

    def loss(parameters):
        p = probabilities(parameters)
        return -np.mean(batch.targets * np.log(p) + (1 - batch.targets) * np.log(1 - p))

    parameters = [array.astype(float) for array in perceptron.weights + perceptron.biases]
    before = loss(parameters)
    assert perceptron.predict(batch.features, 1)[1::2] == pytest.approx(
        probabilities(parameters)[1::2]
    )
    for array, gradient in zip(parameters, perceptron.gradients(batch), strict=True):
        for index in np.ndindex(array.shape):
            array[index] += 1e-6
            assert gradient[index] == pytest.approx((loss(parameters) - before) / 1e-6, abs=1e-4)
            array[index] -= 1e-6


def test_features_hold_the_voxels_neighbours():
    images, _ = misplaced_ball(0)
    band = BoundaryFeatures(images, 1)
    features = band.at(np.s_[:])
    assert np.isfinite(features).all()
    padded = np.pad(images.channels[0].voxels[band.box].astype(float), 1, "edge")
    steps = np.delete(cube_offsets(1), 13, axis=0)
    around = padded[*np.moveaxis(band.voxels[:, None] + 1 + steps, 2, 0)]
    expected = (around - padded[*(band.voxels + 1).T][:, None]) / 32
    assert features[:, 26:52] - features[:, :1] == pytest.approx(expected, abs=1e-4)


def test_the_corrector_learns_to_move_a_boundary_onto_the_edge():
    cases = [misplaced_ball(seed) for seed in range(7)]
    parts = [part for case in cases[1:] for part in examples_from(*case, {1}, count=4000, seed=0)]
    perceptron = Perceptron.from_arrays(
        train_perceptron(Examples.joined(parts), 1, seed=0).arrays()
    )
    images, truth = cases[0]
    assert images.current.dice(truth)[1] < 0.85
    assert correct(images, perceptron, [1]).dice(truth)[1] > 0.97
    assert correct(images, perceptron, []).dice(images.current)[1] == 1


def test_nothing_is_learned_about_a_structure_that_an_atlas_did_not_label():
    assert examples_from(*misplaced_ball(0), {2}, count=100, seed=0) == []


def test_a_feature_that_never_varied_in_training_has_no_say():
    features = np.random.default_rng(0).normal(size=(500, 2)).astype("f") * np.array([1, 0], "f")
    examples = Examples(features, np.ones(500, "u2"), (features[:, 0] > 0).astype("f"))
    perceptron = train_perceptron(examples, 1, seed=0)
    assert np.array_equal(
        perceptron.predict(features + np.array([0, 3], "f"), 1), perceptron.predict(features, 1)
    )


@pytest.mark.parametrize("seed", range(5))
def test_centred_probabilities_choose_the_set_with_the_best_expected_dice(seed):
    chances = np.append(np.random.default_rng(seed).random(9) ** 2, [0, 0.6]).astype(np.float32)
    sets = np.indices([2] * len(chances)).reshape(len(chances), -1).T
    best = sets[(sets @ chances / (sets.sum(axis=1) + chances.sum())).argmax()]
    centred = centred_for_dice(chances)
    assert np.array_equal(centred > 0.5, best)
    assert np.array_equal(np.argsort(centred), np.argsort(chances))


def test_centring_does_not_raise_a_structure_that_is_probably_absent():
    chances = np.array([0.1, 0.45, 0.3], np.float32)
    assert np.array_equal(centred_for_dice(chances), chances)
