"""Whether `auto` flags the scans that it fails on, and only those.

Each set's test scans are labelled as they are, and then made to fail. A scan has failed if a
structure whose expected Dice is 0.75 or more scores under 0.5. That includes one that is drawn
where there is none.
"""

from itertools import islice

import numpy as np
from common import arguments, built_library, cached, print_table
from robustness import as_given, cases, mirrored
from scipy import ndimage
from scipy.stats import spearmanr

import atlasweave

STRANGERS = {
    "hippocampus": ("abdomen", "cardiac"),
    "cardiac": ("abdomen", "wholebrain", "headneck"),
    "headneck": ("abdomen",),
    "abdomen": ("headneck",),
    "wholebrain": ("cardiac",),
}
MOST_MADE = 6


def a_structure(labels, ids, rng):
    return labels == rng.choice(np.intersect1d(ids, labels))


def removed(image, truth, ids, rng):
    """What lies around the structure fills its place."""
    (voxels, affine), labels = image, truth[0]
    gone = a_structure(labels, ids, rng)
    spacing_mm = np.linalg.norm(affine[:3, :3], axis=0)
    wider = ndimage.distance_transform_edt(~gone, spacing_mm) <= 2 * spacing_mm.min()
    nearest = ndimage.distance_transform_edt(wider, spacing_mm, False, True)
    return (voxels[*nearest], affine), (labels[*nearest], affine)


def darkened(image, truth, ids, rng):
    (voxels, affine), mask = image, a_structure(truth[0], ids, rng)
    floor = np.percentile(voxels[ndimage.binary_dilation(truth[0] > 0, iterations=5)], 5)
    share = 0.75 * ndimage.gaussian_filter(mask.astype(np.float32), 0.6)
    return (voxels + share * (floor - voxels), affine), truth


def stranger(image, is_ct):
    """In an MR library, CT loses its units, which alone would give it away."""
    voxels, affine = image
    voxels = voxels if is_ct else 3 * (voxels - voxels.min())
    return (voxels, affine), (np.zeros(voxels.shape, np.uint8), affine)


def trials(data, name, ids, is_ct):
    """Yields the kind of each scan, the scan and its truth."""
    dataset, rng = data / name, np.random.default_rng(0)
    tests = dict(cases(dataset, "Ts", as_given))
    yield from (("As given", *case) for case in tests.values())
    for case in islice(tests.values(), MOST_MADE):
        yield "A structure removed", *removed(*case, ids, rng)
        yield "A structure darkened", *darkened(*case, ids, rng)
    for _, case in islice(cases(dataset, "Ts", mirrored), MOST_MADE):
        yield "Mirrored header", *case
    for other in STRANGERS[name]:
        for _, (image, _) in islice(cases(data / other, "Ts", as_given), 3):
            yield "Another anatomy", *stranger(image, is_ct)
    yield from (("End systole", *c) for n, c in cases(dataset, "ES", as_given) if n in tests)


def outcomes(given, name):
    library = atlasweave.info(built_library(given, name)[0])
    ids = [s.id for s in library.structures if s.expected_dice >= 0.75]
    for kind, image, truth in trials(given.data, name, ids, library.settings.hounsfield_window):
        result = atlasweave.segment(library, image)[0]
        confidence = {found.id: found.confidence or 0 for found in result.record.structures}
        drawn, true = (
            np.bincount(v.ravel(), minlength=max(confidence) + 1) for v in (result.labels, truth[0])
        )
        shared = np.bincount(truth[0][result.labels == truth[0]], minlength=len(true))
        dice = {n: 2 * shared[n] / (drawn[n] + true[n]) for n in confidence if drawn[n] + true[n]}
        yield {
            "kind": kind,
            "failed": any(bool(dice.get(n, 1) < 0.5) for n in ids),
            "doubts": result.record.doubts,
            "pairs": [(confidence[n], dice[n]) for n in dice],
        }


def flagged(found, failed):
    chosen = [bool(outcome["doubts"]) for outcome in found if outcome["failed"] == failed]
    return f"{sum(chosen)} of {len(chosen)}" if chosen else ""


if __name__ == "__main__":
    given = arguments(__doc__, parts=list(STRANGERS))
    rows = []
    for name in given.parts:
        path = given.cache / "failures" / f"{name}.json"
        found = cached(path, lambda name=name: list(outcomes(given, name)))
        for kind in dict.fromkeys(outcome["kind"] for outcome in found):
            some = [outcome for outcome in found if outcome["kind"] == kind]
            pairs = np.reshape([pair for outcome in some for pair in outcome["pairs"]], (-1, 2))
            means = pairs.mean(axis=0) if len(pairs) else [0, 0]
            rank = f"{spearmanr(pairs).statistic:.2f}" if kind == "As given" else ""
            figures = (f"{mean:.3f}" for mean in means)
            rows.append([name, kind, flagged(some, True), flagged(some, False), *figures, rank])
    header = ["Set", "Scans", "Failed, flagged", "Others, flagged", "Confidence", "Dice", "Rank r"]
    print_table("Flags", header, rows)
