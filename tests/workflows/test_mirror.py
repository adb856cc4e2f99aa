"""`build --mirror`."""

import json

import nibabel
import numpy as np
import pytest

import atlasweave
from atlasweave import cli
from atlasweave.formats.structures.names import on_other_side
from atlasweave.formats.structures.overlaps import combinations_of
from atlasweave.formats.structures.sides import exchanged_values, with_both_sides
from atlasweave.image.volumes import Structure
from atlasweave.library.store import open_library


@pytest.fixture
def library(quick, phantom_dataset, tmp_path):
    words = "build", str(phantom_dataset), "-o", str(tmp_path / "library"), "--mirror"
    assert cli.run(list(words)) == 0
    return tmp_path / "library"


def assert_mirrored(folder, count):
    library = open_library(folder)
    assert len(library.by_subject) == count
    for atlas, image in library.by_subject:
        assert image.name == f"{atlas.name} (mirrored)"
        assert np.array_equal(image.scan().voxels, atlas.scan().voxels[:, :, ::-1])
        values = np.array([0, 1, 3, 2, 4, 5, 6, 7, 8])[atlas.annotation().labels.voxels]
        assert np.array_equal(image.annotation().labels.voxels, values[:, :, ::-1])
        assert np.array_equal(image.labels().voxels == 2, values[:, :, ::-1] == 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Parotid_L", "Parotid_R"),
        ("left lateral ventricle", "right lateral ventricle"),
        ("LeftKidney", "RightKidney"),
        ("LUNG (RT)", "LUNG (LT)"),
        ("kidneyright", "kidneyleft"),
        ("rib_left_3", "rib_right_3"),
        ("L1", None),
        ("liver", None),
        ("left to right", None),
    ],
)
def test_the_other_side_keeps_the_spelling(name, expected):
    assert on_other_side(name) == expected


def test_overlaps_are_mirrored_too():
    body = Structure(1, "body", overlap_values=(2,))
    structures = with_both_sides([body, Structure(2, "Lung_L")])
    assert [(s.id, s.name) for s in structures][2:] == [(3, "Lung_R")]
    assert combinations_of(structures)[exchanged_values(structures)[2]] == {1, 3}
    assert with_both_sides(structures) == structures


def test_it_outlasts_every_change(library, phantom_dataset, scan):
    assert_mirrored(library, 4)
    atlasweave.rename(library, "left twin", "castor")
    added = atlasweave.add(library, scan, phantom_dataset / "labelsTs" / scan.name)
    assert (len(added.atlases), len(added.structures), added.notes) == (5, 5, ())
    assert_mirrored(library, 5)
    atlasweave.remove(library, "phantom00")
    manifest = json.loads((library / "library.json").read_text())
    (library / "library.json").write_text(json.dumps(manifest | {"edition": 0}))
    assert atlasweave.info(library).mirror
    assert_mirrored(library, 4)
    assert len(list((library / "atlases").iterdir())) == 4


def test_building_again_resumes_or_says_that_it_stops(library, phantom_dataset, quick):
    quick.clear()
    assert not atlasweave.build(phantom_dataset, library, mirror=True).notes
    assert not quick
    assert "no longer used mirrored" in atlasweave.build(phantom_dataset, library).notes[0]
    assert quick == [("learn", 4)]


def test_model_labelled_atlases_are_mirrored_too(library, phantom_dataset, scan):
    atlasweave.build(phantom_dataset, library, mirror=True, unlabelled=scan)
    assert_mirrored(library, 5)


def test_one_side_of_one_atlas_gives_both(phantom_dataset, scan, tmp_path):
    def read(path):
        image = nibabel.load(path)
        return np.asarray(image.dataobj), image.affine

    image, (labels, affine) = (
        read(phantom_dataset / kind / "phantom00.nii.gz") for kind in ("imagesTr", "labelsTr")
    )
    pairs = {"one": (image, (labels * (labels == 2), affine))}
    library = atlasweave.build(pairs, tmp_path / "library", names={2: "left twin"}, mirror=True)
    described = [(s.id, s.name, s.missing_from, s.expected_dice) for s in library.structures]
    assert described == [(2, "left twin", (), None), (3, "right twin", (), None)]
    found = atlasweave.segment(library, scan)[0].labels
    truth, _ = read(phantom_dataset / "labelsTs" / scan.name)
    for label in 2, 3:
        a, b = found == label, truth == label
        assert 2 * (a & b).sum() / (a.sum() + b.sum()) > 0.7
