"""Separable filters. Beyond the edge, the outermost voxel repeats."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.lanes import LANES, RUN, gather, load, repeated, scatter, store


def gaussian(voxels: np.ndarray, sigma_voxels: ArrayLike) -> np.ndarray:
    """Gaussian smoothing, cut off at 2.5 sigma, as float32."""
    return convolve(
        voxels, [_gaussian_taps(sigma) for sigma in np.full(3, sigma_voxels, float).tolist()]
    )


def box_mean(voxels: np.ndarray, radius_voxels: ArrayLike) -> np.ndarray:
    """The mean over a box of side 2 * radius + 1, as float32."""
    sides = 2 * np.broadcast_to(radius_voxels, 3).astype(int) + 1
    return convolve(voxels, [np.full(side, 1 / side) for side in sides])


def dilate(mask: np.ndarray, radius_voxels: ArrayLike) -> np.ndarray:
    """Dilation by a box."""
    return box_mean(mask.view(np.uint8), radius_voxels) > 0


def convolve(voxels: np.ndarray, taps_per_axis: Sequence[np.ndarray]) -> np.ndarray:
    """Correlate each of the first three axes with its odd number of taps."""
    result = voxels
    for axis, taps in enumerate(taps_per_axis):
        if len(taps) > 1:
            result = blend_axis(result, axis, *_sliding(tuple(taps.tolist()), result.shape[axis]))
    return np.array(voxels, np.float32, order="C") if result is voxels else result


def blend_axis(
    voxels: np.ndarray, axis: int, firsts: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Make slice `n` along an axis the sum of slices from `firsts[n]` on, times `weights[n]`."""
    shape, kind = voxels.shape, np.uint8 if voxels.dtype == np.uint8 else np.float32
    stacked = np.ascontiguousarray(voxels, kind).reshape(prod(shape[:axis]), shape[axis], -1)
    blend = _blend_narrow if stacked.shape[2] < LANES else _blend_wide
    result = np.empty((len(stacked), len(firsts), stacked.shape[2]), np.float32)
    blend(stacked, firsts, weights, result)
    return result.reshape(*shape[:axis], -1, *shape[axis + 1 :])


@kernel
def edge_padded(voxels: np.ndarray, margins: np.ndarray) -> np.ndarray:
    """`np.pad` in its edge mode, without the overhead that outweighs the work on small volumes."""
    (ni, nj, nk), (mi, mj, mk) = voxels.shape, margins
    result = np.empty((ni + 2 * mi, nj + 2 * mj, nk + 2 * mk), voxels.dtype)
    for i in range(ni + 2 * mi):
        for j in range(nj + 2 * mj):
            row = voxels[min(max(i - mi, 0), ni - 1), min(max(j - mj, 0), nj - 1)]
            for k in range(nk):
                result[i, j, np.uint64(mk + k)] = row[k]
            for k in range(mk):
                result[i, j, k], result[i, j, mk + nk + k] = row[0], row[nk - 1]
    return result


@lru_cache(maxsize=256)
def _gaussian_taps(sigma: float) -> np.ndarray:
    radius = int(2.5 * sigma + 0.3)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 1e-6)) ** 2)
    return taps / taps.sum()


@lru_cache(maxsize=256)
def _sliding(taps: tuple[float, ...], size: int) -> tuple[np.ndarray, np.ndarray]:
    return np.arange(size) - len(taps) // 2, np.tile(np.array(taps, np.float32), (size, 1))


@kernel
def _blend_wide(
    stacked: np.ndarray, firsts: np.ndarray, weights: np.ndarray, result: np.ndarray
) -> None:
    blocks, size, width = stacked.shape
    rows = np.empty(weights.shape[1], np.intp)
    for block in range(blocks):
        for n in range(len(firsts)):
            for tap in range(len(rows)):
                rows[tap] = (block * size + min(max(firsts[n] + tap, 0), size - 1)) * width
            for start in range(0, width, LANES):
                k, total = min(start, width - LANES), repeated(0)
                for tap in range(len(rows)):
                    total = total + repeated(weights[n, tap]) * load(stacked, rows[tap] + k)
                store(result, (block * len(firsts) + n) * width + k, total)


@kernel
def _blend_narrow(
    stacked: np.ndarray, firsts: np.ndarray, weights: np.ndarray, result: np.ndarray
) -> None:
    """Rows too short for the lanes: turn some blocks over, so that each lane holds one."""
    blocks, size, width = stacked.shape
    sources, targets = stacked.reshape(blocks, -1), result.reshape(blocks, -1)
    room = max(sources.shape[1], targets.shape[1]) + RUN
    rows, starts = np.zeros((LANES, room), np.float32), np.arange(LANES) * room
    turned, blended = np.zeros((room, LANES), np.float32), np.zeros((room, LANES), np.float32)
    for group in range(0, blocks, LANES):
        count = min(LANES, blocks - group)
        for lane in range(count):
            for k in range(sources.shape[1]):
                rows[lane, k] = sources[group + lane, k]
        for k in range(0, sources.shape[1], RUN):
            gather(rows, starts, k, turned, k * LANES)
        for n in range(len(firsts)):
            for k in range(width):
                total = repeated(0)
                for tap in range(weights.shape[1]):
                    at = (min(max(firsts[n] + tap, 0), size - 1) * width + k) * LANES
                    total = total + repeated(weights[n, tap]) * load(turned, at)
                store(blended, (n * width + k) * LANES, total)
        for k in range(0, targets.shape[1], RUN):
            scatter(rows, starts, k, blended, k * LANES)
        for lane in range(count):
            for k in range(targets.shape[1]):
                targets[group + lane, k] = rows[lane, k]
