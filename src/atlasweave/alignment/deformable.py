"""Deformable alignment, from coarse to fine.

A discrete level cuts the target into cells, tries every shift of each within a radius, and lets
the cells agree on a smooth field.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasweave.alignment.continuous import ContinuousLevel
from atlasweave.alignment.descriptors import CHANNELS, self_similarity
from atlasweave.alignment.smooth_shifts import smooth_shifts
from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Grid
from atlasweave.image.offsets import cube_offsets, flat_offsets
from atlasweave.image.resample import Warp, rescale_scan, warp_labels, warp_scan
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.simd import absolute_distance_32
from atlasweave.runtime.threads import thread_map


@dataclass(frozen=True)
class Level:
    """One step of the alignment."""

    voxel: float
    """The voxel size, as a multiple of the aligner's spacing."""
    cell: int
    """The side of a cell, in voxels."""
    radius: int
    """The longest shift that is tried along each axis, in voxels."""
    regularisation: float = 0.4
    """The cost of a one-voxel difference between neighbouring cells' shifts, in grey levels."""
    smoothing: float = 0.4
    """The sigma by which the chosen shifts are smoothed, in cells."""

    def stage(self, target: ByteImage, spacing_mm: float, same_contrast: bool) -> DiscreteStage:
        return DiscreteStage(target, spacing_mm * self.voxel, self, same_contrast)


LEVELS: tuple[Level | ContinuousLevel, ...] = (
    Level(2.4, cell=4, radius=4, smoothing=0.5),
    Level(1.4, cell=4, radius=3, smoothing=0.5),
    Level(0.85, cell=4, radius=2),
    ContinuousLevel(0.7, cell=2, steps=3, regularisation=0.3),
)


CELL_BY_CELL = Level(0.7, cell=2, radius=1, regularisation=1, smoothing=0.8)
_THICK_RATIO = 1.3
"""Of slice thickness to pixel size. By leave-one-out, thicker slices do better discretely."""


def levels_for(grid: Grid, spacing_mm: float) -> tuple[Level | ContinuousLevel, ...]:
    """The last level is no finer than the scan's voxels are on average."""
    if grid.spacing_mm.max() > _THICK_RATIO * np.median(grid.spacing_mm):
        return *LEVELS[:-1], CELL_BY_CELL
    voxel = max(LEVELS[-1].voxel, float(np.cbrt(grid.spacing_mm.prod())) / spacing_mm)
    return *LEVELS[:-1], replace(LEVELS[-1], voxel=voxel)


class Aligner:
    """A byte image, ready to have any number of others aligned to it."""

    def __init__(
        self,
        target: ByteImage,
        spacing_mm: float,
        levels: Sequence[Level | ContinuousLevel] = LEVELS,
        *,
        same_contrast: bool = True,
    ) -> None:
        self._stages = thread_map(
            lambda level: level.stage(target, spacing_mm, same_contrast), levels
        )

    def align(self, source: ByteImage, start: Warp, *, focus: LabelMap | None = None) -> Warp:
        """Refine a warp from the target to the source.

        `focus` weighs each place in the source, from 0 to 255.
        """
        if focus is None:
            whole = source.grid.with_spacing(source.grid.extent_mm)
            focus = LabelMap(np.full(whole.shape, 255, np.uint16), whole)
        pyramid, finer = {}, source
        for spacing_mm in sorted({stage.spacing_mm for stage in self._stages}):
            pyramid[spacing_mm] = finer = rescale_scan(finer, finer.grid.coarsened(spacing_mm))
        warp = start
        for stage in self._stages:
            warp = stage.refine(pyramid[stage.spacing_mm], warp, focus)
        return warp


