"""The frame that all methods work in, whatever a file's axis order, tilt and origin.

An upright volume is indexed [superior, anterior, right], along the scan's own nearest axes, so
thick slices stay whole. Its first voxel lies at the origin, and its geometry is rounded, so that
the same anatomy gives the same numbers from any file.
"""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from atlasweave.image.grid import Grid, affine_of

_RAS_TO_SAR = np.eye(3)[::-1]


@dataclass(frozen=True, eq=False)
class Orientation:
    """How the voxels of one grid are turned upright, and back."""

    grid: Grid
    from_world: np.ndarray
    """Takes RAS mm to the upright frame's mm. It keeps lengths."""
    order: tuple[int, ...]
    flipped: tuple[int, ...]

    @classmethod
    def of(cls, grid: Grid) -> Orientation:
        directions = _RAS_TO_SAR @ grid.affine[:3, :3] / grid.spacing_mm
        order = max(permutations(range(3)), key=lambda o: np.abs(directions[:, o].diagonal()).sum())
        signs = np.where(directions[:, order].diagonal() < 0, -1, 1)
        first_voxel = np.zeros(3)
        first_voxel[list(order)] = np.where(signs < 0, np.take(grid.shape, order) - 1, 0)
        # Factored from the last axis on, so that tilted slices keep their in-plane axes.
        axes, steps = np.linalg.qr((grid.affine[:3, order] * signs)[:, ::-1])
        positive = np.sign(steps.diagonal())
        axes, steps = (axes * positive)[:, ::-1], (steps * positive[:, None])[::-1, ::-1]
        steps = np.where(np.abs(steps) < 1e-3 * steps.diagonal(), 0, steps)
        rounded = [[float(f"{step:.4e}") for step in row] for row in steps.astype(np.float32)]
        return cls(
            Grid(tuple(grid.shape[axis] for axis in order), affine_of(rounded, 0)),
            affine_of(axes.T, -axes.T @ grid.to_mm(first_voxel)),
            order,
            tuple(np.flatnonzero(signs < 0).tolist()),
        )

    @property
    def tilt(self) -> np.ndarray:
        """The rotation that takes the patient's axes into this frame: identity unless oblique."""
        return self.from_world[:3, :3] @ _RAS_TO_SAR

    def turn(self, voxels: np.ndarray) -> np.ndarray:
        """An upright view of the original grid's voxels."""
        return np.flip(voxels.transpose(self.order), self.flipped)

    def turn_back(self, voxels: np.ndarray) -> np.ndarray:
        """A view of upright voxels in the original grid's order."""
        return np.flip(voxels, self.flipped).transpose(np.argsort(self.order))
