"""A warp's Jacobian and inverse, and the removal of its folds."""

from dataclasses import replace
from itertools import count

import numpy as np

from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.resample import Warp, vector_at
from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.threads import chunks, thread_map

_LEAST_JACOBIAN = 0.01
"""At the corners of a cell. The margin keeps its inside, and a rounded field, from folding."""
_LOCAL_ROUNDS = 60
_TOLERANCE_MM = 1e-3
_MOST_NEWTON_STEPS = 100
_POINTS_PER_TASK = 2**16

type _Vector = tuple[float, float, float]


def jacobian(warp: Warp) -> np.ndarray:
    """The determinant at each node of the warp's grid, by central differences."""
    means = _determinants(warp.shifts_mm, warp.shift_grid.spacing_mm.astype(np.float32))
    return means * np.float32(np.linalg.det(warp.affine))


def unfolded(warp: Warp) -> Warp:
    """The warp, smoothed around its folds until it has none."""
    shifts, spacing_mm = warp.shifts_mm.copy(), warp.shift_grid.spacing_mm.astype(np.float32)
    suspects = np.ones(shifts.shape[:3], bool)
    for attempt in count():
        if not _smooth_folds(shifts, spacing_mm, suspects, 1 + attempt // 10):
            break
        if attempt >= _LOCAL_ROUNDS:  # no shift at all has no fold, so this must end
            shifts *= np.float32(0.95)
            suspects[:] = True
    return replace(warp, shifts_mm=shifts)


def inverse_points(warp: Warp, points_mm: np.ndarray) -> np.ndarray:
    """The target points that a warp without folds takes to these, shaped (..., 3)."""
    goals = transform_points(np.linalg.inv(warp.affine), points_mm).reshape(-1, 3)
    found, to_index = np.empty_like(goals), warp.shift_grid.inverse
    thread_map(
        lambda part: _solve(warp.shifts_mm, to_index, goals[part], found[part]),
        chunks(len(goals), _POINTS_PER_TASK),
    )
    return found.reshape(np.shape(points_mm))


def inverse(warp: Warp, grid: Grid) -> Warp:
    """The warp from source to target, exact at the nodes of a regular grid in the source."""
    nodes_mm = grid.to_mm(np.moveaxis(np.indices(grid.shape), 0, 3))
    shifts_mm = transform_points(warp.affine, inverse_points(warp, nodes_mm)) - nodes_mm
    return Warp(np.linalg.inv(warp.affine), shifts_mm.astype(np.float32), grid)


@inlined
def _triple(a: _Vector, b: _Vector, c: _Vector) -> float:
    return (
        a[0] * (b[1] * c[2] - b[2] * c[1])
        + a[1] * (b[2] * c[0] - b[0] * c[2])
        + a[2] * (b[0] * c[1] - b[1] * c[0])
    )


@inlined
def _edge(shifts: np.ndarray, first: tuple, last: tuple, axis: int, spacing: np.ndarray) -> _Vector:
    """What the warp makes of a unit step along an axis, between two nodes."""
    scale = np.float32(1) / spacing[axis]
    return (
        (shifts[(*last, 0)] - shifts[(*first, 0)]) * scale + np.float32(axis == 0),
        (shifts[(*last, 1)] - shifts[(*first, 1)]) * scale + np.float32(axis == 1),
        (shifts[(*last, 2)] - shifts[(*first, 2)]) * scale + np.float32(axis == 2),
    )


@inlined
def _corners(
    shifts: np.ndarray, i: int, j: int, k: int, spacing: np.ndarray
) -> tuple[np.float32, np.float32]:
    """The least and the mean determinant of the eight cells that meet at a node."""
    ni, nj, nk, _ = shifts.shape
    at = i, j, k
    xs = (
        _edge(shifts, (max(i - 1, 0), j, k), at, 0, spacing),
        _edge(shifts, at, (min(i + 1, ni - 1), j, k), 0, spacing),
    )
    ys = (
        _edge(shifts, (i, max(j - 1, 0), k), at, 1, spacing),
        _edge(shifts, at, (i, min(j + 1, nj - 1), k), 1, spacing),
    )
    zs = (
        _edge(shifts, (i, j, max(k - 1, 0)), at, 2, spacing),
        _edge(shifts, at, (i, j, min(k + 1, nk - 1)), 2, spacing),
    )
    least, total = np.float32(np.inf), np.float32(0)
    for x in xs:
        for y in ys:
            for z in zs:
                determinant = _triple(x, y, z)
                least, total = min(least, determinant), total + determinant
    return least, total / np.float32(8)


@kernel
def _determinants(shifts: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    means = np.empty(shifts.shape[:3], np.float32)
    for i, j, k in np.ndindex(means.shape):
        means[i, j, k] = _corners(shifts, i, j, k, spacing)[1]
    return means


@kernel
def _smooth_folds(
    shifts: np.ndarray, spacing: np.ndarray, suspects: np.ndarray, radius: int
) -> int:
    """Smooth once within a radius of each folded suspect, and count them. Updates the suspects."""
    ni, nj, nk = suspects.shape
    near, folded = np.zeros_like(suspects), 0
    for i, j, k in np.ndindex(ni, nj, nk):
        if suspects[i, j, k] and _corners(shifts, i, j, k, spacing)[0] < _LEAST_JACOBIAN:
            folded += 1
            _mark(near, i, j, k, radius)
    suspects[:] = False
    for i, j, k in np.ndindex(ni, nj, nk):
        if near[i, j, k]:
            _mark(suspects, i, j, k, 1)
            for axis in range(3):
                total = shifts[max(i - 1, 0), j, k, axis] + shifts[min(i + 1, ni - 1), j, k, axis]
                total += shifts[i, max(j - 1, 0), k, axis] + shifts[i, min(j + 1, nj - 1), k, axis]
                total += shifts[i, j, max(k - 1, 0), axis] + shifts[i, j, min(k + 1, nk - 1), axis]
                shifts[i, j, k, axis] = (shifts[i, j, k, axis] + total / 6) / 2
    return folded


@inlined
def _mark(mask: np.ndarray, i: int, j: int, k: int, radius: int) -> None:
    a, b, c = max(i - radius, 0), max(j - radius, 0), max(k - radius, 0)
    mask[a : i + radius + 1, b : j + radius + 1, c : k + radius + 1] = True


@kernel
def _miss(shifts: np.ndarray, to_index: np.ndarray, at: _Vector, goal: _Vector) -> _Vector:
    a, b, c = vector_at(shifts, to_index, at[0], at[1], at[2])
    return at[0] + a - goal[0], at[1] + b - goal[1], at[2] + c - goal[2]


@inlined
def _plus(first: _Vector, factor: float, second: _Vector) -> _Vector:
    return (
        first[0] + factor * second[0],
        first[1] + factor * second[1],
        first[2] + factor * second[2],
    )


@inlined
def _length(vector: _Vector) -> float:
    return np.sqrt(vector[0] ** 2 + vector[1] ** 2 + vector[2] ** 2)


@kernel
def _solve(shifts: np.ndarray, to_index: np.ndarray, goals: np.ndarray, found: np.ndarray) -> None:
    """Newton's method for x + shift(x) = goal, with steps of at most a cell, halved until good."""
    cell_mm = 1 / max(to_index[0, 0], to_index[1, 1], to_index[2, 2])
    nudge = 0.02 * cell_mm
    for n in range(len(goals)):
        goal = goals[n, 0], goals[n, 1], goals[n, 2]
        at = _plus(goal, -1.0, _miss(shifts, to_index, goal, goal))
        miss = _miss(shifts, to_index, at, goal)
        for _ in range(_MOST_NEWTON_STEPS):
            if _length(miss) < _TOLERANCE_MM:
                break
            reached = _plus(goal, 1.0, miss)
            x = _miss(shifts, to_index, (at[0] + nudge, at[1], at[2]), reached)
            y = _miss(shifts, to_index, (at[0], at[1] + nudge, at[2]), reached)
            z = _miss(shifts, to_index, (at[0], at[1], at[2] + nudge), reached)
            step = _triple(miss, y, z), _triple(x, miss, z), _triple(x, y, miss)
            size = -min(nudge / max(_triple(x, y, z), 1e-12), cell_mm / (_length(step) + 1e-30))
            for _ in range(4):
                tried = _plus(at, size, step)
                new_miss = _miss(shifts, to_index, tried, goal)
                if _length(new_miss) < _length(miss):
                    break
                size /= 2
            at, miss = tried, new_miss
        found[n, 0], found[n, 1], found[n, 2] = at
