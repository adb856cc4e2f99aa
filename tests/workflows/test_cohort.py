import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from formats.samples import save_series
from workflows.result_folders import edit, table

import atlasweave
from atlasweave import InputError, SomeScansFailed
from atlasweave.methods import auto
from atlasweave.results.folder import publishing


def test_the_table_holds_what_the_files_hold(run, scan_folder, out):
    run()
    rows = table(out)
    assert len(rows) == 15
    for row in rows:
        labels = nibabel.load(out / f"{row['scan']}.nii.gz")
        inside = np.asarray(labels.dataobj) == int(row["id"])
        voxel_ml = np.prod(labels.header.get_zooms()) / 1000
        assert float(row["volume_ml"]) == pytest.approx(inside.sum() * voxel_ml, rel=1e-4)
        values = nibabel.load(scan_folder / f"{row['scan']}.nii.gz").get_fdata()[inside]
        assert float(row["mean_intensity"]) == pytest.approx(values.mean(), rel=1e-4)
        assert row["confidence"] == ("0.5" if row["id"] == "1" else "")


def test_only_label_maps_lie_at_the_top_as_images(run, out):
    run(formats="nrrd,seg.nrrd", probabilities=True)
    assert sorted(path.name for path in out.iterdir() if path.is_file()) == [
        "labels.txt",
        *(f"phantom0{n}.nii.gz" for n in (4, 5, 6)),
        "report.html",
        "volumes-wide.csv",
        "volumes.csv",
    ]
    labels = sitk.ReadImage(out / "phantom04.nii.gz")
    for name in ("nrrd/phantom04.nrrd", "seg.nrrd/phantom04.seg.nrrd"):
        other = sitk.ReadImage(out / name)
        assert np.array_equal(sitk.GetArrayFromImage(other), sitk.GetArrayFromImage(labels))
        assert np.allclose(other.GetOrigin(), labels.GetOrigin())
    probability = sitk.GetArrayFromImage(sitk.ReadImage(out / "probabilities/phantom04/1.nii.gz"))
    assert (
        sitk.GetArrayFromImage(labels)[probability > 0.5] == 1
    ).all() and probability.max() > 0.9


def test_each_run_leaves_a_record(run, quick_library, out):
    run(), run()
    first, second = (json.loads(path.read_text()) for path in sorted((out / "runs").iterdir()))
    assert first["version"] == atlasweave.__version__ and first["method"] == "auto"
    assert first["library"]["path"] == quick_library.name
    assert first["scans"][0]["atlases_used"] == ["phantom00"] and first["scans"][0]["seconds"] > 0
    assert second["scans"][0] == {"name": "phantom04", "status": "up to date"}


def test_a_second_run_redoes_only_what_changed(run, quick, quick_library, scan_folder, out):
    assert run() == ["labelled"] * 3
    assert run() == ["up to date"] * 3 and len(quick) == 3
    edit(scan_folder / "phantom04.nii.gz", lambda voxels: voxels + 1)
    (out / "phantom06.nii.gz").unlink()
    assert run() == ["labelled", "up to date", "labelled"]
    assert run(scan_folder.rename(scan_folder.with_name("moved"))) == ["up to date"] * 3


def test_another_library_or_setting_redoes_everything(run, quick_library):
    run()
    atlasweave.remove(quick_library, "phantom03")
    assert run() == ["labelled"] * 3
    assert run(seed=1) == ["labelled"] * 3
    assert run(seed=1) == ["up to date"] * 3
    assert run(seed=1, overwrite=True) == ["labelled"] * 3


def test_further_outputs_last_as_long_as_they_are_up_to_date(run, out):
    run(probabilities=True)
    assert run() == ["up to date"] * 3
    assert run(formats=["nrrd"]) == ["labelled"] * 3
    assert len(list(out.glob("probabilities/*/*"))) == 15
    run(seed=1)
    assert not [*out.glob("probabilities/*/*"), *out.glob("nrrd/*")]


