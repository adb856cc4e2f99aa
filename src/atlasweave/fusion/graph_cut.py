"""Multi-label graph cut by alpha-expansion (Boykov, Veksler and Zabih, 2001)."""

from dataclasses import dataclass

import numpy as np
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import ByteImage, LabelMap

_MOST_ROUNDS = 3


def graph_cut(probabilities: SoftLabels, scan: ByteImage, *, smoothness: float) -> LabelMap:
    """Labels that trade probability against the area of boundaries that the scan does not show.

    A voxel costs -log of its label's probability. A face between two labels costs `smoothness`
    times its area over the largest face's, times exp(-change**2 / (2 * mean change**2)), where
    the mean is over the faces at which the most probable label changes. `scan` lies on the
    probabilities' grid. Only voxels that their six faces could overturn are looked at.
    """
    labels = probabilities.labels()
    if smoothness <= 0 or not probabilities.regions:
        return labels
    band = _Band.of(probabilities, labels.voxels, scan, smoothness)
    for _ in range(_MOST_ROUNDS):
        if not sum(band.expand(label) for label in band.candidates):
            break
    labels.voxels.ravel()[band.voxels] = band.labels[: len(band.voxels)]
    return labels


def face_contrast(labels: np.ndarray, voxels: np.ndarray) -> float:
    """The mean squared change of intensity across the boundaries."""
    changes = []
    for axis in range(3):
        stacked, values = np.moveaxis(labels, axis, 0), np.moveaxis(voxels, axis, 0)
        boundary = stacked[1:] != stacked[:-1]
        changes.append(values[1:][boundary].astype(np.float32) - values[:-1][boundary])
    squares = np.concatenate(changes) ** 2
    return float(squares.mean()) if squares.any() else 1.0


@dataclass(frozen=True, eq=False)
class _Band:
    """The uncertain voxels are nodes 0 to n - 1. Their certain neighbours follow."""

    voxels: np.ndarray
    neighbours: np.ndarray
    weights: np.ndarray
    """Like `neighbours`, of shape (n, 6). Zero beyond the grid."""
    candidates: dict[int, tuple[np.ndarray, np.ndarray]]
    """For each label, the nodes that may take it and their costs if they do."""
    labels: np.ndarray
    costs: np.ndarray

    @classmethod
    def of(
        cls, probabilities: SoftLabels, labels: np.ndarray, scan: ByteImage, smoothness: float
    ) -> _Band:
        shape, spacing = labels.shape, scan.grid.spacing_mm
        faces = smoothness * spacing.min() / spacing
        offers = _offers(probabilities, labels, 2 * faces.sum())
        voxels = np.unique(np.concatenate([at for at, _ in offers.values()]))
        steps = np.concatenate([np.eye(3, dtype=int), -np.eye(3, dtype=int)])
        places = np.unravel_index(voxels, shape)
        beside = np.ravel_multi_index(
            tuple(places[axis][:, None] + steps[:, axis] for axis in range(3)), shape, mode="clip"
        )
        values = np.ravel(scan.voxels)
        changes = values[beside].astype(np.float32) - values[voxels, None]
        weights = np.tile(faces, 2) * np.exp(-(changes**2) / 2 / face_contrast(labels, scan.voxels))
        weights[beside == voxels[:, None]] = 0
        nodes = np.full(labels.size, -1, np.int32)
        nodes[voxels] = np.arange(len(voxels))
        neighbours = nodes[beside]
        certain = neighbours < 0
        neighbours[certain] = len(voxels) + np.arange(certain.sum())
        current = labels.ravel()[np.concatenate([voxels, beside[certain]])]
        candidates = {}
        for label, (at, costs) in offers.items():
            held = np.flatnonzero(current[: len(voxels)] == label)  # it may be won back, for free
            candidates[label] = np.append(nodes[at], held), np.append(costs, np.zeros(len(held)))
        return cls(voxels, neighbours, weights, candidates, current, np.zeros(len(voxels)))

    def expand(self, label: int) -> int:
        """Give `label` to the set of nodes that lowers the energy most, and count them."""
        nodes, costs = self.candidates[label]
        rise = costs - self.costs[nodes]
        free = (self.labels[nodes] != label) & (rise < self.weights[nodes].sum(axis=1))
        nodes, costs = nodes[free], costs[free]
        if not len(nodes):
            return 0
        numbers = np.full(len(self.labels), -1, np.int32)
        numbers[nodes] = np.arange(len(nodes))
        neighbours, weights = self.neighbours[nodes], self.weights[nodes]
        others, theirs = numbers[neighbours], self.labels[neighbours]
        paid = weights * (theirs != self.labels[nodes, None])
        # Two free nodes save a face that they pay for only by both moving: each gets half.
        saved = np.where(others >= 0, paid / 2, paid - weights * (theirs != label))
        moved = _source_side(saved.sum(axis=1) - rise[free], others, weights - paid / 2)
        self.labels[nodes[moved]] = label
        self.costs[nodes[moved]] = costs[moved]
        return len(moved)


def _offers(
    probabilities: SoftLabels, labels: np.ndarray, most: float
) -> dict[int, tuple[np.ndarray, np.ndarray]]:
    """For each label, the voxels where it costs less than `most` over the winner, and how much."""
    background = Region(probabilities.grid.whole, 1 - probabilities.total())
    regions = {0: background, **dict(sorted(probabilities.regions.items()))}
    best = background.values.copy()
    for region in probabilities.regions.values():
        np.maximum(best[region.box], region.values, out=best[region.box])
    least = np.float32(max(np.exp(-most), 1e-6))
    offers = {}
    for label, region in regions.items():
        winners = best[region.box]
        close = (region.values > least * winners) & (labels[region.box] != label)
        places = np.unravel_index(np.flatnonzero(close), close.shape)
        moved = tuple(at + span.start for at, span in zip(places, region.box, strict=True))
        costs = np.log(winners[places] / region.values[places])
        offers[label] = np.ravel_multi_index(moved, labels.shape), costs
    return offers


def _source_side(gains: np.ndarray, others: np.ndarray, links: np.ndarray) -> np.ndarray:
    """The smallest set of nodes with the most gain, less the links that leave it."""
    source, sink = len(gains), len(gains) + 1
    if not np.any(gains > 0):
        return np.empty(0, int)
    nodes, linked = np.arange(len(gains)), others >= 0
    tails = np.append(np.nonzero(linked)[0], np.where(gains > 0, source, nodes))
    heads = np.append(others[linked], np.where(gains > 0, nodes, sink))
    capacities = np.append(links[linked], np.abs(gains))
    # SciPy wraps silently at 32 bits, so even the whole flow has to fit.
    scale = min(2**14 / capacities.max(), 2**30 / gains[gains > 0].sum())
    graph = csr_array(
        (np.rint(capacities * scale).astype(np.int32), (tails.astype("i4"), heads.astype("i4"))),
        shape=(sink + 1, sink + 1),
    )
    residual = graph - maximum_flow(graph, source, sink).flow
    residual.eliminate_zeros()
    return breadth_first_order(residual, source, return_predecessors=False)[1:]
