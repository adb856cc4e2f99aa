"""Probabilities of many structures, each kept only where it is not zero."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.grid import Box, Grid, bounding_box, hull, nested, overlap
from atlasweave.image.resample import rescale
from atlasweave.image.volumes import UNANNOTATED, LabelMap
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.threads import thread_map


@dataclass(frozen=True, eq=False)
class Region:
    """Float32 values inside a box of some grid, and zero elsewhere."""

    box: Box
    values: np.ndarray

    def within(self, box: Box) -> np.ndarray:
        """The values in another box of the same grid."""
        result = np.zeros([span.stop - span.start for span in box], np.float32)
        there, here = overlap(box, self.box)
        result[there] = self.values[here]
        return result

    def trimmed(self, floor: float = 0) -> Region | None:
        """The smallest region that holds all values above `floor`, if there are any."""
        inner = bounding_box(self.values > floor)
        if inner is None:
            return None
        return Region(nested(self.box, inner), self.values[inner].copy())


@dataclass(frozen=True, eq=False)
class SoftLabels:
    """A probability map per structure index. What is left of 1 is the background's."""

    grid: Grid
    regions: dict[int, Region]

    @classmethod
    def of(cls, labels: LabelMap) -> SoftLabels:
        regions = {
            index: Region(box, (labels.voxels[box] == index).astype(np.float32))
            for index, box in label_boxes(labels.voxels).items()
        }
        return cls(labels.grid, regions)

    def total(self) -> np.ndarray:
        """The probability of any structure."""
        result = np.zeros(self.grid.shape, np.float32)
        for region in self.regions.values():
            result[region.box] += region.values
        return result

    def labels(self) -> LabelMap:
        """The most probable label of each voxel."""
        best = self.total()
        np.subtract(1, best, out=best)
        voxels = np.zeros(self.grid.shape, np.uint16)
        for index, region in sorted(self.regions.items()):
            np.copyto(voxels[region.box], index, where=region.values > best[region.box])
            np.maximum(best[region.box], region.values, out=best[region.box])
        return LabelMap(voxels, self.grid)

    def blended(self, other: SoftLabels, shares: Mapping[int, float] | None = None) -> SoftLabels:
        """The mean with another map on the same grid. A structure that one lacks is kept whole.

        `shares` are the other map's weights by structure, in place of one half.
        """
        regions = other.regions | self.regions
        for index in self.regions.keys() & other.regions.keys():
            if self.regions[index] is not other.regions[index]:
                box, (first, second) = side_by_side([self, other], index)
                share = (shares or {}).get(index, 0.5)
                regions[index] = Region(box, (1 - share) * first + share * second)
        return SoftLabels(self.grid, regions)

    def capped(self) -> SoftLabels:
        """Scaled down wherever the structures' probabilities sum to more than 1."""
        total = np.maximum(self.total(), 1)
        regions = {
            n: Region(region.box, region.values / total[region.box])
            for n, region in self.regions.items()
        }
        return SoftLabels(self.grid, regions)

    def dice(self, other: SoftLabels) -> dict[int, float]:
        """The overlap of what is likelier than not, for each of the other map's structures."""
        scores = {}
        for index, theirs in other.regions.items():
            found, wanted = self.regions.get(index), theirs.values > 0.5
            shared = np.count_nonzero(wanted & (found.within(theirs.box) > 0.5)) if found else 0
            sizes = np.count_nonzero(wanted) + (
                np.count_nonzero(found.values > 0.5) if found else 0
            )
            scores[index] = float(2 * shared / sizes) if sizes else 0.0
        return scores

    def turned(self, order: AxisOrder) -> SoftLabels:
        regions = {
            index: Region(order.box(region.box, self.grid), order.voxels(region.values))
            for index, region in self.regions.items()
        }
        return SoftLabels(order.turned(self.grid), regions)

    def resampled(self, grid: Grid) -> SoftLabels:
        """The same probabilities on another grid of the same frame."""
        if grid.matches(self.grid):
            return self

        def move(region: Region) -> Region | None:
            padded = self.grid.grow(region.box, self.grid.spacing_mm + grid.spacing_mm)
            source = self.grid.crop(padded)
            box = grid.box_around(source.corners_mm)
            if box is None:
                return None
            return Region(box, rescale(region.within(padded), source, grid.crop(box))).trimmed()

        moved = zip(self.regions, thread_map(move, self.regions.values()), strict=True)
        return SoftLabels(grid, {index: region for index, region in moved if region})


def side_by_side(maps: Sequence[SoftLabels], index: int) -> tuple[Box, list[np.ndarray]]:
    """One structure's probabilities in several maps of one grid, within a box that holds all."""
    box = hull(soft.regions[index].box for soft in maps if index in soft.regions)
    nothing = Region((slice(0, 0),) * 3, np.zeros((0, 0, 0), np.float32))
    return box, [soft.regions.get(index, nothing).within(box) for soft in maps]


def label_boxes(labels: np.ndarray) -> dict[int, Box]:
    """The bounding box of each structure index that occurs."""
    bounds = _label_bounds(np.ascontiguousarray(labels, np.uint16))
    return {
        index: tuple(map(slice, bounds[index, 0].tolist(), bounds[index, 1].tolist(), strict=False))
        for index in np.flatnonzero(bounds[:, 1, 0]).tolist()
    }


@kernel
def _label_bounds(labels: np.ndarray) -> np.ndarray:
    bounds = np.zeros((UNANNOTATED, 2, 3), np.int32)
    for i in range(labels.shape[0]):
        for j in range(labels.shape[1]):
            for k in range(labels.shape[2]):
                label = labels[i, j, k]
                if label == 0 or label >= UNANNOTATED:
                    continue
                unseen = bounds[label, 1, 0] == 0
                for axis, at in enumerate((i, j, k)):
                    bounds[label, 0, axis] = at if unseen else min(bounds[label, 0, axis], at)
                    bounds[label, 1, axis] = max(bounds[label, 1, axis], at + 1)
    return bounds
