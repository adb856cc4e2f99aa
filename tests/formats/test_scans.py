import gzip
import pickle
import subprocess
import sys
import tracemalloc
from itertools import product

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from formats.samples import (
    AFFINE,
    ORIENTATIONS,
    SHARED,
    anatomy,
    assert_same,
    itk_affine,
    itk_image,
    needs_shared,
    oblique,
    save,
    save_series,
)

from atlasweave.formats.datasets.checks import fingerprint
from atlasweave.formats.finding import find_scans
from atlasweave.formats.readers import stored
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.runtime.errors import InputError

VOXELS, _ = anatomy()
ENDINGS = [".nii", ".nii.gz", ".hdr", ".img", ".mgz", ".nrrd", ".nhdr", ".mha", ".mhd"]


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_format_gives_the_same_scan(tmp_path, ending, monkeypatch):
    monkeypatch.setattr(stored, "SLAB_VOXELS", 360)
    for seed in range(4):
        loaded = read_scan(save(tmp_path / f"a{ending}", VOXELS, oblique(seed)))
        assert_same(loaded.scan, VOXELS, oblique(seed))
        assert loaded.scan.voxels.dtype == np.float32 and not loaded.notes


def test_all_48_axis_orders_hold_the_same_anatomy(tmp_path):
    image = nib.Nifti1Image(VOXELS, AFFINE)
    prints = set()
    for orientation in ORIENTATIONS:
        nib.save(image.as_reoriented(orientation), tmp_path / "a.nii")
        scan = read_scan(tmp_path / "a.nii").scan
        index = np.rint(scan.grid.to_index((AFFINE @ [3, 4, 5, 1])[:3])).astype(int)
        assert scan.voxels[tuple(index)] == VOXELS[3, 4, 5]
        prints.add(fingerprint(scan))
    assert len(prints) == 1


@pytest.mark.parametrize("kind", ["differ", "equal", "unit", "sheared", "nearly", "scaled"])
def test_the_choice_of_form_is_itks_or_else_the_sform(tmp_path, kind):
    qform = oblique(1)
    spacing = np.linalg.norm(qform[:3, :3], axis=0)
    sform = qform.copy() if kind == "equal" else oblique(2)
    sform[:3, :3] *= spacing / np.linalg.norm(sform[:3, :3], axis=0)
    sform[:3, :3] /= {"unit": spacing, "scaled": 2}.get(kind, 1)
    sform[:3, 2] += sform[:3, 0] * {"sheared": 0.3, "nearly": 1e-5}.get(kind, 0)
    for qform_code, sform_code in product((0, 1, 2), (0, 1, 2, 4)):
        image = nib.Nifti1Image(VOXELS, None)
        image.header.set_qform(qform, qform_code)
        image.header.set_sform(sform, sform_code)
        nib.save(image, tmp_path / "a.nii")
        unreadable = kind == "sheared" and sform_code and not qform_code
        expected = sform if unreadable else itk_affine(sitk.ReadImage(tmp_path / "a.nii"))
        assert_same(read_scan(tmp_path / "a.nii").scan, VOXELS, expected)


def test_pixdim_wins_over_a_unit_sform_without_a_word(tmp_path, capfd):
    image = nib.Nifti1Image(VOXELS, np.diag([-1, -1, 1, 1]))
    image.header.set_zooms((1.5, 1.5, 10))
    nib.save(image, tmp_path / "a.nii")
    for source in (tmp_path / "a.nii", image):
        loaded = read_scan(source)
        assert_same(loaded.scan, VOXELS, np.diag([-1.5, -1.5, 10, 1]))
        assert not loaded.notes and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(("unit", "short", "mm"), [("meter", "m", 1000), ("micron", "um", 0.001)])
