import nibabel as nib
import nrrd
import numpy as np
import pytest
from formats.samples import (
    AFFINE,
    ORIENTATIONS,
    SHARED,
    anatomy,
    assert_same,
    needs_shared,
    oblique,
    save,
    save_segments,
)

from atlasweave.formats.labels.reading import label_ids, read_labels
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.image.volumes import Structure
from atlasweave.runtime.errors import InputError

VOXELS, LABELS = anatomy()
SCAN = read_scan((VOXELS, AFFINE))


def shifted(voxels, affine=AFFINE):
    return affine @ nib.affines.from_matvec(np.eye(3), voxels)


def test_nearly_whole_floats_are_rounded():
    labels = read_labels((LABELS * np.float32(1.00002) - 1e-5, AFFINE)).labels
    assert_same(labels, LABELS)
    assert labels.voxels.dtype == np.uint8


@pytest.mark.parametrize(
    ("voxels", "cause"),
    [
        (LABELS / 2, "fractions such as 0.5, like a probability map"),
        (np.where(LABELS, LABELS, np.nan), "NaN"),
        (VOXELS, "swapped"),
        (LABELS * 1e12, "outside 0 to"),
        (np.arange(4098).reshape(2, 3, -1), "4,097 different labels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_label_map_is_refused(voxels, cause):
    with pytest.raises(InputError, match=cause):
        read_labels((voxels, AFFINE))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_huge_ids_stay_exact(tmp_path, dtype):
    voxels = np.array([0, 17, 614454277])[LABELS]
    labels = read_labels(save(tmp_path / "a.nii.gz", voxels.astype(dtype))).labels
    assert_same(labels, voxels)
    assert labels.voxels.dtype == np.uint32


def test_label_ids_equal_numpys():
    random = np.random.default_rng(0)
    for _ in range(20):
        voxels = random.integers(0, 200, (5, 4, 3)).repeat(2, random.integers(3))
        for view in (voxels, voxels.T, voxels[::-1, 1:], voxels[0]):
            assert label_ids(view).tolist() == sorted(set(view.flat) - {0})


def test_the_tolerance_is_a_fraction_of_a_voxel_at_the_corners():
    loaded = read_labels((LABELS, AFFINE + 1e-4 * (np.arange(4) < 3)[:, None]), on=SCAN)
    assert loaded.labels.grid is SCAN.scan.grid and not loaded.notes
    assert_same(loaded.labels, LABELS)
    for affine in (shifted([0.3, 0, 0]), AFFINE @ np.diag([1.03, 1, 1, 1])):
        with pytest.raises(InputError, match="--same-grid"):
            read_labels((LABELS, affine), on=SCAN)


def test_any_axis_order_crop_or_padding_lands_on_the_scans_grid():
    for seed, orientation in enumerate(ORIENTATIONS):
        affine = oblique(seed)
        scan, whole = read_scan((VOXELS, affine)), nib.Nifti1Image(LABELS, affine)
        padded = nib.Nifti1Image(np.pad(LABELS, 2), shifted([-2] * 3, affine))
        for image in (whole, whole.slicer[2:11, 1:9, 1:], padded):
            loaded = read_labels(image.as_reoriented(orientation), on=scan)
            assert_same(loaded.labels, LABELS, affine)
            assert not loaded.notes


@pytest.mark.parametrize("true", [AFFINE, shifted([1, 1, 1], np.eye(4)), oblique(0)])
def test_lost_geometry_needs_same_grid(tmp_path, true):
    scan = read_scan(save(tmp_path / "scan.nii", VOXELS, true))
    path = save(tmp_path / "lost.nii", LABELS, np.eye(4))
    with pytest.raises(InputError, match=r"lost\.nii: .*scan\.nii.*--same-grid"):
        read_labels(path, on=scan)
    assert_same(read_labels(path, ReadOptions(same_grid=True), on=scan).labels, LABELS, true)


def test_same_grid_does_not_undo_a_true_flip():
    flipped = nib.Nifti1Image(LABELS, AFFINE).slicer[::-1]
    assert_same(read_labels(flipped, ReadOptions(same_grid=True), on=SCAN).labels, LABELS)


def test_labels_beyond_the_scan():
    half = read_scan((VOXELS[:8], AFFINE))
    assert read_labels((LABELS, AFFINE), on=half).notes[0].startswith("36 labelled voxels lie out")
    with pytest.raises(InputError, match="all its labels lie outside"):
        read_labels((LABELS[1:], shifted([50, 0, 0])), on=SCAN)
    with pytest.raises(InputError, match="do not line up"):
        read_labels((LABELS[1:], np.eye(4)), on=SCAN)


def test_a_finer_grid_over_the_same_place_is_resampled():
    affine = AFFINE @ nib.affines.from_matvec(np.diag([1 / 3, 1, 1]), [-1 / 3, 0, 0])
    loaded = read_labels((LABELS.repeat(3, axis=0), affine), on=SCAN)
    assert_same(loaded.labels, LABELS)
    assert "resampled" in loaded.notes[0]


def test_masks_are_matched_by_name_and_stay_whole(tmp_path):
    tumour = np.zeros_like(LABELS)
    tumour[3:5, 2:4, 2] = 255
    save(tmp_path / "A tumour.nrrd", tumour)
    save(tmp_path / "Left-Kidney.nii.gz", (LABELS == 1).astype(np.float32))
    save(tmp_path / "empty.nii", LABELS * 0)
    loaded = read_labels(tmp_path, on=SCAN, known=[Structure(7, "left_kidney")])
    assert [(s.id, s.name) for s in loaded.structures] == [
        (7, "left_kidney"),
        (8, "A tumour"),
        (9, "empty"),
    ]
    assert_same(loaded.labels, np.where(tumour, 8, (LABELS == 1) * 7))
    np.testing.assert_array_equal(loaded.structures[0].mask_in(loaded.labels.voxels), LABELS == 1)
    save(tmp_path / "all.nii", LABELS)
    with pytest.raises(InputError, match=r"all\.nii: has several values"):
        read_labels(tmp_path, on=SCAN)


def test_a_cropped_layered_slicer_segmentation(tmp_path):
    body = np.ones_like(LABELS)
    layers, segments = [LABELS[1:], body[1:]], [("a", 0, 1), ("b", 0, 2), ("body", 1, 1)]
    path = save_segments(tmp_path / "a.seg.nrrd", layers, segments, shifted([1, 0, 0]))
    loaded = read_labels(path, on=SCAN)
    expected = np.where(LABELS, LABELS, 3)
    expected[0] = 0
    assert_same(loaded.labels, expected)
    assert loaded.structures[2] == Structure(3, "body", (255, 51, 0), overlap_values=(1, 2))


@needs_shared
def test_real_slicer_segmentations():
    scan = read_scan(SHARED / "slicer/CTChest4.nrrd")
    plain = read_labels(SHARED / "slicer/Segmentation.seg.nrrd", on=scan)
    voxels, _ = nrrd.read(str(SHARED / "slicer/Segmentation.seg.nrrd"))
    assert_same(plain.labels, voxels, scan.scan.grid.affine)
    assert plain.structures[0] == Structure(1, "ribs", (253, 232, 158)) and not plain.notes
    layered = read_labels(SHARED / "slicer/SegmentationOverlapping.seg.nrrd", on=scan)
    layers, _ = nrrd.read(str(SHARED / "slicer/SegmentationOverlapping.seg.nrrd"))
    np.testing.assert_array_equal(layered.labels.voxels > 0, layers.any(axis=0))
    sizes = [structure.mask_in(layered.labels.voxels).sum() for structure in layered.structures]
    assert len(sizes) == 8 and sum(sizes) == np.count_nonzero(layers)
