"""Sixteen bytes a voxel that describe its surroundings, whatever the contrast.

Twelve are the self-similarity context of Heinrich et al. (MICCAI 2013): how unlike each other
the patches around six neighbours are. The other four repeat the intensity.
"""

from functools import lru_cache
from itertools import combinations

import numpy as np

from atlasweave.image.filters import edge_padded
from atlasweave.image.offsets import flat_offsets
from atlasweave.image.volumes import ByteImage
from atlasweave.runtime.kernels import inlined, kernel
from atlasweave.runtime.simd import absolute_distance_16

CHANNELS = 16

_NOISE = np.float32(27 * 2)
"""Two grey levels at each voxel of a patch. Smaller differences count as no structure."""
_THICK_RATIO = 2.2
_HEXAGON = np.array([[2, 0], [1, 2], [-1, 2]])


def self_similarity(scan: ByteImage, *, intensity: bool = True) -> np.ndarray:
    """Descriptors of a byte image, of shape (*scan.grid.shape, 16).

    Without `intensity`, its bytes are 0, and scans of different contrast can be compared.
    """
    margins, steps, pools, starts = _layout(scan.grid.shape, tuple(scan.grid.spacing_mm.tolist()))
    padded = edge_padded(np.ascontiguousarray(scan.voxels), margins)
    differences = _pooled_differences(padded.ravel(), steps, pools)
    words = np.empty((*scan.grid.shape, CHANNELS // 4), np.uint32)
    _normalise(padded, differences, starts, margins, words)
    if not intensity:
        words[..., -1] = 0
    return words.view(np.uint8)


def dissimilarity(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The mean difference between two descriptor volumes at each voxel, as float32."""
    return _differences(first, second).reshape(first.shape[:3])


@lru_cache(maxsize=64)
def _layout(shape: tuple[int, ...], spacing_mm: tuple[float, ...]) -> tuple[np.ndarray, ...]:
    """The padding, and as flat offsets the steps to compare, to pool along, and to read at."""
    arms, pooling = _pattern(np.array(spacing_mm))
    margins = np.abs(arms).max(axis=0) + pooling
    padded = tuple(2 * margins + shape)
    a_b = combinations(flat_offsets(arms, padded).tolist(), 2)
    # Each pair of neighbours has a parallel twin, so six difference images serve all twelve.
    pairs = np.array([(a, sign * b) for a, b in a_b for sign in (1, -1)])
    starts = np.stack([pairs[:, 0], -pairs[:, 1]], axis=1).ravel()
    return margins, pairs[:, 1] - pairs[:, 0], flat_offsets(np.diag(pooling), padded), starts


def _pattern(spacing_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Three steps to neighbours, and the patch's radius. Thick slices are each described alone."""
    thickest = int(spacing_mm.argmax())
    if spacing_mm[thickest] > _THICK_RATIO * np.median(spacing_mm):
        return np.insert(_HEXAGON, thickest, 0, axis=1), np.insert([1, 1], thickest, 0)
    return np.eye(3, dtype=int), np.ones(3, int)


@kernel
def _pooled_differences(image: np.ndarray, steps: np.ndarray, pools: np.ndarray) -> np.ndarray:
    """|I(x) - I(x + step)|, summed over three voxels along each of `pools`."""
    size = len(image)
    result = np.zeros((len(steps), size), np.uint16)
    scratch = np.zeros(size, np.uint16)
    for channel in range(len(steps)):
        step = steps[channel]
        here, there = max(-step, 0), max(step, 0)
        _subtract(image[here : size - there], image[there:], scratch[here:])
        _pool(scratch, pools[0], result[channel])
        _pool(result[channel], pools[1], scratch)
        _pool(scratch, pools[2], result[channel])
    return result


@kernel
def _subtract(first: np.ndarray, second: np.ndarray, result: np.ndarray) -> None:
    for x in range(len(first)):
        a, b = first[x], second[x]
        result[x] = np.uint8(max(a, b) - min(a, b))


@kernel
def _pool(values: np.ndarray, stride: int, result: np.ndarray) -> None:
    step = np.uint64(stride)
    for x in range(np.uint64(len(values) - 2 * stride)):
        result[x + step] = np.uint16(values[x] + values[x + step] + values[x + step + step])


@kernel
def _normalise(
    padded: np.ndarray,
    differences: np.ndarray,
    starts: np.ndarray,
    margins: np.ndarray,
    words: np.ndarray,
) -> None:
    width = words.shape[2]
    least, sums = np.empty(width, np.uint16), np.empty(width, np.uint16)
    gain = np.empty(width, np.float32)
    packed = np.empty((4, width), np.uint32)
    image = padded.ravel()
    for i in range(words.shape[0]):
        for j in range(words.shape[1]):
            row = (i + margins[0]) * padded.shape[1] + j + margins[1]
            row = row * padded.shape[2] + margins[2]
            least[:], sums[:] = 65535, 0
            for channel in range(12):
                first = np.uint64(row + starts[channel])
                for k in range(width):
                    value = differences[channel // 2, first + np.uint64(k)]
                    least[k] = min(value, least[k])
                    sums[k] += value >> 1
            for k in range(width):
                spread = np.float32(sums[k]) * np.float32(1 / 6) - np.float32(least[k])
                gain[k] = np.float32(1) / (spread + _NOISE)
                packed[3, k] = image[np.uint64(row + k)] * np.uint32(0x01010101)
            for word in range(3):
                a, b = np.uint64(row + starts[4 * word]), np.uint64(row + starts[4 * word + 1])
                c, d = np.uint64(row + starts[4 * word + 2]), np.uint64(row + starts[4 * word + 3])
                for k in range(np.uint64(width)):
                    packed[word, k] = (
                        _likeness(differences[2 * word, a + k], least[k], gain[k])
                        | _likeness(differences[2 * word, b + k], least[k], gain[k]) << 8
                        | _likeness(differences[2 * word + 1, c + k], least[k], gain[k]) << 16
                        | _likeness(differences[2 * word + 1, d + k], least[k], gain[k]) << 24
                    )
            for k in range(width):
                for word in range(4):
                    words[i, j, k, word] = packed[word, k]


@inlined
def _likeness(difference: np.uint16, least: np.uint16, gain: np.float32) -> np.int32:
    ratio = np.float32(np.int32(difference - least)) * gain
    return np.int32(np.float32(255) / (np.float32(1) + ratio * ratio))


@kernel
def _differences(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    result = np.empty(first.size // CHANNELS, np.float32)
    for voxel in range(len(result)):
        at = voxel * CHANNELS
        result[voxel] = absolute_distance_16(first, at, second, at) / CHANNELS
    return result
