"""What we write, as other people's programs see it. Debian has dicom3tools and plastimatch."""

import subprocess

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from formats.dicom_samples import (
    DEPTHS,
    STRUCTURES,
    TILTED,
    VOXELS,
    WRITERS,
    save_enhanced,
    series,
    written,
)
from formats.samples import (
    AFFINE,
    FLIP,
    itk_affine,
    oblique,
)
from programs import program

from atlasweave.formats.dicom.writing import write_dicom_seg, write_rtstruct
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.image.volumes import LabelMap


def run(name, *arguments):
    command = [program(name), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)


SOURCES = {
    "classic": lambda folder: series(folder)[0],
    "oblique": lambda folder: series(folder, VOXELS[:11, :9], oblique(1))[0],
    "tilted and uneven": lambda folder: series(folder, affine=TILTED, depths=DEPTHS)[0],
    "enhanced": lambda folder: read_scan(
        save_enhanced(folder / "mr.dcm", [VOXELS, VOXELS]), ReadOptions(channel=1)
    ),
    "Japanese": lambda folder: series(
        folder, SpecificCharacterSet=["", "ISO 2022 IR 87"], PatientName="Yamada^Tarou=山田^太郎"
    )[0],
    "anonymised": lambda folder: series(
        folder,
        PatientSex="ANON",
        PatientBirthDate="00000000",
        DeidentificationMethod="",
        SliceThickness="",
    )[0],
    "lossy": lambda folder: series(folder, LossyImageCompression="01")[0],
}


@WRITERS
@pytest.mark.filterwarnings("ignore:Invalid value for VR DA")
@pytest.mark.parametrize("source", SOURCES)
def test_dciodvfy_finds_no_error(tmp_path, writer, source):
    like = SOURCES[source](tmp_path)
    for ids, structures in ((np.where(like.scan.voxels > 0, 17, 0), STRUCTURES), (0, ())):
        labels = LabelMap(np.broadcast_to(ids, like.scan.grid.shape), like.scan.grid)
        writer(tmp_path / "out.dcm", labels, like, structures)
        report = run("dciodvfy", tmp_path / "out.dcm")
        lines = report.stderr.splitlines()
        assert {"Segmentation", "RTStructureSet"} & set(lines)
        assert not [line for line in lines if "Error" in line] and report.returncode == 0


def rings():
    """A ring around a ring around a dot, and speckle that is full of holes."""
    radius = np.hypot(*(np.indices((40, 32, 6))[:2] - 12))
    ids = 17 * np.isin(radius.round(), [0, 3, 4, 8, 9, 10])
    ids[26:] = 2035 * (np.random.default_rng(0).random(ids[26:].shape) < 0.8)
    ids[:, :, [0, 3]] = 0
    return ids


AXIAL = FLIP @ AFFINE


@pytest.mark.parametrize("affine", [AXIAL, AXIAL[:, [1, 2, 0, 3]], oblique(2)])
def test_plastimatch_reads_an_rtstruct_exactly(tmp_path, affine):
    like, _ = series(tmp_path, rings(), affine)
    ids = like.scan.voxels.astype(int)
    path = written(write_rtstruct, tmp_path, like, ids)
    options = "--referenced-ct", tmp_path / "ct", "--output-prefix", tmp_path / "masks"
    run("plastimatch", "convert", "--input", path, *options).check_returncode()
    masks = [sitk.ReadImage(file) for file in sorted((tmp_path / "masks").iterdir())]
    found = {sitk.GetArrayFromImage(mask).T.astype(bool).tobytes() for mask in masks}
    assert found >= {(ids == 17).tobytes(), (ids == 2035).tobytes()}
    np.testing.assert_allclose(itk_affine(masks[0]), like.scan.grid.affine, atol=1e-3)


@pytest.mark.parametrize("affine", [AXIAL, oblique(2)])
@pytest.mark.parametrize("count", [1, 2])
def test_plastimatch_reads_the_frames_of_a_seg_exactly(tmp_path, affine, count):
    """It knows no segments, and reads a SEG as one image: each segment's frames in turn."""
    like, _ = series(tmp_path, rings(), affine)
    labels = [17, 2035][:count]
    ids = rings() * np.isin(rings(), labels)
    path, image = written(write_dicom_seg, tmp_path, like, ids), tmp_path / "seg.nrrd"
    run("plastimatch", "convert", "--input", path, "--output-img", image).check_returncode()
    found = sitk.ReadImage(image)
    expected = np.concatenate([ids[:, :, 1:] == label for label in labels], axis=2)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(found).T > 0, expected)
    if count == 1:
        from_second = like.scan.grid.affine @ nib.affines.from_matvec(np.eye(3), [0, 0, 1])
        np.testing.assert_allclose(itk_affine(found), from_second, atol=1e-3)
