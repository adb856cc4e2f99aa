"""Convolutions of 3x3 voxels in each slice, by 1 or 3 slices, and their gradients.

Winograd's F(4x4, 3x3) (Lavin and Gray, CVPR 2016) turns each tile of 4x4 voxels into 36 points, at
which the convolution is a product. That takes a quarter of the multiplications.
"""

import numpy as np

from atlasweave.learning.products import multiply
from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.lanes import LANES, Lanes, load, multiply_add, repeated, store

_TILE, _SPAN, _POINTS = 4, 6, 36
_ROWS_AT_ONCE = 64
"""So that their points stay in the second-level cache."""
_WEIGHTS_AT_POINTS = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
)
_TO_POINTS = np.kron(_WEIGHTS_AT_POINTS, _WEIGHTS_AT_POINTS).astype(np.float32)


def filters_of(weights: np.ndarray) -> np.ndarray:
    """From weights by (tap in the slice, slice, input, output), those that `convolved` takes."""
    return (_TO_POINTS @ weights.reshape(9, -1)).reshape(_POINTS, -1, weights.shape[3])


def turned(weights: np.ndarray) -> np.ndarray:
    """The weights that carry a gradient back through a convolution."""
    return weights[::-1, ::-1].mT


def weight_gradient(volume: np.ndarray, upstream: np.ndarray, slices: int) -> np.ndarray:
    """Given the gradient by the convolution's result."""
    at_points = _filter_gradient(volume, upstream, slices).reshape(_POINTS, -1)
    return (_TO_POINTS.T @ at_points).reshape(9, slices, -1, upstream.shape[3])


