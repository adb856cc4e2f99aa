"""Patches as byte vectors, and the voxels that need them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.image.filters import dilate, edge_padded, gaussian
from atlasweave.image.offsets import cube_offsets, flat_offsets
from atlasweave.runtime.kernels import kernel

VECTOR_STEP = 32
"""Vectors are padded with zeros to a multiple of this many bytes."""


@dataclass(frozen=True, eq=False)
class Stencil:
    """Where a patch samples an image, and how."""

    offsets: np.ndarray
    sigma_voxels: np.ndarray | float = 0.0
    mean_removed: float = 0.0
    """The share of the patch's own mean that is taken away."""

    @classmethod
    def cube(cls, side: int) -> Stencil:
        return cls(cube_offsets(side // 2))


class Patches:
    """A byte image, ready to give the patch vector of any voxel. Its edges repeat."""

    def __init__(self, voxels: np.ndarray, stencils: Sequence[Stencil]) -> None:
        self._margins = np.abs(np.concatenate([s.offsets for s in stencils])).max(axis=0)
        self._stencils = stencils
        self._images = []
        for stencil in stencils:
            image = voxels
            if np.any(stencil.sigma_voxels):
                image = (gaussian(voxels, stencil.sigma_voxels) + 0.5).astype(np.uint8)
            self._images.append(edge_padded(np.ascontiguousarray(image), self._margins))
        self._taps = [flat_offsets(s.offsets, self._images[0].shape) for s in stencils]

    def at(self, voxels: np.ndarray, context: np.ndarray | None = None) -> np.ndarray:
        """One row for each of the (n, 3) voxels: its patches, then its (n, c) context bytes."""
        used = sum(map(len, self._taps)) + (0 if context is None else context.shape[1])
        vectors = np.zeros((len(voxels), -(-used // VECTOR_STEP) * VECTOR_STEP), np.uint8)
        centres = flat_offsets(voxels + self._margins, self._images[0].shape)
        column = 0
        for stencil, image, taps in zip(self._stencils, self._images, self._taps, strict=True):
            _gather(image.ravel(), centres, taps, float(stencil.mean_removed), vectors, column)
            column += len(taps)
        if context is not None:
            vectors[:, column:used] = context
        return vectors


def boundary_band(labels: np.ndarray, radius_voxels: np.ndarray | int = 1) -> np.ndarray:
    """The voxels within the radius of a change of label: each dilation less its erosion."""
    band = np.zeros(labels.shape, bool)
    radii = np.broadcast_to(radius_voxels, 3)
    for axis in range(3):
        stacked, marks = np.moveaxis(labels, axis, 0), np.moveaxis(band, axis, 0)
        changes = stacked[1:] != stacked[:-1]
        marks[1:] |= changes
        marks[:-1] |= changes
    return dilate(band, np.maximum(radii - 1, 0)) if radii.max() > 1 else band


@kernel
def _gather(
    image: np.ndarray,
    centres: np.ndarray,
    taps: np.ndarray,
    mean_removed: float,
    vectors: np.ndarray,
    column: int,
) -> None:
    first = np.uint64(column)
    for n in range(len(centres)):
        total = 0
        for tap in range(len(taps)):
            value = image[np.uint64(centres[n] + taps[tap])]
            vectors[n, first + np.uint64(tap)] = value
            total += value
        if mean_removed:
            shift = np.int16(np.floor(mean_removed * (128 - total / len(taps)) + 0.5))
            for tap in range(len(taps)):
                shifted = np.int16(vectors[n, first + np.uint64(tap)] + shift)
                vectors[n, first + np.uint64(tap)] = min(max(shifted, np.int16(0)), np.int16(255))
