from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

import atlasweave
from atlasweave.alignment.affine import rotation_about
from atlasweave.evaluation.phantom import phantom_cohort
from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import LabelMap
from atlasweave.library.settings import Settings
from atlasweave.localisation import locate
from atlasweave.methods.auto import correction
from atlasweave.methods.auto.clean_up import largest_pieces
from atlasweave.methods.auto.initial import choose_voters
from atlasweave.methods.auto.quality import QualityEstimator, doubts_about
from atlasweave.workflows import build

LEFT_TWIN, NODULE = 2, 5


@pytest.fixture(scope="module")
def cohort():
    cases = phantom_cohort(6, seed=2, size=40, modality="mr")
    return [(scan.voxels, labels.voxels, scan.grid.affine) for scan, labels in cases]


def built(folder, cases, **options):
    pairs = {str(n): ((scan, at), (labels, at)) for n, (scan, labels, at) in enumerate(cases)}
    return atlasweave.build(pairs, folder, **options)


@pytest.fixture(scope="module")
def library(cohort, tmp_path_factory):
    return built(tmp_path_factory.mktemp("library"), cohort[:4], threads=3)


def dice_of(library, case, **options):
    scan, truth, affine = case
    result = atlasweave.segment(library, (scan, affine), **options)[0]
    scores = atlasweave.evaluate((result.labels, affine), (truth, affine)).scans[0].scores
    return {score.id: score.dice for score in scores}


def test_any_thread_count_gives_the_same_probabilities(cohort, library, tmp_path):
    scan, _, affine = cohort[5]
    first, second = (
        atlasweave.segment(built_library, (scan, affine), threads=threads, probabilities=True)[0]
        for built_library, threads in ((library, 3), (built(tmp_path, cohort[:4], threads=1), 1))
    )
    assert np.array_equal(first.labels, second.labels)
    assert np.array_equal(first.probability(1), second.probability(1))


def test_a_lone_atlas_labels_a_scan_and_promises_nothing(cohort, tmp_path):
    lone = built(tmp_path, cohort[:1])
    assert all(structure.expected_dice is None for structure in lone.structures)
    searched, plain = (
        np.mean(list(dice_of(lone, cohort[5], options=options).values()))
        for options in ({}, {"patches": False})
    )
    assert searched > max(plain, 0.75)


def test_a_structure_that_one_atlas_alone_labelled_is_found(cohort, tmp_path):
    partial = [(scan, np.where(ids == NODULE, 0, ids), at) for scan, ids, at in cohort[1:4]]
    assert dice_of(built(tmp_path, [cohort[0], *partial]), cohort[5])[NODULE] > 0.7


def test_an_absent_structure_is_left_out(cohort, library):
    scan, truth, affine = cohort[5]
    gone = ndimage.binary_dilation(truth == NODULE, iterations=2)
    nearest = ndimage.distance_transform_edt(gone, return_distances=False, return_indices=True)
    labels = atlasweave.segment(library, (scan[*nearest], affine))[0].labels
    assert NODULE not in labels


def test_a_bias_field_and_thick_slices(cohort, library):
    scan, truth, affine = cohort[5]
    ramp = np.linspace(0.7, 1.4, len(scan))[:, None, None]
    case = (scan * ramp)[..., ::3], truth[..., ::3], affine * [1, 1, 3, 1]
    assert np.mean(list(dice_of(library, case).values())) > 0.85


def test_a_mislabelled_atlas_does_no_harm(cohort, tmp_path):
    scan, labels, affine = cohort[4]
    spoiled = built(tmp_path, [*cohort[:4], (scan, np.roll(labels, 6, axis=0), affine)])
    assert min(dice_of(spoiled, cohort[5]).values()) > 0.85
    assert any("Atlas 4 disagrees" in note for note in spoiled.notes)


def test_only_a_scan_unlike_the_library_is_flagged(cohort, library):
    scan, _, affine = cohort[5]
    clouds = ndimage.gaussian_filter(np.random.default_rng(0).random(scan.shape), 1.5)
    like, unlike = atlasweave.segment(library, [(scan, affine), (clouds, affine)])
    assert unlike.record.doubts and not like.record.doubts


@pytest.mark.parametrize(
    "options",
    [{}, {"context_weight": 0.02, "fine_patches": True, "smoothness": 0.3}, {"patches": False}],
)
def test_every_stage_on_two_grids(cohort, two_grid_library, options):
    assert np.mean(list(dice_of(two_grid_library, cohort[5], options=options).values())) > 0.85


