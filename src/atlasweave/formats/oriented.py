"""Whether a scan's file says how the patient lies, and the letters for each side of a slice."""

from pathlib import Path

import numpy as np
lazy import nibabel

from atlasweave.formats.files import (
    META_ENDINGS,
    NRRD_ENDINGS,
    TIFF_ENDINGS,
    ending_of,
    reading,
)
from atlasweave.formats.readers.nrrd import nrrd_fields
from atlasweave.formats.scans import LoadedScan
from atlasweave.image.grid import Grid
from atlasweave.image.orientation import Orientation

_LEAST_SHARE = 0.38
"""Of a direction along a patient's axis, to earn that axis's letter: a tilt of 22.5 degrees."""


def states_orientation(scan: LoadedScan, source: object) -> bool:
    """False where the reader had to assume one, or where the header holds only a placeholder."""
    ending = ending_of(source) if isinstance(source, Path) and source.is_file() else ""
    if isinstance(source, Path) and ending in (*NRRD_ENDINGS, *META_ENDINGS):
        return _itk_file_states_orientation(source)
    if isinstance(header := scan.header, nibabel.Nifti1Header):
        return bool(header["qform_code"] or (header["sform_code"] and not _is_placeholder(header)))
    is_analyze = ending.startswith((".hdr", ".img"))
    return not (is_analyze or ending in TIFF_ENDINGS)


def side_letters(grid: Grid) -> list[list[str]]:
    """For the plane across each canonical axis: its left, right, top and bottom, as displayed."""
    directions = Orientation.of(grid).order.reindexed(grid).affine[:3, :3].T
    ends = [(_letters(direction), _letters(-direction)) for direction in directions]
    return [[*ends[columns], *ends[rows]] for rows, columns in ((1, 2), (0, 2), (0, 1))]


def _letters(direction: np.ndarray) -> str:
    shares = direction / np.linalg.norm(direction)
    axes = [axis for axis in np.argsort(-np.abs(shares)) if abs(shares[axis]) > _LEAST_SHARE]
    return "".join(("RAS" if shares[axis] > 0 else "LPI")[axis] for axis in axes)


def _is_placeholder(header: nibabel.Nifti1Header) -> bool:
    """An sform of plain unit axes for voxels of another size was not made from the scanner's."""
    is_unit = np.array_equal(np.abs(header.get_sform()[:3, :3]), np.eye(3))
    return is_unit and not np.allclose(np.abs(header["pixdim"][1:4]), 1, atol=1e-3)


def _itk_file_states_orientation(path: Path) -> bool:
    with reading(path, "an image"):
        if ending_of(path) in NRRD_ENDINGS:
            space = nrrd_fields(path).get("space", "").lower()
            return space.startswith(("left", "right", "ras", "las", "lps"))
        with path.open("rb") as file:
            header = file.read(2**16).partition(b"ElementDataFile")[0]
        return any(field in header for field in (b"TransformMatrix", b"Orientation", b"Rotation"))
