"""A scan and the atlases' vote on it, from which the U-Net's patches are cut."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Grid
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.learning.shares import VOTE_RANKS, ShareMap, Shares
from atlasweave.learning.unet import Patch

_LEAST_SPREAD, _SMOOTHING = 25, 3
"""In grey levels."""


@dataclass(frozen=True, eq=False)
class NetworkInput:
    channels: Sequence[ByteImage]
    """All on one grid."""
    shades: Sequence[np.ndarray]
    """For each channel, what the network sees for each grey level."""
    vote: ShareMap
    outline: LabelMap
    """One voxel, as large as the scan."""

    @classmethod
    def of(
        cls, channels: Sequence[ByteImage], histograms: Sequence[np.ndarray], vote: SoftLabels
    ) -> NetworkInput:
        whole = channels[0].grid.with_spacing(channels[0].grid.extent_mm)
        outline = LabelMap(np.ones(whole.shape, np.uint16), whole)
        return cls(channels, list(map(_shades, histograms)), ShareMap.of(vote, VOTE_RANKS), outline)

    @property
    def grid(self) -> Grid:
        return self.channels[0].grid

    def inside(self, grid: Grid, warp: Warp | None = None) -> np.ndarray:
        """Which voxels of any grid lie in the scan, with an axis for channels or ranks."""
        return warp_labels(self.outline, grid, warp, outside=0).voxels[..., None] > 0

    def image(self, grid: Grid, warp: Warp | None = None) -> np.ndarray:
        pairs = zip(self.shades, self.channels, strict=True)
        return np.stack([shades.take(warp_scan(c, grid, warp).voxels) for shades, c in pairs], 3)


def patch_of(image: np.ndarray, vote: Shares, inside: np.ndarray) -> Patch:
    """With zeros outside the scan."""
    return Patch(image * inside, Shares(vote.labels, vote.amounts * inside))


def histogram_of(channel: ByteImage, vote: SoftLabels) -> np.ndarray:
    """Each grey level's share of the structures."""
    levels = warp_scan(channel, vote.grid).voxels
    counts = np.bincount(levels.ravel(), vote.total().ravel(), 256) + 1e-3
    return counts / counts.sum()


def _shades(histogram: np.ndarray) -> np.ndarray:
    """Half standardised and half equalised, so that soft tissues differ beside bone and air."""
    levels = np.arange(256) - histogram @ np.arange(256)
    spread = np.sqrt(histogram @ levels**2) / 2 + _LEAST_SPREAD
    ranks = gaussian(histogram[None, None], (0, 0, _SMOOTHING)).cumsum()
    return (levels / (2 * spread) + 2 * (ranks / ranks[-1] - 0.5)).astype(np.float32)
