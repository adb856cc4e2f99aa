import highdicom
import numpy as np
import pydicom
import pytest
import scipy.ndimage
from formats.dicom_samples import (
    DEPTHS,
    IDS,
    LABELS,
    STRUCTURES,
    TILTED,
    VOXELS,
    WRITERS,
    save_enhanced,
    series,
    written,
)
from formats.samples import AFFINE, SHARED, anatomy, needs_shared, oblique

from atlasweave.formats.dicom.contours import fill, outline
from atlasweave.formats.dicom.writing import write_dicom_seg, write_rtstruct
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.formats.structures.colours import colour_of
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.runtime.errors import InputError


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


def test_each_part_has_one_contour_however_many_holes():
    random, centres = np.random.default_rng(1), np.argwhere(np.ones((14, 13)))
    for _ in range(20):
        mask = random.random((14, 13)) < random.uniform(0.6, 0.95)
        parts, count = scipy.ndimage.label(mask)
        filled = {points_in_poly(centres, points).tobytes() for points in outline(mask)}
        assert filled == {(parts == n + 1).tobytes() for n in range(count)}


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


CHARACTER_SETS = [
    (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎"),
    ("ISO 2022 IR 100", "Secrét^Patient"),
    ("GB18030", "Wang^XiaoDong=王^小东"),
    ("ISO_IR 6", "A^B"),
    ("", "A^B"),
]


@WRITERS
@pytest.mark.parametrize(("character_set", "patient"), CHARACTER_SETS)
def test_names_survive_any_character_set(tmp_path, writer, character_set, patient):
    like, _ = series(tmp_path, SpecificCharacterSet=character_set, PatientName=patient)
    path = written(writer, tmp_path, like)
    assert pydicom.dcmread(path).PatientName == patient
    assert STRUCTURES[1].name in [s.name for s in read_labels(path, on=like).structures]


@WRITERS
def test_long_names_stay_distinct(tmp_path, writer):
    like, _ = series(tmp_path)
    structures = [Structure(n, f"{'long ' * 13}{n}") for n in (1, 2)]
    writer(tmp_path / "out.dcm", LabelMap(LABELS, like.scan.grid), like, structures)
    loaded = read_labels(tmp_path / "out.dcm", on=like)
    assert [s.name for s in loaded.structures] == [s.name for s in structures]


def test_a_seg_refers_to_the_frames_of_its_channel_and_keeps_colours(tmp_path):
    path = save_enhanced(tmp_path / "mr.dcm", [VOXELS, VOXELS], order=range(15, -1, -1))
    like = read_scan(path, ReadOptions(channel=1))
    seg = highdicom.seg.segread(written(write_dicom_seg, tmp_path, like))
    found = seg.get_pixels_by_source_frame(
        pydicom.dcmread(path).SOPInstanceUID,
        range(8, 0, -1),
        combine_segments=True,
        assert_missing_frames_are_empty=True,
    )
    np.testing.assert_array_equal(found.T, np.array([0, 2, 3])[LABELS])
    for segment, structure in zip(seg.SegmentSequence, STRUCTURES, strict=True):
        colour = highdicom.color.CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue)
        assert colour.to_rgb(clip=True) == colour_of(structure)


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
