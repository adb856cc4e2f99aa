from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from atlasweave.evaluation.phantom import phantom_cohort, write_dataset
from atlasweave.evaluation.scores import score_labels
from atlasweave.formats.landmarks import write_landmarks
from atlasweave.image.grid import Grid, affine_of, transform_points
from atlasweave.image.resample import rescale_scan, warp_scan
from atlasweave.image.target import Target
from atlasweave.image.volumes import OUTSIDE, LabelMap
from atlasweave.methods.labelling import canonical_labels
from atlasweave.methods.patches import atlases as patch_atlases
from atlasweave.methods.patches.methods import METHODS
from atlasweave.methods.patches.options import PatchOptions
from atlasweave.methods.patches.pyramid import Pyramid
from atlasweave.methods.registry import choose_method
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import use_threads
from atlasweave.workflows.build import assemble, opened_dataset, store_cases


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("patches")
    write_dataset(folder / "data", phantom_cohort(5, size=32))
    (held_out, *atlases), structures = store_cases(opened_dataset(folder / "data"), folder)
    library = assemble(atlases, structures, prepared=False, learned=False)
    target = Target(held_out.scan(), held_out.orientation)
    return SimpleNamespace(library=library, target=target, truth=held_out.labels())


def labelled(case, method="geodesic", *, preset="default", library=None, target=None, **options):
    target = target or case.target
    estimate = choose_method(method, preset=preset, options=options)(
        library or case.library, target
    )
    return canonical_labels(estimate, target)


def dice(case, *arguments, **options):
    scores = score_labels(labelled(case, *arguments, **options), case.truth)
    return np.mean([score.dice for score in scores])


@pytest.mark.parametrize("method", METHODS)
def test_each_method_labels_a_phantom(case, method):
    assert dice(case, method) > 0.7


@pytest.mark.parametrize(
    "options",
    [
        {"start": "intersection"},
        {"levels": 2},
        {"graph_cut": True},
        {"levels": 1, "alpha": 10, "coordinate_alpha": 10, "most_patches": 20_000},
        {"atlases": 1},
    ],
)
def test_variants_label_it_too(case, options):
    assert dice(case, **options) > 0.6


@pytest.mark.parametrize("preset", ["paper-cardiac", "paper-abdomen"])
def test_the_papers_presets_run(case, preset):
    assert dice(case, preset=preset, levels=2) > 0.4


@pytest.mark.parametrize(
    ("spacing_mm", "expected_mm"),
    [
        ((0.5, 0.6, 0.6), [(4, 4, 4), (2, 2, 2), (1, 1, 1)]),
        ((0.8, 0.8, 0.8), [(4, 4, 4), (2, 2, 2), (0.8, 0.8, 0.8)]),
        ((3, 1.2, 1.2), [(4, 4, 4), (3, 2, 2), (3, 1.2, 1.2)]),
    ],
)
def test_the_abdominal_preset_works_at_4_2_and_1_mm(tmp_path, spacing_mm, expected_mm):
    ((scan, labels),) = phantom_cohort(1, size=32)
    grid = Grid.regular(scan.grid.shape, spacing_mm)
    write_dataset(tmp_path / "data", [(replace(scan, grid=grid), replace(labels, grid=grid))])
    stored = store_cases(opened_dataset(tmp_path / "data"), tmp_path)
    library = assemble(*stored, prepared=False, learned=False)
    library = replace(library, settings=replace(library.settings, fine_mm=2.0))
    points = [(0, 0, 0), (9, 0, 0), (0, 9, 0)]
    _, target, _ = with_landmarks(SimpleNamespace(library=library), tmp_path, points, np.eye(4))
    given = {"atlas_landmarks": tmp_path}
    options = choose_method("geodesic", preset="paper-abdomen", options=given).options
    aligned = patch_atlases.align(library, target, options)
    levels = Pyramid.of(aligned, library.settings, options).grids
    found_mm = [sorted(level.spacing_mm) for level in levels]
    np.testing.assert_allclose(found_mm, np.sort(expected_mm), rtol=1e-5)
    # The atlas is the scan, and keeps its detail although the library's voxels are 2 mm.
    image = aligned.target
    blurred = warp_scan(rescale_scan(image, image.grid.coarsened(2)), image.grid)
    error, blurred_error = (
        np.abs(other.voxels.astype(int) - image.voxels).mean()
        for other in (aligned.scans[0], blurred)
    )
    assert error < 0.7 * blurred_error


