"""A person's edits survive every later run, and are never taken for more than they are."""

import hashlib
import json
import shutil
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from formats.samples import save_series
from workflows.result_folders import contents, edit, paint, table

import atlasweave
from atlasweave import SomeScansFailed
from atlasweave.formats.files import stem_of
from atlasweave.methods import auto
from atlasweave.results.provenance import provenance_of

NIFTI, SLICER = "phantom04.nii.gz", "seg.nrrd/phantom04.seg.nrrd"
FIRST, SECOND = (0, 0, 0), (1, 0, 0)
DOUBT = "Unlike the library."


@pytest.fixture
def flagged(quick_library, monkeypatch):
    label = auto.METHODS["auto"]
    monkeypatch.setitem(auto.METHODS, "auto", lambda *task: replace(label(*task), doubts=(DOUBT,)))


def painted(path):
    image = sitk.ReadImage(path)
    return image[FIRST], image[SECOND]


@pytest.mark.parametrize(("first", "second"), [(NIFTI, SLICER), (SLICER, NIFTI)])
def test_a_second_edit_in_another_format_counts_and_the_first_is_kept(
    run, scan, out, first, second
):
    run(scan, formats="seg.nrrd")
    paint(out / first, FIRST, 8)
    earlier = (out / first).read_bytes()
    run(scan)
    paint(out / second, SECOND, 3)
    for _ in range(2):
        assert run(scan) == ["corrected"]
        assert painted(out / NIFTI) == painted(out / SLICER) == (8, 3)
    assert list(contents(out, "superseded/*").values()) == [earlier]
    count = np.count_nonzero(sitk.GetArrayFromImage(sitk.ReadImage(out / NIFTI)) == 3)
    voxel_ml = np.prod(nibabel.load(scan).header.get_zooms()) / 1000
    row = next(row for row in table(out) if row["id"] == "3")
    assert float(row["volume_ml"]) == pytest.approx(count * voxel_ml, rel=1e-5)


def test_two_edits_that_disagree_are_both_left_until_one_is_chosen(run, scan, out):
    run(scan, formats="seg.nrrd")
    paint(out / NIFTI, FIRST, 8), paint(out / SLICER, SECOND, 3)
    before = contents(out, NIFTI, SLICER)
    with pytest.raises(SomeScansFailed, match=f"{NIFTI}.*and so was {SLICER}"):
        run(scan)
    assert contents(out, NIFTI, SLICER) == before
    (out / NIFTI).unlink()
    assert run(scan) == ["corrected"] and painted(out / NIFTI) == (0, 3)


def test_the_last_copy_of_a_deleted_correction_is_set_aside(run, scan, out):
    run(scan, formats="seg.nrrd")
    paint(out / SLICER, FIRST, 8)
    run(scan)
    (out / SLICER).unlink()
    assert run(scan) == ["labelled"] and painted(out / NIFTI) == (0, 0)
    assert list(map(painted, out.glob("superseded/*"))) == [(8, 0)]


def test_labels_saved_beside_the_result_are_pointed_out(run, quick_library, scan, out):
    run(scan)
    sitk.WriteImage(sitk.ReadImage(out / NIFTI), out / "phantom04.seg.nrrd")
    (note,) = atlasweave.segment(quick_library, scan, out).notes
    assert "phantom04.seg.nrrd" in note and "not used" in note


def test_a_map_saved_unchanged_keeps_its_doubts(flagged, run, quick_library, scan, out):
    run(scan, formats="seg.nrrd")
    rows, written = table(out), sitk.ReadImage(out / NIFTI)
    sitk.WriteImage(sitk.Cast(sitk.DICOMOrient(written, "PIL"), sitk.sitkInt16), out / NIFTI)
    paint(out / SLICER, FIRST, 0)
    (result,) = atlasweave.segment(quick_library, scan, out)
    assert result.status == "up to date" and table(out) == rows and rows[0]["doubts"] == DOUBT
    assert np.array_equal(result.labels.T, sitk.GetArrayFromImage(written))
    assert provenance_of(out / NIFTI) == provenance_of(out / SLICER) == "model"
    paint(out / SLICER, FIRST, 8)
    assert run(scan) == ["corrected"] and not table(out)[0]["doubts"]


