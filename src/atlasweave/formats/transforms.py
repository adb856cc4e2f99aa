"""Mappings from target points to source points, in the files that ITK reads."""

import os
from pathlib import Path

import numpy as np

from atlasweave.formats.readers.nifti import write_nifti
from atlasweave.formats.readers.stored import LPS_TO_RAS
from atlasweave.image.grid import Grid
from atlasweave.runtime.atomic import published


def write_affine(path: str | os.PathLike, target_to_source: np.ndarray) -> None:
    """Write a 4x4 matrix between RAS mm points as an ITK text transform (`.tfm`)."""
    matrix = LPS_TO_RAS @ target_to_source @ LPS_TO_RAS
    parameters = [*matrix[:3, :3].ravel().tolist(), *matrix[:3, 3].tolist()]
    lines = [
        "#Insight Transform File V1.0",
        "#Transform 0",
        "Transform: AffineTransform_double_3_3",
        f"Parameters: {' '.join(map(repr, parameters))}",
        "FixedParameters: 0 0 0",
    ]
    with published(Path(path)) as draft:
        draft.write_text("\n".join(lines) + "\n", encoding="ascii", newline="\n")


def write_field(path: str | os.PathLike, shifts_mm: np.ndarray, grid: Grid) -> None:
    """Write an ITK displacement field (`.nii.gz`).

    `shifts_mm` has shape (*grid.shape, 3): at each voxel of the target's `grid`, the source point
    less the target point, in RAS mm. ITK opens only grids without shear.
    """
    if shifts_mm.shape != (*grid.shape, 3):
        raise ValueError(f"shifts of shape {shifts_mm.shape} are not on a grid of {grid.shape}")
    # ITK takes the components of a "vector" image as they stand, so in LPS.
    shifts_lps = np.multiply(shifts_mm, LPS_TO_RAS.diagonal()[:3], dtype=np.float32)
    with published(Path(path)) as draft:
        write_nifti(draft, shifts_lps[:, :, :, None], grid, intent="vector")
