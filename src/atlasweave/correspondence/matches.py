"""Correspondences between the supervoxels of two images (Kanavati et al., section 2.3)."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Matches:
    """The likeliest source supervoxels of each target supervoxel, best first, shaped (n, keep)."""

    sources: np.ndarray
    shares: np.ndarray
    """Each one's share of the target supervoxel's votes."""

    @property
    def confidence(self) -> np.ndarray:
        """Shares, marked down where one source supervoxel draws votes from many, as air does."""
        drawn = np.bincount(self.sources.ravel(), self.shares.ravel())
        return self.shares / np.sqrt(np.maximum(drawn, 0.25))[self.sources] / 2

    def mutual(self, back: Matches, targets: np.ndarray) -> np.ndarray:
        """Which matches are also found the other way round. `targets` names this one's rows."""
        found = back.sources[self.sources] == targets[:, None, None]
        return (found & (back.shares[self.sources] > 0)).any(axis=2) & (self.shares > 0)