def test_threads_do_not_change_the_labels(case):
    results = []
    for count in (1, 3):
        with use_threads(count):
            results.append(labelled(case, levels=2).voxels)
    np.testing.assert_array_equal(*results)


def test_fast_search_scores_as_the_exact_one(case):
    assert dice(case) == pytest.approx(dice(case, recall=1), abs=0.01)


def test_global_search_outlasts_a_window_and_a_rough_start_helps(case):
    spoiled = {"misalignment_mm": 6 * case.library.settings.fine_mm}
    guided = replace(case.target, rough_labels=case.truth)
    window, geodesic = dice(case, "window", window=3, **spoiled), dice(case, **spoiled)
    assert window + 0.1 < geodesic < dice(case, target=guided, **spoiled)


def test_the_nearest_atlas_of_an_atlas_is_itself(case):
    atlas = case.library.atlases[2]
    target = Target(atlas.scan(), atlas.orientation)
    assert patch_atlases.align(case.library, target, PatchOptions(atlases=1)).names == (atlas.name,)


def with_landmarks(case, folder, points_mm, motion):
    """The first atlas as both library and target, with the atlas's landmarks moved."""
    atlas = case.library.atlases[0]
    to_world = np.linalg.inv(atlas.orientation.from_world) @ motion
    points = {f"point {n}": np.array(point, float) for n, point in enumerate(points_mm)}
    moved = {name: transform_points(to_world, at) for name, at in reversed(points.items())}
    write_landmarks(folder / f"{atlas.name}.mrk.json", moved)
    target = Target(atlas.scan(), atlas.orientation, landmarks_mm=points)
    return replace(case.library, atlases=(atlas,)), target, PatchOptions(atlas_landmarks=folder)


@pytest.mark.parametrize("count", [3, 5])
def test_landmarks_give_the_alignment(case, tmp_path, count):
    points = [(0, 0, 0), (90, 0, 0), (0, 90, 0), (0, 0, 90), (50, 60, 70)][:count]
    motion = affine_of([[0, 1.1, 0], [-1.1, 0, 0], [0, 0, 1.1]], (5, 80, -9))
    (found,) = patch_atlases._affines(*with_landmarks(case, tmp_path, points, motion))
    np.testing.assert_allclose(found, motion, atol=1e-3)


def test_unusable_landmarks_are_refused(case, tmp_path):
    line = [(0, 0, 0), (10, 10, 0), (30, 30, 0)]
    library, target, options = with_landmarks(case, tmp_path, line, np.eye(4))
    with pytest.raises(InputError, match="one line"):
        patch_atlases.align(library, target, options)
    with pytest.raises(InputError, match="share 0 names"):
        patch_atlases.align(library, replace(target, landmarks_mm={"other": np.ones(3)}), options)
    with pytest.raises(InputError, match="both or neither"):
        patch_atlases.align(library, target, PatchOptions())
    with pytest.raises(InputError, match="0 landmark files for atlas"):
        patch_atlases.align(replace(library, atlases=case.library.atlases[1:]), target, options)


def test_atlases_that_fall_outside_the_scan_give_no_labels_and_a_doubt(case, tmp_path):
    points = [(0, 0, 0), (90, 0, 0), (0, 90, 0)]
    library, target, _ = with_landmarks(case, tmp_path, points, affine_of(np.eye(3), 5000))
    estimate = choose_method("geodesic", options={"atlas_landmarks": tmp_path})(library, target)
    assert not estimate.probabilities.regions and "outside the scan" in estimate.doubts[0]


@pytest.mark.parametrize("method", METHODS)
def test_half_a_scan_is_labelled_where_it_is_in_view(case, method):
    box = (slice(0, case.truth.grid.shape[0] // 2), *case.truth.grid.whole[1:])
    found = labelled(case, method, target=replace(case.target, scan=case.target.scan.crop(box)))
    truth = case.truth.crop(box)
    assert OUTSIDE not in found.voxels
    (score,) = score_labels(
        *(LabelMap(np.sign(labels.voxels), labels.grid) for labels in (found, truth))
    )
    assert score.dice > 0.6


@pytest.mark.parametrize(
    "options", [{"patch": 4}, {"k": 0}, {"recall": 1.5}, {"atlases": 0}, {"alpha": -1}]
)
def test_bad_options_are_named(options):
    with pytest.raises(InputError, match=f"Option {next(iter(options))} must"):
        choose_method("geodesic", options=options)
