"""Label maps whose names say that they are numbered unlike the library, or unlike the truth."""

import json
import re
import shutil

import numpy as np
import pytest
from formats.samples import AFFINE, save
from workflows.test_structure_sets import (
    HEART,
    LUNG,
    LV,
    ORGANS,
    assert_masks,
    save_masks,
    save_patient,
    voxels,
    zipped,
)

import atlasweave
from atlasweave import InputError
from atlasweave.library.store import open_library

RENAMED = {"Heart": HEART, "Left Ventricle": LV, "Lung_L": LUNG}


@pytest.fixture
def library(quick, tmp_path):
    save(tmp_path / "set/images/b.nii.gz", voxels(0))
    save_masks(tmp_path / "set/labels/b", ORGANS)
    (tmp_path / "set/dataset.json").write_text('{"aliases": {"LV": ["Left Ventricle"]}}')
    return atlasweave.build(tmp_path / "set", tmp_path / "library")


@pytest.fixture
def other(tmp_path):
    """Its lung has the id of the library's heart, and its `ignore` that of the library's lung."""
    labels = (LUNG + 7 * LV).astype(np.uint8)
    labels[0] = 3
    save(tmp_path / "other/images/a.nii.gz", voxels(1))
    save(tmp_path / "other/labels/a.nii.gz", labels)
    description = {"labels": {"left lung": 1, "Left Ventricle": 7, "ignore": 3}}
    (tmp_path / "other/dataset.json").write_text(json.dumps(description))
    return tmp_path / "other"


def dice(scores):
    return {summary.name: summary.dice.mean for summary in scores.summaries}


def test_evaluate_goes_by_names_where_ids_differ(library, other, tmp_path):
    (result,) = atlasweave.segment(library, other / "images", tmp_path / "out")
    for predicted in tmp_path / "out", result:
        scores = atlasweave.evaluate(predicted, other / "labels", tmp_path / "scores")
        assert dice(scores) == {"left lung": 1, "Left Ventricle": 1, "Heart": 0}
        assert "matched by name" in " ".join(scores.notes)


def test_add_goes_by_names_where_ids_differ(library, other):
    added = atlasweave.add(library, other / "images", other / "labels")
    assert [structure.name for structure in added.structures] == list(ORGANS)
    opened = open_library(library.path)
    annotation, turn_back = opened.atlases[0].annotation(), opened.atlases[0].orientation.turn_back
    labels = turn_back(annotation.labels.voxels)
    assert_masks(
        {s.name: s.mask_in(labels) for s in opened.structures[1:]}, {"LV": LV, "Lung_L": LUNG}
    )
    assert not turn_back(annotation.annotated)[0].any()


def test_names_that_cannot_be_used_are_reported(library, other, tmp_path):
    atlasweave.segment(library, other / "images", tmp_path / "out")
    for text, warning in (
        ('{"labels": {"Herz": 1}}', "their names differ: .*Herz"),
        ('{"labels": {"Heart": 1,}}', "dataset.json: not valid JSON"),
    ):
        (other / "dataset.json").write_text(text)
        scores = atlasweave.evaluate(tmp_path / "out", other / "labels")
        added = atlasweave.add(library, other / "images", other / "labels", overwrite=True)
        for notes in scores.notes, added.notes:
            assert re.search(warning, " ".join(notes))


def test_every_output_is_scored_whole_and_knows_the_aliases(library, tmp_path):
    scan, out = save(tmp_path / "a.nii.gz", voxels(1)), tmp_path / "out"
    truth = save_masks(tmp_path / "truth/a", RENAMED)
    atlasweave.segment(library, scan, out, formats=["masks", "seg.nrrd"])
    for predicted in out / "masks", out / "seg.nrrd":
        assert dice(atlasweave.evaluate(predicted, truth.parent)) == dict.fromkeys(ORGANS, 1)
    (result,) = atlasweave.segment(library, (voxels(1), AFFINE))
    scores = atlasweave.evaluate(result, tmp_path / "set/labels/b")
    assert dice(scores) == dict.fromkeys(ORGANS, 1)


def test_add_takes_an_export(library, tmp_path):
    zipped(save_patient(tmp_path / "export/p1", 1, RENAMED))
    alone = zipped(save_patient(tmp_path / "p2", 2, RENAMED))
    for export in tmp_path / "export", alone:
        added = atlasweave.add(library, export, export)
    assert added.atlases == ("b", "p1", "p2")
    assert {s.name: s.missing_from for s in added.structures} == dict.fromkeys(ORGANS, ())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"Structures": ["Heart"]}', 'Call it "structures"'),
        ('{"alias": {"LV": ["Left Ventricle"]}}', 'Call it "aliases"'),
        ('{"aliases": {"LV": ["a"], "LV": ["b"]}}', 'has the key "LV" twice'),
    ],
)
def test_no_entry_of_dataset_json_is_lost_in_silence(text, message, other):
    (other / "dataset.json").write_text(text)
    with pytest.raises(InputError, match=message):
        atlasweave.build(other, other.parent / "library")


def test_an_export_names_what_it_cannot_pair(tmp_path):
    save_patient(tmp_path / "p1", 1, ORGANS)
    (save_patient(tmp_path / "p2", 2, ORGANS) / "RS.dcm").unlink()
    (problem,) = atlasweave.check(tmp_path)
    assert problem.severity == "warning" and "skipped p2" in problem.problem
    (tmp_path / "p1/RS.dcm").rename(tmp_path / "RS.dcm")
    shutil.copytree(tmp_path / "p1", tmp_path / "copy")
    assert "may belong to a series in" in atlasweave.check(tmp_path)[0].problem
