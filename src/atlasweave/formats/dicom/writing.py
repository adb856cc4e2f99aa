"""DICOM SEG and RTSTRUCT, on the source slices of a scan that was read from DICOM.

Both carry the patient and study of their source, as archives need to file them with it.
"""

import os
from collections.abc import Sequence
from datetime import datetime
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
lazy import highdicom
lazy from pydicom.sr.coding import Code

from atlasweave.formats.dicom.contours import outline
from atlasweave.formats.dicom.files import Frame, read_header
from atlasweave.formats.dicom.series import Series
from atlasweave.formats.files import Refusal
from atlasweave.formats.labels import label_ids, structures_in
from atlasweave.formats.scans import LoadedScan
from atlasweave.formats.stored import LPS_TO_RAS
from atlasweave.formats.structures import colour_of, one_line
from atlasweave.image.grid import transform_points
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.runtime.atomic import published

_PRODUCT = "atlasweave"
_DESCRIPTION = "atlasweave (research use only)"
_UTF_8 = "ISO_IR 192"
_STUDY_COMPONENT_CLASS = "1.2.840.10008.3.1.2.3.1"
_COPIED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyInstanceUID", "StudyID"),
    *("StudyDate", "StudyTime", "AccessionNumber", "ReferringPhysicianName"),
    *("FrameOfReferenceUID", "PositionReferenceIndicator"),
)


def require_dicom(like: LoadedScan, kind: Literal["seg", "rtstruct"]) -> Series:
    """Refuse, before any long work, an output that cannot be written for this scan."""
    if not isinstance(like.header, Series):
        problem = f"is not DICOM, so {kind.upper()} has no slices to refer to"
        raise Refusal(like.name, problem, "Give the DICOM series, or choose another format")
    if not like.header.frame_of_reference:
        problem = f"has no frame of reference, which {kind.upper()} needs"
        raise Refusal(like.name, problem, "Export it with its UIDs, or choose another format")
    if kind == "seg" and not find_spec("highdicom"):
        fix = 'Install the extra: pip install "atlasweave[dicom]"'
        raise Refusal(like.name, "writing DICOM SEG needs highdicom", fix)
    return like.header


def write_dicom_seg(
    path: str | os.PathLike,
    labels: LabelMap,
    like: LoadedScan,
    structures: Sequence[Structure] = (),
) -> None:
    """Write a binary segmentation. DICOM numbers its segments from 1, here in order of id."""
    series = require_dicom(like, "seg")
    structures = structures_in(labels.voxels, structures) or (Structure(1, "label_1"),)
    headers = _source_headers(series)
    counts = [int(header.get("NumberOfFrames") or 1) for header in headers.values()]
    firsts = dict(zip(headers, np.cumsum([0, *counts]), strict=False))
    ids = np.array([0, *(structure.id for structure in structures)])
    pixels = np.zeros((sum(counts), *series.frames[0].shape[::-1]), np.min_scalar_type(len(ids)))
    for frame, plane in zip(series.frames, series.slices_of(labels.voxels), strict=True):
        pixels[firsts[frame.path] + frame.index] = np.searchsorted(ids, plane.T)
    tissue = Code("85756007", "SCT", "Tissue")
    family = Code("123110", "DCM", "Artificial Intelligence")
    algorithm = highdicom.AlgorithmIdentificationSequence(_PRODUCT, family, version(_PRODUCT))
    descriptions = [
        highdicom.seg.SegmentDescription(
            number,
            _long_string(structure.name),
            tissue,
            tissue,
            "AUTOMATIC",
            algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*colour_of(structure)),
        )
        for number, structure in enumerate(structures, 1)
    ]
    segmentation = highdicom.seg.Segmentation(
        list(headers.values()),
        pixels,
        "BINARY",
        descriptions,
        series_instance_uid=uid.generate_uid(None),
        series_number=901,
        sop_instance_uid=uid.generate_uid(None),
        instance_number=1,
        manufacturer=_PRODUCT,
        manufacturer_model_name=_PRODUCT,
        software_versions=version(_PRODUCT),
        device_serial_number="0",
        omit_empty_frames=bool(pixels.any()),
        series_description=_DESCRIPTION,
    )
    segmentation.SpecificCharacterSet = _UTF_8
    with published(Path(path)) as draft:
        segmentation.save_as(draft)


