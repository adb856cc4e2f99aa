"""Voxels on a grid. The type says how they may be interpolated."""

from dataclasses import dataclass

import numpy as np

from atlasweave.image.grid import Box, Grid

OUTSIDE = np.iinfo(np.uint16).max
"""The label of a point that a resampled label map does not cover."""


@dataclass(frozen=True, eq=False)
class Scan:
    """Intensities: float32 from a file, with NaN where nothing was measured, or bytes."""

    voxels: np.ndarray
    grid: Grid

    def crop(self, box: Box) -> "Scan":
        return Scan(self.voxels[box], self.grid.crop(box))


@dataclass(frozen=True, eq=False)
class LabelMap:
    """Integers, with 0 for the background.

    At the entrance and the exit they are the user's ids. In between they are uint16 indices:
    index `n` stands for a library's `structures[n - 1]`.
    """

    voxels: np.ndarray
    grid: Grid

    def crop(self, box: Box) -> "LabelMap":
        return LabelMap(self.voxels[box], self.grid.crop(box))


@dataclass(frozen=True)
class Structure:
    """What a label id stands for."""

    id: int
    name: str
    colour: tuple[int, int, int] | None = None
