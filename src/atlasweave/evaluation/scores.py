"""How well two label maps agree, structure by structure."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
lazy from scipy.ndimage import find_objects
lazy from scipy.spatial import KDTree

from atlasweave.formats.structures.lists import structures_having
from atlasweave.image.grid import Box, Grid, bounding_box, hull
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.runtime.threads import thread_map

_LARGEST_DIRECT_ID = 2**16


@dataclass(frozen=True)
class Score:
    """One structure in one scan. If either side lacks it, Dice is 0 and it has no distances."""

    id: int
    dice: float
    hausdorff95_mm: float | None
    """The larger of the two directed 95th percentiles of surface distance."""
    mean_surface_mm: float | None
    """The mean distance from each surface voxel, of either side, to the other surface."""
    predicted_ml: float
    true_ml: float


def score_labels(
    predicted: LabelMap,
    truth: LabelMap,
    predicted_structures: Sequence[Structure] = (),
    true_structures: Sequence[Structure] = (),
) -> tuple[Score, ...]:
    """Score every id that either map holds, in order. Both maps lie on the truth's grid.

    A side's structures say which of its values are overlaps, so that each is scored whole.
    """
    first, second, grid = predicted.voxels, truth.voxels, truth.grid
    if second.flags.f_contiguous:  # as files are read; walking memory in order is far quicker
        first, second = first.T, second.T
        grid = Grid(second.shape, grid.affine[:, [2, 1, 0, 3]])
    sides = _located(first, predicted_structures), _located(second, true_structures)

    def score(label: int) -> Score:
        box = hull(side[label][1] for side in sides if label in side)
        found, wanted = (
            side[label][0].mask_in(voxels[box])
            if label in side
            else np.zeros_like(voxels[box], bool)
            for side, voxels in zip(sides, (first, second), strict=True)
        )
        return _score(label, found, wanted, grid)

    return tuple(thread_map(score, sorted({*sides[0], *sides[1]})))


def _located(voxels: np.ndarray, known: Sequence[Structure]) -> dict[int, tuple[Structure, Box]]:
    boxes = _boxes(voxels)
    return {
        structure.id: (structure, hull(boxes[value] for value in structure.values & boxes.keys()))
        for structure in structures_having(boxes.keys(), known)
    }


def _boxes(voxels: np.ndarray) -> dict[int, Box]:
    if voxels.min() >= 0 and voxels.max() <= _LARGEST_DIRECT_ID:
        return {label: box for label, box in enumerate(find_objects(voxels), 1) if box}
    ids = np.unique(voxels[voxels != 0]).tolist()
    return {label: box for label in ids if (box := bounding_box(voxels == label))}


def _score(label: int, predicted: np.ndarray, truth: np.ndarray, grid: Grid) -> Score:
    sizes = int(np.count_nonzero(predicted)), int(np.count_nonzero(truth))
    volumes_ml = sizes[0] * grid.voxel_ml, sizes[1] * grid.voxel_ml
    if not all(sizes):
        return Score(label, 0.0, None, None, *volumes_ml)
    surfaces = _surface(predicted), _surface(truth)
    directed = _distances_mm(*surfaces, grid), _distances_mm(*surfaces[::-1], grid)
    return Score(
        label,
        2 * int(np.count_nonzero(predicted & truth)) / sum(sizes),
        float(max(np.percentile(each, 95) for each in directed)),
        float(np.concatenate(directed).mean()),
        *volumes_ml,
    )


def _surface(mask: np.ndarray) -> np.ndarray:
    """The voxels with a face on the outside, or on the edge of the array."""
    inner = (slice(1, -1),) * 3
    buried = np.ones_like(mask[inner])
    for axis in range(3):
        for side in slice(None, -2), slice(2, None):
            buried &= mask[(*inner[:axis], side, *inner[axis + 1 :])]
    surface = mask.copy()
    surface[inner] &= ~buried
    return surface


def _distances_mm(start: np.ndarray, goal: np.ndarray, grid: Grid) -> np.ndarray:
    """From each voxel of `start` to the nearest of `goal`, in no order. Exact under shear too."""

    def points_mm(mask: np.ndarray) -> np.ndarray:
        return grid.to_mm(np.transpose(np.unravel_index(np.flatnonzero(mask), mask.shape)))

    apart, _ = KDTree(points_mm(goal), leafsize=32, balanced_tree=False).query(
        points_mm(start & ~goal)
    )
    return np.concatenate([apart, np.zeros(np.count_nonzero(start & goal))])
