import pickle
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from formats.dicom_samples import (
    DEPTHS,
    IDS,
    LABELS,
    STRUCTURES,
    TILTED,
    VOXELS,
    edit,
    save_enhanced,
    series,
    written,
)
from formats.samples import AFFINE, assert_same, itk_affine, oblique, save_series
from pydicom import uid

from atlasweave.formats.dicom.writing import write_dicom_seg, write_rtstruct
from atlasweave.formats.finding import find_scans
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.image.volumes import LabelMap
from atlasweave.runtime.errors import InputError


@pytest.mark.parametrize("seed", range(4))
def test_shuffled_slices_lie_where_itk_puts_them(tmp_path, seed):
    save_series(tmp_path, VOXELS, oblique(seed))
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(tmp_path))
    loaded = read_scan(tmp_path)
    assert_same(loaded.scan, sitk.GetArrayFromImage(image).T, itk_affine(image))
    assert not loaded.notes and b"SECRET" not in pickle.dumps(loaded)


def test_several_series_need_a_choice(tmp_path):
    save_series(tmp_path, VOXELS, number=2)
    save_series(tmp_path, VOXELS[:, :, :5] + 1, number=30)
    for options in (ReadOptions(), ReadOptions(series="9")):
        with pytest.raises(InputError, match=r"2 \(CT, 8 files\), 30 \(CT, 5 files\).*--series"):
            read_scan(tmp_path, options)
    for choice in ("30", "2.25.830"):
        assert_same(read_scan(tmp_path, ReadOptions(series=choice)).scan, VOXELS[:, :, :5] + 1)


def test_repeated_positions_are_time_points(tmp_path):
    for moment in (1, 0):
        paths = save_series(tmp_path, VOXELS + moment, seed=moment, TriggerTime=40 * moment)
    with pytest.raises(InputError, match="--channel 0 to 1"):
        read_scan(tmp_path)
    assert_same(read_scan(tmp_path, ReadOptions(channel=1)).scan, VOXELS + 1)
    paths[0].unlink()
    with pytest.raises(InputError, match="some positions have more slices"):
        read_scan(tmp_path)


def test_copies_scouts_and_outputs_in_the_folder_are_ignored(tmp_path):
    paths = save_series(tmp_path, VOXELS)
    write_dicom_seg(tmp_path / "seg", LabelMap(LABELS, None), read_scan(tmp_path))
    shutil.copy(paths[2], tmp_path / "copy.dcm")
    save_series(tmp_path, VOXELS[:, :, :1], oblique(0), seed=1, ImageType=["A", "B", "LOCALIZER"])
    (tmp_path / "notes.txt").write_text("x")
    assert_same(read_scan(tmp_path).scan, VOXELS)


def test_damaged_series_are_refused(tmp_path):
    paths = save_series(tmp_path, VOXELS)
    with pytest.raises(InputError, match=r"single slice.*its folder"):
        read_scan(paths[0])
    whole = paths[3].read_bytes()
    for size in (140, 300, 450, len(whole) - 300, len(whole) - 20):
        paths[3].write_bytes(whole[:size])
        with pytest.raises(InputError, match=rf"{paths[3].name}: .*cut off"):
            read_scan(tmp_path)
    paths[3].write_bytes(whole)
    save_series(tmp_path, VOXELS[:, :, :1], oblique(0), seed=1)
    with pytest.raises(InputError, match="differ in size, spacing or angle"):
        read_scan(tmp_path)


@pytest.mark.parametrize(
    ("affine", "depths", "note"),
    [
        (TILTED, range(8), "tilt of 21.8"),
        (TILTED, DEPTHS, "uneven"),
        (AFFINE, [0, 1, 2, 4, 5, 6, 7, 8], "3 to 6 mm"),
    ],
)
def test_tilt_and_uneven_steps_keep_true_positions(tmp_path, affine, depths, note):
    def ramp(points_mm):
        return (points_mm - AFFINE[:3, 3]) @ [20, 30, 50]

    indices = np.stack(np.meshgrid(range(12), range(10), depths, indexing="ij"), axis=-1)
    loaded, _ = series(
        tmp_path, ramp(nib.affines.apply_affine(affine, indices)).round(), affine, depths=depths
    )
    scan, inside = loaded.scan, np.isfinite(loaded.scan.voxels)
    expected = ramp(scan.grid.to_mm(np.argwhere(inside)))
    np.testing.assert_allclose(scan.voxels[inside], expected, atol=0.6)
    assert scan.grid.is_regular and inside.any(axis=(0, 1)).all() and inside.mean() > 0.5
    assert len(loaded.notes) == 1 and note in loaded.notes[0]


def test_an_enhanced_multi_frame_file(tmp_path):
    _, sources = series(tmp_path, StudyDate="", StudyTime="", StudyID="", AccessionNumber="")
    file = sources[0]
    frames = []
    for source in sources[::-1]:
        frames.append(pydicom.Dataset())
        frames[-1].PlanePositionSequence = [source[0x00200032:0x00200033]]
    shared = pydicom.Dataset()
    shared.PlaneOrientationSequence = [file[0x00200037:0x00200038]]
    shared.PixelMeasuresSequence = [file[0x00280030:0x00280031]]
    shared.PixelMeasuresSequence[0].SliceThickness = 3
    shared.PixelValueTransformationSequence = [file[0x00281052:0x00281054]]
    file.PixelData = b"".join(source.PixelData for source in sources[::-1])
    del (
        file.ImagePositionPatient,
        file.ImageOrientationPatient,
        file.PixelSpacing,
        file.RescaleIntercept,
    )
    file.SharedFunctionalGroupsSequence, file.PerFrameFunctionalGroupsSequence = [shared], frames
    file.SOPClassUID, file.NumberOfFrames = pydicom.uid.EnhancedCTImageStorage, 8
    file.save_as(tmp_path / "all.dcm", enforce_file_format=True)
    like = read_scan(tmp_path / "all.dcm")
    assert_same(like.scan, VOXELS)
    for writer in (write_dicom_seg, write_rtstruct):
        assert_same(
            read_labels(written(writer, tmp_path, like), on=like, known=STRUCTURES).labels, IDS
        )


