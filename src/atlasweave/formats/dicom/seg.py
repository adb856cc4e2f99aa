"""A label map as a binary Segmentation (DICOM PS3.3, A.51)."""

from collections.abc import Sequence
from itertools import batched

import numpy as np
from pydicom import Dataset, uid
from pydicom.tag import Tag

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
from atlasweave.formats.dicom.files import Frame, frame_value
from atlasweave.formats.dicom.series import Series
from atlasweave.formats.labels.reading import label_ids
from atlasweave.formats.structures.colours import Colour, colour_of
from atlasweave.formats.structures.overlaps import combinations_of
from atlasweave.image.volumes import Structure

_DIMENSIONS = (
    ("SegmentIdentificationSequence", "ReferencedSegmentNumber"),
    ("PlanePositionSequence", "ImagePositionPatient"),
)
_LOSSY = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")
_SRGB_TO_XYZ = np.array(
    [[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]]
)


def segmentation(labels: np.ndarray, series: Series, structures: Sequence[Structure]) -> Dataset:
    """Segments are numbered from 1, each with a frame for every slice from its first to its last.

    So a reader that knows only images, as ITK does, puts a single segment in the right place.
    """
    sources, planes = source_headers(series), list(series.slices_of(labels))
    present = [set(label_ids(plane).tolist()) for plane in planes]
    frames = []
    for number, structure in enumerate(structures, 1):
        if held := [k for k, ids in enumerate(present) if structure.values & ids]:
            frames += [(number, k) for k in range(held[0], held[-1] + 1)]
    frames = frames or [(1, 0)]  # a SEG has at least one
    result = _without_frames(series, sources)
    members = combinations_of(structures)
    overlap = any(len(members[value]) > 1 for values in present for value in values)
    result.SegmentsOverlap = "YES" if overlap else "NO"
    result.SegmentSequence = [
        _segment(number, structure, result.SoftwareVersions)
        for number, structure in enumerate(structures, 1)
    ]
    ranks = {k: rank for rank, k in enumerate(sorted({k for _, k in frames}), 1)}
    result.PerFrameFunctionalGroupsSequence = [
        _frame_groups(number, ranks[k], series.frames[k], sources) for number, k in frames
    ]
    # Frames follow each other with no padding, and eight of them always fill whole bytes.
    packed = (
        np.packbits([structures[n - 1].mask_in(planes[k].T) for n, k in eight], bitorder="little")
        for eight in batched(frames, 8, strict=False)
    )
    result.NumberOfFrames = len(frames)
    result.add_new("PixelData", "OB", b"".join(bits.tobytes() for bits in packed))
    return result


def _without_frames(series: Series, sources: Sources) -> Dataset:
    result = derived_instance(sources, uid.SegmentationStorage, "SEG", 901)
    first, organisation = series.frames[0], uid.generate_uid(None)
    source, plane, step_mm = sources[first.path], plane_tags(first), series.grid.spacing_mm[2]
    thickness = frame_value(source, first.index, "PixelMeasuresSequence", "SliceThickness")
    measures = item(
        PixelSpacing=plane["PixelSpacing"],
        SliceThickness=decimals(abs(float(thickness or 0)) or step_mm),
        SpacingBetweenSlices=decimals(step_mm),
    )
    orientation = item(ImageOrientationPatient=plane["ImageOrientationPatient"])
    instances = [reference(header) for header in sources.values()]
    result.update(
        item(
            ImageType=["DERIVED", "PRIMARY"],
            SegmentationType="BINARY",
            ContentLabel=PRODUCT.upper(),
            ContentDescription="",
            ContentCreatorName="",
            ContentDate=result.InstanceCreationDate,
            ContentTime=result.InstanceCreationTime,
            ManufacturerModelName=PRODUCT,
            DeviceSerialNumber="0",
            Columns=first.shape[0],
            Rows=first.shape[1],
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            PixelRepresentation=0,
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
            LossyImageCompression="00",
            ReferencedSeriesSequence=[
                item(SeriesInstanceUID=series.uid, ReferencedInstanceSequence=instances)
            ],
            SharedFunctionalGroupsSequence=[
                item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
            ],
            DimensionOrganizationSequence=[item(DimensionOrganizationUID=organisation)],
            DimensionIndexSequence=[
                item(
                    DimensionOrganizationUID=organisation,
                    DimensionIndexPointer=Tag(keyword),
                    FunctionalGroupPointer=Tag(group),
                )
                for group, keyword in _DIMENSIONS
            ],
        )
    )
    if source.get("LossyImageCompression") == "01":
        result.LossyImageCompression = "01"
        result.update(item(**{word: source.get(word) for word in _LOSSY if source.get(word)}))
    result.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return result


def _segment(number: int, structure: Structure, release: str) -> Dataset:
    algorithm = item(
        AlgorithmFamilyCodeSequence=_code("123110", "DCM", "Artificial Intelligence"),
        AlgorithmName=PRODUCT,
        AlgorithmVersion=release,
    )
    return item(
        SegmentNumber=number,
        **names_of(structure.name, "SegmentLabel", "SegmentDescription"),
        SegmentedPropertyCategoryCodeSequence=_code("85756007", "SCT", "Tissue"),
        SegmentedPropertyTypeCodeSequence=_code("85756007", "SCT", "Tissue"),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=PRODUCT,
        SegmentationAlgorithmIdentificationSequence=[algorithm],
        RecommendedDisplayCIELabValue=_cielab(colour_of(structure)),
    )


def _frame_groups(number: int, rank: int, frame: Frame, sources: Sources) -> Dataset:
    image = reference(sources[frame.path], frame)
    image.SpatialLocationsPreserved = "YES"
    image.PurposeOfReferenceCodeSequence = _code(
        "121322", "DCM", "Source image for image processing operation"
    )
    derivation = item(
        SourceImageSequence=[image], DerivationCodeSequence=_code("113076", "DCM", "Segmentation")
    )
    position = plane_tags(frame)["ImagePositionPatient"]
    return item(
        DerivationImageSequence=[derivation],
        FrameContentSequence=[item(DimensionIndexValues=[number, rank])],
        PlanePositionSequence=[item(ImagePositionPatient=position)],
        SegmentIdentificationSequence=[item(ReferencedSegmentNumber=number)],
    )


def _code(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def _cielab(colour: Colour) -> list[int]:
    """sRGB (IEC 61966-2-1) as CIELab under its own white, scaled as in PS3.3, C.10.7.1.1."""
    shares = np.array(colour) / 255
    linear = np.where(shares > 0.04045, ((shares + 0.055) / 1.055) ** 2.4, shares / 12.92)
    xyz = _SRGB_TO_XYZ @ linear / _SRGB_TO_XYZ.sum(axis=1)
    x, y, z = np.where(xyz > (6 / 29) ** 3, np.cbrt(xyz), xyz * 841 / 108 + 4 / 29)
    scaled = (116 * y - 16) / 100, (500 * (x - y) + 128) / 255, (200 * (y - z) + 128) / 255
    return [round(0xFFFF * share) for share in np.clip(scaled, 0, 1).tolist()]
