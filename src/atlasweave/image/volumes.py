"""Voxels on a grid. The type says what they mean, and so how they may be interpolated."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from atlasweave.image.grid import Box, Grid

OUTSIDE = np.iinfo(np.uint16).max
"""The label of a point that a resampled label map does not cover."""
UNANNOTATED = OUTSIDE - 1
"""The label of a voxel that is in view, but that nobody labelled."""

type Modality = Literal["CT", "MR"]


@dataclass(frozen=True, eq=False)
class Volume:
    voxels: np.ndarray
    grid: Grid

    def crop(self, box: Box) -> Self:
        return replace(self, voxels=self.voxels[box], grid=self.grid.crop(box))


@dataclass(frozen=True, eq=False)
class Scan(Volume):
    """Float32 intensities, with NaN where nothing was measured. `voxels` is the first channel."""

    modality: Modality | None = None
    """What the file or its data set states, if anything."""
    further_channels: tuple[np.ndarray, ...] = ()
    channel_names: tuple[str, ...] = ()
    """What its data set calls each channel, if anything, such as a BIDS suffix."""

    @property
    def channels(self) -> tuple[np.ndarray, ...]:
        return self.voxels, *self.further_channels

    def crop(self, box: Box) -> Self:
        further = tuple(channel[box] for channel in self.further_channels)
        return replace(super().crop(box), further_channels=further)


@dataclass(frozen=True, eq=False)
class ByteImage(Volume):
    """One channel of a scan, windowed to 0..255."""


@dataclass(frozen=True, eq=False)
class LabelMap(Volume):
    """Integers, with 0 for the background.

    At the entrance and the exit they are the user's ids. In between they are uint16 indices:
    index `n` stands for a library's `structures[n - 1]`.
    """


@dataclass(frozen=True)
class Structure:
    """An anatomical structure, and the label values that stand for it."""

    id: int
    """Its main label value. If it lies within another structure, that one has the value too."""
    name: str
    colour: tuple[int, int, int] | None = None
    aliases: tuple[str, ...] = ()
    """Other names that files may give it, such as those that it had before a `rename`."""
    overlap_values: tuple[int, ...] = ()
    """Its other label values: one for each further combination of structures that it is in."""

    @property
    def values(self) -> frozenset[int]:
        return frozenset((self.id, *self.overlap_values))

    def mask_in(self, voxels: np.ndarray) -> np.ndarray:
        """Which voxels of a map of label values belong to it."""
        mask = voxels == self.id
        for value in self.overlap_values:
            mask |= voxels == value
        return mask