def test_a_correction_is_not_measured_on_a_replaced_scan(run, scan, out):
    run(scan)
    paint(out / NIFTI, FIRST, 8)
    run(scan)
    rows, corrected, original = table(out), contents(out, NIFTI), scan.read_bytes()
    edit(scan, lambda voxels: voxels[::-1])
    with pytest.raises(SomeScansFailed, match="corrected on a scan whose voxels"):
        run(scan)
    assert contents(out, NIFTI) == corrected
    assert [row["mean_intensity"] for row in table(out)] == [row["mean_intensity"] for row in rows]
    assert all(row["doubts"].startswith("Out of date") for row in table(out))
    scan.write_bytes(original)
    assert run(scan) == ["corrected"] and table(out) == rows


def test_a_renamed_structure_keeps_its_id_in_a_correction(run, quick_library, scan, out):
    run(scan, formats="seg.nrrd")
    paint(out / SLICER, FIRST, 8)
    atlasweave.rename(quick_library, 8, "aorta")
    assert run(scan) == ["corrected"] and painted(out / NIFTI) == (8, 0)
    assert [(row["id"], row["structure"]) for row in table(out)][4:] == [("8", "aorta")]


def test_provenance_tells_the_model_from_people_and_atlases(run, phantom_dataset, scan_folder, out):
    shutil.copy(phantom_dataset / "imagesTr/phantom01.nii.gz", scan_folder / "seen.nii.gz")
    (scan_folder / "phantom05.nii.gz").rename(scan_folder / "phantom00.nii.gz")
    run(formats="seg.nrrd")
    shutil.copy(out / NIFTI, out / "mine.nii.gz")
    paint(out / SLICER, FIRST, 8)
    expected = {
        "phantom00.nii.gz": "model",
        "seen.nii.gz": "atlas",
        SLICER: "corrected",
        NIFTI: "model",
        "mine.nii.gz": None,
        "volumes.csv": None,
    }
    assert {name: provenance_of(out / name) for name in expected} == expected
    run()
    assert provenance_of(out / NIFTI) == "corrected"


def short_hash(content, length):
    return hashlib.sha256(content).hexdigest()[:length]


def write_folder_of_0_2(out, library, results, scans):
    """The layout of release 0.2.0, around some labels."""

    def write_json(name, value):
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(json.dumps(value))

    for result, scan in zip(results, scans, strict=True):
        name, image = stem_of(scan), nibabel.load(scan)
        files = f"{name}.nii.gz", f"records/{name}.json"
        record = {"name": name, "labels_file": files[0], "method": "auto", "seconds": 1.0}
        record |= {"atlases_used": ["phantom01", "phantom00"], "doubts": [DOUBT], "notes": []}
        record |= {"structures": list(map(vars, result.record.structures)), "corrected": False}
        write_json(files[1], record)
        result.to_nibabel().to_filename(out / files[0])
        arrays = image.get_fdata(dtype=np.float32).T, result.affine
        voxels = b"".join(repr((a.shape, a.dtype.str)).encode() + a.tobytes() for a in arrays)
        source = short_hash(repr((scan.resolve(),)).encode(), 12)
        facts = {"source": source, "scan": short_hash(voxels, 20), "recipe": "0" * 12}
        hashes = {file: short_hash((out / file).read_bytes(), 32) for file in files}
        key = short_hash(f"scan {name}".encode(), 20)
        write_json(f".receipts/{key}.json", {"files": hashes, "replaced": {}, "facts": facts})
    run = {"version": "0.2.0", "started": "2026-01-01T00:00:00+00:00", "seconds": 1.0, "threads": 1}
    run |= {"cluster_threads": 0, "method": "auto", "options": {}, "formats": []}
    run |= {
        "probabilities": False,
        "scans": [{"name": stem_of(scan), "status": "labelled"} for scan in scans],
    }
    atlases = [f"phantom0{n}" for n in range(4)]
    run["library"] = {"path": str(library), "fingerprint": "0", "atlases": atlases, "settings": {}}
    write_json("runs/20260101T000000.000000Z-0000.json", run)


