"""What the headers of RTSTRUCT and SEG files say about where they were drawn."""

from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

import numpy as np
from pydicom import Dataset

from atlasweave.formats.dicom.files import KIND, File, frames_of, image_files, read_header
from atlasweave.formats.files import entries, is_dicom, reading
from atlasweave.formats.readers.stored import LPS_TO_RAS
from atlasweave.image.grid import transform_points


def label_files(paths: Iterable[Path]) -> Iterator[File]:
    """The RTSTRUCT and SEG files among some paths."""
    for path in filter(is_dicom, paths):
        if (header := read_header(path)).get("Modality") in ("RTSTRUCT", "SEG"):
            yield path, header


def series_references(header: Dataset) -> list[Dataset]:
    """The items of a SEG or an RTSTRUCT that name the series it was drawn on."""
    references = list(header.get("ReferencedSeriesSequence") or ())
    for space in header.get("ReferencedFrameOfReferenceSequence") or ():
        for study in space.get("RTReferencedStudySequence") or ():
            references += study.get("RTReferencedSeriesSequence") or ()
    return references


def series_uids(header: Dataset) -> frozenset[str]:
    uids = (series.get("SeriesInstanceUID") for series in series_references(header))
    return frozenset(filter(None, uids))


def frames_of_reference(header: Dataset) -> frozenset[str]:
    holders = header, *header.get("ReferencedFrameOfReferenceSequence", ())
    return frozenset(filter(None, (each.get("FrameOfReferenceUID") for each in holders)))


def closed_contours(roi: Dataset) -> list[Dataset]:
    """Markers and empty structures have no closed contours."""
    return [c for c in roi.get("ContourSequence") or () if "CLOSED" in c.ContourGeometricType]


def label_kinds(source: Path) -> set[str]:
    """Which of "RTSTRUCT" and "SEG" a file or folder holds."""
    return {header.Modality for _, header in label_files(_files(source))}


def referenced_series(source: Path) -> frozenset[str]:
    """The UIDs of the series that the labels in a file or folder were drawn on."""
    uids: set[str] = set()
    for path, header in label_files(_files(source)):
        with reading(path, KIND):
            uids |= series_uids(header)
    return frozenset(uids)


def series_uid(scan: Path) -> str | None:
    """That of the first image in a file or folder, if it has one."""
    return next((header.get("SeriesInstanceUID") for _, header in image_files(_files(scan))), None)


def drawn_points_mm(source: Path) -> np.ndarray:
    """Each SEG frame's corner pixels, and a point of each contour, in RAS. Shape (points, 3)."""
    points: list[np.ndarray] = []
    for path, header in label_files(_files(source)):
        with reading(path, KIND):
            for frame in frames_of(path, header) if header.Modality == "SEG" else ():
                corners = list(product((0, header.Columns - 1), (0, header.Rows - 1), (0,)))
                points += [*transform_points(frame.affine, corners)]
            for roi in header.get("ROIContourSequence") or ():
                for contour in closed_contours(roi):
                    first = contour.get_item("ContourData").value.split(b"\\", 3)[:3]
                    points.append(transform_points(LPS_TO_RAS, np.array(first, float)))
    return np.reshape(points, (-1, 3))


def _files(source: Path) -> list[Path]:
    return entries(source) if source.is_dir() else [source]