@pytest.fixture(scope="module")
def two_grid_library(cohort, tmp_path_factory):
    voxel_mm = float(np.linalg.norm(cohort[0][2][:3, 0]))
    settings = Settings(None, 26 * voxel_mm, 2 * voxel_mm, 1.8 * voxel_mm, voxel_mm)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "configure", lambda *_, **__: settings)
        patch.setattr(correction, "_GOOD_ENOUGH_DICE", 1)
        return built(tmp_path_factory.mktemp("two-grids"), cohort[:3])


def test_voters_are_added_for_a_rare_structure():
    ranked = [SimpleNamespace(indices=ids) for ids in [(1,), (1,), (1,), (1, 2), (1,)]]
    assert choose_voters(ranked, 2) == [ranked[0], ranked[1], ranked[3]]


def test_strays_go_unless_they_may_join_beyond_the_view():
    labels = np.zeros((9, 9, 20), np.uint16)
    labels[3:6, 3:6, 1:6] = labels[4, 4, 10] = labels[:2, 4, 15] = 1

    def volume():
        soft = SoftLabels.of(LabelMap(labels, Grid.regular(labels.shape, 1)))
        return largest_pieces(soft, {1}).total().sum()

    assert volume() == 45
    labels[4, 4, 0] = 1
    assert volume() == 48


def test_confidence_follows_the_features_that_tracked_dice():
    crispness = np.linspace(0.6, 0.95, 12)
    features = [{1: np.array([3, value, 0.8, 0.9])} for value in crispness]
    dice = [{1: value - 0.05} for value in crispness]
    estimator = QualityEstimator.fit(features, dice, [(0.3, 40), (0.4, 42)], 1)
    assert estimator.confidence({1: np.array([3, 0.9, 0.8, 0.9])})[1] == pytest.approx(
        0.85, abs=0.01
    )
    blurred = [{1: value[1] - [0, 0.1, 0, 0]} for value in features]
    shifted = estimator.shifted(features[:3], blurred[:3])
    assert shifted.confidence(blurred[7]) == pytest.approx(estimator.confidence(features[7]))
    assert not doubts_about(0.5, 43, {1: 0.7}, estimator)
    for agreement, mismatch, confidence in [(0.01, 43, 0.7), (0.5, 50, 0.7), (0.5, 43, 0.4)]:
        assert doubts_about(agreement, mismatch, {1: confidence}, estimator)
    assert doubts_about(0.04, 43, {1: 0.7}, estimator)
    assert not doubts_about(
        0.04, 43, {1: 0.7}, QualityEstimator.fit(features, dice, [(0.06, 42)], 1)
    )


def test_one_failed_case_among_few_neither_lowers_confidence_nor_excuses_a_misfit():
    features = [{1: np.array([3, value, 0.8, 0.9])} for value in (0.9, 0.91, 0.88)]
    estimator = QualityEstimator.fit(
        features, [{1: 0.85}, {1: 0.86}, {1: 0.1}], [(0.2, 42), (0.2, 43), (0.1, 60)], 1
    )
    assert estimator.confidence(features[2])[1] > 0.8
    assert doubts_about(0.2, 57, {1: 0.85}, estimator)


def test_a_look_alike_that_wins_the_forests_vote_loses_once_aligned(cohort, library, monkeypatch):
    search_poses = locate.search_poses

    def misled(*arguments):
        best, *others = search_poses(*arguments)
        turned = best.affine.copy()
        turned[:3] = rotation_about(0, 120) @ turned[:3]
        middle = np.append(arguments[0].scan.grid.centre_mm, 1)
        turned[:, 3] += middle - turned @ np.linalg.inv(best.affine) @ middle
        return [replace(best, agreement=1.2 * best.agreement, affine=turned), best, *others]

    monkeypatch.setattr(locate, "search_poses", misled)
    assert np.mean(list(dice_of(library, cohort[5]).values())) > 0.85
    monkeypatch.setattr(locate, "_MOST_CONTENDERS", 1)
    assert np.mean(list(dice_of(library, cohort[5]).values())) < 0.5


def test_a_small_structure_alone_is_found_by_its_surroundings(tmp_path):
    cases = [
        (scan.voxels, labels.voxels * (labels.voxels == LEFT_TWIN), scan.grid.affine)
        for scan, labels in phantom_cohort(7, seed=3, size=48)
    ]
    library = built(tmp_path, cases[:4])
    assert library.settings.context_mm > 1.5 * library.settings.region_mm
    assert min(dice_of(library, case)[LEFT_TWIN] for case in cases[4:]) > 0.85


def test_a_copy_of_a_scan_does_not_vouch_for_it(cohort, tmp_path):
    scan, labels, affine = cohort[0]
    twin = scan, np.where(labels == NODULE, 0, labels), affine
    assert built(tmp_path, [cohort[0], twin]).structures[0].expected_dice is None
