import shutil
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
from atlasweave.library.library import Learned
from atlasweave.library.settings import Settings
from atlasweave.library.store import open_library
from atlasweave.localisation import locate
from atlasweave.methods.auto import learn_further
from atlasweave.methods.auto.clean_up import largest_pieces
from atlasweave.methods.auto.model import Model
from atlasweave.methods.auto.voting import choose_voters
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


def mean_dice(library, case, **options):
    return np.mean(list(dice_of(library, case, options=options).values()))


@pytest.fixture(scope="module")
def lone(cohort, tmp_path_factory):
    return built(tmp_path_factory.mktemp("lone"), cohort[:1])


def test_a_lone_atlas_has_patches_and_networks(cohort, lone):
    vote = {"unet": False, "corrector": False}
    plain, searched = (mean_dice(lone, cohort[5], patches=on, **vote) for on in (False, True))
    assert mean_dice(lone, cohort[5]) > searched > max(plain, 0.75)


def test_a_lone_atlas_promises_nothing_but_has_doubts(cohort, lone):
    assert all(structure.expected_dice is None for structure in lone.structures)
    scan, truth, affine = cohort[5]
    sound, hollow = (
        atlasweave.segment(lone, (voxels, affine))[0].record
        for voxels in (scan, np.where(truth == NODULE, 0, scan))
    )
    assert all(structure.confidence is None for structure in sound.structures)
    assert not sound.doubts
    assert any(doubt.startswith("label_5 ") for doubt in hollow.doubts)


def added_to_copy(library, folder, case, **options):
    scan, labels, affine = case
    copy = shutil.copytree(library, folder / "copy")
    return atlasweave.add(copy, (scan, affine), (labels, affine), name="new", **options)


def test_add_goes_on_from_the_networks_and_scores_the_new_atlas_first(cohort, library, tmp_path):
    unseen = dice_of(library, cohort[4], options={"revisit": False})
    larger = added_to_copy(library, tmp_path, cohort[4])
    before, after = (open_library(each.path).learned for each in (library, larger))
    assert after.atlas_dice == before.atlas_dice | {"new": pytest.approx(unseen, abs=0.02)}
    weights = [each.arrays["network-in1_kernel"].ravel() for each in (before, after)]
    assert 0.9 < np.corrcoef(weights)[0, 1] < 1
    assert mean_dice(larger, cohort[5]) > mean_dice(library, cohort[5]) - 0.01


def test_a_known_subject_or_much_growth_cannot_go_on_from_the_networks(library):
    opened = open_library(library.path)
    twins = [replace(atlas, subject="one") for atlas in opened.atlases[:2]]
    related = replace(opened, atlases=(*twins, *opened.atlases[2:]))
    assert learn_further(related, opened.learned, {twins[0].name}) is None
    small = replace(Model.from_arrays(opened.learned.arrays), atlas_count=2)
    assert learn_further(opened, Learned(small.arrays()), {"2", "3"}) is None


def test_a_structure_that_one_atlas_alone_labelled_is_found(cohort, tmp_path):
    partial = [(scan, np.where(ids == NODULE, 0, ids), at) for scan, ids, at in cohort[1:4]]
    assert dice_of(built(tmp_path, [cohort[0], *partial]), cohort[5])[NODULE] > 0.7


def test_an_absent_structure_is_left_out(cohort, library):
    scan, truth, affine = cohort[5]
    gone = ndimage.binary_dilation(truth == NODULE, iterations=2)
    nearest = ndimage.distance_transform_edt(gone, return_distances=False, return_indices=True)
    result = atlasweave.segment(library, (scan[*nearest], affine))[0]
    assert NODULE not in result.labels
    assert any(doubt.startswith("label_5 was not found") for doubt in result.record.doubts)


def test_a_structure_beyond_the_view_raises_no_doubt(cohort, library):
    scan, truth, affine = cohort[5]
    last = np.argwhere(truth == NODULE)[:, 2].min() - 1
    result = atlasweave.segment(library, (scan[..., :last], affine))[0]
    assert not any("label_5" in doubt for doubt in result.record.doubts)


def test_the_networks_improve_on_the_vote(cohort, library):
    redrawn, voted = (
        dice_of(library, cohort[5], options={"unet": on, "corrector": on}) for on in (True, False)
    )
    assert np.mean(list(redrawn.values())) > np.mean(list(voted.values())) + 0.005


def test_atlases_are_aligned_again_to_a_result_far_from_their_vote(cohort, library, monkeypatch):
    settle = locate.Search.settle

    def shifted(search, candidate):
        location, shift = settle(search, candidate), np.eye(4)
        shift[1, 3] = 1.5 * library.settings.fine_mm
        return replace(location, affines={n: a @ shift for n, a in location.affines.items()})

    monkeypatch.setattr(locate.Search, "settle", shifted)
    twice, once = (
        dice_of(library, cohort[5], options={"deformable": False, "revisit": on})
        for on in (True, False)
    )
    assert np.mean(list(twice.values())) > np.mean(list(once.values())) + 0.02


def test_a_structure_that_shows_in_one_channel_alone(cohort, tmp_path):
    def case(n):
        """A spot that lies elsewhere in each scan, and that the first channel does not show."""
        scan, labels, affine = cohort[n]
        random = np.random.default_rng(n)
        spot = np.zeros(scan.shape, bool)
        spot[*(np.argwhere(labels == 1).mean(axis=0) + random.uniform(-2, 2, 3)).astype(int)] = 1
        spot = ndimage.binary_dilation(spot, iterations=4)
        second = 50 + 100 * spot + random.normal(0, 10, scan.shape)
        return np.stack([scan, second], axis=3), np.where(spot, 6, labels), affine

    def spot_dice(name, pick):
        *atlases, scan = [(pick(scan), labels, at) for scan, labels, at in map(case, range(4))]
        return dice_of(built(tmp_path / name, atlases), scan)[6]

    assert spot_dice("both", lambda scan: scan) > 0.9
    assert spot_dice("first", lambda scan: scan[..., 0]) < 0.8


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
    labels[3:6, 3:6, 17:19] = 1
    assert volume() == 66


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
