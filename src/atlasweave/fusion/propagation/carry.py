"""Carrying a drawn mask from slice to slice, between patches that look alike."""

import numpy as np

from atlasweave.runtime.kernels import kernel

_RADIUS = 2
"""How many voxels a patch may move from one slice to the next."""
_SHIFT_COST = 0.2
_NOISE = 0.05
"""A mean squared difference up to which patches match about equally well."""
_FADING = 0.85
"""What is left of a slice's evidence on the next one."""


def carried(image: np.ndarray, mask: np.ndarray, annotated: np.ndarray, axis: int) -> np.ndarray:
    """The evidence of the annotated voxels on both sides along an axis, each from -1 to 1.

    It is positive for the inside of `mask`. `image` is finite, and in standard deviations.
    """
    image, mask, annotated = (np.moveaxis(each, axis, 0) for each in (image, mask, annotated))
    rim = _RADIUS + 1
    image = np.ascontiguousarray(np.pad(image, [(0, 0), (rim, rim), (rim, rim)], "edge"))
    total = np.zeros(mask.shape, np.float32)
    for step in 1, -1:
        evidence = np.zeros(mask.shape[1:], np.float32)
        for n in range(len(mask))[::step]:
            if evidence.any() and not annotated[n].all():
                evidence = _matched(image[n - step], image[n], np.pad(evidence, _RADIUS, "edge"))
                evidence *= _FADING
            evidence[annotated[n]] = np.where(mask[n][annotated[n]], 1, -1)
            total[n] += evidence
    return np.moveaxis(total, 0, axis)


@kernel
def _matched(source: np.ndarray, target: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each 3x3 patch of a target slice, the mean value of the source's patches that match it.

    `values` has a rim of `_RADIUS`, and the slices have one voxel more.
    """
    height, width = values.shape[0] - 2 * _RADIUS, values.shape[1] - 2 * _RADIUS
    sums, weights = np.zeros((height, width), np.float32), np.zeros((height, width), np.float32)
    squares = np.empty((height + 2, width + 2), np.float32)
    columns = np.empty(width + 2, np.float32)
    for di in range(2 * _RADIUS + 1):
        for dj in range(2 * _RADIUS + 1):
            nearness = np.float32(
                np.exp(-_SHIFT_COST * ((di - _RADIUS) ** 2 + (dj - _RADIUS) ** 2))
            )
            for i in range(height + 2):
                here, there = target[i + _RADIUS, _RADIUS:], source[i + di, dj:]
                for j in range(width + 2):
                    squares[i, j] = (here[j] - there[j]) ** 2
            for i in range(height):
                for j in range(width + 2):
                    columns[j] = (
                        squares[i, j] + np.float32(2) * squares[i + 1, j] + squares[i + 2, j]
                    )
                shifted = values[i + di, dj:]
                for j in range(width):
                    patch = columns[j] + np.float32(2) * columns[j + 1] + columns[j + 2]
                    weight = nearness / (patch / np.float32(16) + np.float32(_NOISE)) ** 3
                    sums[i, j] += weight * shifted[j]
                    weights[i, j] += weight
    return sums / weights
