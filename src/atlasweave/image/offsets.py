"""Sets of steps from a voxel to its neighbours, as (n, 3) integers."""

import numpy as np
from numpy.typing import ArrayLike


def cube_offsets(radius_voxels: ArrayLike) -> np.ndarray:
    """Every step within a box, in C order."""
    radii = np.broadcast_to(radius_voxels, 3).astype(np.int64)
    return np.indices((2 * radii + 1).tolist()).reshape(3, -1).T - radii


def nearest_offsets(spacing_mm: np.ndarray, count: int) -> np.ndarray:
    """The `count` shortest steps, in mm. Between thick slices they all lie in one plane."""
    offsets = cube_offsets(int(np.sqrt(count)))
    lengths = np.round(np.linalg.norm(offsets * spacing_mm, axis=1), 4)
    # Among equals, a step and its opposite come together, to keep the set balanced.
    pairing = np.abs(np.arange(len(offsets)) - len(offsets) // 2)
    return offsets[np.lexsort((pairing, lengths))[:count]]


def flat_offsets(offsets: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The same steps in a flattened C-ordered volume."""
    return (offsets[:, 0].astype(np.int64) * shape[1] + offsets[:, 1]) * shape[2] + offsets[:, 2]
