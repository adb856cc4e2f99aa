import csv
import json
import shutil
from dataclasses import astuple
from pathlib import Path

import nibabel
import numpy as np
import pytest
from formats.samples import save_series

import atlasweave
from atlasweave.formats.dicom.writing import write_dicom_seg, write_rtstruct
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import ReadOptions, read_scan
from atlasweave.formats.structures.label_tables import write_itksnap_labels
from atlasweave.formats.writing import write_labels
from atlasweave.image.volumes import Structure
from atlasweave.runtime.errors import InputError
from atlasweave.workflows.evaluate import evaluate

AFFINE = np.array([[1.0, 0, 0, 5], [0, 2, 0, -7], [0, 0, 5, 9], [0, 0, 0, 1]])


def bars(*spans):
    """A label map with a bar along the first axis for each (id, start, stop)."""
    voxels = np.zeros((20, 6, 5), np.uint16)
    for label, start, stop in spans:
        voxels[start:stop, 1:5, 1:4] = label
    return voxels


def save(path, voxels, affine=AFFINE):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(voxels, affine).to_filename(path)
    return path


@pytest.fixture
def folders(tmp_path):
    predicted, truth = tmp_path / "predicted", tmp_path / "set/labelsTs"
    save(predicted / "a.nii.gz", bars((1, 2, 6), (2035, 10, 12)))
    save(truth / "a.nii.gz", bars((1, 4, 8), (2035, 10, 12)))
    save(predicted / "b.nii.gz", bars((1, 4, 8), (3, 15, 16)))
    save(truth / "b.nii.gz", bars((1, 4, 8), (2035, 10, 12)))
    names = {"labels": {"1": "=1+1", "2": "nowhere", "2035": "rein gauché"}}
    (truth.parent / "dataset.json").write_text(json.dumps(names))
    return predicted, truth


def test_empty_structures_are_skipped_or_counted(folders):
    evaluation = evaluate(*folders)
    found = [(s.name, s.scans, s.missed, s.spurious, s.dice.mean) for s in evaluation.summaries]
    assert found == [
        ("=1+1", 2, 0, 0, 0.75),
        ("label_3", 1, 0, 1, 0),
        ("rein gauché", 2, 1, 0, 0.5),
    ]
    assert [s.hausdorff95_mm for s in evaluation.summaries] == [1, None, 0]
    assert evaluation.summaries[0].dice.sd == pytest.approx(np.std([0.5, 1], ddof=1))
    assert evaluation.mean_dice == pytest.approx(1.25 / 3)


def test_csv_and_json_hold_the_scores(folders, tmp_path):
    evaluation = evaluate(*folders, output=tmp_path / "out")
    rows = list(csv.DictReader((tmp_path / "out/scores.csv").read_text("utf-8").splitlines()))
    assert (rows[0]["structure"], rows[0]["dice"], rows[0]["true_ml"]) == ("'=1+1", "0.5", "0.48")
    assert (rows[-1]["scan"], rows[-1]["dice"], rows[-1]["hausdorff95_mm"]) == ("b", "0.0", "")
    facts = json.loads((tmp_path / "out/scores.json").read_text())
    assert facts["mean_dice"] == evaluation.mean_dice
    assert facts["scans"][1]["scores"][-1]["mean_surface_mm"] is None


def test_a_rerun_replaces_its_own_files_but_not_a_changed_one(folders, tmp_path):
    for _ in range(2):
        evaluate(*folders, output=tmp_path / "out")
    (tmp_path / "out/scores.csv").write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        evaluate(*folders, output=tmp_path / "out")
    assert (tmp_path / "out/scores.csv").read_text() == "mine"


def test_names_pair_across_conventions_and_the_rest_is_reported(tmp_path):
    for name in "a_0000.nii.gz", "B.nii", "extra.nii":
        save(tmp_path / "predicted" / name, bars((1, 2, 6)))
    for name in "a.nii", "b_seg.nii.gz", "unmet.nii":
        save(tmp_path / "truth" / name, bars((1, 2, 6)))
    evaluation = evaluate(tmp_path / "predicted", tmp_path / "truth")
    assert {scan.name for scan in evaluation.scans} == {"a_0000", "B"}
    assert "truth: extra" in evaluation.notes[0]
    assert "prediction: unmet" in evaluation.notes[1]
    alone = evaluate(tmp_path / "predicted/B.nii", tmp_path / "truth")
    assert (len(alone.scans), alone.notes) == (1, ())


def test_axis_order_and_a_cropped_truth_change_nothing():
    predicted, truth = bars((1, 2, 6), (1, 17, 19)), bars((1, 4, 8))
    expected = evaluate((predicted, AFFINE), (truth, AFFINE)).scans
    cropped = nibabel.Nifti1Image(truth, AFFINE).slicer[3:9]
    turned = nibabel.Nifti1Image(predicted, AFFINE).as_reoriented([[2, -1], [0, 1], [1, -1]])
    assert evaluate(turned, (truth, AFFINE)).scans == expected
    assert evaluate((predicted, AFFINE), cropped).scans == expected


