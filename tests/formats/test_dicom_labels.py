import nibabel as nib
import numpy as np
import pytest
from formats.dicom_samples import (
    IDS,
    LABELS,
    STRUCTURES,
    VOXELS,
    WRITERS,
    edit,
    item,
    save_seg,
    series,
    written,
)
from formats.samples import AFFINE, ORIENTATIONS, assert_same

from atlasweave.formats.dicom.writing import write_rtstruct
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.image.volumes import LabelMap, Structure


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
    like, sources = series(tmp_path, VOXELS[:11, :9])
    labels = LABELS[:11, :9]
    shares = np.stack([labels.T == 1, labels.T == 2], 3) * 0.6 + 0.2
    path = save_seg(tmp_path / "s", sources, shares if kind == "FRACTIONAL" else labels.T, kind)
    assert_same(read_labels(path, on=like).labels, labels)
    alone = read_labels(path).labels
    assert_same(read_labels((alone.voxels, alone.grid.affine), on=like).labels, labels)


def code(value, meaning, **more):
    return [item(CodeValue=value, CodingSchemeDesignator="SCT", CodeMeaning=meaning, **more)]


def of_type(value, meaning):
    modifier = {"SegmentedPropertyTypeModifierCodeSequence": code(value, meaning)}
    return {"SegmentedPropertyTypeCodeSequence": code("64033007", "Kidney", **modifier)}


def in_region(value, meaning):
    modifier = {"AnatomicRegionModifierSequence": code(value, meaning)}
    return {"AnatomicRegionSequence": code("64033007", "Kidney", **modifier)}


LEFT, RIGHT = ("7771000", "Left"), ("24028007", "Right")


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        (of_type(*LEFT), of_type(*RIGHT), ["Mass Left", "Mass Right"]),
        (in_region("G-A100", "rechts"), in_region(*LEFT), ["Mass Right", "Mass Left"]),
        (of_type(*LEFT), {"SegmentLabel": "b"}, ["Mass Left", "b"]),
        (of_type(*LEFT) | {"SegmentLabel": "massL"}, {}, ["massL", "Mass"]),
        (of_type("1", "Upper"), of_type("2", "Lower"), ["Mass Upper", "Mass Lower"]),
        (
            {"SegmentDescription": "core"},
            {"SegmentDescription": "Mass rim"},
            ["Mass core", "Mass rim"],
        ),
        ({"SegmentDescription": "core"}, {"SegmentLabel": "b"}, ["Mass", "b"]),
        (
            {"SegmentedPropertyTypeCodeSequence": code("1", "Cyst")},
            {},
            ["Mass Cyst", "Mass Tissue"],
        ),
    ],
)
def test_segments_that_share_a_label_stay_apart(tmp_path, first, second, names):
    like, sources = series(tmp_path)
    path = save_seg(tmp_path / "seg.dcm", sources, LABELS.T)

    def describe(file):
        for segment, tags in zip(file.SegmentSequence, (first, second), strict=True):
            segment.update({"SegmentLabel": "Mass"} | tags)

    edit([path], describe)
    loaded = read_labels(path, on=like)
    assert [structure.name for structure in loaded.structures] == names
    assert_same(loaded.labels, LABELS)


def test_namesakes_in_several_files_are_merged_only_if_nothing_differs(tmp_path):
    like, _ = series(tmp_path)
    (folder := tmp_path / "labels").mkdir()
    for n in (1, 2):
        mask = LabelMap((n == LABELS) * n, like.scan.grid)
        write_rtstruct(folder / f"{n}.dcm", mask, like, [Structure(n, "node")])
    merged = read_labels(folder, on=like)
    assert_same(merged.labels, LABELS > 0)
    assert merged.notes == ("2 segments are all described as node, and form one structure",)
    edit(
        [folder / "2.dcm"],
        lambda f: f.StructureSetROISequence[0].update({"ROIDescription": "hilar"}),
    )
    apart = read_labels(folder, on=like)
    assert_same(apart.labels, LABELS)
    assert [structure.name for structure in apart.structures] == ["node", "node hilar"]


def slices_every(step, first=0):
    return AFFINE @ nib.affines.from_matvec(np.diag([1, 1, step / 3]), [0, 0, first / 3])


def without_stated_step(file):
    for roi in file.get("ROIContourSequence", ()):
        roi.pop("SourcePixelPlanesCharacteristicsSequence", None)
    for groups in file.get("SharedFunctionalGroupsSequence", ()):
        del groups.PixelMeasuresSequence[0].SpacingBetweenSlices


@WRITERS
@pytest.mark.parametrize("stated", [True, False])
@pytest.mark.parametrize(
    ("step", "scan_step", "first"), [(5, 1, -2), (4, 1, -2), (2.5, 1, -1), (1, 3, 0)]
)
def test_labels_of_thicker_or_thinner_slices_keep_their_shape(
    tmp_path, writer, stated, step, scan_step, first
):
    ids = IDS.copy()
    ids[:, :, 2], ids[0, 9, 6] = 0, 5  # a true gap, and a structure on one slice
    drawn_on, _ = series(tmp_path, affine=slices_every(step), number=2, SliceThickness=step)
    path = written(writer, tmp_path, drawn_on, ids)
    if not stated:
        edit([path], without_stated_step)
    depths = np.arange(first, 7.5 * step, scan_step)
    expected, affine = ids[:, :, (depths / step + 0.5).astype(int)], slices_every(scan_step, first)
    for scan in (series(tmp_path / "b", expected, affine)[0], read_scan((expected, affine))):
        loaded = read_labels(path, on=scan, known=STRUCTURES)
        assert_same(loaded.labels, expected, affine)
        assert f"the labels were drawn every {step} mm; each slice took the nearest" in loaded.notes


@WRITERS
@pytest.mark.parametrize("stated", [True, False])
def test_gaps_on_the_scans_own_slices_stay(tmp_path, writer, stated):
    ids = IDS * np.isin(range(8), [1, 3, 5, 7] if stated else [1, 4])
    like, _ = series(tmp_path)
    path = written(writer, tmp_path, like, ids)
    if not stated:
        edit([path], without_stated_step)
    for scan in (like, read_scan((VOXELS, AFFINE))):
        assert_same(read_labels(path, on=scan, known=STRUCTURES).labels, ids)


def test_contours_on_every_third_slice_of_the_scan_are_solid(tmp_path):
    solid = np.repeat(IDS[:, :, 3:4], 9, axis=2)
    like, _ = series(tmp_path, solid)
    path = written(write_rtstruct, tmp_path, like, solid * np.isin(range(9), [1, 4, 7]))
    edit([path], without_stated_step)
    assert_same(read_labels(path, on=like, known=STRUCTURES).labels, solid)