def test_units_become_mm(tmp_path, unit, short, mm):
    affine = np.diag([1 / mm, 1 / mm, 1 / mm, 1]) @ AFFINE
    image = nib.Nifti1Image(VOXELS, affine)
    image.header.set_xyzt_units(unit, "sec")
    nib.save(image, tmp_path / "a.nii")
    header = {"space": "right-anterior-superior", "space units": [short] * 3}
    header |= {"space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(tmp_path / "a.nrrd"), VOXELS, header)
    for name in ("a.nii", "a.nrrd"):
        assert_same(read_scan(tmp_path / name).scan, VOXELS)


def test_slope_byte_order_nifti2_and_a_fourth_axis_of_one(tmp_path):
    scaled = nib.Nifti1Image((VOXELS + 1000) * 2, AFFINE)
    scaled.header.set_slope_inter(0.5, -1000)
    big_endian = nib.Nifti1Image(VOXELS, AFFINE, nib.Nifti1Header(endianness=">"))
    others = nib.Nifti2Image(VOXELS, AFFINE), nib.Nifti1Image(VOXELS[..., None], AFFINE)
    for image in (scaled, big_endian, *others):
        nib.save(image, tmp_path / "a.nii.gz")
        assert_same(read_scan(tmp_path / "a.nii.gz").scan, VOXELS)


@pytest.mark.parametrize("name", ["time.nii.gz", "time.nrrd", "vector.mha", "vector.nii"])
def test_several_channels_need_a_choice(tmp_path, name):
    join = sitk.JoinSeries if name.startswith("time") else sitk.Compose
    sitk.WriteImage(join([itk_image(VOXELS + n) for n in range(3)]), tmp_path / name)
    for options in (ReadOptions(), ReadOptions(channel=3), ReadOptions(channel=-1)):
        with pytest.raises(InputError, match=rf"{name}: holds 3 .*--channel 0 to 2"):
            read_scan(tmp_path / name, options)
    assert_same(read_scan(tmp_path / name, ReadOptions(channel=1)).scan, VOXELS + 1)


def test_non_finite_voxels_are_counted():
    voxels = VOXELS.astype(np.float64)
    voxels[0, 0, :4] = np.nan, np.inf, -np.inf, 1e300
    loaded = read_scan((voxels, AFFINE))
    assert np.isnan(loaded.scan.voxels).sum() == 4 and loaded.notes[0].startswith("4 NaN")
    assert voxels[0, 0, 1] == np.inf


@pytest.mark.parametrize(("dtype", "offset"), [("f8", 1e9), ("f8", -1e12), ("i4", 1e9)])
def test_a_huge_offset_costs_no_contrast(tmp_path, dtype, offset):
    loaded = read_scan(save(tmp_path / "a.nii", (VOXELS + offset).astype(dtype)))
    assert_same(loaded.scan, VOXELS - VOXELS.min())
    assert "subtracted" in loaded.notes[0]


def test_images_in_memory_keep_their_scale_factor(tmp_path):
    scaled = nib.Nifti1Image((VOXELS + 1000) * 2, AFFINE)
    scaled.header.set_slope_inter(0.5, -1000)
    nib.save(scaled, tmp_path / "a.nii")
    loaded = nib.load(tmp_path / "a.nii")
    rewrapped = nib.Nifti1Image(loaded.dataobj, AFFINE, loaded.header)
    for image in scaled, loaded, rewrapped, nib.Nifti1Image.from_bytes(scaled.to_bytes()):
        assert_same(read_scan(image).scan, VOXELS)


def test_images_in_memory_are_read_and_left_alone(tmp_path):
    voxels = np.asfortranarray(VOXELS, np.float32)
    on_disk = nib.load(save(tmp_path / "a.nii.gz", VOXELS))
    for source in ((voxels, AFFINE), nib.Nifti1Image(voxels, AFFINE), itk_image(voxels), on_disk):
        scan = read_scan(source).scan
        assert_same(scan, VOXELS)
        assert not np.shares_memory(scan.voxels, voxels)
        assert not np.shares_memory(scan.grid.affine, AFFINE)
    assert not on_disk.in_memory


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ((VOXELS[:, :, :1], AFFINE), "single slice"),
        ((VOXELS[:, :, 0], AFFINE), "single slice"),
        (sitk.Image(5, 5, sitk.sitkUInt8), "single slice"),
        ((VOXELS * 0 + 7, AFFINE), "same value everywhere"),
        ((VOXELS * np.nan, AFFINE), "same value everywhere"),
        ((VOXELS[:0], AFFINE), "no voxels"),
        ((VOXELS * 1j, AFFINE), "complex"),
        ((VOXELS, np.eye(3)), "4x4"),
        ((VOXELS, np.diag([1, 1, 0, 1])), "voxel size"),
        ((VOXELS, AFFINE * np.nan), "voxel size"),
        ((VOXELS, np.diag([1e4, 1, 1, 1])), "limit of 10 m"),
        (VOXELS, "no geometry"),
        ("missing.nii", "no such file"),
        (__file__, "not an image"),
    ],
    ids=lambda value: value[-12:] if isinstance(value, str) else "",
)
def test_unusable_scans_are_refused(source, cause):
    with pytest.raises(InputError, match=cause) as caught:
        read_scan(source)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("ending", [".nii", ".nii.gz", ".mgz", ".nrrd", ".mha"])