def test_the_table_and_report_keep_earlier_results(run, scan_folder, out):
    run(scan_folder / "phantom04.nii.gz"), run(scan_folder / "phantom05.nii.gz")
    assert {row["scan"] for row in table(out)} == {"phantom04", "phantom05"}
    assert "phantom04" in (out / "report.html").read_text(encoding="utf-8")


def test_a_corrected_result_is_kept_and_measured(run, quick_library, scan_folder, out):
    run()
    path = out / "phantom05.nii.gz"
    edit(path, lambda labels: np.where(labels == 1, 0, labels))
    corrected = path.read_bytes()
    assert run() == ["up to date", "corrected", "up to date"]
    atlasweave.add(quick_library, scan_folder / path.name, path)
    assert run() == ["labelled", "corrected", "labelled"]
    assert path.read_bytes() == corrected
    row = next(row for row in table(out) if (row["scan"], row["id"]) == ("phantom05", "1"))
    assert (float(row["volume_ml"]), row["method"]) == (0, "corrected")
    assert run(overwrite=True)[1] == "labelled" and path.read_bytes() != corrected


def test_a_correction_restored_after_an_overwrite_is_kept(run, out):
    run()
    path = out / "phantom05.nii.gz"
    edit(path, lambda labels: np.where(labels == 1, 0, labels))
    corrected = path.read_bytes()
    run(overwrite=True)
    path.write_bytes(corrected)
    assert run()[1] == "corrected" and path.read_bytes() == corrected


def test_a_new_output_that_is_named_like_an_image_is_refused(quick_library, scan_folder, tmp_path):
    with pytest.raises(InputError, match="takes a folder"):
        atlasweave.segment(quick_library, scan_folder, tmp_path / "labels.nii.gz")
    assert not (tmp_path / "labels.nii.gz").exists()


def test_a_group_of_files_replaces_its_last_version_whatever_that_held(out):
    for names in ["field", "labels"], ["field"]:
        with publishing(out, names, overwrite=False) as draft:
            for name in names:
                (draft / name).write_text(repr(names))
    assert [path.read_text() for path in out.glob("[!.]*")] == ["['field']"]


def test_a_correction_in_slicers_format_is_kept_too(run, quick_library, scan_folder, out):
    run(formats="seg.nrrd")
    path = out / "seg.nrrd/phantom04.seg.nrrd"
    image = sitk.ReadImage(path)
    image[0, 0, 0] = 8
    sitk.WriteImage(image, path)
    result = atlasweave.segment(quick_library, scan_folder, out, seed=1)[0]
    assert (result.status, result.path, result.labels[0, 0, 0]) == ("corrected", path, 8)


def test_other_formats_follow_a_correction(run, out):
    run(formats="seg.nrrd")
    path, others = out / "seg.nrrd/phantom04.seg.nrrd", ("phantom04.nii.gz", "nrrd/phantom04.nrrd")
    for label in 8, 3:
        image = sitk.ReadImage(path)
        image[0, 0, 0] = label
        sitk.WriteImage(image, path)
        corrected = path.read_bytes()
        assert run(formats="nrrd")[0] == "corrected" and path.read_bytes() == corrected
        assert [sitk.ReadImage(out / name)[0, 0, 0] for name in others] == [label, label]
    written = (out / others[0]).stat().st_ino
    assert run(formats="nrrd")[0] == "corrected" and (out / others[0]).stat().st_ino == written


def test_a_cut_off_result_is_not_taken_for_a_correction(run, out):
    run()
    path = out / "phantom05.nii.gz"
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(SomeScansFailed, match=r"phantom05.*Delete it"):
        run()


