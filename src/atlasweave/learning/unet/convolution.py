"""Convolutions of float32 volumes with channels last, and their gradients.

Each is a matrix product with the volume's windows, which are read in place through two tables of
offsets. Swapping the tables gives the transposed product that a gradient needs.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from atlasweave.image.offsets import flat_offsets
from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.lanes import LANES, load, multiply_add, repeated, store

Sides = tuple[int, ...]

_ROWS = 6
"""Their sums fill twelve of AVX2's sixteen registers."""
_STEPS_AT_ONCE = 448
_ROWS_AT_ONCE = 32 * _ROWS


@dataclass(frozen=True, eq=False)
class Windows:
    """A matrix with a row for each window of a volume, and a column for each tap and channel."""

    volume: np.ndarray
    shape: Sides
    """How many windows lie along each axis."""
    corners: np.ndarray
    taps: np.ndarray

    @classmethod
    def around(cls, volume: np.ndarray, sides: Sides) -> Windows:
        """Centred on each voxel, with zeros beyond the volume. The sides are odd."""
        padded = _padded(volume, *(side // 2 for side in sides))
        return cls(padded, *_tables(padded.shape, sides, (1, 1, 1)))

    @classmethod
    def tiling(cls, volume: np.ndarray, sides: Sides) -> Windows:
        """Side by side."""
        return cls(volume, *_tables(volume.shape, sides, sides))

    def times(self, weights: np.ndarray) -> np.ndarray:
        """A volume with a channel for each of the weights' columns: a multiple of 16."""
        return _product(self.volume.ravel(), self.corners, self.taps, weights).reshape(
            *self.shape, -1
        )

    def gradient(self, upstream: np.ndarray) -> np.ndarray:
        """By the weights of `times`, given that by its result."""
        upstream = upstream.reshape(len(self.corners), -1)
        return _product(self.volume.ravel(), self.taps, self.corners, upstream)


def turned(weights: np.ndarray, sides: Sides) -> np.ndarray:
    """The weights that carry a gradient back through `Windows.around`."""
    by_tap = weights.reshape(int(np.prod(sides)), -1, weights.shape[1])
    return np.ascontiguousarray(by_tap[::-1].mT).reshape(-1, by_tap.shape[1])


def untiled(volume: np.ndarray, weights: np.ndarray, sides: Sides) -> np.ndarray:
    """A larger volume, in which each voxel has become a tile: its channels times the weights."""
    tiles = volume.reshape(-1, len(weights)) @ weights
    tiles = tiles.reshape(*volume.shape[:3], *sides, -1).transpose(0, 3, 1, 4, 2, 5, 6)
    return tiles.reshape(*np.multiply(volume.shape[:3], sides), -1)


@lru_cache(maxsize=32)
def _tables(shape: Sides, sides: Sides, strides: Sides) -> tuple[Sides, np.ndarray, np.ndarray]:
    space, channels = shape[:3], shape[3]
    counts = tuple((np.subtract(space, sides) // strides + 1).tolist())
    corners = flat_offsets(np.indices(counts).reshape(3, -1).T * strides, space) * channels
    taps = flat_offsets(np.indices(sides).reshape(3, -1).T, space)[:, None] * channels
    return counts, corners.astype(np.uint32), (taps + np.arange(channels)).ravel().astype(np.uint32)


@kernel
def _padded(volume: np.ndarray, di: int, dj: int, dk: int) -> np.ndarray:
    ni, nj, nk, channels = volume.shape
    result = np.zeros((ni + 2 * di, nj + 2 * dj, nk + 2 * dk, channels), np.float32)
    for i in range(ni):
        for j in range(nj):
            source, target = volume[i, j].ravel(), result[i + di, j + dj, dk:].ravel()
            for n in range(len(source)):
                target[n] = source[n]
    return result


@kernel
def _product(
    values: np.ndarray, rows: np.ndarray, steps: np.ndarray, right: np.ndarray
) -> np.ndarray:
    """`values[rows[:, None] + steps] @ right`."""
    count, width = len(rows), right.shape[1]
    result = np.empty((count + _ROWS, width), np.float32)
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
                    at = row * width + column
                    for sums in (sa, sb, sc, sd, se, sf):
                        store(result, at, sums + load(result, at) if first else sums)
                        at += width
    return result[:count]


@inlined
def _three(values: np.ndarray, rows: np.ndarray, row: int) -> tuple[np.ndarray, ...]:
    last = len(rows) - 1
    return (
        values[rows[min(row, last)] :],
        values[rows[min(row + 1, last)] :],
        values[rows[min(row + 2, last)] :],
    )
