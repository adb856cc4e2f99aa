"""The geodesic paper's comparison: kinds of context, window sizes, spoiled alignment, exact search.

Each result is kept in the cache folder, so a stopped run resumes. One thread, CPU time.
"""

from dataclasses import replace
from functools import lru_cache, partial
from unittest.mock import patch

import numpy as np
from common import cached, parser_for, print_table, timed
from patch_common import COARSE_ABDOMEN, library_of, scans_to_test, target_and_truth

from atlasweave.evaluation.scores import score_labels
from atlasweave.fusion import global_search
from atlasweave.fusion.global_search import global_fusion
from atlasweave.fusion.nearest import nearest
from atlasweave.methods.labelling import canonical_labels
from atlasweave.methods.patches import pyramid as patch_pyramid
from atlasweave.methods.patches.atlases import align
from atlasweave.methods.patches.options import PatchOptions
from atlasweave.methods.registry import choose_method
from atlasweave.runtime.hashes import digest
from atlasweave.runtime.threads import use_threads

SCANS = {"hippocampus": 10, "cardiac": 10, "abdomen": 3}
CONTEXTS = ("geodesic", "euclidean", "coordinates")
WINDOWS = {"hippocampus": (3, 5, 7, 9), "cardiac": (3, 5, 7, 9, 11), "abdomen": (3, 7)}
ORGANS = {"liver": [6], "spleen": [1], "kidneys": [2, 3], "pancreas": [11]}


class PatchStudy:
    def __init__(self, arguments, name, *, scans=None, reduced=True):
        self.name, self.cache = name, arguments.cache
        self.library = library_of(arguments.data / name, arguments.cache)
        count = arguments.scans or SCANS[name]
        self.images = scans_to_test(arguments.data / name, count)[: arguments.scans or scans]
        self.common = COARSE_ABDOMEN if name == "abdomen" and reduced else {}

    def run(self, method, *, preset="default", audit=False, **options):
        chosen = choose_method(method, preset=preset, options=self.common | options)

        def one(image):
            target, truth = _prepared(image, self.library)
            auditor = Auditor()
            with (
                patch.object(global_search, "nearest", auditor.nearest if audit else nearest),
                patch.object(
                    patch_pyramid, "global_fusion", auditor.fusion if audit else global_fusion
                ),
            ):
                seconds, estimate = timed(chosen, self.library, target)
            scores = score_labels(canonical_labels(estimate, target), truth)
            dice = {score.id: score.dice for score in scores if score.true_ml}
            return {"dice": dice, "seconds": seconds - auditor.seconds} | auditor.summary()

        folder = self.cache / "patches" / "results" / digest(chosen, audit)
        return [cached(folder / f"{image.name}.json", partial(one, image)) for image in self.images]

    def table(self, title, results):
        groups = {structure.name: [n] for n, structure in enumerate(self.library.structures, 1)}
        groups = ORGANS if self.name == "abdomen" else groups
        first = means(next(iter(results.values())))
        rows = [
            [
                label,
                *(f"{np.nanmean(means(scans, indices)):.3f}" for indices in groups.values()),
                f"{means(scans).mean():.3f}",
                paired(means(scans) - first),
                f"{np.mean([scan['seconds'] for scan in scans]):.1f}",
            ]
            for label, scans in results.items()
        ]
        header = ["Method", *groups, "All", "Less first row", "CPU s"]
        print_table(f"{self.name}, {len(self.images)} scans: {title}", header, rows)


