import json
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

from atlasweave.evaluation.folds import split
from atlasweave.evaluation.phantom import phantom_cohort, write_dataset
from atlasweave.formats.landmarks import write_landmarks
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import LabelMap
from atlasweave.library.library import Learned
from atlasweave.methods import registry as methods
from atlasweave.methods.estimate import Estimate
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import use_threads
from atlasweave.workflows import build
from atlasweave.workflows.crossval import Variant, crossval

COHORT = phantom_cohort(6, size=24)
NAMES = [f"phantom{n:02}" for n in range(6)]


@dataclass(frozen=True)
class StandInOptions:
    level: int = 60
    atlas_landmarks: Path | None = None


@pytest.fixture
def dataset(tmp_path):
    write_dataset(tmp_path / "set", COHORT)
    return tmp_path / "set"


@pytest.fixture
def spy(monkeypatch):
    """Replaces every method by a threshold, and records what each step was shown."""
    seen = SimpleNamespace(calls=[], learned=[], configured=[], fail_after=None)

    def names(atlases):
        return {atlas.name for atlas in atlases}

    def threshold(library, target, options):
        if len(seen.calls) == seen.fail_after:
            raise KeyboardInterrupt
        assert not any(np.array_equal(a.scan().voxels, target.scan.voxels) for a in library.atlases)
        assert not library.learned.atlas_dice or {*library.learned.atlas_dice} == names(
            library.atlases
        )
        seen.calls.append(names(library.atlases))
        seen.landmarks_mm = target.landmarks_mm
        voxels = np.digitize(target.scan.voxels, [options.level, 190]).astype(np.uint16)
        labels = LabelMap(np.array([0, 1, 5], np.uint16)[voxels], target.scan.grid)
        return Estimate(SoftLabels.of(labels), ())

    def learn(library):
        seen.learned.append(names(library.atlases))
        return replace(library, learned=Learned({}, dict.fromkeys(names(library.atlases), None)))

    def configure(atlases, seed, real=build.configure):
        seen.configured.append(names(atlases))
        return real(atlases, seed=seed)

    module = SimpleNamespace(
        METHODS=dict.fromkeys(["auto", "window"], threshold),
        PRESETS={name: {"default": StandInOptions()} for name in ["auto", "window"]},
    )
    monkeypatch.setattr(methods, "_module", lambda name: module)
    monkeypatch.setattr(build, "_prepare", lambda library, place: None)
    monkeypatch.setattr(build, "with_learning", learn)
    monkeypatch.setattr(build, "configure", configure)
    with use_threads(1):
        yield seen


def test_leave_one_out_scores_under_the_users_ids(dataset, spy):
    comparison = crossval(dataset, [Variant("window")])
    assert spy.calls == spy.configured == [{*NAMES} - {name} for name in NAMES]
    assert not spy.learned
    for scan, (image, labels) in zip(comparison.methods["window"].scans, COHORT, strict=True):
        assert [score.id for score in scan.scores] == [1, 2, 3, 5, 8]
        found, true = image.voxels >= 190, labels.voxels == 8
        dice = 2 * (found & true).sum() / (found.sum() + true.sum())
        assert scan.scores[-1].dice == pytest.approx(dice)


def test_each_file_is_read_once(dataset, spy, opened):
    """A label file's header is looked at once more, to see whether it can hold overlaps."""
    crossval(dataset, [Variant("window")], only=NAMES[:1])
    assert sorted(opened) == sorted([*dataset.glob("*Tr/*"), *dataset.glob("labelsTr/*")])


def test_auto_learns_once_in_each_of_five_folds_from_the_others_alone(dataset, spy):
    comparison = crossval(dataset, [Variant("auto"), Variant("auto", options={"level": 70})])
    assert list(comparison.methods) == ["auto", "auto (level=70)"]
    assert len(comparison.folds) == 5
    assert spy.learned == spy.configured == [{*NAMES} - {*fold} for fold in comparison.folds]


def test_subjects_and_copies_stay_together(tmp_path, spy):
    scan, labels = COHORT[1]
    write_dataset(
        tmp_path / "set", [*COHORT[:4], (scan, replace(labels, voxels=labels.voxels % 8))]
    )
    rows = [
        f"set/imagesTr/{name}.nii.gz,set/labelsTr/{name}.nii.gz,{subject}"
        for name, subject in zip(NAMES, ["p", "P", "", "", "q"], strict=False)
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(["image,labels,subject", *rows]))
    comparison = crossval(tmp_path / "pairs.csv", [Variant("window")])
    assert comparison.folds == [(NAMES[0], NAMES[1], NAMES[4]), (NAMES[2],), (NAMES[3],)]
    vessel = comparison.methods["window"].summaries[-1]
    assert (vessel.scans, vessel.spurious) == (4, 0)
    assert "window drew 1 of the structures" in comparison.notes[-1]


