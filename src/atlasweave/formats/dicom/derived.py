"""What SEG and RTSTRUCT share: the source's patient and study, by which archives file them."""

from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from pydicom import Dataset, config, uid
from pydicom.datadict import dictionary_VR
from pydicom.dataset import FileMetaDataset
from pydicom.valuerep import validate_value

from atlasweave.formats.dicom.files import KIND, Frame, read_header
from atlasweave.formats.dicom.series import Series
from atlasweave.formats.files import Refusal, one_line, reading
from atlasweave.formats.readers.stored import LPS_TO_RAS

PRODUCT = "atlasweave"
_UIDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
_REQUIRED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyID"),
    *("StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
    *("FrameOfReferenceUID", "PositionReferenceIndicator"),
)
"""Present even if empty, although anonymisers drop them."""
_OPTIONAL = ("IssuerOfPatientID", "StudyDescription")

type Sources = dict[Path, Dataset]


def source_headers(series: Series) -> Sources:
    headers = {path: read_header(path) for path in dict.fromkeys(f.path for f in series.frames)}
    for path, header in headers.items():
        if missing := [keyword for keyword in _UIDS if not header.get(keyword)]:
            problem = f"has no {missing[0]}, which SEG and RTSTRUCT need"
            raise Refusal(path, problem, "Export it with its UIDs, or choose another format")
    return headers


def derived_instance(sources: Sources, sop_class: str, modality: str, number: int) -> Dataset:
    """A new series of one instance, in UTF-8 whatever the source's character set."""
    now = datetime.now()
    result = item(
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(None),
        SeriesInstanceUID=uid.generate_uid(None),
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S}",
        Modality=modality,
        SeriesNumber=number,
        SeriesDescription=f"{PRODUCT} (research use only)",
        InstanceNumber=1,
        Manufacturer=PRODUCT,
        SoftwareVersions=version(PRODUCT),
    )
    path, source = next(iter(sources.items()))
    with reading(path, KIND):
        for keyword in (*_REQUIRED, *(keyword for keyword in _OPTIONAL if keyword in source)):
            setattr(result, keyword, _valid_text(source, keyword))
    result.file_meta = FileMetaDataset()
    return result


def _valid_text(source: Dataset, keyword: str) -> str:
    """Anonymisers leave words in dates, which would make the result invalid too."""
    text, kind = str(source.get(keyword) or ""), dictionary_VR(keyword)
    if keyword == "PatientSex" and text not in ("M", "F", "O"):
        return ""
    if kind in ("DA", "TM"):
        try:
            validate_value(kind, text, config.RAISE)
        except ValueError:
            return ""
    return text


def reference(source: Dataset, frame: Frame | None = None) -> Dataset:
    result = item(
        ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID
    )
    if frame and "PerFrameFunctionalGroupsSequence" in source:
        result.ReferencedFrameNumber = frame.index + 1
    return result


def item(**values: Any) -> Dataset:
    result = Dataset()
    for keyword, value in values.items():
        setattr(result, keyword, value)
    return result


def names_of(name: str, label: str, description: str) -> dict[str, str]:
    """A label holds 64 bytes and no backslash. A longer name also goes into the description."""
    text = one_line(name).replace("\\", "/")
    short, long = (text.encode()[:size].decode(errors="ignore") for size in (64, 1024))
    return {label: short} | ({description: long} if long != short else {})


def decimals(values: ArrayLike) -> list[float]:
    """Numbers that fit the 16 characters of a decimal string."""
    return [float(f"{value:.9g}") for value in np.ravel(values).round(12) + 0.0]


def plane_tags(frame: Frame) -> dict[str, list[float]]:
    """A frame's position, orientation and pixel spacing, by their keywords."""
    affine = (LPS_TO_RAS @ frame.affine)[:3]
    spacing = np.linalg.norm(affine[:, :2], axis=0)
    return {
        "ImagePositionPatient": decimals(affine[:, 3]),
        "ImageOrientationPatient": decimals((affine[:, :2] / spacing).T),
        "PixelSpacing": decimals(spacing[::-1]),
    }
