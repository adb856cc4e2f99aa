"""Continuous deformable alignment, by Gauss-Newton steps on locally standardised intensities.

Each step linearises the images' difference around the present warp. It then solves for the shift
of each cell that lowers that difference most, against the roughness of the shifts, and composes
those shifts with the warp. Standardising makes the measure a local correlation.
"""

from dataclasses import dataclass

import numpy as np

from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Grid
from atlasweave.image.resample import Warp, rescale, rescale_scan, warp_labels, warp_scan
from atlasweave.image.volumes import ByteImage, LabelMap, Volume
from atlasweave.runtime.kernels import kernel

_WINDOW_UNITS = 8
"""The sigma of the neighbourhood that standardises a voxel."""
_CONTRAST_WINDOW_UNITS = 1.5
"""Smaller, as two contrasts are only related linearly where at most two tissues meet."""
_NOISE = 20
"""In grey levels. Fainter structure is not scaled up."""
_ROBUSTNESS = 0.4
"""Differences above this many standard deviations count linearly, and smaller ones squared."""
_STEP_GAIN = 1.5
"""Noise makes Gauss-Newton's steps too short."""
_CLEAR_COVARIANCE = 0.05
_SWEEPS = 6
_OVER_RELAXATION = 1.5
_DAMPING = 0.01
"""Keeps a step finite where there is nothing to align."""


@dataclass(frozen=True)
class ContinuousLevel:
    voxel: float
    """The voxel size, as a multiple of the aligner's spacing."""
    cell: int
    """The side of a cell, in voxels."""
    steps: int
    regularisation: float = 0.2
    """The price of a step's roughness."""
    elasticity: float = 0.12
    """How much of the whole warp's roughness a step undoes where the images say nothing."""

    def stage(self, target: ByteImage, spacing_mm: float, same_contrast: bool) -> ContinuousStage:
        return ContinuousStage(target, spacing_mm * self.voxel, self, same_contrast)


