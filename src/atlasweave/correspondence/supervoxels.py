"""SLIC supervoxels (Achanta et al., 2010), in 3D and in millimetres."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.image.grid import Grid
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.threads import chunks, thread_map

_SLAB_PLANES = 16
_SMALLEST_SHARE = 0.25


def slic(
    voxels: ArrayLike,
    *,
    size_mm: float,
    spacing_mm: ArrayLike = 1.0,
    compactness: float = 0.2,
    iterations: int = 5,
) -> np.ndarray:
    """Cut a volume into connected supervoxels that follow intensity boundaries.

    Parameters
    ----------
    voxels : (I, J, K) array
        Finite intensities. Clip outliers first: `compactness` is relative to their range.
    size_mm : float
        The side of a typical supervoxel. `(volume_mm3 / n) ** (1 / 3)` gives about `n` of them.
    spacing_mm : float or (3,) array
        The voxel size along each axis.
    compactness : float
        The share of the intensity range that counts as much as a distance of `size_mm`.
        Larger values give rounder supervoxels.
    iterations : int
        Rounds of k-means.

    Returns
    -------
    (I, J, K) int32 array
        Indices from 0, without gaps. Each supervoxel is connected through faces.

    Examples
    --------
    >>> int(slic(np.zeros((4, 8, 8)), size_mm=8, spacing_mm=(4, 2, 2)).max()) + 1
    8
    """
    values = np.array(voxels, np.float32, order="C")
    spacing = np.broadcast_to(np.asarray(spacing_mm, float), 3)
    if values.ndim != 3 or not values.size or not np.isfinite(span := np.ptp(values)):
        raise InputError("SLIC needs a 3D array of finite values.")
    if not np.all(np.array([size_mm, compactness, iterations, *spacing]) > 0):
        raise InputError("SLIC's size, spacing, compactness and iterations must be positive.")
    values /= np.float32(compactness * (span or 1))
    counts = np.clip(np.round(spacing * values.shape / size_mm), 1, values.shape).astype(int)
    step = np.divide(values.shape, counts)
    seeds = (np.indices(counts).reshape(3, -1).T + 0.5) * step - 0.5
    centres = np.column_stack([seeds, values[tuple(np.round(seeds).astype(int).T)]])
    labels = np.zeros(values.shape, np.int32)

    def assign(stride: int, slab: slice) -> np.ndarray:
        planes = np.arange(slab.start, slab.stop, stride)
        return _assign(values, centres, step, spacing / size_mm, planes, stride, labels)

    for remaining in reversed(range(iterations)):
        # Every other row is enough to move large supervoxels' centres.
        stride = 2 if remaining and step[:2].min() >= 6 else 1
        sums = np.sum(thread_map(partial(assign, stride), chunks(len(values), _SLAB_PLANES)), 0)
        np.divide(sums[:, :4], sums[:, 4:], out=centres, where=sums[:, 4:] > 0)
    _connect(labels, centres[:, 3].copy(), _SMALLEST_SHARE * step.prod())
    return labels


@dataclass(frozen=True, eq=False)
class Supervoxels:
    """The supervoxel index of each voxel of a grid."""

    indices: np.ndarray
    grid: Grid

    @classmethod
    def of(
        cls, scan: ByteImage, size_mm: float, *, compactness: float = 0.2, iterations: int = 5
    ) -> Supervoxels:
        indices = slic(
            scan.voxels,
            size_mm=size_mm,
            spacing_mm=scan.grid.spacing_mm,
            compactness=compactness,
            iterations=iterations,
        )
        return cls(indices, scan.grid)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.bincount(self.indices.ravel())

    @cached_property
    def _members(self) -> tuple[np.ndarray, np.ndarray]:
        starts = np.cumsum(self.sizes) - self.sizes
        return starts, _list_members(self.indices, starts.copy())

    @cached_property
    def centres_mm(self) -> np.ndarray:
        starts, members = self._members
        return self.grid.to_mm(np.add.reduceat(members, starts, dtype=float) / self.sizes[:, None])

    def sample(self, count: int) -> np.ndarray:
        """The indices of `count` voxels spread over each supervoxel, shaped (n, count, 3)."""
        starts, members = self._members
        shares = (0.5 + 0.6180339887 * np.arange(count)) % 1
        return members[starts[:, None] + (np.sort(shares) * self.sizes[:, None]).astype(int)]

    def majority(self, labels: np.ndarray) -> np.ndarray:
        """Each supervoxel's most frequent label, among small integers on the same grid."""
        span, labelled = int(labels.max()) + 1, labels > 0
        owners = self.indices[labelled].astype(np.int64)
        pairs, counts = np.unique(owners * span + labels[labelled], return_counts=True)
        background = self.sizes - np.bincount(owners, minlength=len(self.sizes))
        best = background * span + span - 1  # the lowest label wins a tie
        np.maximum.at(best, pairs // span, counts * span + span - 1 - pairs % span)
        return (span - 1 - best % span).astype(labels.dtype)

    def flattened(self, labels: LabelMap) -> LabelMap:
        """Give every voxel its supervoxel's most frequent label."""
        return LabelMap(self.majority(labels.voxels)[self.indices], self.grid)


@kernel
def _assign(
    values: np.ndarray,
    centres: np.ndarray,
    step: np.ndarray,
    scale: np.ndarray,
    planes: np.ndarray,
    stride: int,
    labels: np.ndarray,
) -> np.ndarray:
    """Give voxels to the nearest centre within a step. Returns sums of i, j, k, value and 1."""
    _, height, width = values.shape
    sums = np.zeros((len(centres), 5))
    nearest = np.empty((height, width), np.float32)
    along = np.empty(width, np.float32)
    for i in planes:
        nearest[:] = np.inf
        plane, owners = values[i], labels[i]
        for c in range(len(centres)):
            if abs(centres[c, 0] - i) > step[0]:
                continue
            ci, cj, ck, level = centres[c, 0], centres[c, 1], centres[c, 2], centres[c, 3]
            first = np.uint64(max(np.ceil(ck - step[2]), 0))
            stop = np.uint64(min(ck + step[2] + 1, width))
            for k in range(first, stop):
                along[k] = ((k - ck) * scale[2]) ** 2
            top = int(np.ceil(max(cj - step[1], 0) / stride)) * stride
            for row in range(top, int(min(cj + step[1] + 1, height)), stride):
                j = np.uint64(row)
                across = np.float32(((i - ci) * scale[0]) ** 2 + ((row - cj) * scale[1]) ** 2)
                for k in range(first, stop):
                    contrast = plane[j, k] - np.float32(level)
                    distance = across + along[k] + contrast * contrast
                    old, owner = nearest[j, k], owners[j, k]
                    owners[j, k] = np.int32(c) if distance < old else owner
                    nearest[j, k] = min(distance, old)
        for row in range(0, height, stride):
            j, start, total = np.uint64(row), 0, np.float32(0)
            for column in range(width):
                at = np.uint64(column)
                total += plane[j, at]
                if column + 1 == width or owners[j, at + np.uint64(1)] != owners[j, at]:
                    run, centre = column + 1 - start, np.uint64(owners[j, at])
                    sums[centre, 0] += run * i
                    sums[centre, 1] += run * row
                    sums[centre, 2] += run * (start + column) / 2
                    sums[centre, 3] += total
                    sums[centre, 4] += run
                    start, total = column + 1, np.float32(0)
    return sums


@kernel
def _connect(labels: np.ndarray, levels: np.ndarray, smallest: float) -> None:
    """Number the connected pieces. A small one joins the numbered neighbour most like it."""
    depth, height, width = labels.shape
    flat = labels.reshape(-1)
    queue = np.empty((flat.size, 3), np.int32)
    piece_levels = np.empty(int(flat.size / max(smallest, 1)) + 2)
    pieces = 0
    # A numbered voxel holds -2 - its piece, and one in the queue -1.
    for seed in range(flat.size):
        label = flat[seed]
        if label < 0:
            continue
        queue[0, 0], queue[0, 1] = seed // (height * width), seed // width % height
        queue[0, 2], flat[seed] = seed % width, -1
        head, count, neighbour, gap = 0, 1, -1, np.inf
        while head < count:
            i, j, k = queue[head, 0], queue[head, 1], queue[head, 2]
            head += 1
            for side in range(6):
                a = np.uint64(i + (side == 0) - (side == 1))
                b = np.uint64(j + (side == 2) - (side == 3))
                c = np.uint64(k + (side == 4) - (side == 5))
                if a >= np.uint64(depth) or b >= np.uint64(height) or c >= np.uint64(width):
                    continue
                other = labels[a, b, c]
                if other == label:
                    labels[a, b, c] = -1
                    queue[count, 0], queue[count, 1], queue[count, 2] = a, b, c
                    count += 1
                elif other < -1 and abs(piece_levels[-2 - other] - levels[label]) < gap:
                    neighbour = -2 - other
                    gap = abs(piece_levels[neighbour] - levels[label])
        if count >= smallest or neighbour < 0:
            neighbour, piece_levels[pieces] = pieces, levels[label]
            pieces += 1
        for n in range(count):
            labels[queue[n, 0], queue[n, 1], queue[n, 2]] = -2 - neighbour
    for n in range(flat.size):
        flat[n] = -2 - flat[n]


@kernel
def _list_members(indices: np.ndarray, cursors: np.ndarray) -> np.ndarray:
    members = np.empty((indices.size, 3), np.int32)
    for i in range(indices.shape[0]):
        for j in range(indices.shape[1]):
            for k in range(indices.shape[2]):
                at = cursors[indices[i, j, k]]
                members[at, 0], members[at, 1], members[at, 2] = i, j, k
                cursors[indices[i, j, k]] = at + 1
    return members