@pytest.mark.parametrize(("stated", "modality"), [("CT", "CT"), ("MR", "MR"), ("PT", None)])
def test_the_stated_modality_reaches_the_scan(tmp_path, stated, modality):
    assert series(tmp_path, Modality=stated)[0].scan.modality == modality


def assert_channels(path, volumes):
    for channel, volume in enumerate(volumes):
        assert_same(read_scan(path, ReadOptions(channel=channel)).scan, volume)


@pytest.mark.parametrize("described_by", ["dimensions", "echo", "component"])
def test_enhanced_frames_may_be_stored_in_any_order(tmp_path, described_by):
    volumes, order = [VOXELS, VOXELS + 7], np.random.default_rng(0).permutation(16).tolist()
    save_enhanced(tmp_path / "a.dcm", volumes, order=order, described_by=described_by)
    assert_channels(tmp_path / "a.dcm", volumes)


def save_two_images(folder, first, second):
    """Two images of one series, whose file names interleave differently at each position."""
    for n, tags in enumerate((first, second)):
        paths = save_series(folder, VOXELS + n, seed=n, **{"InstanceNumber": 1} | tags)
        for k, path in enumerate(paths):
            path.rename(folder / f"{k}{'ab'[(k + n) % 2]}")


@pytest.mark.parametrize(
    ("keyword", "first", "second"),
    [
        ("ImageType", ["ORIGINAL", "PRIMARY", "M"], ["ORIGINAL", "PRIMARY", "P"]),
        ("ImageType", ["ORIGINAL", "PRIMARY", "R", "ND"], ["ORIGINAL", "PRIMARY", "I", "ND"]),
        ("ImageType", ["DERIVED", "PRIMARY", "FAT"], ["DERIVED", "PRIMARY", "WATER"]),
        ("EchoTime", 9, 80),
        ("DiffusionBValue", 0.0, 800.0),
        ("AcquisitionNumber", 2, 10),
        ("AcquisitionTime", "095900", "100100"),
    ],
)
def test_images_of_one_series_are_never_mixed(tmp_path, keyword, first, second):
    save_two_images(tmp_path, {keyword: first}, {keyword: second})
    assert_channels(tmp_path, [VOXELS, VOXELS + 1])


def test_ge_states_phase_in_a_private_tag(tmp_path):
    save_two_images(tmp_path, {}, {})

    def mark(file):
        block = file.private_block(0x0043, "GEMS_PARM_01", create=True)
        block.add_new(0x2F, "SS", int(file.SOPInstanceUID[-4]))

    edit(list(tmp_path.iterdir()), mark)
    assert_channels(tmp_path, [VOXELS, VOXELS + 1])


def test_instance_numbers_order_the_channels_where_they_agree(tmp_path):
    water, fat = ({"ImageType": ["DERIVED", "PRIMARY", word]} for word in ("WATER", "FAT"))
    save_two_images(tmp_path, water, fat | {"InstanceNumber": 2})
    assert_channels(tmp_path, [VOXELS, VOXELS + 1])


def test_images_that_cannot_be_told_apart_are_refused(tmp_path):
    save_two_images(tmp_path / "twins", {}, {})
    with pytest.raises(InputError, match=r"no tag tells apart .* 0[ab] and 0[ab]"):
        read_scan(tmp_path / "twins", ReadOptions(channel=0))
    paths = save_series(tmp_path / "mixed", VOXELS, ImageType=["ORIGINAL", "PRIMARY", "M"])
    edit(paths[4:], lambda file: file.update({"ImageType": ["ORIGINAL", "PRIMARY", "P"]}))
    with pytest.raises(InputError, match=r"phase.* at only some of its positions"):
        read_scan(tmp_path / "mixed")


@pytest.mark.parametrize(
    "tags",
    [
        {"SOPClassUID": uid.SecondaryCaptureImageStorage},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "PixelSpacing": None},
        {"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"], "ImagePositionPatient": None},
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
    ],
)
def test_screenshots_and_localizers_are_no_scans(tmp_path, tags):
    save_series(tmp_path / "ct", VOXELS)
    for folder in ("ct", "summary"):
        save_series(tmp_path / folder, VOXELS[:, :, :2], depths=[0, 0], number=4, **tags)
    assert [scan.name for scan in find_scans([tmp_path])] == ["ct"]
    assert_same(read_scan(tmp_path / "ct").scan, VOXELS)


def test_a_scan_saved_as_secondary_captures_is_read(tmp_path):
    save_series(tmp_path, VOXELS, SOPClassUID=uid.SecondaryCaptureImageStorage)
    (found,) = find_scans([tmp_path])
    assert_same(read_scan(found.path).scan, VOXELS)
