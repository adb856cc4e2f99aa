import numba
import numpy as np
import pytest

from atlasweave.fusion import inverted_file
from atlasweave.fusion.nearest import nearest
from atlasweave.runtime.threads import use_threads


def all_distances(vectors, queries, weights):
    vectors, queries = vectors.astype(float), queries.astype(float)
    norms = (queries**2 @ weights)[:, None] + vectors**2 @ weights
    return norms - 2 * (queries * weights) @ vectors.T


def clustered(count, seed):
    mixing = np.random.default_rng(0).normal(size=(8, 31))
    values = np.random.default_rng(seed).normal(size=(count, 8)) @ mixing
    return (128 + 12 * values).clip(0, 255).astype(np.uint8)


def assert_exact(seed):
    rng = np.random.default_rng(seed)
    count, asked, width, k = rng.integers(1, [1500, 30, 60, 50])
    vectors, queries = (rng.integers(0, 256, (n, width), np.uint8) for n in (count, asked))
    weights = rng.integers(0, 129, width)
    found = nearest(vectors, queries, k, weights=weights)
    expected = all_distances(vectors, queries, weights)
    rows = np.argsort(expected, kind="stable")[:, :k]
    np.testing.assert_array_equal(found.rows[:, :count], rows)
    np.testing.assert_allclose(found.distances[:, :count], np.sort(expected)[:, :k], rtol=1e-6)


@pytest.mark.parametrize("seed", range(10))
def test_exact_search_equals_brute_force(seed):
    assert_exact(seed)


def test_the_code_for_other_processors_is_exact_too(monkeypatch):
    monkeypatch.setattr(inverted_file, "_has_avx2", lambda context: False)
    monkeypatch.setattr(inverted_file, "_scan", numba.njit(inverted_file._scan.py_func))
    assert_exact(0)


def test_the_largest_distances_do_not_overflow():
    ends = np.repeat(np.array([[0], [255]], np.uint8), 64, axis=1)
    found = nearest(ends, ends, 3, weights=np.full(64, 128))
    np.testing.assert_array_equal(found.distances, [[0, 64 * 128 * 255**2, np.inf]] * 2)
    assert found.rows.tolist() == [[0, 1, -1], [1, 0, -1]]
    with pytest.raises(ValueError, match="32 bits"):
        nearest(ends, ends, 1, weights=np.full(64, 129))


@pytest.mark.parametrize("recall", [0.7, 0.92])
@pytest.mark.parametrize("duplicates", [0, 12_000])
def test_fast_search_reaches_its_recall_on_any_thread_count(recall, duplicates):
    vectors, queries = clustered(20_000, 1), clustered(5000, 2)
    vectors[:duplicates] = queries[: duplicates // 6] = 0
    with use_threads(1):
        fast = nearest(vectors, queries, 20, recall=recall)
    with use_threads(3):
        np.testing.assert_array_equal(nearest(vectors, queries, 20, recall=recall).rows, fast.rows)
    farthest = nearest(vectors, queries, 20).distances[:, -1:]
    assert recall - 0.02 <= np.mean(fast.distances <= farthest) < 1
    true = ((vectors[fast.rows].astype(int) - queries[:, None]) ** 2).sum(axis=2)
    np.testing.assert_array_equal(fast.distances, true)
    assert np.all(np.diff(np.sort(fast.rows)) > 0)


def test_identical_vectors_and_no_vectors():
    air = np.zeros((5000, 9), np.uint8)
    assert not nearest(air, air, 10, recall=0.9).distances.any()
    assert np.all(nearest(air[:0], air[:2], 3).rows == -1)
