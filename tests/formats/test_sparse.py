"""Label maps that were drawn in part, from their recognition to the library."""

import json
import shutil

import nibabel
import numpy as np
import pytest
from workflows.result_folders import edit

import atlasweave
from atlasweave.formats.labels.sparse import drawn_part
from atlasweave.fusion.propagation.gaps import fill_gaps
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import UNANNOTATED, LabelMap, Scan
from atlasweave.library.store import open_library

X, Y, Z = np.ogrid[-20:20, -20:20, -20:20]
BALL = ((X**2 + Y**2 + Z**2 < 14**2) * np.where(X + Y > 0, 1, 2)).astype(np.uint8)
GRID = Grid.regular(BALL.shape, 1)
SCAN = Scan((60 * BALL + np.random.default_rng(0).normal(0, 10, BALL.shape)).astype("f4"), GRID)


def drawn(voxels):
    return drawn_part(LabelMap(voxels, GRID), ())


@pytest.mark.parametrize(
    ("slices", "named"),
    [
        (Z % 5 == 0, "5 axial"),
        (Y % 2 == 0, "13 coronal"),
        (np.isin(X, [-11, -10, -5, 0, 6, 11]), "6 sagittal"),
        ((Z % 8 == 0) | (X % 8 == 0), "3 axial and 3 sagittal"),
    ],
)
def test_separate_slices_are_recognised_and_filled(slices, named):
    part = drawn(BALL * slices)
    assert f"only {named} slices" in part.notes[0]
    assert np.array_equal(part.annotated & (BALL > 0), slices & (BALL > 0))
    filled = fill_gaps(SCAN, BALL * slices, part.annotated)
    assert np.array_equal(filled[part.annotated], BALL[part.annotated])
    assert (filled != BALL).sum() < 0.08 * (BALL > 0).sum()


@pytest.mark.parametrize(
    "voxels",
    [
        BALL,
        BALL * (Z == 0),
        BALL * (Z != 0),
        (BALL > 0) * ((Z == 0) + 2 * (Z == 4)),
        BALL * (Z % 8 < 4),
        np.broadcast_to((X % 4 == 0) & (Y % 4 == 0) & (abs(Z) < 9) & (X == 0), BALL.shape) * 1,
    ],
)
def test_complete_labels_are_left_alone(voxels):
    assert drawn(voxels).annotated is None


def test_one_sparse_structure_among_complete_ones_is_reported():
    part = drawn(BALL * ((BALL == 1) | (Z % 5 == 0)))
    assert part.annotated is None
    assert "label_2 on separate slices" in part.notes[0]


def test_an_open_ended_gap_stays_unannotated():
    annotated = np.broadcast_to(Z < 0, BALL.shape)
    assert np.array_equal(fill_gaps(SCAN, BALL, annotated) == UNANNOTATED, ~annotated)


@pytest.fixture
def dataset(phantom_dataset, tmp_path):
    return shutil.copytree(phantom_dataset, tmp_path / "dataset")


def every_third(labels, gap=0):
    return np.where(np.arange(labels.shape[2]) % 3 == 0, labels, gap).astype(labels.dtype)


def test_a_sparse_atlas_is_reported_and_filled(quick, quick_library, dataset, tmp_path):
    edit(dataset / "labelsTr/phantom00.nii.gz", every_third)
    library = atlasweave.build(dataset, tmp_path / "sparse")
    assert any("phantom00" in note and "is drawn on only" in note for note in library.notes)
    filled, full = (
        open_library(each).atlases[0].labels().voxels for each in (library.path, quick_library)
    )
    assert (filled != full).sum() < 0.3 * (full > 0).sum()


def test_the_ignore_label_is_no_structure_in_build_or_add(quick, dataset, tmp_path):
    description = json.loads((dataset / "dataset.json").read_text())
    description["labels"]["99"] = "ignore"
    (dataset / "dataset.json").write_text(json.dumps(description))
    for file in "labelsTr/phantom00.nii.gz", "labelsTs/phantom04.nii.gz":
        edit(dataset / file, lambda labels: every_third(labels, 99))
    assert atlasweave.check(dataset) == []
    folder = atlasweave.build(dataset, tmp_path / "library").path
    atlasweave.add(folder, dataset / "imagesTs", dataset / "labelsTs")
    library = open_library(folder)
    assert 99 not in [structure.id for structure in library.structures]
    partial = [atlas.name for atlas in library.atlases if atlas.annotated() is not None]
    assert partial == ["phantom00", "phantom04"]


def test_only_drawn_slices_are_scored(tmp_path):
    for name, voxels in ("predicted", BALL), ("truth", every_third(BALL)):
        nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(tmp_path / f"{name}.nii.gz")
    scores = atlasweave.evaluate(tmp_path / "predicted.nii.gz", tmp_path / "truth.nii.gz")
    assert scores.mean_dice == 1
    assert "is drawn on only" in scores.notes[0]
