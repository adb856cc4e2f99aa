"""The paper's four appearance features. Each is the difference between two box means."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.image.filters import box_mean, edge_padded
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.threads import thread_map

NO_BOX, POINT = 0, 1
"""The first two boxes of every bank: one whose mean is always 0, and a single voxel."""

_TYPE_SHARES = 0.04, 0.16, 0.4, 0.4
"""How often each type is drawn. The first has no offset, so it has only one feature per box."""


@dataclass(frozen=True, eq=False)
class BoxMeans:
    """A byte image's means over a bank of boxes, so that a feature takes two look-ups."""

    means: np.ndarray
    """Bytes, shaped (boxes, I, J, K). The edge repeats for `margin` voxels on every side."""
    margin: np.ndarray
    spacing_mm: np.ndarray

    @classmethod
    def of(
        cls,
        voxels: np.ndarray,
        *,
        boxes_mm: ArrayLike,
        spacing_mm: ArrayLike = 1.0,
        reach_mm: float = 0.0,
    ) -> BoxMeans:
        """Prepare an image for boxes with the given sides, at offsets of up to `reach_mm`."""
        if voxels.ndim != 3 or voxels.dtype != np.uint8:
            raise InputError("A forest needs a 3D array of bytes. Window the intensities first.")
        spacing, shape = np.broadcast_to(np.asarray(spacing_mm, float), 3), np.array(voxels.shape)
        margin = np.minimum(np.ceil(reach_mm / spacing), shape - 1).astype(int)
        radii = [0, *(np.round((side / spacing - 1) / 2).clip(0) for side in np.asarray(boxes_mm))]
        means = np.zeros((len(radii) + 1, *(shape + 2 * margin)), np.uint8)

        def fill(box: int) -> None:
            mean = (box_mean(voxels, radii[box]) + np.float32(0.5)).astype(np.uint8)
            means[POINT + box] = edge_padded(mean, margin)

        thread_map(fill, range(len(radii)))
        return cls(means, margin, spacing)

    @property
    def shape(self) -> np.ndarray:
        return self.means.shape[1:] - 2 * self.margin

    def addresses(self, points: np.ndarray) -> np.ndarray:
        """Where voxels, given by their indices, lie in the flattened means."""
        if points.ndim != 2 or points.shape[1] != 3:
            raise InputError(f"Voxel indices need the shape (n, 3), not {points.shape}.")
        strides = np.array(self.means.strides[1:])
        addresses = _addresses(np.ascontiguousarray(points, np.int64), self.shape, strides)
        if addresses.min(initial=0) < 0:
            raise InputError("A forest was asked about a voxel outside the image.")
        return addresses + self.margin @ strides

    def steps(self, features: np.ndarray, pose: np.ndarray) -> np.ndarray:
        """What each feature's two boxes add to an address, with offsets turned by `pose`."""
        to_voxels = np.ascontiguousarray(pose / self.spacing_mm[:, None])
        return _steps(features, to_voxels, self.margin, np.array(self.means.strides))


def draw_features(count: int, boxes: int, reach_mm: float, rng: np.random.Generator) -> np.ndarray:
    """Random features, shaped (count, 2, 4): for each of two boxes, its index and offset in mm.

    The types are a local box; a point less an offset box; a local box less an offset box; and
    the difference of two offset boxes.
    """
    features = np.empty((count, 2, 4), np.float32)
    features[..., 0] = rng.integers(POINT, POINT + boxes + 1, (count, 2))
    directions = rng.normal(size=(count, 2, 3))
    lengths = reach_mm * rng.uniform(0.15, 1, (count, 1, 1)) * rng.uniform(0.3, 1, (count, 2, 1))
    features[..., 1:] = directions * lengths / np.linalg.norm(directions, axis=2, keepdims=True)
    kinds = rng.choice(4, count, p=_TYPE_SHARES)
    features[kinds < 3, 0, 1:] = 0
    features[kinds == 0, 1] = NO_BOX
    features[kinds == 1, 0, 0] = POINT
    return features


@kernel
def _addresses(points: np.ndarray, shape: np.ndarray, strides: np.ndarray) -> np.ndarray:
    """Flat indices, or -1 for a point outside."""
    addresses = np.empty(len(points), np.int64)
    for n in range(len(points)):
        address, inside = 0, True
        for axis in range(3):
            address += points[n, axis] * strides[axis]
            inside &= (points[n, axis] >= 0) & (points[n, axis] < shape[axis])
        addresses[n] = address if inside else -1
    return addresses


@kernel
def _steps(
    features: np.ndarray, to_voxels: np.ndarray, margin: np.ndarray, strides: np.ndarray
) -> np.ndarray:
    steps = np.empty((len(features), 2), np.int64)
    for n in range(len(features)):
        for side in range(2):
            step = np.int64(features[n, side, 0]) * strides[0]
            for axis in range(3):
                offset = 0.0
                for other in range(3):
                    offset += to_voxels[axis, other] * features[n, side, 1 + other]
                voxels = np.int64(np.rint(offset))
                step += min(max(voxels, -margin[axis]), margin[axis]) * strides[1 + axis]
            steps[n, side] = step
    return steps
