"""Alignment in both directions at once. Their errors differ, so their mean beats either."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from atlasweave.alignment.deformable import Aligner, Level
from atlasweave.alignment.fields import inverse, unfolded
from atlasweave.image.resample import Warp, warp_labels
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.runtime.threads import thread_map


def align_symmetrically(
    target: ByteImage,
    source: ByteImage,
    affine: np.ndarray,
    focus: LabelMap,
    spacing_mm: float,
    levels: Sequence[Level],
    *,
    same_contrast: bool = True,
) -> Warp:
    """As `Aligner.align`. After each level, each warp is averaged with the other's inverse."""
    images = target, source
    aligners = {
        level: [
            Aligner(image, spacing_mm, [level], same_contrast=same_contrast) for image in images
        ]
        for level in dict.fromkeys(levels)
    }
    focus_grid = target.grid.with_spacing(focus.grid.spacing_mm)

    def step(side: tuple[Aligner, ByteImage, Warp, LabelMap]) -> Warp:
        aligner, moving, start, weights = side
        return unfolded(aligner.align(moving, start, focus=weights))

    warps = [Warp(affine), Warp(np.linalg.inv(affine))]
    for level in levels:
        weights = focus, warp_labels(focus, focus_grid, warps[0], outside=0)
        warps = thread_map(step, zip(aligners[level], images[::-1], warps, weights, strict=True))
        warps = thread_map(_mean_with_inverse, (warps, warps[::-1]))
    return warps[0]


def _mean_with_inverse(pair: Sequence[Warp]) -> Warp:
    warp, opposite = pair
    inverted = inverse(opposite, warp.shift_grid)
    return replace(warp, shifts_mm=(warp.shifts_mm + inverted.shifts_mm) / 2)
