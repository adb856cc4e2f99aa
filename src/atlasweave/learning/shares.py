"""Probabilities as the few likeliest labels of each voxel. Their size is the same for any count."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from atlasweave.image.grid import Box, Grid, hull
from atlasweave.image.resample import IndexMapping, Warp, index_mapping, locate_row, straddle
from atlasweave.image.soft_labels import Region, SoftLabels, label_boxes
from atlasweave.runtime.kernels import inlined, kernel

WHOLE = 255
VOTE_RANKS = 4
_ON_VOXEL = 5e-4
"""In voxels. So near to one, its neighbours would add less than a byte can hold."""


class Shares(NamedTuple):
    """Two arrays by voxel and then rank, likeliest first. A voxel may have no share at all."""

    labels: np.ndarray
    """Structure indices as uint16, with 0 for the background."""
    amounts: np.ndarray
    """Bytes, in which `WHOLE` stands for 1."""

    @classmethod
    def empty(cls, shape: tuple[int, ...], ranks: int) -> Shares:
        return cls(np.zeros((*shape, ranks), np.uint16), np.zeros((*shape, ranks), np.uint8))

    def flat(self) -> Shares:
        return Shares(*(array.reshape(-1, array.shape[-1]) for array in self))

    def part(self, box: Box | slice) -> Shares:
        return Shares(self.labels[box], self.amounts[box])


@dataclass(frozen=True, eq=False)
class ShareMap:
    shares: Shares
    grid: Grid
    label_count: int

    @classmethod
    def of(cls, soft: SoftLabels, ranks: int) -> ShareMap:
        shares = Shares.empty(soft.grid.shape, ranks)
        shares.amounts[..., 0] = WHOLE * np.maximum(1 - soft.total(), 0) + 0.5
        for index, region in soft.regions.items():
            _enter(region.values, index, *(array[region.box] for array in shares))
        return cls(shares, soft.grid, max(soft.regions, default=0) + 1)

    def sampled(self, grid: Grid, warp: Warp | None = None) -> Shares:
        """Trilinear samples. Beyond the map, its edge repeats."""
        result = Shares.empty(grid.shape, VOTE_RANKS)
        mapping = index_mapping(self.grid, grid, warp or Warp())
        _sample(*self.shares.flat(), self.grid.shape, self.label_count, mapping, *result)
        return result

    def soft(self) -> SoftLabels:
        labels, amounts = self.shares
        by_rank = [label_boxes(labels[..., rank]) for rank in range(labels.shape[3])]
        regions = {}
        for index in sorted(set().union(*by_rank)):
            box = hull(boxes[index] for boxes in by_rank if index in boxes)
            regions[index] = Region(box, _probabilities(labels[box], amounts[box], index))
        return SoftLabels(self.grid, regions)


@inlined
def insert(labels: np.ndarray, amounts: np.ndarray, label: int, probability: float) -> None:
    """Into one voxel's ranks, if it is likely enough."""
    amount, rank = np.uint8(min(probability, 1) * WHOLE + 0.5), len(labels) - 1
    if amount > amounts[rank]:
        while rank and amount > amounts[rank - 1]:
            labels[rank], amounts[rank] = labels[rank - 1], amounts[rank - 1]
            rank -= 1
        labels[rank], amounts[rank] = label, amount


@kernel
def _enter(values: np.ndarray, index: int, labels: np.ndarray, amounts: np.ndarray) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            for k in range(values.shape[2]):
                if values[i, j, k] > 0:
                    insert(labels[i, j, k], amounts[i, j, k], index, values[i, j, k])


@kernel
def _probabilities(labels: np.ndarray, amounts: np.ndarray, index: int) -> np.ndarray:
    result = np.zeros(labels.shape[:3], np.float32)
    for i in range(labels.shape[0]):
        for j in range(labels.shape[1]):
            for k in range(labels.shape[2]):
                for rank in range(labels.shape[3]):
                    if labels[i, j, k, rank] == index:
                        result[i, j, k] = amounts[i, j, k, rank] * np.float32(1 / WHOLE)
    return result


@kernel
def _sample(
    labels: np.ndarray,
    amounts: np.ndarray,
    shape: tuple[int, int, int],
    label_count: int,
    mapping: IndexMapping,
    new_labels: np.ndarray,
    new_amounts: np.ndarray,
) -> None:
    positions = np.empty((3, new_labels.shape[2]), np.float32)
    sums, met = np.zeros(label_count, np.float32), np.empty(8 * labels.shape[1] + 1, np.uint16)
    nj, nk, one = np.uint64(shape[1]), np.uint64(shape[2]), np.float32(1)
    for i in range(new_labels.shape[0]):
        for j in range(new_labels.shape[1]):
            locate_row(mapping, i, j, positions)
            for k in range(new_labels.shape[2]):
                i0, i1, fi = straddle(positions[0, k], shape[0])
                j0, j1, fj = straddle(positions[1, k], shape[1])
                k0, k1, fk = straddle(positions[2, k], shape[2])
                a, b = (i0 * nj + j0) * nk, (i0 * nj + j1) * nk
                c, d = (i1 * nj + j0) * nk, (i1 * nj + j1) * nk
                corners = a + k0, a + k1, b + k0, b + k1, c + k0, c + k1, d + k0, d + k1
                first, differences = labels[corners[0], 0], 0
                for n in range(8):
                    differences |= labels[corners[n], 0] ^ first | amounts[corners[n], 0] ^ WHOLE
                if not differences:
                    new_labels[i, j, k, 0], new_amounts[i, j, k, 0] = first, WHOLE
                    continue
                if max(min(fi, one - fi), min(fj, one - fj), min(fk, one - fk)) < _ON_VOXEL:
                    nearest = corners[4 * (fi > 0.5) + 2 * (fj > 0.5) + (fk > 0.5)]
                    for rank in range(labels.shape[1]):
                        new_labels[i, j, k, rank] = labels[nearest, rank]
                        new_amounts[i, j, k, rank] = amounts[nearest, rank]
                    continue
                count = 0
                for n in range(8):
                    weight = (fi if n & 4 else one - fi) * (fj if n & 2 else one - fj)
                    weight *= (fk if n & 1 else one - fk) * np.float32(1 / WHOLE)
                    for rank in range(labels.shape[1]):
                        met[count] = label = labels[corners[n], rank]
                        added = weight * amounts[corners[n], rank]
                        count += (sums[label] == 0) & (added > 0)
                        sums[label] += added
                for n in range(count):
                    insert(new_labels[i, j, k], new_amounts[i, j, k], met[n], sums[met[n]])
                    sums[met[n]] = 0
