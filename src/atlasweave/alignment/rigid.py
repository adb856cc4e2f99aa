"""Head or body motion between two acquisitions of one session, whatever their contrast."""

import numpy as np
lazy from scipy.ndimage import gaussian_filter, map_coordinates

from atlasweave.alignment.affine import rotation_about
from atlasweave.image.grid import Grid, affine_of, transform_points
from atlasweave.image.intensity import sample_of
from atlasweave.image.volumes import Volume

_SAMPLES = 12_000
_BINS = 24
_VOXELS_ACROSS = 96
_STEPS = 4, 2, 1, 0.5, 0.25
"""In voxels of the thinned image."""
_MOST_MOVES = 40
_LEAST_GAIN = 1.07
"""The factor on mutual information below which the header's alignment stands.

Pairs of T1 and T2 that their makers had aligned gained up to 1.04.
"""
_LEAST_INFORMATION = 0.1
"""In nats a point. A channel that shows less of the anatomy, such as one spot, fits anywhere."""


def motion_between(fixed: Volume, moving: Volume) -> tuple[np.ndarray, float] | None:
    """The rigid transform from `fixed`'s mm to `moving`'s and its mean length, if there is one.

    A compass search from the headers' alignment maximises mutual information (Maes et al., 1997).
    """
    fixed, moving = _levels(fixed), _levels(moving)
    indices = np.random.default_rng(0).uniform(0, np.subtract(fixed.grid.shape, 1), (_SAMPLES, 3))
    points_mm, reference = fixed.grid.to_mm(indices), _at(fixed, indices)
    shared = np.isfinite(reference + _at(moving, moving.grid.to_index(points_mm)))
    if shared.sum() < _BINS**2:
        return None
    points_mm, rows = points_mm[shared], np.rint(reference[shared]).astype(np.intp)
    centre_mm = points_mm.mean(axis=0)
    radius_mm = np.linalg.norm(points_mm - centre_mm, axis=1).mean()

    def transform(pose_mm: np.ndarray) -> np.ndarray:
        x, y, z = map(rotation_about, range(3), np.degrees(pose_mm[3:] / radius_mm), strict=True)
        return affine_of(x @ y @ z, centre_mm - x @ y @ z @ centre_mm + pose_mm[:3])

    def score(pose_mm: np.ndarray) -> float:
        there = transform_points(moving.grid.inverse @ transform(pose_mm), points_mm)
        return _mutual_information(rows, _at(moving, there))

    voxel_mm = max(np.cbrt(1000 * each.grid.voxel_ml) for each in (fixed, moving))
    pose_mm, moves = np.zeros(6), np.concatenate([np.eye(6), -np.eye(6)])
    best = start = score(pose_mm)
    for step in _STEPS:
        if step < 0.5 and best < max(_LEAST_GAIN * start, _LEAST_INFORMATION * len(rows)):
            return None
        for _ in range(_MOST_MOVES):
            tried = pose_mm + step * voxel_mm * moves
            scores = np.array([score(pose) for pose in tried])
            if scores.max() <= best:
                break
            pose_mm, best = tried[scores.argmax()], float(scores.max())
    shifts_mm = transform_points(transform(pose_mm), points_mm) - points_mm
    return transform(pose_mm), float(np.linalg.norm(shifts_mm, axis=1).mean())


def _levels(image: Volume) -> Volume:
    """Thinned, smoothed, and scaled to the histogram's bins."""
    grid = image.grid
    strides = np.maximum(grid.side_mm / _VOXELS_ACROSS // grid.spacing_mm, 1).astype(int)
    voxels = image.voxels[:: strides[0], :: strides[1], :: strides[2]]
    low, high = np.percentile(sample_of(voxels), [0.5, 99.5])
    scaled = np.nan_to_num((voxels - low) * ((_BINS - 1) / (high - low or 1))).clip(0, _BINS - 1)
    smooth = gaussian_filter(scaled.astype(np.float32), 0.6)
    smooth[np.isnan(voxels)] = np.nan
    return Volume(smooth, Grid(smooth.shape, grid.affine @ np.diag([*strides, 1])))


def _at(image: Volume, indices: np.ndarray) -> np.ndarray:
    return map_coordinates(image.voxels, indices.T, order=1, cval=np.nan)


def _mutual_information(rows: np.ndarray, values: np.ndarray) -> float:
    """Summed over the points in view, so that leaving the view never pays."""
    seen = np.isfinite(values)
    low = np.minimum(values[seen].astype(np.intp), _BINS - 2)
    cells, share = rows[seen] * _BINS + low, values[seen] - low
    joint = np.bincount(cells, 1 - share, _BINS**2) + np.bincount(cells + 1, share, _BINS**2)
    joint = joint.reshape(_BINS, _BINS)
    expected = np.outer(joint.sum(axis=1), joint.sum(axis=0)) / max(joint.sum(), 1)
    filled = joint > 0
    return float((joint[filled] * np.log(joint[filled] / expected[filled])).sum())
