import pickle
import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from formats.samples import (
    AFFINE,
    FLIP,
    ORIENTATIONS,
    SHARED,
    anatomy,
    assert_same,
    itk_affine,
    needs_shared,
    oblique,
    save_series,
)

from atlasweave.formats.dicom.contours import fill, outline
from atlasweave.formats.dicom.writing import write_dicom_seg, write_rtstruct
from atlasweave.formats.labels import read_labels
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.runtime.errors import InputError

highdicom = pytest.importorskip("highdicom")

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


@pytest.mark.parametrize("seed", range(4))
def test_shuffled_slices_lie_where_itk_puts_them(tmp_path, seed):
    save_series(tmp_path, VOXELS, oblique(seed))
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(tmp_path))
    loaded = read_scan(tmp_path)
    assert_same(loaded.scan, sitk.GetArrayFromImage(image).T, itk_affine(image))
    assert not loaded.notes and b"SECRET" not in pickle.dumps(loaded)


@pytest.mark.parametrize("compression", ["RLE", "JPEG", "JPEG2000", "no preamble"])
def test_compressed_and_old_files(tmp_path, compression):
    voxels = anatomy(shape=(40, 36, 3))[0]
    for path in save_series(tmp_path, voxels):
        file = pydicom.dcmread(path)
        if compression == "RLE":
            file.compress(pydicom.uid.RLELossless)
        elif compression == "no preamble":
            file.preamble, file.file_meta = None, pydicom.dataset.FileMetaDataset()
        else:
            packed = tmp_path / "packed.dcm"
            sitk.WriteImage(
                sitk.GetImageFromArray(file.pixel_array), packed, True, compressor=compression
            )
            donor = pydicom.dcmread(packed)
            packed.unlink()
            assert donor.file_meta.TransferSyntaxUID.is_compressed
            file["PixelData"] = donor["PixelData"]
            file.file_meta.TransferSyntaxUID = donor.file_meta.TransferSyntaxUID
        file.save_as(path)
    assert_same(read_scan(tmp_path).scan, voxels)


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


def points_in_poly(points, polygon):
    """Whether a ray from each point crosses an odd number of edges."""
    x, y = points.T
    inside = np.zeros(len(points), bool)
    for (x0, y0), (x1, y1) in zip(polygon, np.roll(polygon, 1, axis=0), strict=True):
        if y0 != y1:
            inside ^= ((y0 > y) != (y1 > y)) & (x < x0 + (y - y0) * (x1 - x0) / (y1 - y0))
    return inside


def test_filling_equals_ray_casting_and_undoes_outlining():
    random = np.random.default_rng(0)
    centres = np.argwhere(np.ones((12, 9)))
    for _ in range(40):
        polygon = random.uniform(-4, 15, (7, 2))
        expected = points_in_poly(centres, polygon).reshape(12, 9)
        assert (fill([polygon], (12, 9)) != expected).sum() <= 1  # a centre on the line
        mask = random.random((12, 9)) < random.uniform(0.2, 0.9)
        np.testing.assert_array_equal(fill(outline(mask), mask.shape), mask)
    through_centres = np.array([[1.0, 1], [1, 4], [4, 4], [4, 1]])
    assert fill([through_centres], (6, 6)).sum() == 16


def seg_masks(path, sources):
    uids = [source.SOPInstanceUID for source in sources]
    read = highdicom.seg.segread(path).get_pixels_by_source_instance
    return read(uids, combine_segments=True, assert_missing_frames_are_empty=True).T


def rtstruct_masks(path, sources):
    result = np.zeros((sources[0].Columns, sources[0].Rows, len(sources)), int)
    centres = np.argwhere(np.ones(result.shape[:2]))
    uids = [source.SOPInstanceUID for source in sources]
    for number, roi in enumerate(pydicom.dcmread(path).ROIContourSequence, 1):
        for contour in roi.get("ContourSequence", ()):
            k = uids.index(contour.ContourImageSequence[0].ReferencedSOPInstanceUID)
            to_pixels = highdicom.spatial.ReferenceToPixelTransformer.for_image(
                sources[k], round_output=False
            )
            points = to_pixels(np.array(contour.ContourData, float).reshape(-1, 3))
            assert np.abs(points[:, 2]).max() < 1e-2
            result[:, :, k] ^= number * points_in_poly(centres, points[:, :2]).reshape(
                result.shape[:2]
            )
    return result


READ_BACK = pytest.mark.parametrize(
    ("writer", "reader"), [(write_dicom_seg, seg_masks), (write_rtstruct, rtstruct_masks)]
)


@READ_BACK
@pytest.mark.parametrize("affine", [AFFINE, oblique(1), oblique(2)])
def test_outputs_refer_to_the_right_slices(tmp_path, writer, reader, affine):
    like, sources = series(tmp_path, affine=affine)
    forwards = 1 if np.linalg.det(affine) > 0 else -1
    path = written(writer, tmp_path, like, IDS[:, :, ::forwards])
    np.testing.assert_array_equal(reader(path, sources), np.array([0, 2, 3])[LABELS])
    assert pydicom.dcmread(path).PatientName == "Secrét^Patient"


@READ_BACK
def test_outputs_map_back_to_tilted_uneven_slices(tmp_path, writer, reader):
    like, sources = series(tmp_path, 1000 * (anatomy()[1] == 1), TILTED, depths=DEPTHS)
    bright = like.scan.voxels > 500
    path = written(writer, tmp_path, like, bright * 17)
    found, truth = reader(path, sources) == 2, anatomy()[1] == 1
    assert 2 * (found & truth).sum() / (found.sum() + truth.sum()) > 0.9
    np.testing.assert_array_equal(found.any(axis=(0, 1)), truth.any(axis=(0, 1)))
    again = read_labels(path, on=like, known=STRUCTURES).labels.voxels == 17
    assert 2 * (again & bright).sum() / (again.sum() + bright.sum()) > 0.9


