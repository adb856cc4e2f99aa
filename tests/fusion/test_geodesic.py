import doctest
from itertools import product

import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

from atlasweave.fusion import geodesic
from atlasweave.fusion.geodesic import euclidean_distance, geodesic_distance
from atlasweave.runtime.errors import InputError


def by_dijkstra(image, seeds, spacing, gamma):
    places = np.argwhere(np.ones(image.shape))
    tails, heads, costs = [], [], []
    for step in set(product((-1, 0, 1), repeat=3)) - {(0, 0, 0)}:
        inside = np.flatnonzero(((places + step >= 0) & (places + step < image.shape)).all(axis=1))
        other = np.ravel_multi_index((places[inside] + step).T, image.shape)
        change = image.flat[inside].astype(float) - image.flat[other]
        tails += [*inside]
        heads += [*other]
        costs += [*np.hypot(np.linalg.norm(spacing * step), gamma * change)]
    graph = csr_array((costs, (tails, heads)), shape=(image.size, image.size))
    return dijkstra(graph, indices=np.flatnonzero(seeds), min_only=True).reshape(image.shape)


def random_case(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers([1, 1, 2], [9, 12, 40])
    seeds = rng.random(shape) < 0.005
    seeds.flat[rng.integers(seeds.size)] = True
    return rng.integers(0, 256, shape, np.uint8), seeds, rng.uniform(0.5, 5, 3)


@pytest.mark.parametrize("seed", range(12))
def test_convergence_equals_dijkstra(seed):
    image, seeds, spacing = random_case(seed)
    gamma = [0, 0.05, 3][seed % 3]
    expected = by_dijkstra(image, seeds, spacing, gamma)
    found = geodesic_distance(image, seeds, spacing_mm=spacing, gamma=gamma)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    capped = geodesic_distance(image, seeds, spacing_mm=spacing, gamma=gamma, reach_mm=20)
    np.testing.assert_allclose(capped, np.minimum(expected, 20), rtol=1e-4)


def test_each_sweep_lowers_a_finite_upper_bound():
    image, seeds, spacing = random_case(0)
    one, two, final = (
        geodesic_distance(image, seeds, spacing_mm=spacing, gamma=1, sweeps=n) for n in (1, 2, None)
    )
    assert one.max() < 1e5
    assert np.all(one >= two) and np.all(two >= final) and np.any(one > final)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("reach_mm", [7.0, np.inf])
def test_euclidean_distance_equals_scipy(seed, reach_mm):
    _, seeds, spacing = random_case(seed)
    expected = np.minimum(distance_transform_edt(~seeds, spacing), reach_mm)
    found = euclidean_distance(seeds, spacing_mm=spacing, reach_mm=reach_mm)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_nothing_is_reached_without_seeds():
    nothing = np.zeros((2, 3, 4))
    assert np.isposinf(geodesic_distance(nothing, nothing, spacing_mm=1, gamma=1)).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"image": np.zeros((2, 2, 3))}, "shape"),
        ({"image": np.full((2, 2, 2), np.nan)}, "NaN"),
        ({"seeds": np.ones((2, 2))}, "3D"),
        ({"spacing_mm": (1, 0, 1)}, "spacing_mm"),
        ({"spacing_mm": (1, 1)}, "spacing_mm"),
        ({"gamma": -1}, "gamma"),
        ({"sweeps": 0}, "sweeps"),
        ({"reach_mm": 0}, "reach_mm"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    good = {"image": np.zeros((2, 2, 2)), "seeds": np.ones((2, 2, 2)), "spacing_mm": 1, "gamma": 1}
    with pytest.raises(InputError, match=cause):
        geodesic_distance(**good | change)


def test_the_documented_example():
    assert doctest.testmod(geodesic) == (0, 2)
