"""Patch fusion with no search window: each label's k nearest patches from all atlases vote."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasweave.fusion.nearest import MOST_WEIGHT, nearest
from atlasweave.fusion.votes import NO_VOTE, Votes, weighted_votes
from atlasweave.image.filters import dilate
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.runtime.threads import chunks, thread_map


@dataclass(frozen=True, eq=False)
class PatchSamples:
    """Voxels of one scan, each with a row of patch bytes and a row of spatial context bytes."""

    patches: np.ndarray
    context: np.ndarray
    present: np.ndarray
    """The context columns that this scan has."""
    context_mm: float
    """The length of one step of a context byte."""

    def vectors(
        self, rows: np.ndarray, columns: Sequence[int], alpha: float
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Vectors, weights and a factor whose distance is equation 3's |P|^2 + alpha |S|^2."""
        wanted = alpha * self.context_mm**2
        weight = min(max(int(np.ceil(wanted)), 1), MOST_WEIGHT)
        patches, context = self.patches[rows], self.context.take(rows, axis=0)[:, columns]
        # Weights are whole and bounded, so the bytes of one part shrink to make up the rest.
        if wanted > weight:
            patches = _shrunk(patches, weight / wanted)
        else:
            context = _shrunk(context, wanted / weight)
        weights = np.repeat([1, weight], [patches.shape[1], len(columns)])
        return np.hstack([patches, context]), weights, max(wanted / weight, 1)


@dataclass(frozen=True, eq=False)
class LabelledPatches:
    """An atlas's samples, with their labels."""

    samples: PatchSamples
    labels: np.ndarray

    def thinned(self, step: int) -> LabelledPatches:
        samples = self.samples
        fewer = replace(
            samples, patches=samples.patches[::step].copy(), context=samples.context[::step].copy()
        )
        return LabelledPatches(fewer, self.labels[::step].copy())


@dataclass(frozen=True, eq=False)
class QueryVoxels:
    """The (n, 3) voxels at which labels compete, and the rows of those that each label may take."""

    voxels: np.ndarray
    rows: Mapping[int, np.ndarray]

    @classmethod
    def of(cls, estimate: SoftLabels, *, radii: np.ndarray) -> QueryVoxels:
        """A label competes within `radii` voxels of where it has any probability.

        For hard labels, that queries each structure's dilation less its erosion.
        """
        grid = estimate.grid
        regions = {0: Region(grid.whole, 1 - estimate.total()), **estimate.regions}
        rivals, claims = np.zeros(grid.shape, np.uint16), {}
        for label, region in sorted(regions.items()):
            box = grid.grow(region.box, radii * grid.spacing_mm)
            claims[label] = box, dilate(region.within(box) > 1e-3, radii)
            rivals[box] += claims[label][1]
        asked = rivals > 1
        numbers = np.zeros(grid.shape, np.intp)
        numbers[asked] = np.arange(np.count_nonzero(asked))
        rows = {label: numbers[box][claim & asked[box]] for label, (box, claim) in claims.items()}
        return cls(np.argwhere(asked), rows)

    def thinned(self, most: int) -> QueryVoxels:
        """A regular sample of at most `most` of them."""
        step = max(-(-len(self.voxels) // most), 1)
        kept = {label: rows[rows % step == 0] // step for label, rows in self.rows.items()}
        return QueryVoxels(self.voxels[::step], kept)


def global_fusion(
    query_voxels: QueryVoxels,
    target: PatchSamples,
    atlases: Sequence[LabelledPatches],
    *,
    alpha: float,
    k: int,
    recall: float,
    sharpness: float = 1,
) -> Votes:
    """Equations 2 to 4 for the query voxels, which `target` describes."""

    def search(label: int) -> np.ndarray:
        asked = query_voxels.rows[label]
        found = []
        for vectors, queries, weights, factor in searches(target, asked, atlases, label, alpha):
            distances = nearest(vectors, queries, k, weights=weights, recall=recall).distances
            found.append(distances * np.float32(factor))
        if len(found) > 1:
            return np.sort(np.hstack(found), axis=1)[:, :k].copy()
        return found[0] if found else np.full((len(asked), k), np.inf, np.float32)

    distances = {label: search(label) for label, rows in query_voxels.rows.items() if len(rows)}
    votes = Votes.empty(len(query_voxels.voxels))

    def vote(part: slice) -> None:
        taken, entries = np.zeros(part.stop - part.start, int), []
        for label, found in distances.items():
            span = slice(*np.searchsorted(query_voxels.rows[label], [part.start, part.stop]))
            rows = query_voxels.rows[label][span] - part.start
            entries.append((label, (rows, taken[rows]), found[span]))
            taken[rows] += 1
        table = np.zeros((len(taken), taken.max(), k), np.float32)
        labels = np.full(table.shape, NO_VOTE, np.uint16)
        for label, places, found in entries:
            table[places], labels[places] = found, label
        labels[np.isinf(table)] = NO_VOTE
        flat = (len(taken), -1)
        result = weighted_votes(table.reshape(flat), labels.reshape(flat), sharpness=sharpness)
        votes.labels[part], votes.shares[part] = result.labels, result.shares

    thread_map(vote, chunks(len(query_voxels.voxels), 4096))
    return votes


def searches(
    target: PatchSamples,
    asked: np.ndarray,
    atlases: Sequence[LabelledPatches],
    label: int,
    alpha: float,
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray, float]]:
    """One label's vectors, queries, weights and factor, for each pool of atlases.

    Atlases are pooled when they share the same context columns with the target.
    """
    pools = defaultdict(list)
    for atlas in atlases:
        columns = np.flatnonzero(atlas.samples.present & target.present).tolist()
        if len(rows := np.flatnonzero(atlas.labels == label)):
            pools[tuple(columns)].append(atlas.samples.vectors(rows, columns, alpha)[0])
    for pool, vectors in pools.items():
        yield np.vstack(vectors), *target.vectors(asked, list(pool), alpha)


def _shrunk(values: np.ndarray, square_factor: float) -> np.ndarray:
    return (values * np.float32(np.sqrt(square_factor)) + np.float32(0.5)).astype(np.uint8)
