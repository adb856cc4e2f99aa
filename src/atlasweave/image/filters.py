"""Separable filters. Beyond the edge, the outermost voxel repeats."""

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.runtime.kernels import kernel


def gaussian(voxels: np.ndarray, sigma_voxels: ArrayLike) -> np.ndarray:
    """Gaussian smoothing, cut off at 2.5 sigma, as float32."""
    return convolve(voxels, [_gaussian_taps(sigma) for sigma in np.broadcast_to(sigma_voxels, 3)])


def box_mean(voxels: np.ndarray, radius_voxels: ArrayLike) -> np.ndarray:
    """The mean over a box of side 2 * radius + 1, as float32."""
    sides = 2 * np.broadcast_to(radius_voxels, 3).astype(int) + 1
    return convolve(voxels, [np.full(side, 1 / side) for side in sides])


def dilate(mask: np.ndarray, radius_voxels: ArrayLike) -> np.ndarray:
    """Dilation by a box."""
    return box_mean(mask.view(np.uint8), radius_voxels) > 0


def convolve(voxels: np.ndarray, taps_per_axis: list[np.ndarray]) -> np.ndarray:
    """Correlate each of the first three axes with its odd number of taps."""
    result = np.ascontiguousarray(voxels, np.float32)
    for axis, taps in enumerate(taps_per_axis):
        if len(taps) == 1:
            continue
        if axis == result.ndim - 1:
            result = _convolve_last(result, taps.astype(np.float32))
        else:
            reach = np.arange(len(taps)) - len(taps) // 2
            sources = np.arange(result.shape[axis])[:, None] + reach
            result = blend_axis(result, axis, sources, np.broadcast_to(taps, sources.shape))
    return result.copy() if np.shares_memory(result, voxels) else result


def blend_axis(
    voxels: np.ndarray, axis: int, sources: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Make slice `n` along an axis the sum of the slices `sources[n]` times `weights[n]`."""
    shape = voxels.shape
    stacked = np.ascontiguousarray(voxels).reshape(int(np.prod(shape[:axis])), shape[axis], -1)
    sources = np.clip(sources, 0, shape[axis] - 1).astype(np.uint32)
    weights = np.array(weights, np.float32, order="C")
    blend = _blend_values if stacked.shape[2] == 1 else _blend_rows
    return blend(stacked, sources, weights).reshape(*shape[:axis], -1, *shape[axis + 1 :])


def _gaussian_taps(sigma: float) -> np.ndarray:
    radius = int(2.5 * sigma + 0.3)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 1e-6)) ** 2)
    return taps / taps.sum()


@kernel
def _blend_rows(stacked: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    result = np.zeros((stacked.shape[0], len(sources), stacked.shape[2]), np.float32)
    for block in range(stacked.shape[0]):
        for n in range(len(sources)):
            for tap in range(sources.shape[1]):
                weight, source = weights[n, tap], sources[n, tap]
                for k in range(stacked.shape[2]):
                    result[block, n, k] += weight * np.float32(stacked[block, source, k])
    return result


@kernel
def _blend_values(stacked: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    result = np.zeros((stacked.shape[0], len(sources), 1), np.float32)
    for block in range(stacked.shape[0]):
        for tap in range(sources.shape[1]):
            for n in range(len(sources)):
                value = np.float32(stacked[block, sources[n, tap], 0])
                result[block, n, 0] += weights[n, tap] * value
    return result


@kernel
def _convolve_last(voxels: np.ndarray, taps: np.ndarray) -> np.ndarray:
    radius, width = len(taps) // 2, voxels.shape[2]
    result = np.zeros(voxels.shape, np.float32)
    padded = np.empty(width + 2 * radius, np.float32)
    for i in range(voxels.shape[0]):
        for j in range(voxels.shape[1]):
            for k in range(radius):
                padded[k] = voxels[i, j, 0]
                padded[radius + width + k] = voxels[i, j, width - 1]
            for k in range(width):
                padded[np.uint64(radius + k)] = voxels[i, j, k]
            for tap in range(len(taps)):
                weight = taps[tap]
                for k in range(width):
                    result[i, j, k] += weight * padded[np.uint64(tap + k)]
    return result
