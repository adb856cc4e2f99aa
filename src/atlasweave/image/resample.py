"""Moving voxels from one grid to another."""

from dataclasses import dataclass, field

import numpy as np

from atlasweave.image.filters import blend_axis
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.volumes import OUTSIDE, LabelMap, Volume
from atlasweave.runtime.kernels import inlined, kernel


@dataclass(frozen=True, eq=False)
class Warp:
    """Takes a target point `x` to the source point `affine @ (x + shift(x))`, in mm.

    `shifts_mm` has shape (*shift_grid.shape, 3). Beyond its regular grid, the edge repeats.
    A warp with shifts can be sampled onto regular grids only.
    """

    affine: np.ndarray = field(default_factory=lambda: np.eye(4))
    shifts_mm: np.ndarray = field(default_factory=lambda: np.zeros((1, 1, 1, 3), np.float32))
    shift_grid: Grid = field(default_factory=lambda: Grid.regular((1, 1, 1), 1))

    def shifts_at(self, points_mm: np.ndarray) -> np.ndarray:
        points = np.ascontiguousarray(points_mm, float).reshape(-1, 3)
        shifts = _interpolate_vectors(self.shifts_mm, self.shift_grid.inverse, points)
        return shifts.reshape(points_mm.shape)

    def apply(self, points_mm: np.ndarray) -> np.ndarray:
        return transform_points(self.affine, points_mm + self.shifts_at(points_mm))

    def after(self, shifts_mm: np.ndarray, grid: Grid) -> Warp:
        """The warp that first applies some shifts, which lie on a regular grid, and then this."""
        to_index = self.shift_grid.inverse
        composed = _composed(self.shifts_mm, to_index, shifts_mm, grid.affine)
        return Warp(self.affine, composed, grid)

    def resampled(self, grid: Grid) -> Warp:
        return self.after(np.zeros((*grid.shape, 3), np.float32), grid)


