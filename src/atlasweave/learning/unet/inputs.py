"""A scan and its prior probability maps, from which the U-Net's patches are cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.image.grid import Grid
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import ByteImage, LabelMap, ProbabilityMap
from atlasweave.learning.unet.layers import Patch

_MARGIN_VOXELS = 8
_LEAST_SPREAD = 25
"""In grey levels."""


@dataclass(frozen=True, eq=False)
class Maps:
    """Each structure's probabilities as bytes, with a margin of zeros into which it may grow."""

    by_index: Mapping[int, ProbabilityMap]
    bounds_mm: np.ndarray

    @classmethod
    def of(cls, prior: SoftLabels) -> Maps:
        maps, grid = {}, prior.grid
        for index, region in prior.regions.items():
            box = grid.grow(region.box, _MARGIN_VOXELS * grid.spacing_mm.min())
            maps[index] = ProbabilityMap(
                (255 * region.within(box) + 0.5).astype(np.uint8), grid.crop(box)
            )
        corners = np.array([stored.grid.corners_mm for stored in maps.values()]).reshape(-1, 8, 3)
        return cls(maps, np.stack([corners.min(axis=1), corners.max(axis=1)]))

    def touching(self, grid: Grid) -> list[int]:
        corners, (low, high) = grid.corners_mm, self.bounds_mm
        near = ((low < corners.max(axis=0)) & (high > corners.min(axis=0))).all(axis=1)
        return [index for index, wanted in zip(self.by_index, near, strict=True) if wanted]

    def sampled(self, grid: Grid, indices: Sequence[int], warp: Warp | None = None) -> np.ndarray:
        """A row of the grid's voxels for the background, and one for each index."""
        rows = np.zeros((len(indices) + 1, *grid.shape), np.float32)
        for row, index in zip(rows[1:], indices, strict=True):
            stored = self.by_index.get(index)
            if stored and (box := grid.box_around(stored.grid.corners_mm)):
                row[box] = warp_scan(stored, grid.crop(box), warp).voxels * np.float32(1 / 255)
        rows[0] = np.maximum(1 - rows.sum(axis=0), 0)
        return rows.reshape(len(rows), -1)


@dataclass(frozen=True, eq=False)
class NetworkInput:
    scan: ByteImage
    priors: Maps
    shades: np.ndarray
    """What the network sees for each grey level: its distance from the structures' mean."""
    outline: LabelMap
    """One voxel, as large as the scan."""

    @classmethod
    def of(cls, scan: ByteImage, prior: SoftLabels) -> NetworkInput:
        """The prior lies on the scan's grid."""
        weights = prior.total().ravel()[::3]
        counts = np.bincount(scan.voxels.ravel()[::3], weights, 256) + 1e-3
        levels = np.arange(256) - np.average(np.arange(256), weights=counts)
        spread = np.sqrt(np.average(levels**2, weights=counts)) / 2 + _LEAST_SPREAD
        whole = scan.grid.with_spacing(scan.grid.extent_mm)
        outline = LabelMap(np.ones(whole.shape, np.uint16), whole)
        return cls(scan, Maps.of(prior), (levels / spread).astype(np.float32), outline)

    def patch(
        self, grid: Grid, warp: Warp | None = None, prior_warp: Warp | None = None
    ) -> tuple[Patch, np.ndarray]:
        """The patch on any grid, and which of its voxels lie in the scan. The others hold zeros."""
        inside = warp_labels(self.outline, grid, warp, outside=0).voxels > 0
        image = self.shades.take(warp_scan(self.scan, grid, warp).voxels) * inside
        indices = self.priors.touching(grid)
        priors = self.priors.sampled(grid, indices, prior_warp) * inside.ravel()
        return Patch(image, np.array([0, *indices]), priors), inside
