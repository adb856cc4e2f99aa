"""Every release must open the stored libraries, whole, and label a phantom well from them.

Release 0.1.0 built `format1` from the first three of `phantom_cohort(4, size=24)`, and its derived
arrays were then deleted. The tests label the fourth. Release 0.2.0 made `format1-unet` likewise,
from every third slice, with a U-Net and no corrector. Release 0.4.0 made `format2` from the
same three phantoms, with a second channel, an overlap and a subject. Never build them again.
"""

import errno
import json
import os
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from statistics import mean

import numpy as np
import pytest

import atlasweave
from atlasweave import InputError
from atlasweave.evaluation.phantom import phantom_cohort
from atlasweave.library import store
from atlasweave.library.manifest import read_manifest
from atlasweave.workflows import build, migration

NAMES = ("phantom00", "phantom01", "phantom02")

forks = pytest.mark.skipif(sys.platform != "linux", reason="forks a process that has had threads")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def stored_library(name, folder):
    return shutil.copytree(Path(__file__).parent / name / "library", folder)


def phantoms(slice_step=1):
    """Each one's scan and truth."""
    return [
        [(v.voxels[..., ::slice_step], v.grid.affine * [1, 1, slice_step, 1]) for v in phantom]
        for phantom in phantom_cohort(4, size=24)
    ]


def contents(folder, pattern="*"):
    files = [path for path in folder.rglob(pattern) if path.is_file()]
    return {path.relative_to(folder): path.read_bytes() for path in files}


def learning(calls):
    return [call for call in calls if call[0] == "learn"]


@pytest.fixture
def old(tmp_path):
    return stored_library("format1", tmp_path / "old")


@pytest.fixture
def read_only(old, tmp_path, monkeypatch):
    """The old library, on which writers fail as on a read-only disk. Permissions bind no root."""

    def writing(folder, **options):
        if folder == old:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return store.writing(folder, **options)

    monkeypatch.setattr(migration, "writing", writing)
    monkeypatch.setattr(migration, "user_cache_dir", lambda *_, **__: tmp_path / "cache")
    return old


@pytest.mark.parametrize(("name", "slice_step"), [("format1", 1), ("format1-unet", 3)])
def test_a_stored_library_labels_a_scan_without_its_old_networks(tmp_path, name, slice_step):
    library, titles = stored_library(name, tmp_path / "library"), set()
    atlases, (old_networks,) = contents(library / "atlases"), (library / "learned").iterdir()
    scan, truth = phantoms(slice_step)[3]
    (result,) = atlasweave.segment(library, scan, progress=lambda title, *_: titles.add(title))
    scores = atlasweave.evaluate((result.labels, result.affine), truth)
    dice = [summary.dice.mean for summary in scores.summaries[:3]]
    assert mean(dice) > 0.8 and min(dice) > 0.7  # the smallest has 17 voxels
    confidence = [structure.confidence for structure in result.record.structures[:3]]
    assert mean(confidence) == pytest.approx(mean(dice), abs=0.15)
    assert {"Updating the library to this release", "Preparing atlases"} <= titles
    assert not old_networks.exists()
    assert atlases.items() <= contents(library / "atlases").items()


def test_a_stored_library_of_format_2_keeps_its_channels_overlaps_and_subjects(tmp_path):
    library = stored_library("format2", tmp_path / "library")
    atlases = contents(library / "atlases")
    (voxels, affine), (truth, _) = phantoms()[3]
    (result,) = atlasweave.segment(library, (np.stack([voxels, -voxels], axis=3), affine))
    assert atlases.items() <= contents(library / "atlases").items()
    stored = store.open_library(library).atlases
    assert [(atlas.name, atlas.subject, atlas.channel_count) for atlas in stored] == [
        (name, f"subject{n}", 2) for n, name in enumerate(NAMES)
    ]
    for name, wanted in ("organ", truth == 1), ("all", truth > 0):
        found = result.mask(name)
        assert 2 * np.sum(found & wanted) / (found.sum() + wanted.sum()) > 0.85


def test_a_log_says_that_the_library_is_updated_however_quickly(quick, old, capsys):
    for expected in True, False:
        atlasweave.info(old, progress=True)
        assert ("Updating the library" in capsys.readouterr().err) == expected


