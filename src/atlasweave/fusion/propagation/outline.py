"""One structure's outline: distances from it, and moving it to where a score is zero.

Lengths are in pixels, the middle one of a grid's three spacings, since drawing and noise both
have that scale.
"""

from collections.abc import Callable

import numpy as np

from atlasweave.fusion.geodesic import euclidean_distance
from atlasweave.image.grid import Grid

BAND = 3
"""Most samples lie this near to an outline."""
SURROUNDINGS = 8
"""The others lie this near."""

_SURROUNDINGS_WEIGHT = 0.25


def pixel_mm(grid: Grid) -> float:
    return float(np.median(grid.spacing_mm))


def signed_distance(
    mask: np.ndarray, spacing: np.ndarray, reach: float, known: np.ndarray | bool = True
) -> np.ndarray:
    """The distance to the nearest `known` voxel on a mask's other side, negative outside it."""
    inside, outside = (
        euclidean_distance(side & known, spacing_mm=spacing, reach_mm=reach)
        for side in (~mask, mask)
    )
    return np.where(mask, inside - 0.5, 0.5 - outside)


def shape_score(depth: np.ndarray) -> np.ndarray:
    """What a shape says of a voxel. It grows slowly, so that the image can overrule it."""
    return np.sign(depth) * np.sqrt(np.abs(depth))


def sample_voxels(known: np.ndarray, distance: np.ndarray, count: int) -> np.ndarray:
    """Flat indices of known voxels, most of them at a small `distance` from an outline."""
    candidates = np.flatnonzero(known & (distance < SURROUNDINGS))
    if len(candidates) <= count:
        return candidates
    weights = (distance.take(candidates) < BAND) + _SURROUNDINGS_WEIGHT
    random = np.random.default_rng(0)
    return random.choice(candidates, count, replace=False, p=weights / weights.sum())


def surface(mask: np.ndarray) -> np.ndarray:
    """The voxels on both sides of a mask's faces."""
    result = np.zeros(mask.shape, bool)
    for axis in range(3):
        values, marks = np.moveaxis(mask, axis, 0), np.moveaxis(result, axis, 0)
        differs = values[1:] != values[:-1]
        marks[1:] |= differs
        marks[:-1] |= differs
    return result


def moved(
    mask: np.ndarray, score: Callable[[np.ndarray], np.ndarray], start: np.ndarray, free: np.ndarray
) -> np.ndarray:
    """The score of each `free` voxel that changes sides, and 0 for all others.

    `score` takes flat indices, and is positive inside. It is asked at `start`, and then beside
    each voxel that has changed, so the work follows the change and no island appears.
    """
    changes, unseen = np.zeros(mask.size, np.float32), free.flatten()
    front = np.flatnonzero(start & free)
    while front.size:
        unseen[front] = False
        scores = score(front)
        differs = (scores > 0) != mask.take(front)
        changes[front[differs]] = scores[differs]
        beside = np.concatenate(neighbours(front[differs], mask.shape), axis=None)
        front = np.unique(beside[unseen[beside]])
    return changes.reshape(mask.shape)


def neighbours(voxels: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Flat indices of shape (n, 3), one step back and one on. At an edge, the voxel's own."""
    places = np.column_stack(np.unravel_index(voxels, shape))
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    own = voxels[:, None]
    return own - strides * (places > 0), own + strides * (places < np.array(shape) - 1)
