"""Continuous deformable alignment, by Gauss-Newton steps on the descriptors' differences.

Each step linearises the differences around the present warp, and solves for the shift of each cell
that lowers them most, against the squared differences between neighbouring cells' shifts.
"""

from dataclasses import dataclass

import numpy as np

from atlasweave.alignment.descriptors import CHANNELS, self_similarity
from atlasweave.image.grid import Grid
from atlasweave.image.resample import Warp, rescale_scan, warp_labels, warp_scan
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.lanes import LANES, load, multiply_add, repeated, store
from atlasweave.runtime.simd import absolute_distance_16

_SWEEPS = 8
_OVER_RELAXATION = 1.5


@dataclass(frozen=True)
class ContinuousLevel:
    voxel: float
    """The voxel size, as a multiple of the aligner's spacing."""
    cell: int
    """The side of a cell, in voxels."""
    steps: int
    regularisation: float = 20
    """The price of a step's roughness, in grey levels."""
    elasticity: float = 0.3
    """The share of that price which the whole warp's roughness pays too."""
    gain: float = 1.5
    noise: float = 5
    intensity: float = 1

    def stage(self, target: ByteImage, spacing_mm: float, intensity: bool) -> ContinuousStage:
        return ContinuousStage(target, spacing_mm * self.voxel, self, intensity)