class DiscreteStage:
    def __init__(
        self, target: ByteImage, spacing_mm: float, level: Level, same_contrast: bool
    ) -> None:
        self.spacing_mm, self._same_contrast = spacing_mm, same_contrast
        grid = target.grid.coarsened(spacing_mm)
        voxel_mm = grid.spacing_mm
        cell = np.maximum(np.round(level.cell * spacing_mm / voxel_mm), 1).astype(int)
        cell[2] += cell[2] % 2  # rows are compared two voxels at a time
        radius = np.maximum(np.round(level.radius * spacing_mm / voxel_mm), 1).astype(int)
        counts = -(-np.array(grid.shape) // cell)
        padded = Grid.regular(counts * cell, voxel_mm, grid.origin_mm)
        self._cells = padded.with_spacing(voxel_mm * cell)
        self._searched = Grid.regular(
            padded.shape + 2 * radius, voxel_mm, grid.origin_mm - radius * voxel_mm
        )
        descriptors = self_similarity(rescale_scan(target, padded), intensity=same_contrast)
        self._comparer = CellComparer(descriptors, cell, radius)
        cell_sizes = self._cells.spacing_mm / (spacing_mm * level.cell)
        self._penalties = level.regularisation * (voxel_mm / spacing_mm / cell_sizes[:, None]) ** 2
        self._smoothing, self._voxel_mm = level.smoothing / cell_sizes, voxel_mm.astype(np.float32)

    def refine(self, source: ByteImage, warp: Warp, focus: LabelMap) -> Warp:
        moved = warp_scan(source, self._searched, warp)
        moving = self_similarity(moved, intensity=self._same_contrast)
        weights = warp_labels(focus, self._cells, warp, outside=0).voxels.astype(np.float32) / 255
        shifts = smooth_shifts(self._comparer.costs(moving, weights), self._penalties)
        shifts = gaussian(shifts * self._voxel_mm, self._smoothing)
        return warp.after(shifts, self._cells)


class CellComparer:
    """The target's descriptors cut into cells, to be compared at every shift within a radius."""

    def __init__(self, target: np.ndarray, cell: np.ndarray, radius: np.ndarray) -> None:
        pairs = np.indices(cell.tolist())[..., ::2].reshape(3, -1).T
        if len(pairs) > 4:  # neighbouring rows say much the same
            pairs = pairs[(pairs[:, 0] + pairs[:, 1]) % 2 == 0]
        pairs = np.resize(pairs, (-(-len(pairs) // 4) * 4, 3))  # the kernel takes four at a time
        shape = target.shape[:3]
        corners = np.indices((shape // cell).tolist()).reshape(3, -1).T * cell
        self._target, self._sides = target, (2 * radius + 1).tolist()
        self._here = [flat_offsets(points, shape) * CHANNELS for points in (corners, pairs)]
        *self._there, self._shifts = (
            flat_offsets(points, tuple(2 * radius + shape)) * CHANNELS
            for points in (corners, pairs, cube_offsets(radius) + radius)
        )
        self._share = np.float32(1 / (len(pairs) * 2 * CHANNELS))

    def costs(self, moving: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Each cell's weighted mean descriptor difference, by cell (3 axes) and shift (3 axes).

        `moving` is larger than the target by the radius on every side.
        """
        costs = np.empty((weights.size, len(self._shifts)), np.float32)
        fixed, moved = (self._target, *self._here), (moving, *self._there)
        _compare_cells(fixed, moved, self._shifts, weights.ravel() * self._share, costs)
        return costs.reshape(*weights.shape, *self._sides)


_Cells = tuple[np.ndarray, np.ndarray, np.ndarray]


@kernel
def _compare_cells(
    fixed: _Cells, moved: _Cells, shifts: np.ndarray, weights: np.ndarray, costs: np.ndarray
) -> None:
    target, target_corners, target_pairs = fixed
    moving, moving_corners, moving_pairs = moved
    totals = np.empty(len(shifts), np.int32)
    for cell in range(len(weights)):
        totals[:] = 0
        for n in range(0, len(target_pairs) if weights[cell] else 0, 4):
            here = _four(target_pairs, n, target_corners[cell])
            a, b, c, d = _four(moving_pairs, n, moving_corners[cell])
            for shift in range(len(shifts)):
                by = shifts[shift]
                there = a + by, b + by, c + by, d + by
                totals[shift] += absolute_distance_32(target, here, moving, there)
        for shift in range(len(shifts)):
            costs[cell, shift] = np.float32(totals[shift]) * weights[cell]


@inlined
def _four(offsets: np.ndarray, n: int, start: int) -> tuple[int, int, int, int]:
    return (
        start + offsets[n],
        start + offsets[n + 1],
        start + offsets[n + 2],
        start + offsets[n + 3],
    )
