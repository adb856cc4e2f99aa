"""From a method's estimate to labels on the scan's own grid."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atlasweave.image.annotation import label_values
from atlasweave.image.grid import Box, Grid
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.methods.estimate import Estimate
from atlasweave.runtime.threads import chunks, thread_map

_SLAB_VOXELS = 2**23


def canonical_labels(estimate: Estimate, target: Target) -> LabelMap:
    """The most probable structure index of each voxel in canonical orientation; 0 if unmeasured."""
    scan = target.scan
    voxels = np.zeros(scan.grid.shape, np.uint16)

    def label(slab: Box) -> None:
        indices = estimate.probabilities.resampled(scan.grid.crop(slab)).labels().voxels
        np.copyto(voxels[slab], indices, where=np.isfinite(scan.voxels[slab]))

    thread_map(label, _slabs(estimate.probabilities, scan.grid))
    return LabelMap(voxels, scan.grid)


def canonical_probability(estimate: Estimate, target: Target, index: int) -> np.ndarray:
    """One structure's probability at each voxel, in canonical orientation."""
    scan, soft = target.scan, estimate.probabilities
    voxels = np.zeros(scan.grid.shape, np.float32)
    alone = SoftLabels(soft.grid, {index: soft.regions[index]} if index in soft.regions else {})
    for region in alone.resampled(scan.grid).regions.values():
        measured = np.isfinite(scan.voxels[region.box])
        np.copyto(voxels[region.box], region.values.clip(0, 1), where=measured)
    return voxels


def user_labels(
    indices: LabelMap, target: Target, grid: Grid, structures: Sequence[Structure]
) -> LabelMap:
    """Indices in canonical orientation as label values on `grid`, in the smallest type."""
    ids = np.array([0, *label_values(structures)])
    table = ids.astype(np.min_scalar_type(ids.max()))
    voxels = np.empty(indices.voxels.shape, table.dtype)
    for plane, plane_indices in zip(voxels, indices.voxels, strict=True):
        table.take(plane_indices, out=plane)
    return LabelMap(target.orientation.turn_back(voxels), grid)


def by_index(structures: Sequence[Structure]) -> dict[int, Structure]:
    """By id, a copy of each structure that has indices in place of its label values."""
    indices = {value: index for index, value in enumerate(label_values(structures), 1)}
    return {
        s.id: replace(
            s, id=indices[s.id], overlap_values=(*map(indices.__getitem__, s.overlap_values),)
        )
        for s in structures
    }


def _slabs(soft: SoftLabels, grid: Grid) -> list[Box]:
    """The part of `grid` that the estimate covers, in pieces of a bounded size."""
    box = grid.box_around(soft.grid.corners_mm)
    if box is None:
        return []
    planes, *rest = box
    shape = grid.crop(box).shape
    runs = chunks(shape[0], max(_SLAB_VOXELS // (shape[1] * shape[2]), 1))
    return [(slice(planes.start + run.start, planes.start + run.stop), *rest) for run in runs]
