"""Later runs into one folder neither replace nor mislabel what earlier ones left there."""

import json
import os
import shutil
import sys

import nibabel
import numpy as np
import pytest
from formats.samples import save_series
from workflows.result_folders import contents, table

import atlasweave
from atlasweave import InputError, SomeScansFailed
from atlasweave.results import checksums
from atlasweave.results.runs import without_folders
from atlasweave.runtime.json_files import write_typed
from atlasweave.workflows import saving

RESULTS = "*.nii.gz", "records/*", "volumes.csv", "labels.txt"


@pytest.fixture
def other_library(quick, phantom_dataset, tmp_path):
    """Builds a library of one atlas, with one structure."""

    def build(label, name):
        image, labels = (
            nibabel.load(phantom_dataset / part / "phantom02.nii.gz")
            for part in ("imagesTr", "labelsTr")
        )
        voxels = np.where(labels.get_fdata() == 1, label, 0)
        pairs = {"only": (image, (voxels, labels.affine))}
        return atlasweave.build(pairs, tmp_path / "other", names={label: name}).path

    return build


def test_another_channel_leaves_the_first_alone(run, scan, out):
    image = nibabel.load(scan)
    voxels = image.get_fdata(dtype=np.float32)
    nibabel.Nifti1Image(np.stack([voxels, voxels[::-1]], -1), image.affine).to_filename(scan)
    run(scan, channel=np.int64(0))
    before = contents(out, *RESULTS)
    for channel, message in (1, "holds the labels of channel 0"), (5, "channel"):
        with pytest.raises(SomeScansFailed, match=message):
            run(scan, channel=channel)
        assert contents(out, *RESULTS) == before
    assert run(scan, channel=1, overwrite=True) == ["labelled"]
    assert json.loads((out / "records/phantom04.json").read_text())["channel"] == 1
    assert "Read from channel 1" in (out / "report.html").read_text(encoding="utf-8")


def test_another_series_leaves_the_first_alone(run, scan, out, tmp_path):
    image = nibabel.load(scan)
    for number in 1, 2:
        voxels = np.asarray(image.dataobj).astype(np.int16) + np.int16(number)
        save_series(tmp_path / "study", voxels, image.affine, number=number)
    run(tmp_path / "study", series="1")
    before = contents(out, *RESULTS)
    with pytest.raises(SomeScansFailed, match="holds the labels of series 1"):
        run(tmp_path / "study", series="2")
    assert contents(out, *RESULTS) == before


@pytest.mark.parametrize("name", ["scan", "SCAN"])
def test_another_scan_in_memory_leaves_the_first_alone(run, phantom_scans, out, name):
    first, second, _ = map(nibabel.load, phantom_scans)
    run(first)
    before = contents(out, *RESULTS)
    with pytest.raises(SomeScansFailed, match="another scan of this name"):
        run({name: second})
    assert contents(out, *RESULTS) == before and run(first) == ["up to date"]


def test_a_library_with_other_names_for_the_ids_is_refused(run, other_library, phantom_scans, out):
    run(phantom_scans[0])
    before, other = contents(out, *RESULTS), other_library(1, "heart")
    for overwrite in False, True:
        with pytest.raises(InputError, match=r"another library.*1 stands for .*, not heart"):
            atlasweave.segment(other, phantom_scans[1], out, overwrite=overwrite)
    assert contents(out, *RESULTS) == before
    atlasweave.segment(other, phantom_scans[0], out, overwrite=True)
    assert [row["structure"] for row in table(out)] == ["heart"]


def test_libraries_with_other_ids_share_a_folder_but_no_scan(
    run, other_library, phantom_scans, out
):
    run(phantom_scans[0])
    names, first = (out / "labels.txt").read_text(), contents(out, "*.nii.gz", "records/*")
    with pytest.raises(SomeScansFailed, match=r"phantom04.*from another library") as caught:
        atlasweave.segment(other_library(40, "heart"), phantom_scans[:2], out)
    assert caught.value.results[0].name == "phantom05"
    assert first.items() < contents(out, "*.nii.gz", "records/*").items()
    merged = (out / "labels.txt").read_text()
    assert merged.startswith(names) and merged.endswith('"heart"\n')