class Auditor:
    """Repeats samples of a method's searches, and of its voxels' votes, with the exact search."""

    def __init__(self):
        self.recalls, self.agreements, self.seconds = [], [], 0.0

    def nearest(self, vectors, queries, k, *, weights, recall):
        found = nearest(vectors, queries, k, weights=weights, recall=recall)
        if recall < 1:
            step = len(queries) // 100 + 1
            seconds, exact = timed(nearest, vectors, queries[::step], k, weights=weights)
            share = np.mean(found.distances[::step] <= exact.distances[:, -1:])
            self.recalls.append((share, len(queries)))
            self.seconds += seconds
        return found

    def fusion(self, query_voxels, target, atlases, **options):
        votes = global_fusion(query_voxels, target, atlases, **options)
        step = -(-len(query_voxels.voxels) // 1000)
        fewer = replace(target, patches=target.patches[::step], context=target.context[::step])
        options["recall"] = 1
        seconds, exact = timed(global_fusion, query_voxels.thinned(1000), fewer, atlases, **options)
        self.agreements.append(np.mean(exact.labels[:, 0] == votes.labels[::step, 0]))
        self.seconds += seconds
        return votes

    def summary(self):
        if not self.recalls:
            return {}
        shares, counts = zip(*self.recalls, strict=True)
        return {"recall": np.average(shares, weights=counts), "same": np.mean(self.agreements)}


@lru_cache(maxsize=20)
def _prepared(image, library):
    """A test scan, once the atlases' stored work is done and the shared kernels are loaded."""
    target, truth = target_and_truth(image, library)
    align(library, target, PatchOptions(atlases=1))
    return target, truth


def means(scans, indices=None):
    """Each scan's mean Dice over some structures."""
    chosen = [
        [dice for index, dice in scan["dice"].items() if not indices or int(index) in indices]
        for scan in scans
    ]
    return np.array([np.mean(dice) if dice else np.nan for dice in chosen])


def paired(differences):
    """Their mean and its standard error."""
    if len(differences) < 2 or not differences.any():
        return ""
    return f"{differences.mean():+.4f} ± {differences.std(ddof=1) / len(differences) ** 0.5:.4f}"


def methods(arguments):
    for name in arguments.sets:
        study = PatchStudy(arguments, name)
        results = {method: study.run(method) for method in CONTEXTS}
        results |= {f"window {n}": study.run("window", window=n) for n in WINDOWS[name]}
        if name != "abdomen":
            results["geodesic, graph cut"] = study.run("geodesic", graph_cut=True)
        study.table("default options", results)


def paper(arguments):
    study = PatchStudy(arguments, "cardiac", scans=5)
    results = {name: study.run(name, preset="paper-cardiac") for name in (*CONTEXTS, "window")}
    study.table("preset paper-cardiac", results | {"geodesic, default": study.run("geodesic")})


def spoiled(arguments):
    shifts, rows = (0, 10, 20, 40), []
    for name in (
        name for name in arguments.sets if name != "hippocampus"
    ):  # its crops are 35 mm wide
        study = PatchStudy(arguments, name, scans=2 if name == "abdomen" else 5)
        for method in ("geodesic", "window"):
            runs = [study.run(method, misalignment_mm=float(mm)) for mm in shifts]
            rows.append([name, method, *(f"{means(scans).mean():.3f}" for scans in runs)])
    header = ["Set", "Method", *(f"{mm} mm" for mm in shifts)]
    print_table("Mean Dice with each atlas moved in a random direction", header, rows)


def exact(arguments):
    rows = []
    for name in (name for name in arguments.sets if name != "cardiac"):
        study = PatchStudy(arguments, name, scans=2 if name == "abdomen" else 5, reduced=False)
        results = {"geodesic": (fast := study.run("geodesic", audit=True))}
        if name == "hippocampus":
            results["geodesic, exact search"] = study.run("geodesic", recall=1)
        study.table("full resolution, all atlases", results)
        recalls, same = ([scan[key] for scan in fast] for key in ("recall", "same"))
        rows.append(
            [name, *(f"{value:.3f}" for value in (np.mean(recalls), min(recalls), np.mean(same)))]
        )
    header = ["Set", "Recall", "Worst scan", "Voxels labelled alike"]
    print_table("The fast search against the exact one, on samples", header, rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (methods, paper, spoiled, exact)}
    parser = parser_for(__doc__, parts=list(parts))
    parser.add_argument("--sets", nargs="+", choices=SCANS, default=list(SCANS))
    parser.add_argument("--scans", type=int, help="test scans per set, instead of the usual few")
    arguments = parser.parse_args()
    with use_threads(1):
        for part in arguments.parts:
            parts[part](arguments)
