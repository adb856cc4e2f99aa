"""Spatial context: where a voxel lies, told by its distances from the structures."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from atlasweave.fusion.geodesic import euclidean_distance, geodesic_distance
from atlasweave.image.grid import Grid, hull, overlap
from atlasweave.image.soft_labels import Region, SoftLabels, label_boxes
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.runtime.threads import thread_map

CHANNELS = 16


def channel_of(structure: int) -> int:
    """Beyond 16, structures share a channel, which then measures to the nearest of them."""
    return (structure - 1) % CHANNELS


def channels_of(structures: Collection[int]) -> np.ndarray:
    """Which channels hold any of these structures, as 16 booleans."""
    return np.isin(np.arange(CHANNELS), [channel_of(index) for index in structures])


@dataclass(frozen=True, eq=False)
class SpatialContext:
    distances: np.ndarray
    """Bytes of shape (*grid.shape, 16): 0 in an eroded structure, 255 from `reach_mm` on."""
    grid: Grid
    structures: frozenset[int]

    @property
    def present(self) -> np.ndarray:
        return channels_of(self.structures)


@dataclass(frozen=True, eq=False)
class Nearness:
    """Per channel, 1 in an eroded structure and 0 from `reach_mm` on. It serves any grid."""

    channels: SoftLabels
    structures: frozenset[int]

    def on(self, grid: Grid) -> SpatialContext:
        distances = np.full((*grid.shape, CHANNELS), 255, np.uint8)
        for channel, region in self.channels.resampled(grid).regions.items():
            distances[..., channel][region.box] = np.float32(255.49) - 255 * region.values
        return SpatialContext(distances, grid, self.structures)


def spatial_context(
    scan: ByteImage, labels: LabelMap, *, reach_mm: float, erosion_mm: float, gamma: float | None
) -> SpatialContext:
    """Distances from the eroded structures, on the grid that the byte scan and labels share.

    `gamma` is in mm per grey level; None gives exact Euclidean distances.
    """
    near = nearness(scan, labels, reach_mm=reach_mm, erosion_mm=erosion_mm, gamma=gamma)
    return near.on(scan.grid)


def nearness(
    scan: ByteImage, labels: LabelMap, *, reach_mm: float, erosion_mm: float, gamma: float | None
) -> Nearness:
    """`spatial_context` before it is put on a grid."""
    grid, boxes = scan.grid, label_boxes(labels.voxels)
    members = defaultdict(list)
    for index in boxes:
        members[channel_of(index)].append(index)

    def measure(indices: list[int]) -> Region:
        box = grid.grow(hull([boxes[index] for index in indices]), reach_mm)
        seeds = np.zeros(grid.crop(box).shape, bool)
        for index in indices:
            around = grid.grow(boxes[index], grid.spacing_mm)
            core = eroded(labels.voxels[around] == index, grid.spacing_mm, erosion_mm)
            there, here = overlap(box, around)
            seeds[there] |= core[here]
        if gamma is None:
            distances = euclidean_distance(seeds, spacing_mm=grid.spacing_mm, reach_mm=reach_mm)
        else:
            distances = geodesic_distance(
                scan.voxels[box],
                seeds,
                spacing_mm=grid.spacing_mm,
                gamma=gamma,
                sweeps=2,
                reach_mm=reach_mm,
            )
        region = Region(box, 1 - distances / np.float32(reach_mm))
        return region.trimmed(1e-3) or region

    regions = dict(zip(members, thread_map(measure, members.values()), strict=True))
    return Nearness(SoftLabels(grid, regions), frozenset(boxes))


def eroded(mask: np.ndarray, spacing_mm: np.ndarray, erosion_mm: float) -> np.ndarray:
    """Erode by a ball, but never by more than half of the mask's depth, so something is left.

    The array's edge does not erode: a structure may go on beyond the field of view.
    """
    if erosion_mm <= 0:
        return mask
    depths = euclidean_distance(~mask, spacing_mm=spacing_mm, reach_mm=2 * erosion_mm)
    return depths > depths.max() / 2 * 1.001