def test_cut_off_files_are_refused(tmp_path, ending, capfd):
    path = save(tmp_path / f"a{ending}", VOXELS)
    whole = path.read_bytes()
    for content in (b"", b"hello\n" * 99, whole[:90], whole[: len(whole) * 2 // 3]):
        path.write_bytes(content)
        with pytest.raises(InputError, match=rf"^.*a\{ending}: cut off, damaged or not .*\.$"):
            read_scan(path)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_cut_off_uncompressed_files_are_refused(tmp_path, ending):
    path = tmp_path / f"a{ending}"
    sitk.WriteImage(itk_image(VOXELS), path)
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(InputError, match="cut off"):
        read_scan(path)


def test_a_mended_header_prints_nothing(tmp_path, caplog):
    content = bytearray(save(tmp_path / "a.nii", VOXELS).read_bytes())
    content[80:84] = np.float32(-1.5).tobytes()
    (tmp_path / "a.nii").write_bytes(content)
    assert_same(read_scan(tmp_path / "a.nii").scan, VOXELS)
    assert not caplog.records


def test_a_failed_checksum_is_refused(tmp_path):
    plain = save(tmp_path / "a.nii", VOXELS).read_bytes()
    damaged = bytearray(gzip.compress(plain + bytes(1), 0))
    damaged[1500] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(damaged)
    with pytest.raises(InputError, match="damaged"):
        read_scan(tmp_path / "a.nii.gz")


CAPPED = """
import resource, sys
import SimpleITK
from atlasweave.formats.scans import read_scan
from atlasweave.formats.labels.reading import read_labels
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in sys.argv[1:]:
    for read in (read_scan, read_labels):
        try:
            read(path)
        except ValueError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an address space limit")
def test_huge_headers_are_refused_under_a_memory_and_time_cap(tmp_path):
    header = nib.Nifti1Header()
    for name, size in (("a.nii", 1300), ("d.nii", 1200)):
        header.set_data_shape((size,) * 3)
        (tmp_path / name).write_bytes(header.binaryblock + bytes(99))
    (tmp_path / "b.nrrd").write_text(
        "NRRD0004\ntype: uchar\ndimension: 3\nsizes: 1300 1300 1300\nencoding: raw\n\n0"
    )
    (tmp_path / "c.mha").write_text(
        "NDims = 3\nDimSize = 1300 1300 1300\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n0"
    )
    command = [sys.executable, "-c", CAPPED, *sorted(tmp_path.iterdir())]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert ["limit of 2^31" in line for line in lines] == [True] * 6 + [False] * 2
    assert "free memory" in lines[6] and "cut off" in lines[7]


def test_nifti_needs_neither_itk_nor_numba(tmp_path):
    script = (
        "import sys; import atlasweave.formats.datasets.checks\n"
        "from atlasweave.formats import scans, writing\n"
        "s = scans.read_scan(sys.argv[1]); writing.write_scan(sys.argv[1], s.scan.voxels, s)\n"
        "sys.exit('SimpleITK' in sys.modules or 'numba' in sys.modules)"
    )
    assert not subprocess.call([sys.executable, "-c", script, save(tmp_path / "a.nii.gz", VOXELS)])


def test_reading_nifti_holds_little_beyond_the_result(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "SLAB_VOXELS", 2**14)
    path = save(tmp_path / "a.nii.gz", anatomy(shape=(64, 64, 256))[0])
    tracemalloc.start()
    size = read_scan(path).scan.voxels.nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.2 * size + 2**19  # and the decompressor's buffer


@pytest.mark.parametrize("ending", [".NII.GZ", ".Nii.gz", ".NII", ".NRRD", ".MHA", ".MGZ"])
def test_awkward_names(tmp_path, ending):
    save(tmp_path / f"a{ending.lower()}", VOXELS).rename(tmp_path / f"Zoë v1.2 (b){ending}")
    (found,) = find_scans([tmp_path])
    assert found.name == "Zoë v1.2 (b)"
    assert_same(read_scan(found.path).scan, VOXELS)


def test_found_scans_never_share_a_name(tmp_path):
    names = ["x/ct.nii", "y/CT.nii", "x/ct.nrrd", "x/x_ct.nii", "x/pair.hdr", "x/ct.mha"]
    for name in names:
        save(tmp_path / name, VOXELS)
    for litter in ("._ct.nii", ".DS_Store", "notes.txt"):
        (tmp_path / "x" / litter).write_bytes(b"\0\5\26\7")
    found = find_scans([tmp_path / "x", tmp_path / "y", tmp_path / "x/ct.nii"])
    assert [scan.name for scan in found] == ["x_ct_2", "x_ct_3", "x_ct_4", "pair", "x_ct", "y_CT"]


def test_nested_series_are_named_by_their_path(tmp_path, monkeypatch):
    for folder in ("p1/study/ct", "p2/study/ct"):
        save_series(tmp_path / folder, VOXELS)
    save_series(tmp_path / "p1/study/scout", VOXELS[:, :, :1], ImageType=["A", "B", "LOCALIZER"])
    assert [scan.name for scan in find_scans([tmp_path])] == ["p1_study_ct", "p2_study_ct"]
    monkeypatch.chdir(tmp_path / "p1/study/ct")
    assert [scan.name for scan in find_scans(["."])] == ["ct"]


def test_channel_files_need_a_choice_but_numbered_scans_do_not(tmp_path):
    for n in range(2):
        save(tmp_path / f"channels/a_000{n}.nii", VOXELS + n)
        save(tmp_path / f"scans/a_000{n}.nii", VOXELS[n:])
    with pytest.raises(InputError, match="--channel"):
        find_scans([tmp_path / "channels"])
    assert [s.name for s in find_scans([tmp_path / "channels"], ReadOptions(1))] == ["a_0001"]
    assert len(find_scans([tmp_path / "scans"])) == 2
    with pytest.raises(InputError, match="holds no scans"):
        find_scans([tmp_path])


@needs_shared
def test_real_files_agree_with_itk():
    for name in (
        "nibabel/anatomical.nii",
        "nibabel/reoriented_anat_moved.nii",
        "slicer/CTChest4.nrrd",
    ):
        image = sitk.ReadImage(SHARED / name)
        scan = read_scan(SHARED / name).scan
        np.testing.assert_array_equal(np.nan_to_num(scan.voxels), sitk.GetArrayFromImage(image).T)
        np.testing.assert_allclose(scan.grid.affine, itk_affine(image), atol=1e-3)
    for name in ("nibabel/example_nifti2.nii.gz", "nibabel/functional.nii"):
        with pytest.raises(InputError, match="--channel"):
            read_scan(SHARED / name)
        voxels = read_scan(SHARED / name, ReadOptions(channel=1)).scan.voxels
        np.testing.assert_allclose(voxels, nib.load(SHARED / name).dataobj[..., 1], rtol=1e-6)
