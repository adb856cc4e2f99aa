"""Matrix products of float32 volumes with channels last, read and written in place.

A matrix is a flat array with two tables of offsets, one for its rows and one for its columns.
Swapping the tables transposes it.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from atlasweave.image.offsets import flat_offsets
from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.lanes import LANES, load, multiply_add, repeated, store

Sides = tuple[int, ...]
Matrix = tuple[np.ndarray, np.ndarray, np.ndarray]
"""`values[rows[:, None] + columns]`."""

_ROWS = 6
"""Their sums fill twelve of AVX2's sixteen registers."""
_STEPS_AT_ONCE = 448
_ROWS_AT_ONCE = 32 * _ROWS
_VOXEL = (1, 1, 1)


@dataclass(frozen=True, eq=False)
class Windows:
    """A matrix with a row for each window of a volume, and a column for each tap and channel."""

    values: np.ndarray
    shape: Sides
    """How many windows lie along each axis."""
    corners: np.ndarray
    taps: np.ndarray

    @classmethod
    def around(cls, volume: np.ndarray, sides: Sides) -> Windows:
        """Centred on each voxel, with zeros beyond the volume. The sides are odd."""
        padded = np.pad(volume, [(side // 2, side // 2) for side in (*sides, 0)])
        return cls(padded.ravel(), *_tables(padded.shape, sides, _VOXEL))

    @classmethod
    def tiling(cls, volume: np.ndarray, sides: Sides = _VOXEL) -> Windows:
        """Side by side."""
        return cls(volume.ravel(), *_tables(volume.shape, sides, sides))

    def times(self, weights: np.ndarray) -> np.ndarray:
        """A volume with a channel for each of the weights' columns: a multiple of 16."""
        result = np.empty((*self.shape, weights.shape[1]), np.float32)
        multiply(self._matrix, np.ascontiguousarray(weights), Windows.tiling(result)._matrix, False)
        return result

    def gradient(self, upstream: np.ndarray) -> np.ndarray:
        """By the weights of `times`, given that by its result."""
        transposed = Windows(self.values, (1, 1, len(self.taps)), self.taps, self.corners)
        return transposed.times(upstream.reshape(len(self.corners), -1))[0, 0]

    def add(self, volume: np.ndarray, weights: np.ndarray) -> None:
        """To each window, add one voxel of a smaller volume times the weights."""
        multiply(Windows.tiling(volume)._matrix, np.ascontiguousarray(weights), self._matrix, True)

    @property
    def _matrix(self) -> Matrix:
        return self.values, self.corners, self.taps


@lru_cache(maxsize=64)
def _tables(shape: Sides, sides: Sides, strides: Sides) -> tuple[Sides, np.ndarray, np.ndarray]:
    space, channels = shape[:3], shape[3]
    counts = tuple((np.subtract(space, sides) // strides + 1).tolist())
    i, j, k = np.indices(counts, np.uint32, sparse=True)
    di, dj, dk = (flat_offsets(np.diag(strides), space) * channels).tolist()
    taps = flat_offsets(np.indices(sides).reshape(3, -1).T, space)[:, None] * channels
    corners = (i * di + j * dj + k * dk).ravel()
    return counts, corners, (taps + np.arange(channels)).ravel().astype(np.uint32)


@kernel
def multiply(left: Matrix, right: np.ndarray, product: Matrix, adds: bool) -> None:
    """Store or add `left @ right`. The product's columns come in contiguous runs of 16."""
    values, rows, steps = left
    result, result_rows, result_columns = product
    count, width = len(rows), right.shape[1]
    for first_row in range(0, count, _ROWS_AT_ONCE):
        for first in range(0, len(steps), _STEPS_AT_ONCE):
            last = min(first + _STEPS_AT_ONCE, len(steps))
            for column in range(0, width, LANES):
                for row in range(first_row, min(first_row + _ROWS_AT_ONCE, count), _ROWS):
                    a, b, c = _three(values, rows, row)
                    d, e, f = _three(values, rows, row + 3)
                    sa = sb = sc = sd = se = sf = repeated(np.float32(0))
                    for n in range(first, last):
                        step, factors = steps[np.uint64(n)], load(right, n * width + column)
                        sa = multiply_add(repeated(a[step]), factors, sa)
                        sb = multiply_add(repeated(b[step]), factors, sb)
                        sc = multiply_add(repeated(c[step]), factors, sc)
                        sd = multiply_add(repeated(d[step]), factors, sd)
                        se = multiply_add(repeated(e[step]), factors, se)
                        sf = multiply_add(repeated(f[step]), factors, sf)
                    place = row
                    for sums in (sa, sb, sc, sd, se, sf):
                        if place < count:
                            at = result_rows[np.uint64(place)] + result_columns[np.uint64(column)]
                            store(result, at, sums + load(result, at) if first or adds else sums)
                        place += 1


@inlined
def _three(values: np.ndarray, rows: np.ndarray, row: int) -> tuple[np.ndarray, ...]:
    last = len(rows) - 1
    return (
        values[rows[np.uint64(min(row, last))] :],
        values[rows[np.uint64(min(row + 1, last))] :],
        values[rows[np.uint64(min(row + 2, last))] :],
    )
