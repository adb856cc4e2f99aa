"""Bringing a label map onto its scan's grid."""

from itertools import product

import numpy as np

from atlasweave.formats.files import Refusal
from atlasweave.formats.readers.stored import shape_text
from atlasweave.image.grid import Grid, overlap, transform_points
from atlasweave.image.volumes import LabelMap
lazy from atlasweave.image.resample import warp_labels

TOLERANCE_VOXELS = 0.1
"""How far apart, at the corners, two grids may lie and still be the same."""

type Noted = tuple[LabelMap, tuple[str, ...]]
"""Labels, and what the user should hear of them."""


def place_labels(
    labels: LabelMap,
    grid: Grid,
    *,
    same_grid: bool = False,
    names: tuple[str, str] = ("the label map", "its scan"),
    trusted: bool = False,
) -> Noted:
    """The labels on `grid`, and notes for the user. `names` are those of the labels and the grid.

    A `trusted` geometry, such as Slicer's, is followed wherever it leads.
    """
    source, same_shape = labels.grid, labels.grid.shape == grid.shape
    steps = _whole_steps(source, grid)
    same_place = _same_place(source, grid)
    # A lost geometry has no origin, and may fill the same place by chance.
    if same_grid and same_shape and not (same_place and source.origin_mm.any()):
        return LabelMap(labels.voxels, grid), ()
    shifted = steps is not None and sorted(source.shape) == sorted(grid.shape)
    notes: tuple[str, ...] = ()
    if steps is not None and (trusted or not shifted or _fills(steps, source, grid)):
        placed = _copied(labels.voxels, steps, grid)
        if placed.size != labels.voxels.size or trusted or not shifted:
            lost = np.count_nonzero(labels.voxels) - np.count_nonzero(placed)
            notes = (f"{lost:,} labelled voxels lie outside {names[1]}",) * bool(lost)
    elif trusted or (same_place and not same_shape):
        placed = warp_labels(labels, grid, outside=0).voxels
        notes = (f"the labels lie on another grid, and were resampled onto that of {names[1]}",)
    elif same_shape:
        problem = f"has the shape of {names[1]}, but not its position, axes or voxel size"
        raise Refusal(names[0], problem, "If they match voxel for voxel, pass --same-grid")
    else:
        problem = (
            f"its {_described(source)} do not line up with the {_described(grid)} of {names[1]}"
        )
        raise Refusal(names[0], problem, "Check the pairing, or resample it onto that grid")
    if notes and not placed.any() and labels.voxels.any():
        raise Refusal(names[0], f"all its labels lie outside {names[1]}", "Check the pairing")
    return LabelMap(placed, grid), notes


def _described(grid: Grid) -> str:
    spacing = "x".join(f"{step:.3g}" for step in grid.spacing_mm)
    return f"{shape_text(grid.shape)} voxels of {spacing} mm"


def _corner_indices(grid: Grid) -> np.ndarray:
    return np.array(list(product(*((0, n - 1) for n in grid.shape))))


def _whole_steps(source: Grid, target: Grid) -> np.ndarray | None:
    """The map between indices, if it only reorders, flips and shifts whole voxels."""
    exact = np.linalg.inv(target.affine) @ source.affine
    for axis in np.flatnonzero(np.array(source.shape) == 1):  # a lone slice's depth is arbitrary
        exact[:3, axis] /= np.abs(exact[:3, axis]).max()
    steps = np.rint(exact)
    error = np.abs(transform_points(exact - steps, _corner_indices(source))).max()
    reorders = np.array_equal(steps[:3, :3] @ steps[:3, :3].T, np.eye(3))
    return steps.astype(np.int64) if reorders and error <= TOLERANCE_VOXELS else None


def _fills(steps: np.ndarray, source: Grid, target: Grid) -> bool:
    corners = transform_points(steps, _corner_indices(source))
    return not corners.min(axis=0).any() and tuple(corners.max(axis=0) + 1) == target.shape


def _same_place(first: Grid, second: Grid) -> bool:
    """Whether both fill the same box, to within a voxel of the coarser one along each axis."""
    corners = second.to_index(first.corners_mm)
    voxel = np.abs(np.linalg.inv(second.affine) @ first.affine)[:3, :3].max(axis=1)
    gaps = np.abs(corners[:, None] - second.to_index(second.corners_mm)) / np.maximum(voxel, 1)
    return bool(gaps.max(axis=2).min(axis=0).max() <= 1)


def _copied(voxels: np.ndarray, steps: np.ndarray, grid: Grid) -> np.ndarray:
    order = np.abs(steps[:3, :3]).argmax(axis=1)
    backwards = steps[range(3), order] < 0
    turned = np.flip(voxels.transpose(order), tuple(np.flatnonzero(backwards)))
    starts = steps[:3, 3] - backwards * (np.array(turned.shape) - 1)
    if turned.shape == grid.shape and not starts.any():
        return turned
    box = tuple(map(slice, starts, starts + turned.shape, strict=False))
    inside, shared = overlap(box, grid.whole)
    placed = np.zeros(grid.shape, voxels.dtype, order="F")
    placed[shared] = turned[inside]
    return placed