def test_a_folder_of_0_2_keeps_its_corrections(quick_library, phantom_dataset, phantom_scans, out):
    scans = [*phantom_scans, phantom_dataset / "imagesTr/phantom01.nii.gz"]
    write_folder_of_0_2(out, quick_library, atlasweave.segment(quick_library, scans), scans)
    paint(out / NIFTI, FIRST, 8), paint(out / "phantom05.nii.gz", FIRST, 0)
    saved = contents(out, NIFTI, "phantom05.nii.gz")
    provenances = [provenance_of(out / scan.name) for scan in scans]
    assert provenances == ["corrected", "corrected", "model", "atlas"]
    for last in "labelled", "up to date":
        results = atlasweave.segment(quick_library, scans, out)
        assert [result.status for result in results] == ["corrected", "corrected", last, last]
        assert [result.record.doubts for result in results] == [(), (DOUBT,), (), ()]
        assert contents(out, NIFTI, "phantom05.nii.gz") == saved


def test_a_correction_of_0_2_outlives_a_new_way_to_read_its_scan(run, quick_library, scan, out):
    write_folder_of_0_2(out, quick_library, atlasweave.segment(quick_library, scan), [scan])
    paint(out / NIFTI, FIRST, 8)
    original = scan.read_bytes()
    edit(scan, lambda voxels: voxels[::-1])
    with pytest.raises(SomeScansFailed, match="corrected on a scan whose voxels"):
        run(scan)
    scan.write_bytes(original)
    edit(scan, lambda voxels: np.where(voxels == voxels.min(), np.nan, voxels))  # as padding is now
    assert run(scan) == ["corrected"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such names")
def test_a_correction_of_0_2_keeps_a_name_that_is_now_escaped(run, quick_library, scan, out):
    scan = scan.rename(scan.with_name("10:30.nii.gz"))
    results = atlasweave.segment(quick_library, {"10:30": scan})
    write_folder_of_0_2(out, quick_library, results, [scan])
    paint(out / scan.name, FIRST, 8)
    assert run(scan) == ["corrected"] and {row["scan"] for row in table(out)} == {"10:30"}


def test_a_correction_follows_a_scan_whose_name_changes_case(run, scan, out):
    run(scan)
    paint(out / NIFTI, FIRST, 8)
    assert run({"PHANTOM04": scan}) == ["corrected"]
    assert painted(out / "PHANTOM04.nii.gz") == (8, 0) and len(table(out)) == 5


def test_dicom_saved_unchanged_is_still_the_models(run, scan, out, tmp_path):
    image = nibabel.load(scan)
    save_series(tmp_path / "ct", np.asarray(image.dataobj).astype(np.int16), image.affine)
    run(tmp_path / "ct", formats="dicom-seg,rtstruct")
    for path in out.glob("*/ct.dcm"):
        dataset = pydicom.dcmread(path)
        dataset.SeriesDescription = "seen"
        dataset.save_as(path)
    assert run(tmp_path / "ct") == ["up to date"]


@pytest.mark.parametrize("kind", ["dicom-seg", "rtstruct"])
def test_a_tilted_series_labels_saved_unchanged_are_still_the_models(
    flagged, run, scan, out, tmp_path, kind
):
    image = nibabel.load(scan)
    voxels = np.asarray(image.dataobj).astype(np.int16)
    tilt = nibabel.affines.from_matvec(np.array([[1, 0, 0], [0, 1, 0.3], [0, 0, 1]]))
    depths = np.cumsum(np.resize([0.6, 1.4], voxels.shape[2]))
    save_series(tmp_path / "ct", voxels, image.affine @ tilt, depths=depths)
    run(tmp_path / "ct", formats=kind)
    rows, path = table(out), out / kind / "ct.dcm"
    file = pydicom.dcmread(path)
    file.SeriesDescription = "Saved again"
    file.save_as(path)
    assert run(tmp_path / "ct", formats=kind) == ["up to date"] and table(out) == rows
    assert provenance_of(path) == "model"

    paint(out / "ct.nii.gz", (16, 16, 0), 8)
    run(tmp_path / "ct")
    corrected = contents(out, "ct.nii.gz")
    file = pydicom.dcmread(path)
    file.SeriesDescription = "Saved once more"
    file.save_as(path)
    run(tmp_path / "ct")
    assert contents(out, "ct.nii.gz") == corrected

    if kind == "rtstruct":
        del file.ROIContourSequence[0].ContourSequence[0]
    else:
        half = len(file.PixelData) // 2
        file.PixelData = bytes(half) + file.PixelData[half:]
    file.save_as(path)
    run(tmp_path / "ct")
    assert contents(out, "ct.nii.gz") != corrected
