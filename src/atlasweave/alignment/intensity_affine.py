"""Affine registration by intensities alone: a search over shifts and poses, then Gauss-Newton."""

from collections.abc import Sequence

import numpy as np

from atlasweave.alignment.affine import plausibility
from atlasweave.alignment.moments import stack_regularisation
from atlasweave.image.grid import Grid, affine_of, transform_points
from atlasweave.image.resample import Warp, rescale_scan, warp_labels, warp_scan
from atlasweave.image.volumes import ByteImage, LabelMap, Scan

_VOXELS_ACROSS = (14, 20, 32)
_STEPS_PER_LEVEL = 12
_REGULARISATION = 0.5


def register_affine(
    fixed: ByteImage, moving: ByteImage, poses: Sequence[np.ndarray] = ()
) -> np.ndarray:
    """The affine from `fixed`'s mm to `moving`'s that best correlates two byte scans.

    `poses` are rotations to start from, besides the identity.
    """
    side_mm = float(np.cbrt(max(scan.grid.extent_mm.prod() for scan in (fixed, moving))))
    levels = [
        [rescale_scan(scan, scan.grid.with_spacing(side_mm / across)) for scan in (fixed, moving)]
        for across in _VOXELS_ACROSS
    ]
    starts = [_best_shift(levels[0][0], levels[0][1], pose) for pose in (np.eye(3), *poses)]
    _, affine = max(starts, key=lambda start: start[0])
    prior = affine[:3, :3]
    for small_fixed, small_moving in levels:
        affine = _descend(small_fixed, small_moving, affine, prior)
    return affine


def nearest_by_ssd(
    target: ByteImage, sources: Sequence[ByteImage], affines: Sequence[np.ndarray], count: int
) -> list[int]:
    """Which `count` byte scans differ least from the target, in mean square, nearest first.

    Affines take the target's mm to each source's. Beyond a source, its edge repeats.
    """

    def difference(n: int) -> float:
        moved = warp_scan(sources[n], target.grid, Warp(affines[n])).voxels
        return float(np.square(moved.astype(np.float32) - target.voxels).mean())

    return sorted(range(len(sources)), key=difference)[:count]


def covered(source: Grid, grid: Grid, warp: Warp) -> np.ndarray:
    """Which voxels of `grid` a warp takes into the source's field of view."""
    whole = source.with_spacing(source.extent_mm)
    return warp_labels(LabelMap(np.ones(whole.shape, np.uint16), whole), grid, warp).voxels == 1


def _best_shift(fixed: ByteImage, moving: ByteImage, pose: np.ndarray) -> tuple[float, np.ndarray]:
    """The correlation over the overlap, at every whole shift at once (Padfield, 2012)."""
    turn = affine_of(pose, moving.grid.centre_mm - pose @ moving.grid.centre_mm)
    seen = covered(moving.grid, moving.grid, Warp(turn))
    turned = warp_scan(moving, moving.grid, Warp(turn)).voxels * seen
    shape, axes = tuple(np.add(fixed.grid.shape, moving.grid.shape)), (0, 1, 2)

    def spectra(voxels: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
        return [np.fft.rfftn(mask * voxels.astype(float) ** n, shape, axes) for n in range(3)]

    here, there = spectra(fixed.voxels, np.ones(1)), spectra(turned, seen)
    count, f, ff, m, mm, fm = (
        np.fft.irfftn(here[a].conj() * there[b], shape, axes)
        for a, b in ((0, 0), (1, 0), (2, 0), (0, 1), (0, 2), (1, 1))
    )
    count = np.maximum(count, 1)
    spreads = np.maximum(ff - f * f / count, count) * np.maximum(mm - m * m / count, count)
    # A sliver of overlap correlates well by chance.
    scores = (fm - f * m / count) / np.sqrt(spreads) * np.sqrt(count / count.max())
    peak = np.array(np.unravel_index(scores.argmax(), shape))
    shift = np.where(peak < moving.grid.shape, peak, peak - shape)
    affine = turn @ affine_of(np.eye(3), moving.grid.to_mm(shift) - fixed.grid.origin_mm)
    return plausibility(pose) * float(scores.max()), affine


def _descend(
    fixed: ByteImage, moving: ByteImage, affine: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Least squares between standardised intensities, with a pull towards a linear part."""
    grid = fixed.grid
    if min(grid.shape) < 2:
        return affine
    centred = affine_of(np.eye(3), -grid.centre_mm)
    points = transform_points(centred @ grid.affine, np.indices(grid.shape).reshape(3, -1).T)
    points = np.column_stack([points, np.ones(len(points))])
    pull = np.pad(stack_regularisation(grid, _REGULARISATION) ** 2, ((0, 0), (0, 1))).ravel()
    smooth = Scan(moving.voxels.astype(np.float32), moving.grid)
    for _ in range(_STEPS_PER_LEVEL):
        seen = covered(moving.grid, grid, Warp(affine))
        if not seen.any():
            break
        here, there = (
            (voxels - voxels[seen].mean()) / (voxels[seen].std() + 1)
            for voxels in (fixed.voxels, warp_scan(smooth, grid, Warp(affine)).voxels)
        )
        slopes = np.stack(np.gradient((here + there) / 2, *grid.spacing_mm), axis=-1)[seen]
        jacobian = (slopes[:, :, None] * points[seen.ravel(), None]).reshape(-1, 12)
        strain = np.pad(np.linalg.solve(affine[:3, :3], prior) - np.eye(3), ((0, 0), (0, 1)))
        weights = len(jacobian) * (pull + 1e-9)
        step = np.linalg.solve(
            jacobian.T @ jacobian + np.diag(weights),
            jacobian.T @ (here - there)[seen] + weights * strain.ravel(),
        )
        affine = affine + affine[:, :3] @ step.reshape(3, 4) @ centred
    return affine