def test_a_folder_of_masks_needs_names_to_meet_ids(tmp_path):
    predicted = save(tmp_path / "p/a.nii", bars((7, 2, 6), (3, 10, 12)))
    save(tmp_path / "t/a/liver.nii", bars((1, 2, 6)))
    save(tmp_path / "t/a/spleen.nii", bars((1, 10, 12)))
    with pytest.raises(InputError, match="--names"):
        evaluate(predicted.parent, tmp_path / "t")
    names = tmp_path / "names.json"
    names.write_text('{"labels": {"Liver": 7, "Spleen": 3}}')
    assert evaluate(predicted.parent, tmp_path / "t", names=names).mean_dice == 1
    assert evaluate(predicted, tmp_path / "t/a", names=names).mean_dice == 1


def test_decorated_names_match_but_stay_apart_where_a_case_has_both(tmp_path):
    predicted = save(tmp_path / "p/a.nii", bars((7, 2, 6)))
    save(tmp_path / "t/a/Kidney_L_mask.nii", bars((1, 2, 6)))
    names = tmp_path / "names.json"
    names.write_text('{"labels": {"left kidney": 7}}')
    assert evaluate(predicted.parent, tmp_path / "t", names=names).mean_dice == 1

    save(tmp_path / "masks/a/LeftKidney.nii", bars((1, 2, 6)))
    assert evaluate(tmp_path / "masks", tmp_path / "t").mean_dice == 1
    save(tmp_path / "t/a/Kidney_L.nii", bars((1, 10, 12)))
    assert len(evaluate(tmp_path / "t", tmp_path / "t").summaries) == 2


def test_lost_geometry_is_refused_unless_the_grids_are_declared_the_same():
    sides = (bars((1, 2, 6)), np.eye(4)), (bars((1, 2, 6)), AFFINE)
    with pytest.raises(InputError, match="--same-grid"):
        evaluate(*sides)
    [summary] = evaluate(*sides, options=ReadOptions(same_grid=True)).summaries
    assert (summary.dice.mean, summary.predicted_ml) == (1, pytest.approx(0.48))


def test_refusals_name_the_cause_and_write_nothing(folders, tmp_path):
    predicted, truth = folders
    empty = save(tmp_path / "other/empty.nii", bars())
    (predicted / "b.nii.gz").write_bytes(b"cut")
    for sides, cause in [
        ((tmp_path / "absent", truth), "absent: no such"),
        ((empty.parent, truth), "names match"),
        ((empty, empty), "nothing to score"),
        ((predicted, truth), r"b\.nii\.gz"),
    ]:
        with pytest.raises(InputError, match=cause):
            evaluate(*sides, output=tmp_path / "out")
    assert not list((tmp_path / "out").glob("scores*"))


@pytest.mark.parametrize("with_images", [False, True])
@pytest.mark.parametrize("ending", [".dcm", ".seg.nrrd"])
def test_a_truth_that_names_its_structures_is_matched_by_name(tmp_path, ending, with_images):
    voxels = bars((1, 2, 6), (2, 10, 12))
    save_series(tmp_path / "ct/a", voxels.astype(np.int16) * 100, AFFINE)
    like = read_scan(tmp_path / "ct/a")
    truth = read_labels((voxels, AFFINE), on=like).labels
    write = write_rtstruct if ending == ".dcm" else write_labels
    write(tmp_path / f"t/a{ending}", truth, like, [Structure(1, "liver"), Structure(2, "spleen")])
    save(tmp_path / "p/a.nii", bars((9, 2, 6), (4, 10, 12)))
    write_itksnap_labels(tmp_path / "p/labels.txt", [Structure(9, "Liver"), Structure(4, "Spleen")])
    images = tmp_path / "ct" if with_images else None
    evaluation = evaluate(tmp_path / "p", tmp_path / "t", images=images)
    assert [(s.id, s.dice.mean) for s in evaluation.summaries] == [(4, 1), (9, 1)]


def test_voxels_that_the_truth_ignores_count_on_neither_side(tmp_path):
    (tmp_path / "dataset.json").write_text('{"labels": {"liver": 1, "ignore": 2}}')
    truth = save(tmp_path / "truth.nii", bars((1, 2, 6), (2, 6, 12)))
    (summary,) = evaluate(save(tmp_path / "guess.nii", bars((1, 2, 10))), truth).summaries
    assert (summary.name, summary.dice.mean) == ("liver", 1)


def test_a_file_without_a_namesake_in_a_folder_of_label_maps_is_refused(folders, tmp_path):
    with pytest.raises(InputError, match=r"labelsTs: has no label map named c,.*two files"):
        evaluate(save(tmp_path / "c.nii", bars((1, 2, 6))), folders[1])


def test_two_crops_keep_what_lies_outside_each_other():
    predicted = nibabel.Nifti1Image(bars((1, 2, 8)), AFFINE).slicer[1:9]
    truth = nibabel.Nifti1Image(bars((1, 6, 16)), AFFINE).slicer[5:17]
    assert evaluate(predicted, truth).mean_dice == evaluate(truth, predicted).mean_dice == 0.25