@kernel
def convolved(
    volume: np.ndarray, filters: np.ndarray, biases: np.ndarray, floor: float, base: np.ndarray
) -> np.ndarray:
    """`base + maximum(convolution + biases, floor)`. Zeros lie beyond the volume."""
    depth, channels, width = len(volume), volume.shape[3], filters.shape[2]
    tiles, inputs, rows, steps, outputs = _work_space(volume, filters.shape[1] // channels, width)
    result = np.empty_like(base)
    result_rows, columns = _offsets(len(rows), width), _offsets(width, 1)
    for first in range(0, len(tiles), len(rows) // depth):
        some = tiles[first : first + len(rows) // depth]
        _to_points(volume, some, len(steps) // channels, inputs)
        for point in range(_POINTS):
            left = inputs[point], rows[: len(some) * depth], steps
            multiply(left, filters[point], (outputs[point], result_rows, columns), False)
        _from_points(outputs, some, biases, floor, base, result)
    return result


@kernel
def _filter_gradient(volume: np.ndarray, upstream: np.ndarray, slices: int) -> np.ndarray:
    depth, width = len(volume), upstream.shape[3]
    tiles, inputs, rows, steps, outputs = _work_space(volume, slices, width)
    result = np.empty((_POINTS, len(steps) * width), np.float32)
    result_rows, columns = _offsets(len(steps), width), _offsets(width, 1)
    for first in range(0, len(tiles), len(rows) // depth):
        some = tiles[first : first + len(rows) // depth]
        _to_points(volume, some, slices, inputs)
        _gradient_to_points(upstream, some, outputs)
        for point in range(_POINTS):
            left = inputs[point], steps, rows[: len(some) * depth]
            right = outputs[point].reshape(-1, width)
            multiply(left, right, (result[point], result_rows, columns), first > 0)
    return result


@kernel
def _offsets(count: int, step: int) -> np.ndarray:
    result = np.empty(count, np.uint32)
    for n in range(count):
        result[n] = n * step
    return result


@kernel
def _work_space(volume: np.ndarray, slices: int, width: int) -> tuple[np.ndarray, ...]:
    """The tiles' corners; the inputs of a few tiles by point, with their tables; their outputs."""
    depth, nj, nk, channels = volume.shape
    across = -(-nk // _TILE)
    tiles = np.empty((-(-nj // _TILE) * across, 2), np.intp)
    for n in range(len(tiles)):
        tiles[n, 0], tiles[n, 1] = n // across * _TILE, n % across * _TILE
    at_once, padded = min(-(-_ROWS_AT_ONCE // depth), len(tiles)), depth + slices - 1
    rows = np.empty(at_once * depth, np.uint32)
    for n in range(len(rows)):
        rows[n] = (n // depth * padded + n % depth) * channels
    # Odd lengths keep the points from competing for the same lines of the cache.
    inputs = np.zeros((_POINTS, (at_once * padded | 1) * channels), np.float32)
    outputs = np.empty((_POINTS, (len(rows) | 1) * width), np.float32)
    return tiles, inputs, rows, _offsets(slices * channels, 1), outputs


@inlined
def _times(factor: float, values: Lanes, added: Lanes) -> Lanes:
    return multiply_add(repeated(np.float32(factor)), values, added)


@inlined
def _spread_six(
    source: np.ndarray, at: int, step: int, target: np.ndarray, to: int, by: int
) -> None:
    """Six voxels in a line, as six points."""
    b, c = load(source, at + step), load(source, at + 2 * step)
    d, e = load(source, at + 3 * step), load(source, at + 4 * step)
    even, odd = _times(-4, c, e), _times(-4, b, d)
    store(target, to, _times(4, load(source, at), even - c))
    store(target, to + by, even + odd)
    store(target, to + 2 * by, even - odd)
    store(target, to + 3 * by, _times(2, d - b, e - c))
    store(target, to + 4 * by, _times(-2, d - b, e - c))
    store(target, to + 5 * by, _times(-4, d - b, load(source, at + 5 * step) - d))


@inlined
def _gather_six(
    source: np.ndarray, at: int, step: int, target: np.ndarray, to: int, by: int
) -> None:
    """Six points, as four voxels in a line."""
    b, c = load(source, at + step), load(source, at + 2 * step)
    d, e = load(source, at + 3 * step), load(source, at + 4 * step)
    store(target, to, load(source, at) + (b + c) + (d + e))
    store(target, to + by, _times(2, d - e, b - c))
    store(target, to + 2 * by, _times(4, d + e, b + c))
    store(target, to + 3 * by, _times(8, d - e, b - c) + load(source, at + 5 * step))


@inlined
def _spread_four(
    source: np.ndarray, at: int, step: int, target: np.ndarray, to: int, by: int
) -> None:
    """The transpose of `_gather_six`."""
    a, b = load(source, at), load(source, at + step)
    c, d = load(source, at + 2 * step), load(source, at + 3 * step)
    store(target, to, a)
    store(target, to + by, (a + c) + (b + d))
    store(target, to + 2 * by, (a + c) - (b + d))
    store(target, to + 3 * by, _times(2, _times(4, d, b), _times(4, c, a)))
    store(target, to + 4 * by, _times(-2, _times(4, d, b), _times(4, c, a)))
    store(target, to + 5 * by, d)


@inlined
def _copy_square(
    volume: np.ndarray, i: int, j: int, k: int, channel: int, side: int, square: np.ndarray
) -> None:
    _, nj, nk, channels = volume.shape
    for a in range(side):
        for b in range(side):
            values = repeated(np.float32(0))
            if 0 <= j + a < nj and 0 <= k + b < nk:
                values = load(volume, ((i * nj + j + a) * nk + k + b) * channels + channel)
            store(square, (a * side + b) * LANES, values)


@kernel
def _to_points(volume: np.ndarray, tiles: np.ndarray, slices: int, points: np.ndarray) -> None:
    depth, channels, stride = len(volume), volume.shape[3], points.shape[1]
    square, line = np.empty(_POINTS * LANES, np.float32), _SPAN * LANES
    for i in range(depth):
        for n in range(len(tiles)):
            for channel in range(0, channels, LANES):
                _copy_square(volume, i, tiles[n, 0] - 1, tiles[n, 1] - 1, channel, _SPAN, square)
                for b in range(_SPAN):
                    _spread_six(square, b * LANES, line, square, b * LANES, line)
                to = (n * (depth + slices - 1) + i + slices // 2) * channels + channel
                for a in range(_SPAN):
                    _spread_six(square, a * line, LANES, points, to + a * _SPAN * stride, stride)


@kernel
def _gradient_to_points(volume: np.ndarray, tiles: np.ndarray, points: np.ndarray) -> None:
    depth, channels, stride = len(volume), volume.shape[3], points.shape[1]
    square, line = np.empty(_POINTS * LANES, np.float32), _TILE * LANES
    for i in range(depth):
        for n in range(len(tiles)):
            for channel in range(0, channels, LANES):
                _copy_square(volume, i, tiles[n, 0], tiles[n, 1], channel, _TILE, square)
                for b in range(_TILE):
                    _spread_four(square, b * LANES, line, square, b * LANES, line)
                to = (n * depth + i) * channels + channel
                for a in range(_SPAN):
                    _spread_four(square, a * line, LANES, points, to + a * _SPAN * stride, stride)


@kernel
def _from_points(
    points: np.ndarray,
    tiles: np.ndarray,
    biases: np.ndarray,
    floor: float,
    base: np.ndarray,
    result: np.ndarray,
) -> None:
    (depth, nj, nk, channels), stride = result.shape, points.shape[1]
    square, line = np.empty(_POINTS * LANES, np.float32), _TILE * LANES
    lowest = repeated(np.float32(floor))
    for i in range(depth):
        for n in range(len(tiles)):
            j, k = tiles[n, 0], tiles[n, 1]
            for channel in range(0, channels, LANES):
                at, bias = (n * depth + i) * channels + channel, load(biases, channel)
                for a in range(_SPAN):
                    _gather_six(points, at + a * _SPAN * stride, stride, square, a * line, LANES)
                for b in range(_TILE):
                    _gather_six(square, b * LANES, line, square, b * LANES, line)
                for a in range(min(_TILE, nj - j)):
                    for b in range(min(_TILE, nk - k)):
                        to = ((i * nj + j + a) * nk + k + b) * channels + channel
                        values = max(load(square, a * line + b * LANES) + bias, lowest)
                        store(result, to, load(base, to) + values)