def test_an_interrupted_run_resumes_and_changes_are_redone(dataset, spy, tmp_path):
    def run(variant):
        return crossval(dataset, [variant], output=tmp_path / "out").methods["x"]

    spy.fail_after = 4
    with pytest.raises(KeyboardInterrupt):
        run(Variant("window", name="x"))
    assert not list((tmp_path / "out").glob("crossval.*"))
    spy.fail_after = None
    resumed = run(Variant("window", name="x"))
    assert len(spy.calls) == 6
    next((tmp_path / "out/crossval-work/cases").iterdir()).write_text("{")
    assert run(Variant("window", name="x")).summaries == resumed.summaries
    assert len(spy.calls) == 7
    assert run(Variant("window", options={"level": 80}, name="x")).mean_dice != resumed.mean_dice


def test_a_subset_is_tested_against_all_atlases_and_written_out(dataset, spy, tmp_path):
    variants = [Variant("window", name="<b>"), Variant("window", options={"level": 80}, name="=a")]
    crossval(dataset, variants, only=NAMES[:2], output=tmp_path)
    assert [len(atlases) for atlases in spy.calls] == [5] * 4
    facts = json.loads((tmp_path / "crossval.json").read_text())
    assert facts["settings"]["=a"] == {
        "name": "window",
        "options": {"level": 80, "atlas_landmarks": None},
    }
    assert [test["pairs"] for test in facts["paired_tests"]] == [2] * 6
    assert (tmp_path / "crossval.csv").read_text().count("'=a,") == 2 * 5
    assert "<b>" in ElementTree.parse(tmp_path / "crossval.svg").getroot().itertext()
    assert "<b>" not in (tmp_path / "crossval.html").read_text("utf-8")


def test_the_files_do_not_say_where_the_inputs_lie(dataset, spy, tmp_path):
    folders = [tmp_path / "raters" / rater / "points" for rater in "ab"]
    for folder in folders:
        write_landmarks(folder / "phantom02.fcsv", {"corner": np.zeros(3)})
    variants = [Variant("window", options={"atlas_landmarks": folder}) for folder in folders]
    crossval(dataset, variants, only=NAMES[2:3], output=tmp_path / "out")
    settings = json.loads((tmp_path / "out/crossval.json").read_text())["settings"]
    assert [Path(method["options"]["atlas_landmarks"]) for method in settings.values()] == [
        Path("a/points"),
        Path("b/points"),
    ]
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        assert tmp_path.name.encode() not in path.read_bytes(), path


def test_a_held_out_scan_brings_its_own_landmarks(dataset, spy, tmp_path):
    grid = COHORT[2][0].grid
    write_landmarks(tmp_path / "phantom02.fcsv", {"corner": grid.origin_mm + np.array([1, 2, 3])})
    crossval(dataset, [Variant("window", options={"atlas_landmarks": tmp_path})], only=NAMES[2:3])
    assert spy.landmarks_mm["corner"] == pytest.approx([3, 2, 1])


@pytest.mark.parametrize("seed", range(5))
def test_folds_are_even_and_hold_each_person_once(seed):
    sizes = np.random.default_rng(seed).integers(1, 4, 17)
    people = [tuple(f"{n}-{k}" for k in range(size)) for n, size in enumerate(sizes)]
    folds = split(people, 5, seed=seed)
    assert all(sum({*names} <= {*fold} for fold in folds) == 1 for names in people)
    assert sum(map(len, folds)) == sizes.sum()
    assert np.ptp([len(fold) for fold in folds]) <= 1


def test_impossible_requests_are_refused(dataset, spy, tmp_path):
    write_dataset(tmp_path / "copies", COHORT[:1] * 2)
    window = [Variant("window")]
    with pytest.raises(InputError, match="two subjects"):
        crossval(tmp_path / "copies", window)
    with pytest.raises(InputError, match="2 folds or more"):
        crossval(dataset, window, folds=1)
    with pytest.raises(InputError, match="has no nobody"):
        crossval(dataset, window, only=["nobody"])
    with pytest.raises(InputError, match="Name them apart"):
        crossval(dataset, [*window, Variant("auto", name="window")])