def test_other_peoples_files_are_left_alone(run, out):
    out.mkdir()
    for name in ("phantom04.nii.gz", "volumes.csv"):
        (out / name).write_text("mine")
    with pytest.raises(SomeScansFailed, match=r"phantom04.*not written by atlasweave") as caught:
        run()
    assert len(caught.value.results) == 2 and "volumes.csv" in caught.value.results.notes[0]
    assert (out / "phantom04.nii.gz").read_text() == (out / "volumes.csv").read_text() == "mine"
    assert run(overwrite=True) == ["labelled"] * 3 and len(table(out)) == 15


def test_an_input_is_never_overwritten(quick_library, scan_folder):
    before = {path: path.read_bytes() for path in scan_folder.iterdir()}
    for scans in (scan_folder, scan_folder / "phantom04.nii.gz"):
        with pytest.raises(InputError, match="another folder"):
            atlasweave.segment(quick_library, scans, scan_folder / ".." / "scans", overwrite=True)
    assert {path: path.read_bytes() for path in scan_folder.iterdir()} == before


def test_two_scans_of_one_name_never_share_a_result(run, scan_folder, out, tmp_path):
    for folder, name in (("a", "phantom04"), ("b", "phantom05")):
        (tmp_path / folder).mkdir()
        shutil.copy(scan_folder / f"{name}.nii.gz", tmp_path / folder / "ct.nii.gz")
    run([tmp_path / "a", tmp_path / "b"])
    assert (out / "a_ct.nii.gz").exists() and (out / "b_ct.nii.gz").exists()
    run(tmp_path / "a")
    with pytest.raises(SomeScansFailed, match="another scan of this name"):
        run(tmp_path / "b")


def test_bad_scans_do_not_stop_the_rest(run, scan_folder, out, monkeypatch):
    (scan_folder / "empty.nii.gz").touch()
    edit(
        scan_folder / "phantom05.nii.gz",
        lambda voxels: np.where(voxels == voxels.max(), 3000, voxels),
    )
    label = auto.METHODS["auto"]

    def fragile(library, target, options):
        if target.scan.voxels.max() == 3000:
            raise IndexError("a fault of ours")
        return label(library, target, options)

    monkeypatch.setitem(auto.METHODS, "auto", fragile)
    with pytest.raises(SomeScansFailed) as caught:
        run([scan_folder, scan_folder / "absent.nii"])
    messages = str(caught.value).splitlines()
    assert all(
        map(str.__contains__, messages, ("empty", "a fault of ours", "absent"), strict=False)
    )
    assert len(messages) == 3
    assert sorted(path.name for path in out.glob("*.gz")) == [
        "phantom04.nii.gz",
        "phantom06.nii.gz",
    ]


def test_a_run_without_a_result_leaves_no_folder(run, scan_folder, out):
    with pytest.raises(SomeScansFailed):
        run(scan_folder / "absent.nii")
    assert not out.exists()


def test_odd_names_stay_text(run, scan_folder, out):
    name = "=1+1 é.v2 [x]"
    run((scan_folder / "phantom04.nii.gz").rename(scan_folder / f"{name}.NII.GZ"))
    assert (out / f"{name}.nii.gz").exists() and table(out)[0]["scan"] == f"'{name}"


def test_dicom_goes_back_as_dicom_and_no_patient_reaches_the_records(
    run, scan_folder, out, tmp_path
):
    image = nibabel.load(scan_folder / "phantom04.nii.gz")
    voxels = np.asarray(image.dataobj).astype(np.int16)
    save_series(tmp_path / "ct", voxels, image.affine, PatientName="Roe^Jan", PatientID="ZQ8812")
    run(tmp_path / "ct", formats=["dicom-seg", "rtstruct"])
    assert sorted(path.parent.name for path in out.glob("*/ct.dcm")) == ["dicom-seg", "rtstruct"]
    for path in out.rglob("*"):
        if path.is_file() and path.suffix != ".dcm":
            assert b"Roe^" not in path.read_bytes() and b"ZQ8812" not in path.read_bytes()
    with pytest.raises(SomeScansFailed, match="is not DICOM"):
        run(formats="rtstruct")
