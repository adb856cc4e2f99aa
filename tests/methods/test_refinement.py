from types import SimpleNamespace

import numpy as np
import pytest

import atlasweave
from atlasweave.evaluation.phantom import phantom_cohort
from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.library.store import open_library
from atlasweave.methods.auto import refinement
from atlasweave.methods.auto.state import Labelling


@pytest.fixture(scope="module")
def cases():
    return [
        ((scan.voxels, scan.grid.affine), (labels.voxels, scan.grid.affine))
        for scan, labels in phantom_cohort(5, seed=1, size=32)
    ]


def built(cases, folder, threads):
    """Phantoms leave too little to learn, so the U-Net is made to train, and is given its say."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(refinement, "_FEWEST_ERRORS_PER_CASE", 0)
        patch.setattr(refinement, "_FEWEST_STEPS", 100)
        patch.setattr(refinement, "best_shares", lambda _, count: np.full(count + 1, 0.5))
        atlases = {str(n): case for n, case in enumerate(cases[:4])}
        return atlasweave.build(atlases, folder, threads=threads)


@pytest.fixture(scope="module")
def library(cases, tmp_path_factory):
    return built(cases, tmp_path_factory.mktemp("library"), threads=3)


def test_a_stored_unet_has_its_say_unless_it_is_switched_off(cases, library):
    scan, truth = cases[4]
    mixed, plain = (
        atlasweave.segment(library, scan, options={"unet": on}, probabilities=True)[0]
        for on in (True, False)
    )
    assert np.abs(mixed.probability(1) - plain.probability(1)).max() > 0.1
    assert atlasweave.evaluate((mixed.labels, mixed.affine), truth).mean_dice > 0.85


def test_any_thread_count_trains_the_same_unet(cases, library, tmp_path):
    first, second = (
        open_library(info.path) for info in (library, built(cases, tmp_path, threads=1))
    )
    assert first.learned.fingerprint == second.learned.fingerprint


def test_cases_that_are_nearly_right_train_no_unet():
    atlas = SimpleNamespace(name="a")
    cases = [SimpleNamespace(atlas=atlas, subject=n, wrong_voxels=lambda: 50) for n in range(40)]
    training = SimpleNamespace(cases=cases, training_atlases={"a"})
    assert refinement.Refinement().learn(None, training) is None


def test_each_share_lies_between_the_structures_best_and_the_common_one():
    grid = Grid.regular((4, 4, 4), 1)

    def soft(*levels):
        values = (np.full(grid.shape, level, np.float32) for level in levels)
        return SoftLabels(grid, {n: Region(grid.whole, array) for n, array in enumerate(values, 1)})

    shares = refinement.best_shares([(soft(0.3, 0.2), soft(0.8, 0.7), soft(0.4, 0.4))], 3)
    assert shares[1:] == pytest.approx([0.25, 0.35, 0.3])
    assert not refinement.best_shares([(soft(0.3), soft(0.1), soft(0.4))], 1).any()


def test_a_structure_that_the_unet_misses_does_not_shrink_to_its_core():
    grid = Grid.regular((1, 1, 10), 1)
    chances = np.array([[[1, 0.8, 0.8, 0.8, 0.8, 0.8, 0.8, 0.1, 0, 0]]], np.float32)
    soft = SoftLabels(grid, {1: Region(grid.whole, chances)})
    labelling = Labelling(None, None, {}, 0, 0, soft, soft, (), soft, soft)
    mixed = refinement._mixed(labelling, SoftLabels(grid, {}), np.full(2, 0.4))
    assert np.array_equal(mixed.probabilities.labels().voxels, chances > 0.5)
