"""DICOM SEG and RTSTRUCT, on the source slices of a scan that was read from DICOM."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from pydicom import Dataset

from atlasweave.formats.dicom.rtstruct import structure_set
from atlasweave.formats.dicom.seg import segmentation
from atlasweave.formats.dicom.series import Series
from atlasweave.formats.files import Refusal
from atlasweave.formats.labels.reading import structures_in
from atlasweave.formats.scans import LoadedScan
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.runtime.atomic import published


def require_dicom(like: LoadedScan, kind: Literal["seg", "rtstruct"]) -> Series:
    """Refuse, before any long work, an output that cannot be written for this scan."""
    if not isinstance(like.header, Series):
        problem = f"is not DICOM, so {kind.upper()} has no slices to refer to"
        raise Refusal(like.name, problem, "Give the DICOM series, or choose another format")
    if not like.header.frame_of_reference:
        problem = f"has no frame of reference, which {kind.upper()} needs"
        raise Refusal(like.name, problem, "Export it with its UIDs, or choose another format")
    return like.header


def write_dicom_seg(
    path: str | os.PathLike,
    labels: LabelMap,
    like: LoadedScan,
    structures: Sequence[Structure] = (),
) -> None:
    """Write a binary segmentation. DICOM numbers its segments from 1, here in order of id."""
    _write(Path(path), segmentation, labels.voxels, require_dicom(like, "seg"), structures)


def write_rtstruct(
    path: str | os.PathLike,
    labels: LabelMap,
    like: LoadedScan,
    structures: Sequence[Structure] = (),
) -> None:
    """Write closed contours along the voxels' edges, with holes as keyholes."""
    _write(Path(path), structure_set, labels.voxels, require_dicom(like, "rtstruct"), structures)


def _write(
    path: Path,
    encode: Callable[[np.ndarray, Series, Sequence[Structure]], Dataset],
    labels: np.ndarray,
    series: Series,
    known: Sequence[Structure],
) -> None:
    structures = structures_in(labels, known) or (Structure(1, "label_1"),)  # neither may have none
    result = encode(labels, series, structures)
    with published(path) as draft:
        result.save_as(draft, enforce_file_format=True)