def write_rtstruct(
    path: str | os.PathLike,
    labels: LabelMap,
    like: LoadedScan,
    structures: Sequence[Structure] = (),
) -> None:
    """Write closed contours along the voxels' edges. A contour within another is a hole."""
    series = require_dicom(like, "rtstruct")
    structures = structures_in(labels.voxels, structures)
    headers = _source_headers(series)
    contours: dict[int, list[Dataset]] = {structure.id: [] for structure in structures}
    for frame, plane in zip(series.frames, series.slices_of(labels.voxels), strict=True):
        for label in label_ids(plane).tolist():
            contours[label] += [
                _contour(p, frame, headers[frame.path]) for p in outline(plane == label)
            ]
    result = _structure_set(list(headers.values()))
    fits = all(structure.id < 2**31 for structure in structures)
    for place, structure in enumerate(structures, 1):
        number = structure.id if fits else place
        roi = _item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=series.frame_of_reference,
            ROIName=_long_string(structure.name),
            ROIGenerationAlgorithm="AUTOMATIC",
        )
        drawing = _item(ReferencedROINumber=number, ROIDisplayColor=list(colour_of(structure)))
        if contours[structure.id]:
            drawing.ContourSequence = contours[structure.id]
        result.StructureSetROISequence.append(roi)
        result.ROIContourSequence.append(drawing)
        result.RTROIObservationsSequence.append(
            _item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
        )
    with published(Path(path)) as draft:
        result.save_as(draft, enforce_file_format=True)


def _source_headers(series: Series) -> dict[Path, Dataset]:
    headers = {path: read_header(path) for path in dict.fromkeys(f.path for f in series.frames)}
    for header in headers.values():
        header.decode()  # the output has another character set
        for keyword in (*_COPIED, "SliceThickness"):  # anonymisers drop what should stay, empty
            header.setdefault(keyword, "")
    return headers


def _structure_set(sources: list[Dataset]) -> Dataset:
    first, now = sources[0], datetime.now()
    series = _item(
        SeriesInstanceUID=first.SeriesInstanceUID,
        ContourImageSequence=list(map(_reference, sources)),
    )
    study = _item(
        ReferencedSOPClassUID=_STUDY_COMPONENT_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    space = _item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[study])
    result = _item(
        SpecificCharacterSet=_UTF_8,
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(None),
        SeriesInstanceUID=uid.generate_uid(None),
        Modality="RTSTRUCT",
        SeriesNumber=902,
        SeriesDescription=_DESCRIPTION,
        InstanceNumber=1,
        OperatorsName="",
        Manufacturer=_PRODUCT,
        SoftwareVersions=version(_PRODUCT),
        StructureSetLabel=_PRODUCT,
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[space],
        StructureSetROISequence=[],
        ROIContourSequence=[],
        RTROIObservationsSequence=[],
    )
    for keyword in _COPIED:
        result.add(first[keyword])
    result.file_meta = FileMetaDataset()
    # With explicit VR, a contour could not be longer than 64 kB.
    result.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return result


def _contour(points: np.ndarray, frame: Frame, source: Dataset) -> Dataset:
    points_mm = transform_points(LPS_TO_RAS @ frame.affine, np.pad(points, ((0, 0), (0, 1))))
    image = _reference(source)
    if "PerFrameFunctionalGroupsSequence" in source:
        image.ReferencedFrameNumber = frame.index + 1
    return _item(
        ContourImageSequence=[image],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
        ContourData=points_mm.round(4).ravel().tolist(),
    )


def _reference(source: Dataset) -> Dataset:
    return _item(
        ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID
    )


def _item(**values: Any) -> Dataset:
    item = Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item


def _long_string(text: str) -> str:
    """DICOM's LO holds 64 bytes, and splits values at a backslash."""
    return one_line(text).replace("\\", "/").encode()[:64].decode(errors="ignore")