def test_the_files_do_not_say_where_the_inputs_lie(folders, tmp_path):
    save(folders[0] / "a.nii", bars((1, 2, 6)))
    for name in "ac":
        save(tmp_path / f"scans/{name}.nii", bars((50, 2, 6)))
    evaluate(*folders, images=tmp_path / "scans", output=tmp_path / "out")
    assert (
        "scans has no scan for b."
        in json.loads((tmp_path / "out/scores.json").read_text())["notes"]
    )
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        assert tmp_path.name.encode() not in path.read_bytes(), path


def test_corrected_results_and_atlases_are_named_and_not_scored(
    quick_library, phantom_dataset, phantom_scans, tmp_path
):
    results, truth = tmp_path / "results", tmp_path / "truth"
    for folder in "labelsTr", "labelsTs":
        shutil.copytree(phantom_dataset / folder, truth, dirs_exist_ok=True)
    scans = [*phantom_scans[:2], phantom_dataset / "imagesTr/phantom00.nii.gz"]
    atlasweave.segment(quick_library, scans, results)
    fair = evaluate(results / "phantom05.nii.gz", truth).mean_dice
    shutil.copy(truth / "phantom04.nii.gz", results)

    for _ in "before segment has seen the correction", "after":
        evaluation = evaluate(results, truth, output=tmp_path / "out")
        assert evaluation.mean_dice == fair < 1
        assert evaluation.left_out == ("phantom00", "phantom04")
        atlasweave.segment(quick_library, scans, results)
    page = (tmp_path / "out/scores.html").read_text("utf-8")
    assert "corrected their labels: phantom04." in page and "labelled them: phantom00." in page
    assert "phantom04" not in (tmp_path / "out/scores.csv").read_text("utf-8")

    with pytest.raises(InputError, match=r"Nothing is left to score.*corrected.*phantom04"):
        evaluate(results / "phantom04.nii.gz", truth)
    assert evaluate(shutil.copy(results / "phantom04.nii.gz", tmp_path), truth).mean_dice == 1


_WRITERS = {"rtstruct": write_rtstruct, "seg": write_dicom_seg, "nifti": write_labels}


def save_dicom_cohort(folder, predicted_kind, true_kind, names=("{}", "{}")):
    """Two CT series. Each side has slices that the other lacks; Dice is 0.4 in a, and 0.8 in b."""
    for number, (case, predicted_slices) in enumerate({"a": (0, 2), "b": (1, 3)}.items(), 1):
        save_series(folder / "ct" / case, bars((100, 2, 6)).astype(np.int16), AFFINE, number=number)
        like = read_scan(folder / "ct" / case)
        sides = ("predicted", predicted_kind, predicted_slices), ("truth", true_kind, (1, 4))
        for (side, kind, slices), name in zip(sides, names, strict=True):
            voxels = np.zeros_like(bars())
            voxels[2:6, 1:5, slice(*slices)] = 1
            path = folder / side / (name.format(case) + (".nii" if kind == "nifti" else ".dcm"))
            labels = read_labels((voxels, AFFINE), on=like).labels
            _WRITERS[kind](path, labels, like, [Structure(1, "liver")])
    return folder / "predicted", folder / "truth"


@pytest.mark.parametrize(
    ("predicted_kind", "true_kind"),
    [
        ("rtstruct", "rtstruct"),
        ("seg", "seg"),
        ("seg", "rtstruct"),
        ("rtstruct", "seg"),
        ("rtstruct", "nifti"),
        ("seg", "nifti"),
        ("nifti", "seg"),
    ],
)
def test_folders_of_dicom_labels_are_paired(predicted_kind, true_kind, tmp_path):
    sides = save_dicom_cohort(tmp_path, predicted_kind, true_kind)
    with_scans = evaluate(*sides, images=tmp_path / "ct")
    assert [(scan.name, scan.mean_dice) for scan in with_scans.scans] == [("a", 0.4), ("b", 0.8)]
    if predicted_kind == true_kind == "rtstruct":
        with pytest.raises(InputError, match=r"is an RTSTRUCT, as is its truth.*--images"):
            evaluate(*sides)
    else:
        for scan, expected in zip(evaluate(*sides).scans, with_scans.scans, strict=True):
            assert astuple(scan.scores[0]) == pytest.approx(astuple(expected.scores[0]))


@pytest.mark.parametrize("names", [("{}", "RS.7.{}7"), ("RS.1.{}", "RS.2.{}"), ("{}/RS", "{}/RS")])
def test_exports_under_other_names_meet_by_their_folder_or_series(names, tmp_path):
    sides = save_dicom_cohort(tmp_path, "rtstruct", "rtstruct", names)
    evaluation = evaluate(*sides, images=tmp_path / "ct")
    assert [scan.mean_dice for scan in evaluation.scans] == [0.4, 0.8] and not evaluation.notes
