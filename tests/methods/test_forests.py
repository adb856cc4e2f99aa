"""`locate` and the forest paper's methods, on a library of phantoms."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from atlasweave.alignment.affine import rotation_about
from atlasweave.evaluation.phantom import STRUCTURES, phantom_cohort
from atlasweave.image.grid import Grid, affine_of, bounding_box
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.image.target import Target
from atlasweave.image.volumes import Scan
from atlasweave.library.atlas import Atlas
from atlasweave.library.configure import configure
from atlasweave.library.library import Library
from atlasweave.localisation import locate as locating
from atlasweave.localisation.locate import locate
from atlasweave.methods.forests.methods import METHODS, PRESETS, supervoxel_ceiling
from atlasweave.methods.labelling import canonical_labels
from atlasweave.methods.registry import choose_method
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import use_threads

QUICK = {"examples": 5000}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A library of four, and a fifth phantom with its true labels."""
    folder, atlases = tmp_path_factory.mktemp("atlases"), []
    for n, (scan, labels) in enumerate(phantom_cohort(5, size=32)):
        Atlas.write(folder / str(n), scan, labels)
        atlases.append(
            Atlas(str(n), folder / str(n), tuple(structure.id for structure in STRUCTURES))
        )
    *atlases, last = atlases
    library = Library(tuple(atlases), STRUCTURES, configure(atlases))
    return library, Target(last.scan(), last.orientation), last.labels()


def dice(found, truth):
    """Of the largest structure."""
    largest = np.bincount(truth.voxels.ravel())[1:].argmax() + 1
    a, b = found.voxels == largest, truth.voxels == largest
    return 2 * (a & b).sum() / (a.sum() + b.sum())


def located_dice(library, target, truth):
    affines = locate(library, target).affines
    assert list(affines) == [atlas.name for atlas in library.atlases]
    carried = (warp_labels(a.labels(), truth.grid, Warp(affines[a.name])) for a in library.atlases)
    return np.mean([dice(labels, truth) for labels in carried])


@pytest.mark.parametrize("count", [1, 4])
def test_atlases_are_located(study, count):
    library, target, truth = study
    assert located_dice(replace(library, atlases=library.atlases[:count]), target, truth) > 0.6


def test_atlases_off_the_shortlist_are_located_too(study, monkeypatch):
    monkeypatch.setattr(locating, "_SEARCHING_ATLASES", 2)
    monkeypatch.setattr(locating, "_SHORTLIST", 2)
    assert located_dice(*study) > 0.6


def test_half_a_scan_is_located(study):
    library, target, truth = study
    planes = bounding_box(truth.voxels)[0]
    box = slice((planes.start + planes.stop) // 2, truth.grid.shape[0]), *truth.grid.whole[1:]
    assert located_dice(library, replace(target, scan=target.scan.crop(box)), truth.crop(box)) > 0.6


@pytest.mark.parametrize("degrees", [70, 180])
def test_a_turned_scan_with_a_larger_field_is_located(study, degrees):
    library, target, truth = study
    grid = Grid.regular(np.multiply(truth.grid.shape, [2, 1.3, 1.3]), truth.grid.spacing_mm)
    turn = rotation_about(0, degrees)
    warp = Warp(affine_of(turn, truth.grid.centre_mm - turn @ grid.centre_mm))
    turned = replace(target, scan=warp_scan(target.scan, grid, warp))
    assert located_dice(library, turned, warp_labels(truth, grid, warp, outside=0)) > 0.6


def test_an_unrelated_scan_agrees_far_less(study):
    library, target, _ = study
    noise = np.random.default_rng(0).normal(0, 1500, target.scan.grid.shape).astype(np.float32)
    other = replace(target, scan=Scan(ndimage.gaussian_filter(noise, 2), target.scan.grid))
    assert locate(library, other).agreement < locate(library, target).agreement / 3


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [-1000, 50])
def test_a_tiny_flat_scan_gives_a_result(study, method, value):
    library, target, _ = study
    scan = Scan(np.full((2, 2, 2), value, np.float32), Grid.regular((2, 2, 2), 1))
    flat = replace(target, scan=scan)
    estimate = choose_method(method, options={} if method == "affine" else QUICK)(library, flat)
    assert canonical_labels(estimate, flat).voxels.shape == (2, 2, 2)
    assert locate(library, flat).agreement < 0.01


def test_a_scan_of_absurd_size_is_refused(study):
    library, target, _ = study
    huge = Scan(target.scan.voxels, Grid.regular(target.scan.grid.shape, 1000))
    with pytest.raises(InputError, match="Check its voxel size"):
        locate(library, replace(target, scan=huge))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("affine", {}),
        ("affine", {"alignment": "forest", "atlases": 3}),
        ("svf", QUICK),
        ("svf", QUICK | {"mutual": True, "scales": 2, "guided": True}),
        ("svf", QUICK | {"posed": False, "atlases": 3, "voters": None, "matches": 1}),
        ("label-forest", QUICK),
        ("label-forest", QUICK | {"svpre": True}),
        ("regression-forest", QUICK),
        ("regression-forest", QUICK | {"svpost": True}),
    ],
)
def test_each_method_finds_the_largest_structure(study, method, options):
    library, target, truth = study
    estimate = choose_method(method, options=options)(library, target)
    assert len(estimate.atlases_used) == options.get("atlases", 4)
    assert dice(canonical_labels(estimate, target), truth) > 0.6


PAPER_PRESETS = [
    (method, preset) for method in METHODS for preset in PRESETS[method] if preset != "default"
]


@pytest.mark.parametrize(("method", "preset"), PAPER_PRESETS)
def test_the_papers_presets_find_the_largest_structure(study, method, preset):
    library, target, truth = study
    # Every voxel is an example for 500 features a node, so only large voxels are quick.
    options = {} if method == "affine" else {"voxel_mm": 15}
    chosen = choose_method(method, preset=preset, options=options)
    estimate = chosen(replace(library, atlases=library.atlases[:1]), target)
    assert dice(canonical_labels(estimate, target), truth) > 0.35


def test_threads_change_nothing(study):
    library, target, _ = study

    def total(threads):
        with use_threads(threads):
            return choose_method("svf", options=QUICK)(library, target).probabilities.total()

    assert np.array_equal(total(1), total(3))


def test_more_supervoxels_raise_the_ceiling(study):
    library, target, truth = study

    def agreeing(count):
        options = replace(PRESETS["svf"]["default"], supervoxels=count)
        best = canonical_labels(supervoxel_ceiling(library, target, truth, options), target)
        return (best.voxels == truth.voxels).mean()

    assert agreeing(20) < agreeing(2000) > 0.98


@pytest.mark.parametrize(
    "options",
    [{"atlases": 0}, {"trees": 0}, {"examples": 0}, {"scales": 9}, {"guided": 1, "posed": 0}],
)
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        choose_method("svf", options=options)
