import csv

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from formats.samples import AFFINE, FLIP, anatomy, assert_same, itk_affine, oblique, save

from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.formats.structures.colours import colour_of
from atlasweave.formats.structures.label_tables import read_itksnap_labels, write_itksnap_labels
from atlasweave.formats.tables import read_csv, write_csv
from atlasweave.formats.transforms import write_affine, write_field
from atlasweave.formats.writing import ENDINGS, write_labels, write_scan
from atlasweave.image.volumes import LabelMap, Structure
from atlasweave.runtime.errors import InputError

VOXELS, LABELS = anatomy()
IDS = np.array([0, 17, 614454277])[LABELS]
STRUCTURES = Structure(17, "Vésicule <b>", (1, 2, 3)), Structure(614454277, 'a\n"b"')


def write(path, like, voxels=IDS):
    write_labels(path, LabelMap(voxels, like.scan.grid), like, STRUCTURES)
    return path


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("source", ["a.nii.gz", "a.mha", "a.mgz"])
def test_itk_finds_the_labels_where_the_scan_is(tmp_path, source, ending):
    for seed in range(5):
        like = read_scan(save(tmp_path / source, VOXELS, oblique(seed)))
        image = sitk.ReadImage(write(tmp_path / f"out{ending}", like))
        np.testing.assert_array_equal(sitk.GetArrayFromImage(image).T, IDS)
        np.testing.assert_allclose(itk_affine(image), oblique(seed), atol=1e-3)
    assert {path.name for path in tmp_path.iterdir()} == {source, f"out{ending}"}


@pytest.mark.parametrize("ending", ENDINGS)
def test_shear_survives_a_round_trip(tmp_path, ending):
    for shear in (3e-5, 1e-4, 1e-3, 0.4):
        affine = oblique(3)
        affine[:3, 2] += shear * affine[:3, 1]
        path = write(tmp_path / f"out{ending}", read_scan((VOXELS, affine)))
        assert_same(read_labels(path).labels, IDS, affine)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
def test_nifti_keeps_both_forms_and_no_text(tmp_path, kind):
    image = kind(VOXELS[..., None], None)
    header = image.header
    header.set_qform(oblique(1), 1)
    header.set_sform(oblique(2), 4)
    header.set_xyzt_units("micron", "sec")
    header.set_slope_inter(2, 5)
    header["descrip"] = header["aux_file"] = header["intent_name"] = b"SECRET"
    header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"SECRET"))
    nib.save(image, tmp_path / "a.nii")
    path = write(tmp_path / "out.nii", read_scan(tmp_path / "a.nii"), LABELS.astype(np.int64))
    out = nib.load(path)
    for key in ("qform_code", "sform_code", "pixdim", "xyzt_units"):
        np.testing.assert_array_equal(out.header[key], header[key])
    np.testing.assert_array_equal(out.get_qform(), header.get_qform())
    np.testing.assert_array_equal(out.get_sform(), header.get_sform())
    np.testing.assert_array_equal(out.dataobj, LABELS)
    assert out.get_data_dtype() == np.uint8 and b"SECRET" not in path.read_bytes()


def test_the_same_labels_give_the_same_bytes(tmp_path):
    like = read_scan((VOXELS, AFFINE))
    first = write(tmp_path / "a.nii.gz", like).read_bytes()
    assert first == write(tmp_path / "a.nii.gz", like, np.asfortranarray(IDS)).read_bytes()


def test_a_slicer_segmentation_holds_names_and_colours(tmp_path):
    path = write(tmp_path / "a.seg.nrrd", read_scan((VOXELS, AFFINE)))
    voxels, header = nrrd.read(str(path))
    np.testing.assert_array_equal(voxels, IDS)
    np.testing.assert_allclose(header["space origin"], (FLIP @ AFFINE)[:3, 3])
    assert (header["Segment1_LabelValue"], header["Segment1_Name"]) == ("614454277", 'a "b"')
    assert read_labels(path).structures[0] == STRUCTURES[0]


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd"])
def test_float_volumes_with_and_without_channels(tmp_path, name):
    like = read_scan((VOXELS, AFFINE))
    for voxels in (VOXELS / 4, np.stack([VOXELS / 4, LABELS], axis=3)):
        write_scan(tmp_path / name, voxels, like)
        image = sitk.ReadImage(tmp_path / name)
        read = sitk.GetArrayFromImage(image)
        vectors = image.GetNumberOfComponentsPerPixel() > 1
        np.testing.assert_array_equal(read.swapaxes(0, 2) if vectors else read.T, voxels)


