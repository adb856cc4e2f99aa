"""A label map as an RT Structure Set (DICOM PS3.3, A.19)."""

from collections.abc import Sequence

import numpy as np
from pydicom import Dataset, uid

from atlasweave.formats.dicom.contours import outline
from atlasweave.formats.dicom.derived import (
    PRODUCT,
    Sources,
    decimals,
    derived_instance,
    item,
    names_of,
    plane_tags,
    reference,
    source_headers,
)
from atlasweave.formats.dicom.files import Frame
from atlasweave.formats.dicom.series import Series
from atlasweave.formats.labels.reading import label_ids
from atlasweave.formats.readers.stored import LPS_TO_RAS
from atlasweave.formats.structures.colours import colour_of
from atlasweave.image.grid import transform_points
from atlasweave.image.volumes import Structure

_STUDY_COMPONENT_CLASS = "1.2.840.10008.3.1.2.3.1"


def structure_set(labels: np.ndarray, series: Series, structures: Sequence[Structure]) -> Dataset:
    sources = source_headers(series)
    contours: dict[int, list[Dataset]] = {structure.id: [] for structure in structures}
    for frame, plane in zip(series.frames, series.slices_of(labels), strict=True):
        values, source = label_ids(plane).tolist(), sources[frame.path]
        for structure in structures:
            if not structure.values.isdisjoint(values):
                outlines = outline(structure.mask_in(plane))
                contours[structure.id] += [_contour(points, frame, source) for points in outlines]
    result = _without_rois(series, sources)
    fits = all(structure.id < 2**31 for structure in structures)
    for place, structure in enumerate(structures, 1):
        number = structure.id if fits else place
        roi = item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=series.frame_of_reference,
            ROIGenerationAlgorithm="AUTOMATIC",
            **names_of(structure.name, "ROIName", "ROIDescription"),
        )
        drawing = item(ReferencedROINumber=number, ROIDisplayColor=list(colour_of(structure)))
        if contours[structure.id]:
            drawing.ContourSequence = contours[structure.id]
            if not series.resampled:
                drawing.SourcePixelPlanesCharacteristicsSequence = [_pixel_planes(series)]
        result.StructureSetROISequence.append(roi)
        result.ROIContourSequence.append(drawing)
        result.RTROIObservationsSequence.append(
            item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
        )
    return result


def _without_rois(series: Series, sources: Sources) -> Dataset:
    result = derived_instance(sources, uid.RTStructureSetStorage, "RTSTRUCT", 902)
    images = [reference(sources[frame.path], frame) for frame in series.frames]
    study = item(
        ReferencedSOPClassUID=_STUDY_COMPONENT_CLASS,
        ReferencedSOPInstanceUID=result.StudyInstanceUID,
        RTReferencedSeriesSequence=[
            item(SeriesInstanceUID=series.uid, ContourImageSequence=images)
        ],
    )
    space = item(FrameOfReferenceUID=series.frame_of_reference, RTReferencedStudySequence=[study])
    result.update(
        item(
            OperatorsName="",
            StructureSetLabel=PRODUCT,
            StructureSetDate=result.InstanceCreationDate,
            StructureSetTime=result.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[space],
            StructureSetROISequence=[],
            ROIContourSequence=[],
            RTROIObservationsSequence=[],
        )
    )
    # With explicit VR, a contour could not be longer than 64 kB.
    result.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return result


def _pixel_planes(series: Series) -> Dataset:
    """Tells readers that a slice without a contour is empty, and not to be filled in."""
    step_mm = decimals(series.grid.spacing_mm[2])
    return item(**plane_tags(series.frames[0]), SpacingBetweenSlices=step_mm)


def _contour(points: np.ndarray, frame: Frame, source: Dataset) -> Dataset:
    points_mm = transform_points(LPS_TO_RAS @ frame.affine, np.pad(points, ((0, 0), (0, 1))))
    return item(
        ContourImageSequence=[reference(source, frame)],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
        ContourData=points_mm.round(4).ravel().tolist(),
    )
