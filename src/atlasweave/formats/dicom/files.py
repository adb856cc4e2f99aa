"""Single DICOM files: their kind, where their frames lie, and their pixels."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from pydicom import Dataset, uid
lazy import SimpleITK as sitk

from atlasweave.formats.files import Refusal, entries, is_dicom, reading
from atlasweave.formats.stored import LPS_TO_RAS
from atlasweave.image.grid import affine_of

KIND = "a DICOM file"
_SCAN_CLASSES = (uid.CTImageStorage, uid.MRImageStorage)

# These warnings quote the value, which may be a patient's name or id.
warnings.filterwarnings("ignore", "Invalid value for VR|The value length|The PN ", module="pydicom")
warnings.filterwarnings("ignore", ".* the intended person name", module="highdicom")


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
        header = pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)
        if not header and "MediaStorageSOPClassUID" not in header.file_meta:
            raise EOFError
    if "TransferSyntaxUID" not in header.file_meta:
        header.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return header


def is_image(header: Dataset) -> bool:
    """Whether a file is part of a scan, unlike a report, screenshot, dose or segmentation."""
    placed = "ImagePositionPatient" in header or "PerFrameFunctionalGroupsSequence" in header
    by_class = header.file_meta.get("MediaStorageSOPClassUID") in _SCAN_CLASSES
    return by_class or (placed and header.get("Modality") not in ("SEG", "RTDOSE"))


def is_scout(header: Dataset) -> bool:
    return "LOCALIZER" in (header.get("ImageType") or ())


def holds_images(folder: Path) -> bool:
    try:
        headers = map(read_header, filter(is_dicom, entries(folder)))
        return any(is_image(header) and not is_scout(header) for header in headers)
    except Refusal:  # reported when that scan's turn comes
        return True


def frame_value(header: Dataset, index: int, group: str, keyword: str) -> Any:
    """A frame's own value, the one that its file's frames share, or a classic file's."""
    own = header.get("PerFrameFunctionalGroupsSequence")
    for groups in (
        *([own[index]] if own else ()),
        *header.get("SharedFunctionalGroupsSequence", ()),
    ):
        if groups.get(group) and keyword in groups.get(group)[0]:
            return groups.get(group)[0].get(keyword)
    return header.get(keyword)


def frames_of(path: Path, header: Dataset) -> Iterator[Frame]:
    count = int(header.get("NumberOfFrames") or 1)
    for index in range(count if "PerFrameFunctionalGroupsSequence" in header else 1):
        position = frame_value(header, index, "PlanePositionSequence", "ImagePositionPatient")
        axes = frame_value(header, index, "PlaneOrientationSequence", "ImageOrientationPatient")
        spacing = frame_value(header, index, "PixelMeasuresSequence", "PixelSpacing")
        if not (position and axes and spacing):
            problem = "is cut off, or lacks its position, orientation or pixel spacing"
            raise Refusal(path, problem, "Export the series again")
        across, down = (axis / np.linalg.norm(axis) for axis in np.array(axes, float).reshape(2, 3))
        steps = across * float(spacing[1]), down * float(spacing[0]), np.cross(across, down)
        affine = LPS_TO_RAS @ affine_of(np.column_stack(steps), np.array(position, float))
        yield Frame(path, index, (int(header.Columns), int(header.Rows)), affine)


def stored_pixels(header: Dataset, index: int) -> np.ndarray:
    """One frame, indexed [column, row], before any rescaling."""
    if header.BitsAllocated == 1 and not header.file_meta.TransferSyntaxUID.is_compressed:
        size = header.Rows * header.Columns  # frames follow each other with no padding
        first, skipped = divmod(index * size, 8)
        packed = np.frombuffer(header.PixelData, np.uint8)[first : first + size // 8 + 2]
        bits = np.unpackbits(packed, bitorder="little")[skipped : skipped + size]
        return bits.reshape(header.Rows, header.Columns).T
    return pydicom.pixels.pixel_array(header, index=index).T


def frame_values(frames: list[Frame]) -> Iterator[np.ndarray]:
    """Each frame's true values, indexed [column, row]."""
    path, header, decoded = None, Dataset(), None
    for frame in frames:
        with reading(frame.path, KIND):
            if frame.path != path:
                path, header = frame.path, read_header(frame.path, with_pixels=True)
                decoded = _decompressed(path, header)
            if decoded is not None:
                yield decoded[frame.index].T
                continue
            slope, intercept = (
                frame_value(header, frame.index, "PixelValueTransformationSequence", keyword)
                for keyword in ("RescaleSlope", "RescaleIntercept")
            )
            yield stored_pixels(header, frame.index) * float(slope or 1) + float(intercept or 0)


def _decompressed(path: Path, header: Dataset) -> np.ndarray | None:
    """Rescaled frames from GDCM, for the compressions that pydicom needs plug-ins for."""
    syntax = header.file_meta.TransferSyntaxUID
    if not syntax.is_compressed or syntax == uid.RLELossless or "PixelData" not in header:
        return None
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path), imageIO="GDCMImageIO"))
