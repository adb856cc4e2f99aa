"""`refine` as a user runs it: edit a result in place, and call it."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from workflows.result_folders import contents, edit, table

import atlasweave
from atlasweave import cli
from atlasweave.results.provenance import provenance_of
from atlasweave.workflows import refine as workflow


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


@pytest.fixture
def result(run, out):
    run(formats="seg.nrrd")
    return out / "phantom04.nii.gz"


@pytest.fixture
def truth(phantom_dataset):
    return voxels(phantom_dataset / "labelsTs/phantom04.nii.gz")


@pytest.fixture
def correct(result, truth):
    """Put the truth on one slice, given as an offset from the middle one."""

    def correct(offset=0):
        plane = np.arange(truth.shape[2]) == truth.shape[2] // 2 + offset
        edit(result, lambda labels: np.where(plane, truth, labels).astype(np.uint8))
        return voxels(result)

    return correct


@pytest.fixture
def refine(quick_library, scan_folder, out):
    return lambda: [each.status for each in atlasweave.refine(quick_library, scan_folder, out)]


def test_a_corrected_slice_is_kept_and_mends_its_neighbours(result, truth, correct, refine, out):
    model, others = voxels(result), contents(out, "phantom0[56]*")
    edited = correct()
    saved = result.read_bytes()
    assert refine() == ["refined", "up to date", "up to date"]
    refined = voxels(result)
    assert np.array_equal(refined[edited != model], edited[edited != model])
    beside = np.s_[..., truth.shape[2] // 2 + np.array([-1, 1])]
    assert (refined != truth)[beside].sum() < 0.75 * (edited != truth)[beside].sum()
    assert (out / "before-refine/phantom04-1.nii.gz").read_bytes() == saved
    assert contents(out, "phantom0[56]*") == others
    nrrd = sitk.GetArrayFromImage(sitk.ReadImage(out / "seg.nrrd/phantom04.seg.nrrd"))
    assert np.array_equal(nrrd.T, refined)
    assert table(out)[0]["method"] == provenance_of(result) == "corrected"


def test_neither_refine_nor_segment_changes_a_refined_result(result, correct, refine, run):
    correct()
    assert run()[0] == "corrected"  # the edit is still found after that
    assert refine()[0] == "refined"
    refined = result.read_bytes()
    assert refine()[0] == run()[0] == "corrected"
    assert result.read_bytes() == refined


def test_a_second_round_keeps_the_edits_of_both(result, truth, correct, refine, out):
    model = voxels(result)
    first = correct() != model
    refine()
    between = voxels(result)
    edit(result, lambda labels: np.where(np.roll(first, 1, axis=2), model, labels))
    second = voxels(result)
    assert refine()[0] == "refined"
    kept = first | (second != between)
    assert np.array_equal(voxels(result)[kept], second[kept])
    assert np.array_equal(voxels(out / "before-refine/phantom04-2.nii.gz"), second)


def test_going_on_from_ones_own_file_is_like_making_both_edits_at_once(
    result, correct, refine, run, out
):
    correct()
    refine()
    shutil.copy(out / "before-refine/phantom04-1.nii.gz", result)
    correct(4)
    refine()
    stepwise = voxels(result)
    shutil.rmtree(out)
    run()
    correct()
    correct(4)
    refine()
    assert np.array_equal(voxels(result), stepwise)


def test_an_edit_in_slicers_format(result, truth, refine, out):
    path, middle = out / "seg.nrrd/phantom04.seg.nrrd", truth.shape[2] // 2
    image = sitk.ReadImage(path)
    for x, y in np.argwhere(voxels(result)[:, :, middle] != truth[:, :, middle]).tolist():
        image[x, y, middle] = int(truth[x, y, middle])
    sitk.WriteImage(image, path)
    saved = path.read_bytes()
    assert refine()[0] == "refined"
    assert np.array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)).T, voxels(result))
    assert (out / "before-refine/phantom04-1.seg.nrrd").read_bytes() == saved
    assert refine()[0] == "corrected"


def test_an_edit_saved_meanwhile_is_not_lost(result, correct, refine, monkeypatch):
    spread, later = workflow.spread_corrections, []
    monkeypatch.setattr(
        workflow, "spread_corrections", lambda *given: later.append(correct(3)) or spread(*given)
    )
    correct()
    with pytest.raises(atlasweave.SomeScansFailed, match="changed while it was being refined"):
        refine()
    assert np.array_equal(voxels(result), later[0])


def test_without_the_models_labels_nothing_is_touched(result, correct, refine, out):
    edited = correct()
    shutil.rmtree(out / ".receipts/unedited")
    with pytest.raises(atlasweave.SomeScansFailed, match="no copy of the labels before the edit"):
        refine()
    assert np.array_equal(voxels(result), edited)


def test_the_command_says_what_there_is_to_do(quick_library, scan_folder, scan, out, run, capsys):
    words = ["refine", str(quick_library), str(scan_folder), "-o", str(out)]
    assert cli.run(words) == 1
    assert "Run `segment`" in capsys.readouterr().err
    assert not out.exists()
    run(scan)
    assert cli.run(words) == 0
    warnings = capsys.readouterr().err
    assert "no result for phantom05" in warnings
    assert "no new edit" in warnings
