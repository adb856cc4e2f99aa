"""The frame that all methods work in, whatever a file's axis order, tilt and origin.

A volume in canonical orientation is indexed [superior, anterior, right], along the scan's nearest
axes, so thick slices stay whole. Its first voxel lies at the origin, and its geometry is rounded,
so that the same anatomy gives the same numbers from any file.
"""

from dataclasses import dataclass

import numpy as np

from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.grid import Grid, affine_of

_RAS_TO_SAR = np.eye(3)[::-1]


@dataclass(frozen=True, eq=False)
class Orientation:
    """How the voxels of one grid are put in canonical orientation, and back."""

    grid: Grid
    from_world: np.ndarray
    """Takes RAS mm to the canonical frame's mm. It keeps lengths."""
    order: AxisOrder

    @classmethod
    def of(cls, grid: Grid) -> Orientation:
        order = AxisOrder.nearest(_RAS_TO_SAR @ grid.affine[:3, :3])
        reindexed = order.reindexed(grid)
        # Factored from the last axis on, so that tilted slices keep their in-plane axes.
        axes, steps = np.linalg.qr(reindexed.affine[:3, 2::-1])
        positive = np.sign(steps.diagonal())
        axes, steps = (axes * positive)[:, ::-1], (steps * positive[:, None])[::-1, ::-1]
        steps = np.where(np.abs(steps) < 1e-3 * steps.diagonal(), 0, steps)
        rounded = [[float(f"{step:.4e}") for step in row] for row in steps.astype(np.float32)]
        from_world = affine_of(axes.T, -axes.T @ reindexed.origin_mm)
        return cls(Grid(reindexed.shape, affine_of(rounded, 0)), from_world, order)

    @property
    def tilt(self) -> np.ndarray:
        """Takes the patient's axes into this frame: the identity unless oblique or reordered."""
        return self.from_world[:3, :3] @ _RAS_TO_SAR

    def reordered(self, order: AxisOrder) -> Orientation:
        """For a scan whose header does not say how its anatomy lies."""
        turned = order.turned(self.grid)
        to_origin = affine_of(np.eye(3), -turned.origin_mm)
        grid = Grid(turned.shape, to_origin @ turned.affine)
        return Orientation(grid, to_origin @ order.affine @ self.from_world, self.order.then(order))

    def turn(self, voxels: np.ndarray) -> np.ndarray:
        """A view of the original grid's voxels in canonical orientation."""
        return self.order.voxels(voxels)

    def turn_back(self, voxels: np.ndarray) -> np.ndarray:
        """A view of canonical voxels in the original grid's order."""
        return self.order.inverse.voxels(voxels)