def test_an_unknown_ending_writes_nothing(tmp_path):
    with pytest.raises(InputError, match=r"\.seg\.nrrd"):
        write(tmp_path / "a.png", read_scan((VOXELS, AFFINE)))
    assert not list(tmp_path.iterdir())


def test_itksnap_labels_and_default_colours(tmp_path):
    write_itksnap_labels(tmp_path / "labels.txt", STRUCTURES)
    assert '17 1 2 3 1 1 1 "Vésicule <b>"' in (tmp_path / "labels.txt").read_text("utf-8")
    second = Structure(614454277, "a 'b'", colour_of(STRUCTURES[1]))
    assert read_itksnap_labels(tmp_path / "labels.txt") == (STRUCTURES[0], second)
    assert len({colour_of(Structure(n, "")) for n in range(1, 201)}) == 200


def test_text_stays_text_in_a_csv(tmp_path):
    names = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "<script>", 'a,"b"\nc', "Zoë"]
    write_csv(
        tmp_path / "a.csv", ["name", "=x"], [(name, -1.5) for name in names] + [("n", np.nan)]
    )
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["name", "'=x"] and rows[-1] == ["n", ""]
    assert rows[:-1] == [["'" * (n < 5) + name, "-1.5"] for n, name in enumerate(names)]
    assert read_csv(tmp_path / "a.csv", {"name": ()})[0].cells == {"name": "=1+1"}


@pytest.mark.parametrize("seed", range(4))
def test_itk_maps_points_as_the_transforms_say(tmp_path, seed):
    target = nib.Nifti1Image(VOXELS, oblique(seed) if seed else np.diag([-1, -1, 1, 1]))
    if not seed:
        target.header.set_zooms((1.5, 1.5, 10))
    nib.save(target, tmp_path / "target.nii")
    grid = read_scan(tmp_path / "target.nii").scan.grid
    matrix = oblique(seed + 9)
    points = grid.to_mm(np.moveaxis(np.indices(grid.shape), 0, -1))
    write_affine(tmp_path / "affine.tfm", matrix)
    write_field(tmp_path / "field.nii.gz", nib.affines.apply_affine(matrix, points) - points, grid)
    source = sitk.ReadImage(save(tmp_path / "source.nrrd", VOXELS, matrix @ grid.affine))
    field = sitk.ReadImage(tmp_path / "field.nii.gz", sitk.sitkVectorFloat64)
    for transform in (
        sitk.ReadTransform(tmp_path / "affine.tfm"),
        sitk.DisplacementFieldTransform(field),
    ):
        reference = sitk.ReadImage(tmp_path / "target.nii")
        warped = sitk.Resample(source, reference, transform, sitk.sitkNearestNeighbor)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(warped).T, VOXELS)


@pytest.mark.parametrize("ending", [".nii.gz", ".nrrd", ".seg.nrrd"])
@pytest.mark.parametrize("missing", [1, 1500])
def test_a_full_disk_publishes_no_cut_off_file(tmp_path, ending, missing):
    resource = pytest.importorskip("resource")
    voxels = np.random.default_rng(0).integers(0, 5, (20, 20, 20), np.uint8)
    like = read_scan((voxels, np.eye(4)))
    labels, path = LabelMap(voxels, like.scan.grid), tmp_path / f"labels{ending}"
    write_labels(path, labels, like)
    size, limits = path.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    path.unlink()
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - missing, limits[1]))
    try:
        with pytest.raises(OSError):
            write_labels(path, labels, like)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