class ContinuousStage:
    def __init__(
        self, target: ByteImage, spacing_mm: float, level: ContinuousLevel, same_contrast: bool
    ) -> None:
        self.spacing_mm, self._level, self._same_contrast = spacing_mm, level, same_contrast
        grid = target.grid.coarsened(spacing_mm)
        voxel_mm = grid.spacing_mm
        self._unit_mm = max(spacing_mm, float(voxel_mm.min()))
        self._cell = np.maximum(np.round(level.cell * self._unit_mm / voxel_mm), 1).astype(int)
        counts = -(-np.array(grid.shape) // self._cell)
        padded = Grid.regular(counts * self._cell + 2, voxel_mm, grid.origin_mm - voxel_mm)
        first_mm = grid.origin_mm + (self._cell - 1) / 2 * voxel_mm
        self._cells = Grid.regular(counts, voxel_mm * self._cell, first_mm)
        self._window_mm = self._unit_mm * (
            _WINDOW_UNITS if same_contrast else _CONTRAST_WINDOW_UNITS
        )
        self._target = standardised(rescale_scan(target, padded), self._window_mm)

    def refine(self, source: ByteImage, warp: Warp, focus: LabelMap) -> Warp:
        level, unit_mm, cells, target = self._level, self._unit_mm, self._cells, self._target
        scales = (unit_mm / target.grid.spacing_mm).astype(np.float32)
        prices = (level.regularisation * (unit_mm / cells.spacing_mm) ** 2).astype(np.float32)
        moving, warp = standardised(source, self._window_mm), warp.resampled(cells)
        for _ in range(level.steps):
            moved = warp_scan(moving, target.grid, warp).voxels
            if not self._same_contrast:
                moved *= self._polarity(moved)
            weights = warp_labels(focus, cells, warp, outside=0).voxels * np.float32(1 / 255)
            equations = normal_equations(target.voxels, moved, self._cell, scales, weights)
            held = warp.shifts_mm * np.float32(level.elasticity / unit_mm)
            step = np.clip(_STEP_GAIN * smooth_step(equations, held, prices, _SWEEPS), -1, 1)
            warp = warp.after(step * np.float32(unit_mm), cells)
        return warp

    def _polarity(self, moved: np.ndarray) -> np.ndarray:
        """1 where the two images rise together, and -1 where one falls as the other rises."""
        covariance = _local_mean(moved * self._target.voxels, self._target.grid, self._window_mm)
        return np.clip(covariance / np.float32(_CLEAR_COVARIANCE), -1, 1)


def standardised(image: ByteImage, sigma_mm: float) -> Volume:
    """Each voxel's deviation from its neighbourhood's mean, in standard deviations."""
    deviations = image.voxels - _local_mean(image.voxels, image.grid, sigma_mm)
    variances = _local_mean(np.square(deviations), image.grid, sigma_mm)
    deviations /= np.sqrt(variances + np.float32(_NOISE**2))
    return Volume(deviations, image.grid)


def _local_mean(voxels: np.ndarray, grid: Grid, sigma_mm: float) -> np.ndarray:
    """Nearly a Gaussian, most of which is applied on a coarser grid."""
    coarse = grid.coarsened(sigma_mm / 1.5)
    blurred = gaussian(rescale(voxels, grid, coarse), 0.8 * sigma_mm / coarse.spacing_mm)
    return rescale(blurred, coarse, grid)


@kernel
def normal_equations(
    fixed: np.ndarray, moved: np.ndarray, cell: np.ndarray, scales: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Each cell's weighted mean of gg' (as xx, xy, xz, yy, yz, zz) and then of g times r.

    r is `moved - fixed`, and g the mean of their gradients times `scales`. Both images have a
    margin of one voxel around the cells.
    """
    result = np.empty((*weights.shape, 9), np.float32)
    width = fixed.shape[2] - 2
    sums, rows = np.empty((9, width), np.float32), np.empty((5, width), np.float32)
    x, y, z, r, w = rows[0], rows[1], rows[2], rows[3], rows[4]
    share = np.float32(1 / cell.prod())
    for a in range(weights.shape[0]):
        for b in range(weights.shape[1]):
            sums[:] = 0
            for i in range(a * cell[0] + 1, (a + 1) * cell[0] + 1):
                for j in range(b * cell[1] + 1, (b + 1) * cell[1] + 1):
                    _slope(fixed, moved, (i + 1, j, 1), (i - 1, j, 1), scales[0], x)
                    _slope(fixed, moved, (i, j + 1, 1), (i, j - 1, 1), scales[1], y)
                    _slope(fixed, moved, (i, j, 2), (i, j, 0), scales[2], z)
                    for k in range(width):
                        r[k] = moved[i, j, k + 1] - fixed[i, j, k + 1]
                        w[k] = np.float32(1) / (abs(r[k]) + np.float32(_ROBUSTNESS))
                    for n, (p, q) in enumerate(_PRODUCTS):
                        for k in range(width):
                            sums[n, k] += w[k] * rows[p, k] * rows[q, k]
            for c in range(weights.shape[2]):
                for n in range(9):
                    total = np.float32(0)
                    for k in range(np.uint64(c * cell[2]), np.uint64((c + 1) * cell[2])):
                        total += sums[n, k]
                    result[a, b, c, n] = total * share * weights[a, b, c]
    return result


_PRODUCTS = (0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2), (0, 3), (1, 3), (2, 3)
type _Index = tuple[int, int, int]


@kernel
def _slope(
    fixed: np.ndarray, moved: np.ndarray, to: _Index, since: _Index, scale: float, row: np.ndarray
) -> None:
    a, b = fixed[to[0], to[1], to[2] :], fixed[since[0], since[1], since[2] :]
    c, d = moved[to[0], to[1], to[2] :], moved[since[0], since[1], since[2] :]
    for k in range(len(row)):
        row[k] = (a[k] - b[k] + c[k] - d[k]) * (scale * np.float32(0.25))


@kernel
def smooth_step(
    equations: np.ndarray, held: np.ndarray, prices: np.ndarray, sweeps: int
) -> np.ndarray:
    """The step that minimises the cells' quadratic costs plus the roughness of `held + step`.

    Neighbours along an axis pay its price times their squared difference. It is solved by
    red-black over-relaxation.
    """
    ni, nj, nk, _ = held.shape
    pull = np.float32(2) * prices.sum()
    inverses, sides = _cell_systems(equations, held, pull)
    total, side = held.copy(), np.empty((nk, 3), np.float32)
    omega = np.float32(_OVER_RELAXATION)
    for turn in range(2 * sweeps):
        for i in range(ni):
            for j in range(nj):
                row, inverse = total[i, j], inverses[i, j]
                a, b = total[max(i - 1, 0), j].ravel(), total[min(i + 1, ni - 1), j].ravel()
                c, d = total[i, max(j - 1, 0)].ravel(), total[i, min(j + 1, nj - 1)].ravel()
                flat, constant = side.ravel(), sides[i, j].ravel()
                for n in range(3 * nk):
                    flat[n] = constant[n] + prices[0] * (a[n] + b[n]) + prices[1] * (c[n] + d[n])
                for at in range((i + j + turn) % 2, nk, 2):
                    k, k0, k1 = (
                        np.uint64(at),
                        np.uint64(max(at - 1, 0)),
                        np.uint64(min(at + 1, nk - 1)),
                    )
                    x = side[k, 0] + prices[2] * (row[k0, 0] + row[k1, 0])
                    y = side[k, 1] + prices[2] * (row[k0, 1] + row[k1, 1])
                    z = side[k, 2] + prices[2] * (row[k0, 2] + row[k1, 2])
                    for axis, (p, q, r) in enumerate(((0, 1, 2), (1, 3, 4), (2, 4, 5))):
                        best = inverse[k, p] * x + inverse[k, q] * y + inverse[k, r] * z
                        row[k, axis] += omega * (best - row[k, axis])
    return total - held


@kernel
def _cell_systems(
    equations: np.ndarray, held: np.ndarray, pull: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's inverse matrix, and the right-hand side less what its neighbours add."""
    inverses, sides = np.empty((*held.shape[:3], 6), np.float32), np.empty_like(held)
    rows, shifts = equations.reshape(-1, 9), held.reshape(-1, 3)
    inverse, side = inverses.reshape(-1, 6), sides.reshape(-1, 3)
    damping = np.float32(_DAMPING) * pull
    for n in range(len(rows)):
        xx, yy, zz = rows[n, 0] + damping, rows[n, 3] + damping, rows[n, 5] + damping
        xy, xz, yz = rows[n, 1], rows[n, 2], rows[n, 4]
        x, y, z = shifts[n, 0], shifts[n, 1], shifts[n, 2]
        side[n, 0] = xx * x + xy * y + xz * z - rows[n, 6]
        side[n, 1] = xy * x + yy * y + yz * z - rows[n, 7]
        side[n, 2] = xz * x + yz * y + zz * z - rows[n, 8]
        xx, yy, zz = xx + pull, yy + pull, zz + pull
        minors = (
            yy * zz - yz * yz,
            xz * yz - xy * zz,
            xy * yz - xz * yy,
            xx * zz - xz * xz,
            xy * xz - xx * yz,
            xx * yy - xy * xy,
        )
        scale = np.float32(1) / (xx * minors[0] + xy * minors[1] + xz * minors[2])
        for m in range(6):
            inverse[n, m] = minors[m] * scale
    return inverses, sides
