"""The k nearest byte vectors, among all of them: exactly, or to a measured recall."""

from dataclasses import dataclass

import numpy as np

from atlasweave.fusion.inverted_file import UNFILLED, InvertedFile
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.threads import chunks, thread_map

MOST_WEIGHT = 128

_QUERIES_PER_TASK = 4096
_TUNING_QUERIES = 192
_TRAINING_ROWS_PER_CLUSTER = 24
_TRAINING_ROUNDS = 3


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Both of shape (queries, k), nearest first. Spare places hold infinity and -1."""

    distances: np.ndarray
    rows: np.ndarray


def nearest(
    vectors: np.ndarray,
    queries: np.ndarray,
    k: int,
    *,
    weights: np.ndarray | None = None,
    recall: float = 1,
) -> Neighbours:
    """The rows of `vectors` with the least weighted sum of squared differences to each query.

    `weights` are whole numbers up to 128, one for each leading column that counts. With a
    `recall` below 1, the vectors are clustered and a query looks in its nearest clusters only: in
    as many as reach that recall on a sample of the queries.
    """
    vectors, queries = np.ascontiguousarray(vectors), np.ascontiguousarray(queries)
    weights = np.ones(vectors.shape[1], np.int16) if weights is None else weights.astype(np.int16)
    if not len(weights) <= vectors.shape[1] == queries.shape[1]:
        raise ValueError("Vectors, queries and weights differ in width.")
    if weights.max() > MOST_WEIGHT or weights.sum() * 255**2 >= 2**29:
        raise ValueError("Distances with these weights would not fit in 32 bits.")
    # More clusters take longer to fill and to choose from, and less time to search.
    count = int(np.sqrt(8 * len(vectors) * len(queries) / (len(vectors) + len(queries) + 1)))
    count = min(count, len(vectors) // (2 * k), len(queries) // 4)
    index: InvertedFile | _Index
    if recall >= 1 or count < 16 or len(queries) < 3 * _TUNING_QUERIES:
        index = InvertedFile.single(vectors, weights)
    else:
        index = _Index.of(vectors, weights, count).tuned(queries, k, recall)
    found = Neighbours(np.empty((len(queries), k), np.float32), np.empty((len(queries), k), "i4"))

    def search(part: slice) -> None:
        keys = index.search(queries[part], k)
        found.distances[part] = np.where(keys < UNFILLED, keys >> 32, np.inf)
        found.rows[part] = np.where(keys < UNFILLED, _rows(keys), -1)

    thread_map(search, chunks(len(queries), _QUERIES_PER_TASK))
    return found


@dataclass(frozen=True, eq=False)
class _Index:
    clusters: InvertedFile
    centres: InvertedFile
    probes: int = 1

    @classmethod
    def of(cls, vectors: np.ndarray, weights: np.ndarray, count: int) -> _Index:
        """Clusters by a few rounds of k-means on a sample."""
        size = min(count * _TRAINING_ROWS_PER_CLUSTER, len(vectors))
        sample = vectors[np.random.default_rng(0).choice(len(vectors), size, replace=False)]
        centres = sample[:count]
        for _ in range(_TRAINING_ROUNDS):
            centres, sizes = _means(sample, _closest(centres, sample, weights), len(centres))
            centres = centres[sizes > 0]
        owners = _closest(centres, vectors, weights)
        centres, sizes = _means(vectors, owners, len(centres))
        # Duplicates, such as the air in CT, would make one huge cluster.
        most = 8 * len(vectors) // count
        pieces = -(-sizes // most)
        cut = np.full(pieces.sum(), most)
        cut[pieces.cumsum()[sizes > 0] - 1] = (sizes[sizes > 0] - 1) % most + 1
        clusters = InvertedFile.of(vectors, weights, np.argsort(owners, kind="stable"), cut)
        return cls(clusters, InvertedFile.single(np.repeat(centres, pieces, axis=0), weights))

    def tuned(self, queries: np.ndarray, k: int, recall: float) -> _Index:
        """With the fewest probes whose recall on a sample is a standard error above `recall`."""
        sample = queries[np.random.default_rng(0).choice(len(queries), _TUNING_QUERIES, False)]
        farthest = self.clusters.search(sample, k)[:, -1:] >> 32
        probes, total = 2, len(self.clusters.starts) - 1
        while probes < total:
            index = _Index(self.clusters, self.centres, probes)
            found = (index.search(sample, k) >> 32 <= farthest).mean(axis=1)
            if found.mean() - found.std() / np.sqrt(len(sample)) >= recall:
                return index
            probes += 1 + probes // 5
        return _Index(self.clusters, self.centres, total)

    def search(self, queries: np.ndarray, k: int) -> np.ndarray:
        return self.clusters.search(queries, k, _rows(self.centres.search(queries, self.probes)))


def _rows(keys: np.ndarray) -> np.ndarray:
    return keys.astype(np.int32)


def _closest(centres: np.ndarray, vectors: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return nearest(centres, vectors, 1, weights=weights).rows[:, 0].astype(np.uint16)


@kernel
def _means(vectors: np.ndarray, owners: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    sums = np.zeros((count, vectors.shape[1]), np.int64)
    sizes = np.zeros(count, np.int64)
    for n in range(len(vectors)):
        owner = owners[n]
        sizes[owner] += 1
        for column in range(vectors.shape[1]):
            sums[owner, column] += vectors[n, column]
    means = np.zeros(sums.shape, np.uint8)
    for owner in range(count):
        for column in range(vectors.shape[1]):
            means[owner, column] = sums[owner, column] / max(sizes[owner], 1) + 0.5
    return means, sizes
