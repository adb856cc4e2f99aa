"""The 48 ways to exchange and reverse three axes. They move voxels without interpolating them."""

from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

from atlasweave.image.grid import Box, Grid, affine_of
from atlasweave.image.volumes import Volume


@dataclass(frozen=True)
class AxisOrder:
    axes: tuple[int, ...] = (0, 1, 2)
    """The old axis that each new one is."""
    flipped: tuple[int, ...] = ()
    """The new axes that run the other way."""

    def __post_init__(self) -> None:
        if sorted(self.axes) != [0, 1, 2] or list(self.flipped) != sorted(
            {0, 1, 2} & {*self.flipped}
        ):
            raise ValueError("The axes must be 0, 1 and 2, each once")

    @classmethod
    def all(cls) -> list[AxisOrder]:
        """The identity comes first."""
        return [
            cls(axes, tuple(np.flatnonzero(flips).tolist()))
            for axes, flips in product(permutations(range(3)), product((0, 1), repeat=3))
        ]

    @classmethod
    def nearest(cls, linear: np.ndarray) -> AxisOrder:
        """The one whose `matrix` is most like a linear map, whatever that map's scales."""
        directions = linear / np.linalg.norm(linear, axis=0)
        axes = max(permutations(range(3)), key=lambda a: np.abs(directions[:, a].diagonal()).sum())
        return cls(axes, tuple(np.flatnonzero(directions[:, axes].diagonal() < 0).tolist()))

    @property
    def matrix(self) -> np.ndarray:
        """Takes directions along the old axes to the new."""
        matrix = np.eye(3)[list(self.axes)]
        matrix[list(self.flipped)] *= -1
        return matrix

    @property
    def affine(self) -> np.ndarray:
        return affine_of(self.matrix, 0)

    @property
    def inverse(self) -> AxisOrder:
        return AxisOrder.nearest(self.matrix.T)

    @property
    def mirrors(self) -> bool:
        return bool(np.linalg.det(self.matrix) < 0)

    def then(self, other: AxisOrder) -> AxisOrder:
        return AxisOrder.nearest(other.matrix @ self.matrix)

    def voxels(self, voxels: np.ndarray) -> np.ndarray:
        """A view."""
        return np.flip(voxels.transpose(self.axes), self.flipped)

    def reindexed(self, grid: Grid) -> Grid:
        """The grid of the reordered voxels, each of which stays where it was."""
        first = np.where(self.matrix.sum(axis=0) < 0, np.array(grid.shape) - 1, 0)
        shape = tuple(grid.shape[axis] for axis in self.axes)
        return Grid(shape, grid.affine @ affine_of(self.matrix.T, first))

    def turned(self, grid: Grid) -> Grid:
        """The same in a frame that `affine` has turned along, so a regular grid stays regular."""
        reindexed = self.reindexed(grid)
        return Grid(reindexed.shape, self.affine @ reindexed.affine)

    def volume[V: Volume](self, volume: V) -> V:
        """One channel, in the `turned` frame."""
        return type(volume)(
            np.ascontiguousarray(self.voxels(volume.voxels)), self.turned(volume.grid)
        )

    def box(self, box: Box, grid: Grid) -> Box:
        """Where a box of `grid` lies once its voxels are reordered."""
        spans = [(box[axis], grid.shape[axis]) for axis in self.axes]
        return tuple(
            slice(size - span.stop, size - span.start) if axis in self.flipped else span
            for axis, (span, size) in enumerate(spans)
        )