def test_names_colours_and_the_seed_survive_and_it_learns_once(quick, old):
    manifest = json.loads((old / "library.json").read_text())
    manifest["structures"][1] |= {"name": "Niere, links", "colour": [1, 2, 3]}
    manifest["settings"] |= {"seed": 7, "fine_mm": 0}
    (old / "library.json").write_text(json.dumps(manifest), encoding="utf-8-sig")
    shutil.rmtree(old / "learned")
    for _ in range(2):
        info = atlasweave.info(old)
        assert info.atlases == NAMES and info.settings.seed == 7 and info.settings.fine_mm > 0
        assert [structure.id for structure in info.structures] == [1, 2, 3, 5, 8]
    structure = store.open_library(old).structures[1]
    assert (structure.name, structure.colour) == ("Niere, links", (1, 2, 3))
    assert learning(quick) == [("learn", 3)]


@pytest.mark.parametrize(
    ("verb", "names"),
    [
        (lambda old: atlasweave.add(old, *phantoms()[3], name="x"), (*NAMES, "x")),
        (lambda old: atlasweave.remove(old, NAMES[0]), NAMES[1:]),
        (lambda old: atlasweave.rename(old, 1, "liver"), NAMES),
        (lambda old: atlasweave.build(dict(zip(NAMES, phantoms(), strict=False)), old), NAMES),
    ],
)
def test_each_change_updates_it_and_learns_once(quick, old, verb, names):
    assert verb(old).atlases == atlasweave.info(old).atlases == names
    assert learning(quick) == [("learn", len(names))]


def test_a_damaged_atlas_is_named_and_can_be_removed(quick, old):
    (read_manifest(old).stored_atlases(old)[1].folder / "original.npz").write_bytes(b"")
    with pytest.raises(InputError, match="atlas 'phantom01'"):
        atlasweave.info(old)
    assert atlasweave.remove(old, "phantom01").atlases == NAMES[::2]


def test_build_does_not_revert_an_atlas_that_may_have_been_added(quick, old):
    pairs = dict(zip(NAMES, phantoms(), strict=False))
    labels, affine = pairs[NAMES[0]][1]
    pairs[NAMES[0]][1] = labels % 8, affine
    with pytest.raises(InputError, match=r"\(phantom00\).*--overwrite"):
        atlasweave.build(pairs, old)


def test_nameless_atlases_outlive_a_typo_in_an_old_manifest(quick, old):
    (old / "library.json").write_text(typo := (old / "library.json").read_text() + "}")
    info = atlasweave.build(dict(zip(NAMES[:2], phantoms(), strict=False)), old)
    assert info.atlases == (*NAMES[:2], "recovered-0df85324")
    assert (old / "library.damaged.json").read_text() == typo


@pytest.mark.parametrize("step", [-1, 1])
def test_a_model_of_another_edition_is_learned_again(quick, quick_library, monkeypatch, step):
    monkeypatch.setattr(build, "EDITION", build.EDITION + step)
    for _ in range(2):
        assert len(atlasweave.info(quick_library).atlases) == 4
    assert learning(quick) == [("learn", 4)]


def test_a_read_only_library_learns_once_into_the_users_cache(quick, read_only, tmp_path):
    before = contents(read_only)
    for _ in range(2):
        assert atlasweave.segment(read_only, phantoms()[3][0])[0].labels.any()
    assert learning(quick) == [("learn", 3)]
    next((tmp_path / "cache").rglob("original.npz")).unlink()
    info = atlasweave.info(read_only)
    assert (info.path, info.atlases) == (read_only, NAMES)
    assert contents(read_only) == before


def test_a_read_only_library_works_without_a_cache(quick, read_only, tmp_path):
    (tmp_path / "cache").touch()
    assert atlasweave.segment(read_only, phantoms()[3][0])[0].labels.any()
    assert read_manifest(read_only).format_version == 1


def test_of_two_that_open_it_at_once_one_learns(quick, old):
    with ThreadPoolExecutor(2) as pool:
        assert [info.atlases for info in pool.map(atlasweave.info, [old, old])] == [NAMES] * 2
    assert learning(quick) == [("learn", 3)]


@forks
def test_a_kill_between_any_two_steps_loses_nothing(quick, old, tmp_path):
    def is_killed(library, moment):
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
        steps = count()

        def watch(event, details):
            is_step = event == "os.rename" and "derived" not in str(details[0])
            is_step |= event == "shutil.rmtree" and Path(details[0]).parent.name == "learned"
            if is_step and next(steps) == moment:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(watch)
            atlasweave.info(library, threads=1)
        finally:
            os._exit(0)

    atlasweave.info(old)
    whole, versions = store.open_library(old).fingerprint, set()
    for moment in count():
        library = stored_library("format1", tmp_path / str(moment))
        if not is_killed(library, moment):
            break
        versions.add(read_manifest(library).format_version)
        atlasweave.info(library)
        assert store.open_library(library).fingerprint == whole
    assert versions == {1, 2}