class ContinuousStage:
    def __init__(
        self, target: ByteImage, spacing_mm: float, level: ContinuousLevel, intensity: bool
    ) -> None:
        self.spacing_mm, self._level, self._intensity = spacing_mm, level, intensity
        grid = target.grid.coarsened(spacing_mm)
        voxel_mm = grid.spacing_mm
        self._cell = np.maximum(np.round(level.cell * spacing_mm / voxel_mm), 1).astype(int)
        counts = -(-np.array(grid.shape) // self._cell)
        padded = Grid.regular(counts * self._cell + 2, voxel_mm, grid.origin_mm - voxel_mm)
        first_mm = grid.origin_mm + (self._cell - 1) / 2 * voxel_mm
        self._grid, self._cells = padded, Grid.regular(counts, voxel_mm * self._cell, first_mm)
        self._target = self_similarity(rescale_scan(target, padded), intensity=intensity)
        self._centres_mm = self._cells.to_mm(np.moveaxis(np.indices(counts.tolist()), 0, 3))

    def refine(self, source: ByteImage, warp: Warp, focus: LabelMap) -> Warp:
        level, voxel_mm = self._level, self._grid.spacing_mm
        scales = (self.spacing_mm / voxel_mm / 4).astype(np.float32)
        prices = (level.regularisation * (self.spacing_mm / self._cells.spacing_mm) ** 2).astype("f4")
        warp = Warp(warp.affine, warp.shifts_at(self._centres_mm), self._cells)
        cw = np.array([1] * 12 + [level.intensity] * 4, np.float32)
        for _ in range(level.steps):
            moving = self_similarity(warp_scan(source, self._grid, warp), intensity=self._intensity)
            weights = warp_labels(focus, self._cells, warp, outside=0).voxels.astype(np.float32) / 255
            equations = _normal_equations(self._target, moving, self._cell, scales, weights, np.float32(level.noise), cw)
            held = warp.shifts_mm * np.float32(level.elasticity / self.spacing_mm)
            step = _solve(equations, held, prices)
            step = np.clip(level.gain * step, -1, 1) * np.float32(self.spacing_mm)
            warp = Warp(warp.affine, step + warp.shifts_at(self._centres_mm + step), self._cells)
        return warp


@kernel
def _normal_equations(
    fixed: np.ndarray, moved: np.ndarray, cell: np.ndarray, scales: np.ndarray, weights: np.ndarray, noise: float, cw: np.ndarray
) -> np.ndarray:
    """For each cell, J'J as xx, xy, xz, yy, yz, zz and then J'r, weighted as for an L1 loss."""
    result = np.zeros((*weights.shape, 9), np.float32)
    di, dj, dk = fixed.strides[:3]
    sums = np.empty(9 * LANES, np.float32)
    sx, sy, sz = scales
    factors = sx * sx, sx * sy, sx * sz, sy * sy, sy * sz, sz * sz, sx, sy, sz
    share = np.float32(1 / cell.prod())
    for a, b, c in np.ndindex(weights.shape):
        if not weights[a, b, c]:
            continue
        xx = xy = xz = yy = yz = zz = xr = yr = zr = repeated(0)
        for i in range(a * cell[0] + 1, (a + 1) * cell[0] + 1):
            for j in range(b * cell[1] + 1, (b + 1) * cell[1] + 1):
                for k in range(c * cell[2] + 1, (c + 1) * cell[2] + 1):
                    at = i * di + j * dj + k * dk
                    x = load(fixed, at + di) - load(fixed, at - di) + load(moved, at + di) - load(moved, at - di)
                    y = load(fixed, at + dj) - load(fixed, at - dj) + load(moved, at + dj) - load(moved, at - dj)
                    z = load(fixed, at + dk) - load(fixed, at - dk) + load(moved, at + dk) - load(moved, at - dk)
                    r = load(moved, at) - load(fixed, at)
                    distance = np.float32(absolute_distance_16(fixed, at, moved, at))
                    weight = repeated(np.float32(1) / (distance + np.float32(CHANNELS) * noise))
                    wx, wy, wz = weight * x, weight * y, weight * z
                    xx, xy, xz = multiply_add(wx, x, xx), multiply_add(wx, y, xy), multiply_add(wx, z, xz)
                    yy, yz, zz = multiply_add(wy, y, yy), multiply_add(wy, z, yz), multiply_add(wz, z, zz)
                    xr, yr, zr = multiply_add(wx, r, xr), multiply_add(wy, r, yr), multiply_add(wz, r, zr)
        for n, lanes in enumerate((xx, xy, xz, yy, yz, zz, xr, yr, zr)):
            store(sums, n * LANES, lanes * load(cw, 0))
        for n in range(9):
            total = np.float32(0)
            for lane in range(LANES):
                total += sums[n * LANES + lane]
            result[a, b, c, n] = total * factors[n] * share * weights[a, b, c]
    return result


@kernel
def _solve(equations: np.ndarray, held: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """The step that minimises its quadratic cost plus the roughness of `held + step`, by SOR."""
    ni, nj, nk, _ = held.shape
    total = held.copy()
    pi, pj, pk = prices
    diagonal = np.float32(2.02) * (pi + pj + pk)
    solved = np.empty((ni, nj, nk, 9), np.float32)
    for i, j, k in np.ndindex(ni, nj, nk):
        e, u = equations[i, j, k], held[i, j, k]
        a, b, c, d, f, g = e[0] + diagonal, e[1], e[2], e[3] + diagonal, e[4], e[5] + diagonal
        m0, m1, m2 = d * g - f * f, c * f - b * g, b * f - c * d
        inverse = np.float32(1) / (a * m0 + b * m1 + c * m2)
        s = solved[i, j, k]
        s[0], s[1], s[2] = m0 * inverse, m1 * inverse, m2 * inverse
        s[3], s[4], s[5] = (a * g - c * c) * inverse, (b * c - a * f) * inverse, (a * d - b * b) * inverse
        damping = diagonal - np.float32(2) * (pi + pj + pk)
        s[6] = (e[0] + damping) * u[0] + e[1] * u[1] + e[2] * u[2] - e[6]
        s[7] = e[1] * u[0] + (e[3] + damping) * u[1] + e[4] * u[2] - e[7]
        s[8] = e[2] * u[0] + e[4] * u[1] + (e[5] + damping) * u[2] - e[8]
    omega = np.float32(_OVER_RELAXATION)
    for sweep in range(2 * _SWEEPS):
        for i in range(ni):
            i0, i1 = max(i - 1, 0), min(i + 1, ni - 1)
            for j in range(nj):
                j0, j1 = max(j - 1, 0), min(j + 1, nj - 1)
                for k in range((i + j + sweep) % 2, nk, 2):
                    k0, k1 = max(k - 1, 0), min(k + 1, nk - 1)
                    x = solved[i, j, k, 6] + pi * (total[i0, j, k, 0] + total[i1, j, k, 0]) + pj * (total[i, j0, k, 0] + total[i, j1, k, 0]) + pk * (total[i, j, k0, 0] + total[i, j, k1, 0])
                    y = solved[i, j, k, 7] + pi * (total[i0, j, k, 1] + total[i1, j, k, 1]) + pj * (total[i, j0, k, 1] + total[i, j1, k, 1]) + pk * (total[i, j, k0, 1] + total[i, j, k1, 1])
                    z = solved[i, j, k, 8] + pi * (total[i0, j, k, 2] + total[i1, j, k, 2]) + pj * (total[i, j0, k, 2] + total[i, j1, k, 2]) + pk * (total[i, j, k0, 2] + total[i, j, k1, 2])
                    s = solved[i, j, k]
                    total[i, j, k, 0] += omega * (s[0] * x + s[1] * y + s[2] * z - total[i, j, k, 0])
                    total[i, j, k, 1] += omega * (s[1] * x + s[3] * y + s[4] * z - total[i, j, k, 1])
                    total[i, j, k, 2] += omega * (s[2] * x + s[4] * y + s[5] * z - total[i, j, k, 2])
    return total - held