def test_a_library_that_moved_is_still_the_same(run, quick_library, scan, out, tmp_path):
    run(scan)
    moved = shutil.move(quick_library, tmp_path / "moved")
    assert atlasweave.segment(moved, scan, out)[0].status == "up to date"
    atlasweave.remove(moved, "phantom00")
    assert atlasweave.segment(moved, scan, out)[0].status == "labelled"


@pytest.mark.parametrize("spoil", [lambda path: path.write_text("x"), lambda path: path.unlink()])
def test_rows_of_a_scan_that_now_fails_are_marked_until_it_works(run, scan, out, spoil):
    run(scan)
    rows, original = table(out), scan.read_bytes()
    spoil(scan)
    with pytest.raises(SomeScansFailed):
        run(scan)
    assert all(row["doubts"].startswith("Out of date") for row in table(out))
    assert "Out of date" in (out / "report.html").read_text(encoding="utf-8")
    scan.write_bytes(original)
    assert run(scan) == ["up to date"] and table(out) == rows


def test_a_format_that_fails_costs_nothing_else(run, scan, out, monkeypatch):
    def broken(*_):
        raise KeyError("a missing tag")

    monkeypatch.setattr(saving, "write_dicom_seg", broken)
    with pytest.raises(SomeScansFailed, match=r"(?s)as dicom-seg.*tag.*is not DICOM") as caught:
        run(scan, formats="dicom-seg,rtstruct,nrrd")
    assert caught.value.results[0].labels.any() and (out / "nrrd/phantom04.nrrd").exists()
    assert not table(out)[0]["doubts"] and run(scan, formats="nrrd") == ["up to date"]


def test_no_file_names_a_folder(run, scan_folder, out, tmp_path):
    scans = scan_folder.rename(tmp_path / "Jan Roe's scans")
    run(scans)
    (scans / "phantom05.nii.gz").write_text("x")
    (out / "phantom06.nii.gz").write_text("x")
    with pytest.raises(SomeScansFailed):
        run(scans)
    write_typed(out / "options.json", {"atlas_landmarks": scans / "points"})
    for path, content in contents(out, "**/*").items():
        assert tmp_path.name.encode() not in content and b"Jan Roe" not in content, path


def test_folders_are_cut_from_messages_of_any_system():
    message = r"Cannot open '/home/jan/a.nii' or C:\Users\jan\b.nii, and/or 1/2/3 of records/c.json"
    expected = "Cannot open 'a.nii' or b.nii, and/or 1/2/3 of records/c.json"
    assert without_folders(message, []) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux allows such names")
def test_a_name_that_is_not_utf_8_is_recorded_and_resumed(run, scan, out):
    scan = scan.rename(scan.with_name(os.fsdecode(b"caf\xe9.nii.gz")))
    assert run(scan) + run(scan) == ["labelled", "up to date"] and len(table(out)) == 5


def test_the_folders_of_a_result_are_synced_once_it_is_in_place(out, monkeypatch):
    file, synced = out / "probabilities/a/1.nii", {}
    monkeypatch.setattr(checksums, "sync_folder", lambda path: synced.update({path: file.exists()}))
    with checksums.FileGroup.of(out, "a").replacing(overwrite=False) as draft:
        (draft / "probabilities/a").mkdir(parents=True)
        (draft / file.relative_to(out)).touch()
    assert synced == dict.fromkeys(file.parents[:3], True)


def test_names_in_a_mapping_are_escaped_and_still_found(quick_library, phantom_dataset, scan, out):
    results = atlasweave.segment(quick_library, {"10:30": scan}, out)
    assert results["10:30"].path == results["10%3A30"].path == out / "10%3A30.nii.gz"
    with pytest.raises(InputError, match="2 scans are named"):
        atlasweave.segment(quick_library, {"a?": scan, "a%3F": scan})

    labels = phantom_dataset / "labelsTs" / scan.name
    assert "a%3F" in atlasweave.add(quick_library, scan, labels, name="a?").atlases
    assert "a%3F" not in atlasweave.remove(quick_library, "a?").atlases
    with pytest.raises(InputError, match="same once escaped"):
        atlasweave.build({"a?": (scan, labels), "a%3F": (scan, labels)}, out / "library")
