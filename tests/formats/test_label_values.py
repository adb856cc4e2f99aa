import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from formats.samples import AFFINE, anatomy, assert_same, itk_image, save

from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.readers import stored
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.runtime.errors import InputError

VOXELS, LABELS = anatomy()
FIRST = ReadOptions(channel=0)
PALETTE = np.array([[0, 0, 0], [200, 30, 0], [200, 180, 7]], np.uint8)
CODES = np.array([0, 0xC81E00, 0xC8B407])


def scan_of(channels):
    return read_scan((np.stack([VOXELS] * channels, -1), AFFINE), FIRST)


def masks(*ids):
    return np.stack([label == LABELS for label in ids], -1).astype(np.uint8)


def save_channels(path, voxels):
    sitk.WriteImage(sitk.Compose([itk_image(part) for part in np.moveaxis(voxels, 3, 0)]), path)
    return path


@pytest.mark.parametrize("scan_channels", [None, 1, 2, 3])
@pytest.mark.parametrize("ids", [(0, 1, 2), (1, 2), (1, 2, 0), (0, 1, 2, 9), (1, 2, 8, 9)])
def test_a_channel_for_each_structure(tmp_path, monkeypatch, scan_channels, ids):
    monkeypatch.setattr(stored, "SLAB_VOXELS", 360)
    on = scan_of(scan_channels) if scan_channels else None
    for path in (
        save(tmp_path / "a.nii.gz", masks(*ids).astype(np.float32)),
        save_channels(tmp_path / "a.nrrd", masks(*ids) * 255),
    ):
        for options in ReadOptions(), FIRST:
            assert_same(read_labels(path, options, on=on).labels, LABELS)


def test_masks_keep_ids_that_they_are_filled_with():
    labels = read_labels((masks(1, 2) * [17, 4], AFFINE), FIRST, on=scan_of(2)).labels
    assert_same(labels, np.array([0, 17, 4])[LABELS])


def test_nested_regions_stay_whole():
    regions = np.stack([LABELS > 0, LABELS == 2], -1)
    loaded = read_labels((regions, AFFINE), FIRST, on=scan_of(4))
    assert_same(loaded.labels, LABELS)
    assert [structure.values for structure in loaded.structures] == [{1, 2}, {2}]


@pytest.mark.parametrize("frame", [LABELS, np.sign(LABELS)], ids=["ids", "binary"])
def test_the_labels_of_a_time_series_follow_its_channel(frame):
    for others in np.roll(frame, 1, 0), frame * 0:
        series = np.stack([others, frame, others], -1), AFFINE
        for on in scan_of(3), None:
            assert_same(read_labels(series, ReadOptions(channel=1), on=on).labels, frame)


def test_label_maps_that_do_not_match_the_scans_channels_are_refused():
    with pytest.raises(InputError, match="3 label maps, for a scan of 2 channels"):
        read_labels((np.stack([LABELS] * 3, -1), AFFINE), FIRST, on=scan_of(2))


def test_colours_are_never_read_as_red_alone(tmp_path):
    colours = PALETTE[LABELS]
    opaque = np.concatenate([colours, np.full_like(colours[..., :1], 255)], -1)
    records = colours.view([(name, "u1") for name in "RGB"])[..., 0]
    paths = [save(tmp_path / "a.nii", records), save_channels(tmp_path / "a.mha", colours)]
    for path in *paths, save_channels(tmp_path / "a.nrrd", opaque):
        assert_same(read_labels(path, FIRST, on=scan_of(2)).labels, CODES[LABELS])
    with pytest.raises(InputError, match="may hold colours"):
        read_labels(paths[1], FIRST, on=scan_of(3))
    with pytest.raises(InputError, match="holds colours"):
        read_scan(paths[0], FIRST)
    with pytest.raises(InputError, match="black background"):
        read_labels((255 - colours, AFFINE), FIRST)


def test_grey_colours_are_their_ids(tmp_path):
    header = {"kinds": ["RGB-color", "domain", "domain", "domain"]}
    nrrd.write(str(tmp_path / "a.nrrd"), np.stack([LABELS] * 3), header)
    np.testing.assert_array_equal(read_labels(tmp_path / "a.nrrd").labels.voxels, LABELS)


def save_with_slope(path, values, dtype):
    nib.save(nib.Nifti1Image(values.astype(np.float32), AFFINE, dtype=dtype), path)
    assert nib.load(path).dataobj.slope != 1
    return path


@pytest.mark.parametrize(
    ("ids", "dtype"), [((2, 12), "u1"), ((17, 2035), "i2"), ((101, 207), "u1"), ((3, 60000), "u2")]
)
def test_ids_stored_with_a_slope(tmp_path, ids, dtype):
    voxels = np.array([0, *ids])[LABELS]
    path = save_with_slope(tmp_path / "a.nii.gz", voxels, dtype)
    for source in path, nib.load(path), nib.Nifti1Image.from_bytes(nib.load(path).to_bytes()):
        assert_same(read_labels(source).labels, voxels)


@pytest.mark.parametrize(
    ("values", "cause"), [((0.4, 1), "probability map"), ((17, 2035), "steps of 7.98")]
)
def test_a_slope_does_not_excuse_fractions_or_lost_ids(tmp_path, values, cause):
    with pytest.raises(InputError, match=cause):
        read_labels(save_with_slope(tmp_path / "a.nii", np.array([0, *values])[LABELS], "u1"))