def rescale(voxels: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Linear resampling as float32, which averages where the target is coarser."""
    if not (source.is_regular and target.is_regular):
        spacing = np.minimum(source.spacing_mm, target.spacing_mm)
        if not target.is_regular:
            return warp_scan(Volume(voxels, source), target).voxels.astype(np.float32, copy=False)
        straight = warp_scan(Volume(voxels, source), target.with_spacing(spacing))
        voxels, source = straight.voxels, straight.grid
    steps, firsts = target.spacing_mm / source.spacing_mm, source.to_index(target.origin_mm)
    for axis, (first, step) in enumerate(zip(firsts.tolist(), steps.tolist(), strict=True)):
        start, count = round(first), target.shape[axis]
        drift = max(abs(first - start), abs(first - start + (step - 1) * (count - 1)))
        if drift < 1e-5 and 0 <= start <= voxels.shape[axis] - count:
            voxels = voxels[(slice(None),) * axis + (slice(start, start + count),)]
        else:
            voxels = blend_axis(voxels, axis, *_tents(first, step, count, max(step, 1.0)))
    return np.ascontiguousarray(voxels, np.float32)


def rescale_scan[V: Volume](scan: V, grid: Grid) -> V:
    """`rescale` that keeps bytes as bytes."""
    if grid.matches(scan.grid):
        return type(scan)(np.ascontiguousarray(scan.voxels), grid)
    voxels = rescale(scan.voxels, scan.grid, grid)
    is_bytes = scan.voxels.dtype == np.uint8
    return type(scan)((voxels + 0.5).astype(np.uint8) if is_bytes else voxels, grid)


def warp_scan[V: Volume](scan: V, grid: Grid, warp: Warp | None = None) -> V:
    """Trilinear samples of bytes or float32. Beyond the scan, its edge repeats."""
    result = np.empty(grid.shape, scan.voxels.dtype)
    rounding = np.float32(0.5 if result.dtype == np.uint8 else 0)
    mapping = index_mapping(scan.grid, grid, warp or Warp())
    _sample_linear(np.ascontiguousarray(scan.voxels), mapping, rounding, result)
    return type(scan)(result, grid)


def warp_labels(
    labels: LabelMap, grid: Grid, warp: Warp | None = None, *, outside: int = OUTSIDE
) -> LabelMap:
    """Nearest-neighbour samples. Points beyond the map get the label `outside`."""
    result = np.empty(grid.shape, labels.voxels.dtype)
    mapping = index_mapping(labels.grid, grid, warp or Warp())
    _sample_nearest(np.ascontiguousarray(labels.voxels), mapping, outside, result)
    return LabelMap(result, grid)


IndexMapping = tuple[np.ndarray, np.ndarray, np.ndarray]
_Sides = tuple[np.uint64, np.uint64, np.float32]


def index_mapping(source: Grid, target: Grid, warp: Warp) -> IndexMapping:
    """The warp in voxels: a matrix, shifts already resampled along rows, and their placement."""
    to_source = source.inverse @ warp.affine
    to_shifts = warp.shift_grid.inverse @ target.affine
    along_row = _tents(to_shifts[2, 3], to_shifts[2, 2], target.shape[2], 1.0)
    rows = blend_axis(_in_voxels(warp.shifts_mm, to_source), 3, *along_row)
    return (to_source @ target.affine).astype(np.float32), rows, to_shifts.astype(np.float32)


@kernel
def _tents(first: float, step: float, count: int, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """For `blend_axis`: weights that fall to zero at `reach` from evenly spaced centres."""
    radius = np.round(radius, 5)
    firsts = np.empty(count, np.intp)
    weights = np.empty((count, int(np.ceil(2 * radius))), np.float32)
    for n in range(count):
        centre, total = np.round(first + step * n, 5), 0.0
        firsts[n] = np.floor(centre - radius) + 1
        for tap in range(weights.shape[1]):
            # Rounding must not let a voxel at the very reach leak in.
            weights[n, tap] = max(np.round(radius - abs(firsts[n] + tap - centre), 7), 0)
            total += weights[n, tap]
        for tap in range(weights.shape[1]):
            weights[n, tap] /= total
    return firsts, weights


@kernel
def _in_voxels(shifts_mm: np.ndarray, to_source: np.ndarray) -> np.ndarray:
    """The shifts in source voxels, with their components before the last axis."""
    ni, nj, nk, _ = shifts_mm.shape
    result = np.empty((ni, nj, 3, nk), np.float32)
    for i in range(ni):
        for j in range(nj):
            for axis in range(3):
                a, b, c = to_source[axis, 0], to_source[axis, 1], to_source[axis, 2]
                for k in range(nk):
                    x, y, z = shifts_mm[i, j, k, 0], shifts_mm[i, j, k, 1], shifts_mm[i, j, k, 2]
                    result[i, j, axis, k] = a * x + b * y + c * z
    return result


@inlined
def straddle(position: float, size: int) -> _Sides:
    """The voxels on both sides of a position, and the second one's share."""
    clamped = min(max(np.float32(position), np.float32(0)), np.float32(size - 1))
    low = np.int32(clamped)
    return np.uint64(low), np.uint64(low + (low < size - 1)), clamped - np.float32(low)


@inlined
def _mix(first: float, second: float, share: np.float32) -> np.float32:
    return np.float32(first) + share * (np.float32(second) - np.float32(first))


@kernel
def locate_row(mapping: IndexMapping, i: int, j: int, positions: np.ndarray) -> None:
    matrix, rows, to_shifts = mapping
    i0, i1, fi = straddle(to_shifts[0, 0] * i + to_shifts[0, 3], rows.shape[0])
    j0, j1, fj = straddle(to_shifts[1, 1] * j + to_shifts[1, 3], rows.shape[1])
    for axis in range(3):
        start = np.float32(matrix[axis, 0] * i + matrix[axis, 1] * j + matrix[axis, 3])
        step = matrix[axis, 2]
        for k in range(positions.shape[1]):
            near = _mix(rows[i0, j0, axis, k], rows[i0, j1, axis, k], fj)
            far = _mix(rows[i1, j0, axis, k], rows[i1, j1, axis, k], fj)
            positions[axis, k] = start + step * np.float32(np.int32(k)) + _mix(near, far, fi)


@kernel
def _sample_linear(
    voxels: np.ndarray, mapping: IndexMapping, rounding: np.float32, result: np.ndarray
) -> None:
    width = result.shape[2]
    flat = voxels.ravel()
    strides = (voxels.shape[1] * voxels.shape[2], voxels.shape[2], 1)
    di = np.uint64(strides[0] * (voxels.shape[0] > 1))
    dj = np.uint64(strides[1] * (voxels.shape[1] > 1))
    dk = np.uint64(voxels.shape[2] > 1)
    shares = np.empty((3, width), np.float32)
    firsts = np.empty(width, np.uint32)
    corners = np.empty((8, width), voxels.dtype)
    # Only the look-ups are scalar; the loops before and after them vectorise.
    for i in range(result.shape[0]):
        for j in range(result.shape[1]):
            locate_row(mapping, i, j, shares)
            firsts[:] = 0
            for axis in range(3):
                last = np.float32(voxels.shape[axis] - 1)
                last_low = np.int32(max(voxels.shape[axis] - 2, 0))
                stride = np.uint32(strides[axis])
                for k in range(width):
                    position = min(max(shares[axis, k], np.float32(0)), last)
                    low = min(np.int32(position), last_low)
                    shares[axis, k] = position - np.float32(low)
                    firsts[k] += np.uint32(low) * stride
            for k in range(width):
                at = np.uint64(firsts[k])
                corners[0, k], corners[1, k] = flat[at], flat[at + dk]
                corners[2, k], corners[3, k] = flat[at + dj], flat[at + dj + dk]
                at += di
                corners[4, k], corners[5, k] = flat[at], flat[at + dk]
                corners[6, k], corners[7, k] = flat[at + dj], flat[at + dj + dk]
            for k in range(width):
                fi, fj, fk = shares[0, k], shares[1, k], shares[2, k]
                a, b = (
                    _mix(corners[0, k], corners[1, k], fk),
                    _mix(corners[2, k], corners[3, k], fk),
                )
                c, d = (
                    _mix(corners[4, k], corners[5, k], fk),
                    _mix(corners[6, k], corners[7, k], fk),
                )
                result[i, j, k] = _mix(_mix(a, b, fj), _mix(c, d, fj), fi) + rounding


@kernel
def _sample_nearest(
    voxels: np.ndarray, mapping: IndexMapping, outside: int, result: np.ndarray
) -> None:
    positions = np.empty((3, result.shape[2]), np.float32)
    ni, nj, nk = voxels.shape
    for i in range(result.shape[0]):
        for j in range(result.shape[1]):
            locate_row(mapping, i, j, positions)
            for k in range(result.shape[2]):
                a, b, c = positions[0, k] + 0.5, positions[1, k] + 0.5, positions[2, k] + 0.5
                if 0 <= a < ni and 0 <= b < nj and 0 <= c < nk:
                    result[i, j, k] = voxels[np.uint32(a), np.uint32(b), np.uint32(c)]
                else:
                    result[i, j, k] = outside


@inlined
def vector_at(
    vectors: np.ndarray, to_index: np.ndarray, x: float, y: float, z: float
) -> tuple[np.float32, np.float32, np.float32]:
    """The vectors lie on a regular grid."""
    i = straddle(to_index[0, 0] * x + to_index[0, 3], vectors.shape[0])
    j = straddle(to_index[1, 1] * y + to_index[1, 3], vectors.shape[1])
    k = straddle(to_index[2, 2] * z + to_index[2, 3], vectors.shape[2])
    return (
        _between(vectors, i, j, k, 0),
        _between(vectors, i, j, k, 1),
        _between(vectors, i, j, k, 2),
    )


@inlined
def _between(vectors: np.ndarray, i: _Sides, j: _Sides, k: _Sides, axis: int) -> np.float32:
    (i0, i1, fi), (j0, j1, fj), (k0, k1, fk) = i, j, k
    a = _mix(vectors[i0, j0, k0, axis], vectors[i0, j0, k1, axis], fk)
    b = _mix(vectors[i0, j1, k0, axis], vectors[i0, j1, k1, axis], fk)
    c = _mix(vectors[i1, j0, k0, axis], vectors[i1, j0, k1, axis], fk)
    d = _mix(vectors[i1, j1, k0, axis], vectors[i1, j1, k1, axis], fk)
    return _mix(_mix(a, b, fj), _mix(c, d, fj), fi)


@kernel
def _interpolate_vectors(
    vectors: np.ndarray, to_index: np.ndarray, points_mm: np.ndarray
) -> np.ndarray:
    result = np.empty(points_mm.shape, np.float32)
    for n in range(len(points_mm)):
        x, y, z = points_mm[n, 0], points_mm[n, 1], points_mm[n, 2]
        result[n, 0], result[n, 1], result[n, 2] = vector_at(vectors, to_index, x, y, z)
    return result


@kernel
def _composed(
    vectors: np.ndarray, to_index: np.ndarray, first: np.ndarray, to_mm: np.ndarray
) -> np.ndarray:
    result = np.empty(first.shape, np.float32)
    for i, j, k in np.ndindex(first.shape[:3]):
        a, b, c = first[i, j, k, 0], first[i, j, k, 1], first[i, j, k, 2]
        x, y = to_mm[0, 0] * i + to_mm[0, 3], to_mm[1, 1] * j + to_mm[1, 3]
        d, e, f = vector_at(vectors, to_index, x + a, y + b, to_mm[2, 2] * k + to_mm[2, 3] + c)
        result[i, j, k, 0], result[i, j, k, 1], result[i, j, k, 2] = a + d, b + e, c + f
    return result
