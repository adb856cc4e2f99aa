"""Generated DICOM files, for the tests of reading and of writing."""

import shutil
from copy import deepcopy

import highdicom
import nibabel as nib
import numpy as np
import pydicom
import pytest
from formats.samples import AFFINE, anatomy, save_series
from pydicom import uid

from atlasweave.formats.dicom.writing import write_dicom_seg, write_rtstruct
from atlasweave.formats.scans import read_scan
from atlasweave.image.volumes import LabelMap, Structure

VOXELS, LABELS = anatomy()
LABELS[3:6, 2:5, 2], LABELS[4, 3, 2], LABELS[0, 0, 0] = 0, 1, 2  # a hole, an island, a corner
IDS = np.array([0, 17, 2035])[LABELS]
STRUCTURES = Structure(5, "absent"), Structure(17, "Vésicule 肝", (1, 2, 3)), Structure(2035, "b")
TILTED = AFFINE @ nib.affines.from_matvec(np.array([[1, 0, 0], [0, 1, 0.6], [0, 0, 1]]))
DEPTHS = [0, 1, 2, 3, 3.75, 5.5, 7.25, 9]
WRITERS = pytest.mark.parametrize("writer", [write_dicom_seg, write_rtstruct])


def written(writer, folder, like, voxels=IDS):
    writer(folder / "out.dcm", LabelMap(voxels, like.scan.grid), like, STRUCTURES)
    return folder / "out.dcm"


def series(folder, voxels=VOXELS, affine=AFFINE, **options):
    paths = save_series(folder / "ct", voxels, affine, **options)
    return read_scan(folder / "ct"), [pydicom.dcmread(path) for path in paths]


def item(**values):
    result = pydicom.Dataset()
    result.update(values)
    return result


def edit(paths, change):
    for path in paths:
        file = pydicom.dcmread(path)
        change(file)
        file.save_as(path)


def save_enhanced(path, volumes, *, slopes=None, order=None, described_by="dimensions"):
    """Enhanced MR, with every tag in each frame's own groups, as Siemens and Philips write it."""
    _, sources = series(path.parent / "classic", volumes[0], Modality="MR")
    shutil.rmtree(path.parent / "classic")
    file, frames = deepcopy(sources[0]), []
    for n, volume in enumerate(volumes):
        for k, source in enumerate(sources):
            slope = slopes[n] if slopes else 1
            groups = item(
                PlanePositionSequence=[item(ImagePositionPatient=source.ImagePositionPatient)],
                PlaneOrientationSequence=[
                    item(ImageOrientationPatient=source.ImageOrientationPatient)
                ],
                PixelMeasuresSequence=[item(PixelSpacing=source.PixelSpacing, SliceThickness=3)],
                PixelValueTransformationSequence=[
                    item(RescaleSlope=slope, RescaleIntercept=-1024 * slope)
                ],
            )
            group, value = {
                "dimensions": (
                    "FrameContentSequence",
                    item(DimensionIndexValues=[1, k + 1, n + 1]),
                ),
                "echo": ("MREchoSequence", item(EffectiveEchoTime=5.0 + n)),
                "component": (
                    "MRImageFrameTypeSequence",
                    item(ComplexImageComponent=("MAGNITUDE", "PHASE")[n]),
                ),
            }[described_by]
            setattr(groups, group, [value])
            frames.append((groups, volume[:, :, k].T + 1024))
    groups, planes = zip(*(frames[n] for n in order or range(len(frames))), strict=True)
    del file.ImagePositionPatient, file.ImageOrientationPatient, file.PixelSpacing
    del file.RescaleSlope, file.RescaleIntercept, file.SliceThickness
    file.SOPClassUID, file.SOPInstanceUID = uid.EnhancedMRImageStorage, uid.generate_uid()
    file.SharedFunctionalGroupsSequence = [item()]
    file.PerFrameFunctionalGroupsSequence = list(groups)
    file.set_pixel_data(np.array(planes, np.uint16), "MONOCHROME2", 16, generate_instance_uid=False)
    file.save_as(path, enforce_file_format=True)
    return path


def save_seg(path, sources, pixels, kind="BINARY", **options):
    """Segments `s1` and `s2`, written by highdicom. `pixels` is indexed [slice, row, column]."""
    for source in sources:
        for keyword in ("PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID"):
            source.setdefault(keyword, "")
        source.AccessionNumber = ""
    tissue = pydicom.sr.Code("85756007", "SCT", "Tissue")
    segments = [
        highdicom.seg.SegmentDescription(n, f"s{n}", tissue, tissue, "MANUAL") for n in (1, 2)
    ]
    arguments = "2.25.1", 1, "2.25.2", 1, "a", "b", "c", "d"
    highdicom.seg.Segmentation(sources, pixels, kind, segments, *arguments, **options).save_as(path)
    return path
