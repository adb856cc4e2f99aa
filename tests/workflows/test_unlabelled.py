"""`build --unlabelled`."""

from dataclasses import replace

import pytest

import atlasweave
from atlasweave import cli
from atlasweave.library.store import open_library
from atlasweave.methods import auto
from atlasweave.workflows import self_training

MARKED = tuple(f"phantom0{n} (model-labelled)" for n in (4, 5, 6))


@pytest.fixture
def library(quick, phantom_dataset, scan_folder, tmp_path):
    return atlasweave.build(phantom_dataset, tmp_path / "library", unlabelled=scan_folder)


def test_they_are_marked_and_never_scored(library, quick):
    assert library.atlases[4:] == MARKED
    assert [call[1] for call in quick if call[0] == "learn"] == [4, 7]
    assert "3 of the atlases are model-labelled" in library.notes[-1]
    assert (
        "model-labelled" not in (library.path / "library.json").read_text().split("atlas_dice")[1]
    )


def test_one_does_not_vote_on_its_own_scan(quick, phantom_dataset, scan, tmp_path):
    library = atlasweave.build(phantom_dataset, tmp_path / "library", unlabelled={"a": scan})
    assert library.atlases[0] == "a (model-labelled)"  # the stand-in copies the first atlas
    record = atlasweave.segment(library, scan)[0].record
    assert (record.atlases_used, record.same_as_atlas) == (("phantom00",), None)


def test_they_give_way_to_a_persons_labels(library, phantom_dataset, scan):
    added = atlasweave.add(library, scan, phantom_dataset / "labelsTs" / scan.name, name="z")
    assert added.atlases[4:] == (*MARKED[1:], "z")


def test_a_plain_build_drops_them(library, phantom_dataset):
    rebuilt = atlasweave.build(phantom_dataset, library)
    assert len(rebuilt.atlases) == len(list((library.path / "atlases").iterdir())) == 4
    assert "were dropped" in rebuilt.notes[0]


def test_the_last_of_a_persons_atlases_stays(library):
    for name in library.atlases[:3]:
        atlasweave.remove(library, name)
    with pytest.raises(atlasweave.InputError, match="only atlas that a person labelled"):
        atlasweave.remove(library, "phantom03")


def test_bad_scans_and_atlases_are_left_out(quick, phantom_dataset, scan_folder, tmp_path, capsys):
    (scan_folder / "phantom05.nii.gz").write_bytes(b"cut off")
    words = ["build", phantom_dataset, "-o", tmp_path / "library", "--unlabelled"]
    assert cli.run(list(map(str, [*words, tmp_path / "typo"]))) == 1
    assert not quick
    words += [scan_folder, "--unlabelled", phantom_dataset / "imagesTr"]
    assert cli.run(list(map(str, words))) == 0
    assert "It was left out" in capsys.readouterr().err
    assert atlasweave.info(tmp_path / "library").atlases[4:] == MARKED[::2]


def test_a_large_cohort_is_sampled(quick, phantom_dataset, scan_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(self_training, "MOST_SCANS", 2)
    atlasweave.build(phantom_dataset, tmp_path / "library", unlabelled=scan_folder)
    assert sum(call[0] == "label" for call in quick) == 2 * 2  # in two rounds


@pytest.mark.parametrize(("doubted", "kept"), [({2}, {1, 3, 5, 8}), ({1, 2}, None), ((), None)])
def test_a_doubted_structure_alone_is_left_out(
    quick, phantom_dataset, scan, tmp_path, monkeypatch, doubted, kept
):
    label = auto.METHODS["auto"]

    def doubting(*arguments):
        return replace(label(*arguments), doubts=("Odd.",), doubted=frozenset(doubted))

    monkeypatch.setitem(auto.METHODS, "auto", doubting)
    library = atlasweave.build(phantom_dataset, tmp_path / "library", unlabelled=scan)
    made = [set(atlas.ids) - {0} for atlas in open_library(library.path).atlases[4:]]
    assert made == ([kept] if kept else [])
