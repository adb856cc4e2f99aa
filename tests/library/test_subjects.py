from pathlib import Path

import numpy as np
import pytest
from formats.samples import load_case
from scipy import ndimage

import atlasweave
from atlasweave.evaluation.phantom import phantom_cohort, write_dataset
from atlasweave.formats.datasets.cases import open_dataset
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.library.atlas import Atlas
from atlasweave.library.store import open_library
from atlasweave.library.subjects import grouped_by_subject

COHORT = phantom_cohort(4, size=40, modality="mr")
HIPPOCAMPUS = Path(__file__).parents[3] / "shared/data/hippocampus"


def groups_of(folder, pairs, subjects=None):
    atlases = []
    for number, (scan, labels) in enumerate(pairs):
        Atlas.write(folder / str(number), scan, labels)
        subject = subjects[number] if subjects else None
        atlases.append(Atlas(str(number), folder / str(number), tuple(range(1, 9)), subject))
    return [[int(atlas.name) for atlas in group] for group in grouped_by_subject(atlases)]


def reoriented(scan, labels):
    grid = Grid(scan.grid.shape[::-1], scan.grid.affine[:, [2, 1, 0, 3]])
    return Scan(scan.voxels.T, grid), LabelMap(labels.voxels.T, grid)


def rescaled_to_bytes(scan, labels):
    return Scan(np.round(scan.voxels * 250 / scan.voxels.max()) + 5, scan.grid), labels


def noisy(scan, labels):
    noise = np.random.default_rng(0).standard_normal(scan.grid.shape, np.float32)
    return Scan(scan.voxels + 0.05 * scan.voxels.std() * noise, scan.grid), labels


def cropped(scan, labels):
    box = tuple(slice(size // 10, size - size // 8) for size in scan.grid.shape)
    return scan.crop(box), labels.crop(box)


def upsampled(scan, labels):
    voxels = ndimage.zoom(scan.voxels, (2, 2, 1), order=3, mode="nearest", grid_mode=True)
    grid = Grid(voxels.shape, scan.grid.affine * [0.5, 0.5, 1, 1])
    return Scan(voxels, grid), LabelMap(labels.voxels.repeat(2, 0).repeat(2, 1), grid)


def relabelled_noisy_and_cropped(scan, labels):
    return cropped(*noisy(scan, LabelMap(labels.voxels % 8, labels.grid)))


@pytest.mark.parametrize(
    "copy", [reoriented, rescaled_to_bytes, noisy, cropped, upsampled, relabelled_noisy_and_cropped]
)
def test_a_copy_is_of_the_same_subject_as_its_original(tmp_path, copy):
    assert groups_of(tmp_path, [*COHORT, copy(*COHORT[1])]) == [[0], [1, 4], [2], [3]]


def test_different_people_in_one_template_space_stay_apart(tmp_path):
    grid = Grid.regular((40, 40, 40), 1)
    radius = np.linalg.norm(np.indices(grid.shape) - 19.5, axis=0)
    labels = LabelMap((radius < 12).astype(np.uint8), grid)
    shared, *textures = ndimage.gaussian_filter(
        np.random.default_rng(0).normal(size=(5, *grid.shape)), (0, 1, 1, 1)
    )
    scans = [(radius < 17) * (500 + 200.0 * labels.voxels + 200 * (shared + t)) for t in textures]
    assert np.corrcoef(scans[0].ravel(), scans[1].ravel())[0, 1] > 0.99
    pairs = [(Scan(voxels.astype(np.float32), grid), labels) for voxels in scans]
    assert groups_of(tmp_path, pairs) == [[0], [1], [2], [3]]


def test_subjects_and_copies_join_through_each_other(tmp_path):
    pairs, subjects = [*COHORT, noisy(*COHORT[3])], ["Ann", None, "", "bo", " ann"]
    assert groups_of(tmp_path, pairs, subjects) == [[0, 3, 4], [1], [2]]


def test_scans_without_texture_are_joined_only_if_equal(tmp_path):
    _, labels = COHORT[0]
    flat = [np.full(labels.grid.shape, value, np.float32) for value in (1, np.nan, 1)]
    assert groups_of(tmp_path, [(Scan(v, labels.grid), labels) for v in flat]) == [[0, 2], [1]]


@pytest.mark.skipif(not HIPPOCAMPUS.is_dir(), reason="needs the shared data")
def test_real_people_stay_apart_and_their_copies_do_not(tmp_path):
    dataset = open_dataset(HIPPOCAMPUS)
    cases = [load_case(dataset, case) for case in dataset.cases[:8]]
    pairs = [(case.scan, case.labels) for case in cases]
    groups = groups_of(tmp_path, [*pairs, cropped(*noisy(*pairs[0]))])
    assert groups == [[0, 8], *([number] for number in range(1, 8))]


def test_two_scans_of_one_person_do_not_raise_the_expected_dice(tmp_path):
    first, second = phantom_cohort(2, size=24)
    noise = np.random.default_rng(0).standard_normal(first[0].grid.shape, np.float32)
    cases = {
        "a": first,
        "b": second,
        "copy": (Scan(first[0].voxels + noise, first[0].grid), first[1]),
    }
    pairs = {name: [(v.voxels, v.grid.affine) for v in case] for name, case in cases.items()}
    info = atlasweave.build(pairs, tmp_path / "library")
    assert "a, copy count as one subject" in info.notes[0]
    assert np.mean([structure.dice_range[1] for structure in info.structures]) < 0.95
    assert {s.expected_dice for s in atlasweave.remove(info, "b").structures} == {None}


def test_build_and_add_keep_the_subject(quick, tmp_path):
    def build(*subjects):
        rows = [
            f"set/imagesTr/phantom0{n}.nii.gz,set/labelsTr/phantom0{n}.nii.gz,{subject}"
            for n, subject in enumerate(subjects)
        ]
        (tmp_path / "pairs.csv").write_text("\n".join(["image,labels,subject", *rows]))
        return atlasweave.build(tmp_path / "pairs.csv", tmp_path / "library")

    write_dataset(tmp_path / "set", COHORT[:3])
    assert len(open_library(build("ann", "ann", "ann").path).by_subject) == 1
    info = build("ann", "ann", "bo")
    assert info.structures[0].expected_dice and not info.notes
    atlasweave.add(info, *[(v.voxels, v.grid.affine) for v in COHORT[3]], name="x", subject="bo")
    copy = [(v.voxels, v.grid.affine) for v in noisy(*COHORT[0])]
    assert "count as one subject" in atlasweave.add(info, *copy, name="y").notes[0]
    groups = open_library(info.path).by_subject
    assert [[atlas.subject for atlas in group] for group in groups] == [
        ["ann", "ann", None],
        ["bo", "bo"],
    ]
