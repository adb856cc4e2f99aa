"""The one vote: equations 2 to 4 of the geodesic paper, of which a majority is a special case."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import Region, SoftLabels, label_boxes
from atlasweave.image.volumes import OUTSIDE, UNANNOTATED, LabelMap
from atlasweave.runtime.kernels import kernel

KEPT_LABELS = 4
"""A voxel keeps this many leading labels, so that memory does not grow with the structures."""
NO_VOTE = OUTSIDE
"""Fills the spare places of a table of candidates."""

_STEPS_PER_UNIT = 256
_DECAY = np.exp(-np.arange(10 * _STEPS_PER_UNIT) / _STEPS_PER_UNIT).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Votes:
    """The leading labels of `n` voxels and their shares of the vote, each of shape (n, 4)."""

    labels: np.ndarray
    shares: np.ndarray

    @classmethod
    def empty(cls, count: int) -> Votes:
        shape = (count, KEPT_LABELS)
        return cls(np.zeros(shape, np.uint16), np.zeros(shape, np.float32))

    def onto(self, start: LabelMap, voxels: np.ndarray) -> SoftLabels:
        """Replace `start` at the (n, 3) `voxels`, wherever anyone voted."""
        voted = self.shares[:, 0] > 0
        settled = start.voxels.copy()
        settled[tuple(voxels[voted].T)] = 0
        regions = SoftLabels.of(LabelMap(settled, start.grid)).regions
        entries = np.flatnonzero((self.labels > 0) & (self.shares > 0))
        entries = entries[np.argsort(self.labels.ravel()[entries], kind="stable")]
        indices, firsts = np.unique(self.labels.ravel()[entries], return_index=True)
        for index, chosen in zip(indices.tolist(), np.split(entries, firsts[1:]), strict=False):
            at = np.ascontiguousarray(voxels[chosen // KEPT_LABELS].T)
            regions[index] = _with_values(regions.get(index), at, self.shares.ravel()[chosen])
        return SoftLabels(start.grid, regions)


def has_vote(labels: np.ndarray) -> np.ndarray:
    """Where structure indices are neither OUTSIDE nor UNANNOTATED."""
    return labels < UNANNOTATED


def weighted_votes(distances: np.ndarray, labels: np.ndarray, *, sharpness: float = 1) -> Votes:
    """Weigh (n, m) candidates by exp(-sharpness * distance / least distance).

    A candidate that is OUTSIDE or UNANNOTATED abstains.
    """
    votes = Votes.empty(len(labels))
    distances = np.ascontiguousarray(distances, np.float32)
    labels = np.ascontiguousarray(labels, np.uint16)
    _tally_all(distances, labels, float(sharpness), votes.labels, votes.shares)
    return votes


def majority_vote(label_maps: Sequence[LabelMap]) -> SoftLabels:
    """Each label's share among the maps that have one at a voxel. All lie on one grid."""
    first = label_maps[0]
    disputed = np.zeros(first.grid.shape, bool)
    for other in label_maps[1:]:
        disputed |= other.voxels != first.voxels
    flat = np.flatnonzero(disputed)
    labels = np.stack([labels.voxels.ravel()[flat] for labels in label_maps], axis=1)
    return weighted_votes(np.zeros(labels.shape, np.float32), labels).onto(
        first, np.argwhere(disputed)
    )


def abstaining(label_maps: Sequence[LabelMap], known: Sequence[Collection[int]]) -> list[LabelMap]:
    """Make a map's background UNANNOTATED where others see a structure that it never labelled.

    `known` holds each map's labelled structures.
    """
    everything = set().union(*known)
    partial = everything - everything.intersection(*known)
    if not partial:
        return list(label_maps)
    grid: Grid = label_maps[0].grid
    voxels = [labels.voxels.copy() for labels in label_maps]
    for labels in label_maps:
        for index, box in label_boxes(labels.voxels).items():
            if index in partial:
                seen = labels.voxels[box] == index
                for other, indices in zip(voxels, known, strict=True):
                    if index not in indices:
                        other[box][seen & (other[box] == 0)] = UNANNOTATED
    return [LabelMap(silenced, grid) for silenced in voxels]


def _with_values(region: Region | None, at: np.ndarray, values: np.ndarray) -> Region:
    starts, stops = at.min(axis=1), at.max(axis=1) + 1
    if region:
        starts = np.minimum(starts, [span.start for span in region.box])
        stops = np.maximum(stops, [span.stop for span in region.box])
    box = tuple(map(slice, starts.tolist(), stops.tolist(), strict=False))
    result = region.within(box) if region else np.zeros(stops - starts, np.float32)
    result[tuple(at - starts[:, None])] = values
    return Region(box, result)


@kernel
def tally(
    distances: np.ndarray,
    labels: np.ndarray,
    sharpness: float,
    totals: np.ndarray,
    winners: np.ndarray,
    shares: np.ndarray,
) -> None:
    """One voxel's vote. `totals` is zeroed scratch with a place for every label."""
    least = np.float32(np.inf)
    for n in range(len(labels)):
        if labels[n] < UNANNOTATED and distances[n] < least:
            least = distances[n]
    scale = np.float32(sharpness * _STEPS_PER_UNIT / (least + 1e-3))
    lowest, highest = UNANNOTATED + 0, 0
    for n in range(len(labels)):
        step = (distances[n] - least) * scale + np.float32(0.5)
        if step < len(_DECAY) and labels[n] < UNANNOTATED:
            totals[labels[n]] += _DECAY[np.uint32(step)]
            lowest, highest = min(lowest, labels[n]), max(highest, labels[n])
    for label in range(lowest, highest + 1):
        weight, totals[label] = totals[label], 0
        place = KEPT_LABELS
        while place > 0 and weight > shares[place - 1]:
            if place < KEPT_LABELS:
                winners[place], shares[place] = winners[place - 1], shares[place - 1]
            place -= 1
        if place < KEPT_LABELS:
            winners[place], shares[place] = label, weight
    total = shares[0] + shares[1] + shares[2] + shares[3]
    if total > 0:
        for place in range(KEPT_LABELS):
            shares[place] /= total


@kernel
def _tally_all(
    distances: np.ndarray,
    labels: np.ndarray,
    sharpness: float,
    winners: np.ndarray,
    shares: np.ndarray,
) -> None:
    totals = np.zeros(UNANNOTATED, np.float32)
    for n in range(len(labels)):
        tally(distances[n], labels[n], sharpness, totals, winners[n], shares[n])
