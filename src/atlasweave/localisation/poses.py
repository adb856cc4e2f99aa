"""The poses that a scan is tried in. Each takes the atlases' directions to the scan's."""

import numpy as np

from atlasweave.alignment.affine import rotation_about
from atlasweave.image.axis_order import AxisOrder

_THICK_RATIO = 3
"""Slices this much thicker than their pixels show too little to be labelled across."""
_STACK_RATIO = 1.5
"""From this on, it is clear which way a scan was sliced."""
_SPIRAL_POSES = 200
"""So many leave no rotation much over 30 degrees from one, and forests bear that."""
_SPIRAL_RATIOS = np.sqrt(2), 1.533751168755204


def likely_poses(tilt: np.ndarray) -> list[np.ndarray]:
    """Any turn about the first axis, slight ones about the others, and the header's own."""
    turns = [(0, degrees) for degrees in range(30, 360, 30)]
    turns += [(axis, degrees) for axis in (1, 2) for degrees in (-30, 30)]
    poses = [rotation_about(*turn) for turn in turns]
    return poses if np.allclose(tilt, np.eye(3), atol=0.2) else [*poses, tilt]


def flips() -> list[np.ndarray]:
    """The header's own pose, and then each with some axes reversed."""
    return [order.matrix for order in AxisOrder.all() if order.axes == (0, 1, 2)]


def axis_poses() -> list[np.ndarray]:
    """What a wrong or lost header does, mirror images included."""
    return [order.matrix for order in AxisOrder.all()]


def slice_axes(
    source_spacing_mm: np.ndarray, target_spacing_mm: np.ndarray
) -> tuple[int, int] | None:
    """The axes across two stacks of slices, if the source's are thick."""
    source, target = (mm.max() / np.median(mm) for mm in (source_spacing_mm, target_spacing_mm))
    if source < _THICK_RATIO or target < _STACK_RATIO:
        return None
    return int(source_spacing_mm.argmax()), int(target_spacing_mm.argmax())


def stack_poses(source_axis: int, target_axis: int) -> list[np.ndarray]:
    """Two stacks with parallel slices: in both directions, from both sides, and at any turn."""
    parallel = [pose for pose in axis_poses() if pose[target_axis, source_axis]]
    return [
        rotation_about(target_axis, degrees) @ pose for pose in parallel for degrees in (0, 30, 60)
    ]


def all_poses() -> list[np.ndarray]:
    """Rotations on a super-Fibonacci spiral (Alexa, CVPR 2022), and their mirror images."""
    steps = np.arange(_SPIRAL_POSES) + 0.5
    inner, outer = np.sqrt(steps / _SPIRAL_POSES), np.sqrt(1 - steps / _SPIRAL_POSES)
    first, second = (2 * np.pi * steps / ratio for ratio in _SPIRAL_RATIOS)
    vectors = np.column_stack(
        [inner * np.sin(first), inner * np.cos(first), outer * np.sin(second)]
    )
    crosses = np.cross(np.eye(3), vectors[:, None])
    scalars = (outer * np.cos(second))[:, None, None]
    rotations = np.eye(3) + 2 * scalars * crosses + 2 * crosses @ crosses
    return [*rotations, *-rotations]


def nearby_poses(pose: np.ndarray, degrees: float) -> list[np.ndarray]:
    return [rotation_about(axis, sign * degrees) @ pose for axis in range(3) for sign in (1, -1)]


def degrees_between(first: np.ndarray, second: np.ndarray) -> float:
    """Of two poses of one handedness."""
    return float(np.degrees(np.arccos(np.clip((np.vdot(first, second) - 1) / 2, -1, 1))))
