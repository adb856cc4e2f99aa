import os
import subprocess
import sys

import numpy as np
import pytest
from formats.samples import anatomy, assert_same, save, save_series

from atlasweave.formats.datasets.cases import open_dataset
from atlasweave.formats.files import portable
from atlasweave.formats.finding import find_scans
from atlasweave.formats.scans import read_scan
from atlasweave.runtime.errors import InputError

VOXELS, LABELS = anatomy()
any_bytes = pytest.mark.skipif(sys.platform != "linux", reason="needs any bytes in file names")

ROUND_TRIP = """
import sys
from atlasweave.formats.finding import find_scans
from atlasweave.formats.scans import read_scan
from atlasweave.formats.writing import write_scan
for found in find_scans(sys.argv[1:]):
    loaded = read_scan(found.path)
    write_scan(found.path.parent / "out" / f"{found.name}.nrrd", loaded.scan.voxels, loaded)
"""


@any_bytes
def test_names_that_are_not_utf8(tmp_path):
    folder, odd = tmp_path / "plain", os.fsdecode(b"caf\xe9")
    endings = ".nrrd", ".nhdr", ".mha", ".mhd", ".nii"
    for number, ending in enumerate(endings):
        save(folder / f"{number}{ending}", VOXELS).rename(folder / f"{odd}{number}{ending}")
    keyed = folder / f"{odd}0.nrrd"
    keyed.write_bytes(keyed.read_bytes().replace(b"\n\n", b"\ncl\xe9:=\xe9\n\n", 1))
    folder = folder.rename(tmp_path / odd)
    subprocess.run(
        [sys.executable, "-c", ROUND_TRIP, folder], check=True
    )  # ITK would abort this one
    written = (folder / "out").rename(tmp_path / "out")
    for number in range(len(endings)):
        assert_same(read_scan(written / f"caf%E9{number}.nrrd").scan, VOXELS)
    with pytest.raises(InputError, match=r"caf\\xe9: no such file"):
        read_scan(folder / odd)


@any_bytes
def test_names_are_valid_on_windows_and_stay_apart(tmp_path):
    for name in "a:b", "a?b", "a_b", "a%3Ab", "CON", "aux.v1", "console":
        save(tmp_path / f"{name}.nii", VOXELS)
    save_series(tmp_path / "p*" / "12:30", VOXELS)
    names = [scan.name for scan in find_scans([tmp_path])]
    expected = "CON_ a%3Ab a%3Ab_2 a%3Fb a_b aux_.v1 console p%2A_12%3A30"
    assert names == expected.split() == [portable(name) for name in names]


@any_bytes
def test_such_names_still_pair_up(tmp_path):
    save_series(tmp_path / "images/a:1/ct", VOXELS)
    save(tmp_path / "images/a?1.nii", VOXELS)
    for name in "a:1", "a?1_seg":
        save(tmp_path / f"labels/{name}.nii", LABELS)
    assert [case.name for case in open_dataset(tmp_path).cases] == ["a%3A1", "a%3F1"]


@pytest.mark.parametrize("ending", [".img", ".IMG", ".tif"])
def test_dicom_is_known_by_its_contents(tmp_path, ending):
    for path in save_series(tmp_path / "ct", VOXELS):
        path.rename(path.with_suffix(ending))
    (found,) = find_scans([tmp_path / "ct"])
    assert_same(read_scan(found.path).scan, VOXELS)


def test_analyze_voxels_that_open_like_dicom_are_not_dicom(tmp_path):
    voxels = VOXELS.copy()
    voxels[:2, 0, 0] = 8, 5
    assert_same(read_scan(save(tmp_path / "a.img", voxels)).scan, voxels)


def test_no_image_in_a_folder_is_skipped_in_silence(tmp_path, caplog):
    save(tmp_path / "a.nii", VOXELS)
    np.save(tmp_path / "b.npy", VOXELS)
    for name in "c.mnc", "d.tiff", "e.gipl", "f.PNG", "notes.txt":
        (tmp_path / name).write_bytes(b"?")
    found = find_scans([tmp_path])
    assert [scan.name for scan in found] == ["a", "c", "d", "e"]
    assert "skipped b.npy, f.PNG." in caplog.text
    for scan, cause in zip(found[1:], ("MINC", "TIFF", ".gipl files are not read"), strict=True):
        with pytest.raises(InputError, match=cause):
            read_scan(scan.path)
