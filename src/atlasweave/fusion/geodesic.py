"""Geodesic and Euclidean distance transforms of 3D arrays."""

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.runtime.errors import InputError
from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.lanes import LANES, Lanes, load, repeated, root, store

_WALL = 1e18
"""The intensity around the image. No path pays for a step onto it, and its square is finite."""


def geodesic_distance(
    image: ArrayLike,
    seeds: ArrayLike,
    *,
    spacing_mm: ArrayLike,
    gamma: float,
    sweeps: int | None = None,
    reach_mm: float = np.inf,
) -> np.ndarray:
    """The length of the shortest path from any seed, where changes of intensity add length.

    A step between two of 26 neighbours costs ``sqrt(mm**2 + (gamma * change)**2)``, which is
    equation 1 of Wang et al., "Geodesic Patch-based Segmentation" (MICCAI 2014). Paths are found
    by Toivanen's raster scan.

    Parameters
    ----------
    image : (I, J, K) array of finite numbers
    seeds : (I, J, K) array
        Non-zero where the distance is 0.
    spacing_mm : float, or one per axis
    gamma : float
        Millimetres per unit of intensity.
    sweeps : int, optional
        The most pairs of a forward and a backward pass. By default they repeat until nothing
        changes, and the result equals Dijkstra's. Fewer give an upper bound.
    reach_mm : float, optional
        Distances stop growing here, which saves time.

    Returns
    -------
    (I, J, K) float32 array, in mm. Without a seed, it is `reach_mm` everywhere.

    Examples
    --------
    >>> image = np.array([[[0, 0, 4]]])
    >>> geodesic_distance(image, [[[1, 0, 0]]], spacing_mm=3, gamma=1).tolist()
    [[[0.0, 3.0, 8.0]]]
    """
    image = np.asarray(image)
    seeds, spacing = _checked(seeds, spacing_mm, reach_mm)
    if image.shape != seeds.shape:
        raise InputError(f"The image has shape {image.shape}, but the seeds have {seeds.shape}.")
    if not 0 <= gamma < np.inf:
        raise InputError(f"gamma must be finite and at least 0, not {gamma}.")
    if sweeps is not None and sweeps < 1:
        raise InputError(f"sweeps must be at least 1 or None, not {sweeps}.")
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise InputError("The image holds NaN or infinite values. Replace them first.")
    planes, rows, width = image.shape
    inner = np.s_[1:-1, 1:-1, 1 : width + 1]
    heights = np.full((planes + 2, rows + 2, -(-width // LANES) * LANES + 2), _WALL, np.float32)
    np.multiply(image, np.float32(gamma), out=heights[inner])
    distances = np.full(heights.shape, reach_mm, np.float32)
    np.copyto(distances[inner], 0, where=seeds)
    changed_in = np.full(heights.shape[:2], -2, np.int32)
    changed_in[1:-1, 1:-1][seeds.any(axis=2)] = 0
    squares = (spacing**2).astype(np.float32)
    _scan(heights, distances, changed_in, squares, 2 * (sweeps or heights.size))
    result = heights.ravel()[: image.size].reshape(image.shape)  # fresh memory would cost more
    result[:] = distances[inner]
    return result


def euclidean_distance(seeds: ArrayLike, *, spacing_mm: ArrayLike, reach_mm: float) -> np.ndarray:
    """The exact distance in mm to the nearest seed, up to `reach_mm`, as float32."""
    seeds, spacing = _checked(seeds, spacing_mm, reach_mm)
    squares = np.where(seeds, np.float32(0), np.float32(reach_mm) ** 2)
    for step in spacing:
        size, *others = squares.shape
        radius = int(min(reach_mm / step, size))
        spread = _spread(squares.reshape(size, -1), np.float32(step), radius)
        squares = spread.reshape(*others, size)
    return np.sqrt(squares, out=squares)


def _checked(
    seeds: ArrayLike, spacing_mm: ArrayLike, reach_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    mask, spacing = np.ascontiguousarray(seeds, bool), np.asarray(spacing_mm, float)
    if mask.ndim != 3 or not mask.size:
        raise InputError(f"The seeds must be a 3D array, not one of shape {mask.shape}.")
    if spacing.shape not in {(), (3,)} or not np.all((spacing > 0) & np.isfinite(spacing)):
        raise InputError(f"spacing_mm must be one or three positive lengths, not {spacing}.")
    if not reach_mm > 0:
        raise InputError(f"reach_mm must be positive, not {reach_mm}.")
    return mask, np.broadcast_to(spacing, 3)


@inlined
def _lesser(first: np.float32, second: np.float32) -> np.float32:
    return first if first < second else second  # unlike min(), a single instruction


@inlined
def _step(height: Lanes, heights: np.ndarray, at: int, square_mm: np.float32) -> Lanes:
    change = height - load(heights, at)
    return root(repeated(square_mm) + change * change)


@kernel
def _scan(
    heights: np.ndarray,
    distances: np.ndarray,
    changed_in: np.ndarray,
    squares: np.ndarray,
    passes: int,
) -> None:
    """`changed_in` is the last pass that lowered each row: only fresh rows are looked at again."""
    planes, rows, width = heights.shape[0] - 2, heights.shape[1] - 2, heights.shape[2] - 2
    best, costs = np.empty(width, np.float32), np.empty(width, np.float32)
    zero = np.float32(0)
    for turn in range(passes):
        back = 1 if turn % 2 else -1
        settled = turn > 0
        for plane in range(planes):
            i = planes - plane if turn % 2 else plane + 1
            for row in range(rows):
                j = rows - row if turn % 2 else row + 1
                around = max(changed_in[i + back, j - 1], changed_in[i + back, j + 1])
                nearest = max(changed_in[i + back, j], changed_in[i, j + back], changed_in[i, j])
                if max(around, nearest) < turn - 1:
                    continue
                here, carried = (i * (rows + 2) + j) * (width + 2) + 1, np.float32(np.inf)
                # The serial part trails by one run, so that it overlaps the square roots.
                for run in range(0, width + LANES, LANES):
                    k = width - LANES - run if turn % 2 else run
                    if run < width:
                        height, least = load(heights, here + k), load(distances, here + k)
                        store(costs, k, _step(height, heights, here + k + back, squares[2]))
                        for source in range(4):
                            di, dj = (back, source - 1) if source < 3 else (0, back)
                            if changed_in[i + di, j + dj] < turn - 1:
                                continue
                            there = here + k + (di * (rows + 2) + dj) * (width + 2)
                            straight = (squares[0] if di else zero) + (squares[1] if dj else zero)
                            for dk in (-1, 0, 1):
                                square = straight + squares[2] if dk else straight
                                step = _step(height, heights, there + dk, square)
                                least = min(load(distances, there + dk) + step, least)
                        store(best, k, least)
                    for n in range(LANES if run else 0):
                        at = np.uint64(k + 2 * LANES - 1 - n if turn % 2 else k - LANES + n)
                        best[at] = carried = _lesser(carried + costs[at], best[at])
                lowered = False
                for k in range(width):
                    lowered |= best[k] < distances[i, j, k + 1]
                    distances[i, j, k + 1] = best[k]
                if lowered:
                    changed_in[i, j] = turn
                    settled = False
        if settled:
            return


@kernel
def _spread(squares: np.ndarray, step: np.float32, radius: int) -> np.ndarray:
    """The lower envelope of parabolas along the first axis, which becomes the last."""
    size, count = squares.shape
    result = np.empty((count, size), np.float32)
    best = np.empty(256, np.float32)
    for start in range(0, count, len(best)):
        width = min(len(best), count - start)
        for n in range(size):
            best[:] = np.inf
            for away in range(min(radius, max(n, size - 1 - n)) + 1):
                rise = np.float32(away * away) * step * step
                low, high = max(n - away, 0), min(n + away, size - 1)
                for k in range(width):
                    at = np.uint64(start + k)
                    below, above = squares[low, at] + rise, squares[high, at] + rise
                    best[k] = _lesser(below, _lesser(above, best[k]))
            for k in range(width):
                result[np.uint64(start + k), n] = best[k]
    return result
