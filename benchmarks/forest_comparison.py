"""The supervoxel-forest paper's comparison, on the test scans of three data sets.

    python benchmarks/forest_comparison.py [DATA] [--cache FOLDER] [--parts PART...]

Forests and scores are kept in the cache, so an interrupted run resumes. Delete it after changing
a method. `STUDIES` states every reduction.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from common import arguments, cached, print_table
from forest_common import dice_by_id
from patch_common import library_of, target_and_truth

from atlasweave.methods.forests.methods import supervoxel_ceiling
from atlasweave.methods.labelling import canonical_labels
from atlasweave.methods.registry import choose_method
from atlasweave.runtime.hashes import digest
from atlasweave.runtime.threads import use_threads

COLUMNS = {
    "abdomen": {"Liver": [6], "Spleen": [1], "Kidneys": [2, 3], "Pancreas": [11]},
    "cardiac": {"Right ventricle": [1], "Myocardium": [2], "Left ventricle": [3]},
    "hippocampus": {"Anterior": [1], "Posterior": [2]},
}
METHODS = "affine", "svf", "label-forest", "regression-forest"
COUNTS = 500, 1000, 2000


@dataclass(frozen=True)
class ForestStudy:
    dataset: str
    atlases: int
    scans: int
    runs: tuple[str, ...]
    """Each is "METHOD [PRESET] [field=value]...". "ceiling" flattens the truth instead."""


STUDIES = {
    "abdomen": ForestStudy(
        "abdomen", 18, 6, (*METHODS, "svf guided=true", "svf matches=1 balance=0", "ceiling")
    ),
    "cardiac": ForestStudy("cardiac", 8, 5, (*METHODS, "ceiling")),
    "hippocampus": ForestStudy("hippocampus", 20, 10, (*METHODS, "ceiling")),
    "variants": ForestStudy(
        "abdomen",
        4,
        4,
        (
            "svf",
            *(f"svf {option}" for option in ("posed=false", "mutual=true", "scales=2")),
            *(f"{name} supervoxels={count}" for name in ("svf", "ceiling") for count in COUNTS),
            *(
                f"{name} {option}"
                for name in METHODS[2:]
                for option in ("", "svpre=true", "svpost=true")
            ),
        ),
    ),
    # Every voxel of an abdominal scan at 2 mm is over a hundred times as much work.
    "paper-abdomen": ForestStudy("abdomen", 2, 3, ("svf", "svf paper examples=50000")),
    "paper-hippocampus": ForestStudy(
        "hippocampus",
        2,
        10,
        tuple(
            f"{name} {preset}"
            for preset in ("", "paper", "paper reach_mm=25")
            for name in METHODS[1:]
        ),
    ),
}


def spread(items, count):
    """Evenly spaced, as the cardiac set is sorted by diagnosis."""
    return [items[n * len(items) // count] for n in range(count)]


def score(library, scan, run):
    """Dice on the scan's own grid."""
    name, *details = run.split()
    preset = next((word for word in details if "=" not in word), "default")
    changes = dict(word.split("=") for word in details if "=" in word)
    method = choose_method(name.replace("ceiling", "svf"), preset=preset, options=changes)
    target, truth = target_and_truth(scan, library)
    if name == "ceiling":
        estimate = supervoxel_ceiling(library, target, truth, method.options)
    else:
        estimate = method(library, target)
    found = canonical_labels(estimate, target).voxels
    return dice_by_id(found, truth.voxels, len(library.structures)).tolist()


def report(study, data, store):
    folder, columns, rows = data / study.dataset, COLUMNS[study.dataset], []
    library = library_of(folder, store)
    library = replace(library, atlases=tuple(spread(library.atlases, study.atlases)))
    scans = spread(sorted((folder / "imagesTs").glob("[!.]*.nii.gz")), study.scans)
    for run in study.runs:
        files = {
            scan: store / "scores" / f"{digest(study.atlases, scan.name, run)}.json"
            for scan in scans
        }
        dice = np.array([cached(files[scan], partial(score, library, scan, run)) for scan in scans])
        means = [np.nanmean(dice[:, np.subtract(ids, 1)]) for ids in columns.values()]
        figures = *means, np.nanmean(dice, axis=1).mean()
        rows.append([f"`{run.strip()}`", *(f"{figure:.3f}" for figure in figures)])
    title = f"Mean Dice, {study.dataset}: {study.atlases} atlases, {study.scans} test scans"
    print_table(title, ["Method", *columns, "All"], rows)


if __name__ == "__main__":
    given = arguments(__doc__, parts=tuple(STUDIES))
    with use_threads(None):
        for part in given.parts:
            report(STUDIES[part], given.data, given.cache)
