"""Single DICOM files: their kind, and where their frames lie."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid

from atlasweave.formats.archives import ZipPath
from atlasweave.formats.files import Refusal, entries, is_dicom, reading
from atlasweave.formats.readers.stored import LPS_TO_RAS
from atlasweave.image.grid import affine_of

KIND = "a DICOM file"
PARALLEL = 2e-3
"""How far the direction cosines of parallel slices differ, once rounded to text."""
_SCAN_CLASSES = (uid.CTImageStorage, uid.MRImageStorage)
_SECONDARY_CAPTURE = uid.SecondaryCaptureImageStorage
_SCREENSHOT_TYPES = {"SCREEN SAVE", "SCREENSHOT", "DOSE_INFO", "REF_SURVIEW"}

type File = tuple[Path, Dataset]

# These warnings quote the value, which may be a patient's name or id.
warnings.filterwarnings("ignore", "Invalid value for VR|The value length|The PN ", module="pydicom")


@dataclass(frozen=True, eq=False)
class Frame:
    path: Path
    index: int
    """Its place within its file."""
    shape: tuple[int, int]
    """Columns and rows."""
    affine: np.ndarray
    """Takes (column, row, mm along the normal) to RAS mm."""


def read_header(path: Path, *, with_pixels: bool = False) -> Dataset:
    with reading(path, KIND):
        # Seeking backwards within a zip file would unpack it again.
        source = BytesIO(path.read_bytes()) if isinstance(path, ZipPath) else path
        header = pydicom.dcmread(source, stop_before_pixels=not with_pixels, force=True)
        if not header and "MediaStorageSOPClassUID" not in header.file_meta:
            raise EOFError
    header.filename = str(path)
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return header


def image_type(header: Dataset) -> list[str]:
    return np.ravel(header.get("ImageType") or []).tolist()


def is_localizer(header: Dataset) -> bool:
    return "LOCALIZER" in image_type(header)


def image_files(paths: Iterable[Path]) -> Iterator[File]:
    """The files that are part of a scan, unlike reports, screenshots, doses and segmentations.

    Converters save whole scans as secondary captures, the class of screenshots. Those count if
    they form a stack: parallel frames of one size and series, at more than one position.
    """
    captures = defaultdict(list)
    for path in filter(is_dicom, paths):
        with reading(path, KIND):
            header = read_header(path)
            if not _is_image(header):
                continue
            if not str(header.get("SOPClassUID")).startswith(_SECONDARY_CAPTURE):
                yield path, header
            elif _geometry(header, 0):
                frames = list(frames_of(path, header))
                key = header.get("SeriesInstanceUID"), frames[0].shape
                captures[key].append(((path, header), frames))
    for group in captures.values():
        first, *others = (frame.affine for _, frames in group for frame in frames)
        if any(
            np.allclose(other[:3, 2], first[:3, 2], atol=PARALLEL) and (other != first).any()
            for other in others
        ):
            yield from (file for file, _ in group)


def _is_image(header: Dataset) -> bool:
    if _SCREENSHOT_TYPES.intersection(image_type(header)):
        return False
    placed = "ImagePositionPatient" in header or "PerFrameFunctionalGroupsSequence" in header
    by_class = header.file_meta.get("MediaStorageSOPClassUID") in _SCAN_CLASSES
    return by_class or (placed and header.get("Modality") not in ("SEG", "RTDOSE"))


def holds_images(folder: Path) -> bool:
    try:
        return any(not is_localizer(header) for _, header in image_files(entries(folder)))
    except Refusal:  # reported when that scan's turn comes
        return True


def frame_value(header: Dataset, index: int, group: str, keyword: str) -> Any:
    """A frame's own value, the one that its file's frames share, or a classic file's."""
    per_frame = header.get("PerFrameFunctionalGroupsSequence")
    for groups in (
        *([per_frame[index]] if per_frame else ()),
        *header.get("SharedFunctionalGroupsSequence", ()),
    ):
        if groups.get(group) and keyword in groups.get(group)[0]:
            return groups.get(group)[0].get(keyword)
    return header.get(keyword)


def _geometry(header: Dataset, index: int) -> tuple[Any, Any, Any] | None:
    position = frame_value(header, index, "PlanePositionSequence", "ImagePositionPatient")
    axes = frame_value(header, index, "PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = frame_value(header, index, "PixelMeasuresSequence", "PixelSpacing")
    return (position, axes, spacing) if position and axes and spacing else None


def frames_of(path: Path, header: Dataset) -> Iterator[Frame]:
    count = int(header.get("NumberOfFrames") or 1)
    for index in range(count if "PerFrameFunctionalGroupsSequence" in header else 1):
        if not (geometry := _geometry(header, index)):
            problem = "is cut off, or lacks its position, orientation or pixel spacing"
            raise Refusal(path, problem, "Export the series again")
        position, axes, spacing = geometry
        across, down = (axis / np.linalg.norm(axis) for axis in np.array(axes, float).reshape(2, 3))
        steps = across * float(spacing[1]), down * float(spacing[0]), np.cross(across, down)
        affine = LPS_TO_RAS @ affine_of(np.column_stack(steps), np.array(position, float))
        yield Frame(path, index, (int(header.Columns), int(header.Rows)), affine)