def test_gdcm_reads_a_seg_at_the_right_place(tmp_path):
    like, _ = series(tmp_path)
    write_dicom_seg(tmp_path / "seg.dcm", LabelMap(np.uint8(LABELS == 1), like.scan.grid), like)
    image = sitk.ReadImage(tmp_path / "seg.dcm")
    file = pydicom.dcmread(tmp_path / "seg.dcm")
    points = [
        frame.PlanePositionSequence[0].ImagePositionPatient + np.array([-1.5 * i, -2 * j, 0])
        for frame, plane in zip(
            file.PerFrameFunctionalGroupsSequence, sitk.GetArrayFromImage(image), strict=True
        )
        for j, i in np.argwhere(plane)
    ]
    expected = nib.affines.apply_affine(FLIP @ AFFINE, np.argwhere(LABELS == 1))
    np.testing.assert_allclose(sorted(map(tuple, points)), sorted(map(tuple, expected)))


def test_rt_utils_reads_ours_and_we_read_its(tmp_path):
    builder = pytest.importorskip("rt_utils", exc_type=ImportError).RTStructBuilder
    ids = np.pad(IDS, ((0, 0), (0, 2), (0, 0)))  # rt-utils needs square pixels and slices
    tags = dict.fromkeys(("StudyDate", "StudyTime", "StudyID"), "")
    like, _ = series(tmp_path, ids, np.diag([-2, -2, 3, 1.0]), **tags)
    ours = builder.create_from(tmp_path / "ct", written(write_rtstruct, tmp_path, like, ids))
    theirs = builder.create_new(tmp_path / "ct")
    for structure in STRUCTURES[1:]:
        mask = (ids == structure.id).swapaxes(0, 1)
        np.testing.assert_array_equal(ours.get_roi_mask_by_name(structure.name), mask)
        theirs.add_roi(mask, name=f"s{structure.id}")
    theirs.save(str(tmp_path / "theirs.dcm"))
    loaded = read_labels(tmp_path / "theirs.dcm", on=like)
    np.testing.assert_array_equal(np.array([0, 17, 2035])[loaded.labels.voxels], ids)


@WRITERS
def test_outputs_serve_as_atlas_labels_on_any_copy_of_the_scan(tmp_path, writer):
    like, _ = series(tmp_path)
    path = written(writer, tmp_path, like)
    loaded = read_labels(path, on=like, known=STRUCTURES)
    assert_same(loaded.labels, IDS)
    assert loaded.structures[-2] == STRUCTURES[1] and not loaded.notes
    for orientation in ORIENTATIONS[::5]:
        image = nib.Nifti1Image(IDS.astype(np.int16), AFFINE).as_reoriented(orientation)
        labels = read_labels(path, on=read_scan(image), known=STRUCTURES).labels
        assert_same(labels, image.dataobj, image.affine)


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_every_kind_of_seg_is_read_even_without_its_scan(tmp_path, kind):
    tags = (
        "PatientBirthDate",
        "PatientSex",
        "StudyDate",
        "StudyTime",
        "StudyID",
        "AccessionNumber",
    )
    like, sources = series(tmp_path, VOXELS[:11, :9], **dict.fromkeys(tags, ""))
    labels, tissue = LABELS[:11, :9], pydicom.sr.Code("85756007", "SCT", "Tissue")
    segments = [
        highdicom.seg.SegmentDescription(n, f"s{n}", tissue, tissue, "MANUAL") for n in (1, 2)
    ]
    pixels = (
        np.stack([labels.T == 1, labels.T == 2], 3) * 0.6 + 0.2
        if kind == "FRACTIONAL"
        else labels.T
    )
    arguments = "2.25.1", 1, "2.25.2", 1, "a", "b", "c", "d"
    highdicom.seg.Segmentation(sources, pixels, kind, segments, *arguments).save_as(tmp_path / "s")
    assert_same(read_labels(tmp_path / "s", on=like).labels, labels)
    alone = read_labels(tmp_path / "s").labels
    assert_same(read_labels((alone.voxels, alone.grid.affine), on=like).labels, labels)


@WRITERS
def test_refusals_and_empty_results(tmp_path, writer):
    with pytest.raises(InputError, match="is not DICOM"):
        written(writer, tmp_path, read_scan((VOXELS, AFFINE)))
    like, _ = series(tmp_path)
    assert pydicom.dcmread(written(writer, tmp_path, like, IDS * 0)).StudyInstanceUID == "2.25.7"
    path = written(writer, tmp_path, like)
    other, _ = series(tmp_path, FrameOfReferenceUID="2.25.1")
    with pytest.raises(InputError, match=r"another frame of reference.*--same-grid"):
        read_labels(path, on=other)
    assert read_labels(path, ReadOptions(same_grid=True), on=other).labels.voxels.any()
    with pytest.raises(InputError, match="at an angle"):
        read_labels(path, on=read_scan((VOXELS, oblique(0))))


@needs_shared
def test_a_real_tilted_uneven_series(tmp_path):
    like = read_scan(SHARED / "dicom-tilted-uneven")
    assert "tilt of 18.5" in like.notes[0] and "uneven" in like.notes[0]
    sources = [pydicom.dcmread(p) for p in sorted((SHARED / "dicom-tilted-uneven").iterdir())]
    head = np.stack([source.pixel_array.T for source in sources], axis=2) > -300
    found = (
        seg_masks(written(write_dicom_seg, tmp_path, like, (like.scan.voxels > -300) * 17), sources)
        > 0
    )
    assert 2 * (found & head).sum() / (found.sum() + head.sum()) > 0.98
