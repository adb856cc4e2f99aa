"""The geodesic transform against FastGeodis, and the k nearest patches against Faiss.

One thread, CPU time. FastGeodis needs torch, `setuptools<78` and `--no-build-isolation`.
"""

from functools import partial
from unittest.mock import patch

import numpy as np
from common import parser_for, print_table, timed
from patch_common import COARSE_ABDOMEN, library_of, scans_to_test, target_and_truth

from atlasweave.fusion import global_search
from atlasweave.fusion.geodesic import geodesic_distance
from atlasweave.fusion.nearest import nearest
from atlasweave.image.resample import rescale_scan, warp_labels
from atlasweave.methods.registry import choose_method
from atlasweave.runtime.threads import use_threads

K, RECALL, SAMPLE = 40, 0.9, 2000
GAMMA, EXCESS, CONVERGED = 0.33, 0.01, 10


def geodesic(data, cache):
    """Their step costs differ, so each runs until it is within 1% of its own converged result."""
    import FastGeodis
    import torch

    torch.set_num_threads(1)
    library = library_of(data / "abdomen", cache)
    atlas = library.atlases[0]
    scan = rescale_scan(
        library.settings.windowed(atlas.scan()), atlas.orientation.grid.coarsened(3)
    )
    seeds = warp_labels(atlas.labels(), scan.grid).voxels == 1
    spacing = scan.grid.spacing_mm.tolist()
    image, mask = (
        torch.from_numpy(array.astype("f4"))[None, None] for array in (scan.voxels, ~seeds)
    )

    def ours(sweeps):
        return geodesic_distance(scan.voxels, seeds, spacing_mm=spacing, gamma=GAMMA, sweeps=sweeps)

    def theirs(function, sweeps):
        return function(image, mask, spacing, 1e10, GAMMA / (1 + GAMMA), sweeps).numpy()

    def measure(run):
        final = run(CONVERGED).mean()
        for sweeps in range(1, CONVERGED + 1):
            seconds, found = timed(run, sweeps)
            if found.mean() <= (1 + EXCESS) * final:
                return sweeps, seconds

    runs = {
        "atlasweave": ours,
        "FastGeodis": partial(theirs, FastGeodis.generalised_geodesic3d),
        "FastGeodis, Toivanen": partial(theirs, FastGeodis.generalised_geodesic3d_toivanen),
    }
    results = {name: measure(run) for name, run in runs.items()}
    ours_s = results["atlasweave"][1]
    print_table(
        f"Geodesic transform of {seeds.size / 1e6:.1f} million CT voxels, to within 1%",
        ["Code", "Sweeps", "CPU s", "Times ours"],
        [[name, n, f"{s:.3f}", f"{s / ours_s:.1f}"] for name, (n, s) in results.items()],
    )


def real_search(dataset, cache, options):
    """The largest search among at most 200,000 patches that `geodesic` makes on a scan."""
    library = library_of(dataset, cache)
    target, _ = target_and_truth(scans_to_test(dataset, 1)[0], library)
    with patch.object(global_search, "nearest", wraps=nearest) as spy:
        choose_method("geodesic", options=options)(library, target)
    calls = [call for call in spy.call_args_list if len(call.args[0]) <= 200_000]
    call = max(calls, key=lambda call: len(call.args[0]) * len(call.args[1]))
    return *call.args[:2], call.kwargs["weights"]


def faiss_indices(count, width):
    """Factory strings, with the parameter that trades time for recall."""
    for cells in (int(np.sqrt(count) / 3), int(np.sqrt(count))):
        for codes in ("Flat", "SQ8", f"PQ{width // 2}x4fs,RFlat"):
            yield f"IVF{cells},{codes}", "nprobe"
    yield "HNSW16", "efSearch"


def neighbours(data, cache):
    """Faiss is tuned free of charge. Its search time is scaled up from 2,000 of the queries."""
    import faiss

    faiss.omp_set_num_threads(1)
    for name, options in (("hippocampus", {}), ("abdomen", COARSE_ABDOMEN)):
        vectors, queries, weights = real_search(data / name, cache, options)
        drawn = np.random.default_rng(1).choice(len(queries), SAMPLE, replace=False)
        share = len(queries) / SAMPLE
        points, asked = (
            np.pad(array * np.sqrt(weights, dtype="f4"), ((0, 0), (0, -len(weights) % 8)))
            for array in (vectors, queries[drawn])
        )
        exact_seconds, exact = timed(nearest, vectors, queries[drawn], K, weights=weights)
        recall_of = partial(recall, points, asked, exact.distances[:, -1:])
        wanted = choose_method("geodesic").options.recall
        ours_s, found = timed(nearest, vectors, queries, K, weights=weights, recall=wanted)
        results = [
            ("atlasweave", recall_of(found.rows[drawn]), ours_s),
            ("atlasweave, exact", recall_of(exact.rows), exact_seconds * share),
        ]
        for factory, parameter in (("Flat", None), *faiss_indices(*points.shape)):
            index = faiss.index_factory(points.shape[1], factory)
            if "RFlat" in factory:
                index.k_factor = 3
            if parameter == "nprobe":  # its defaults would train for longer than pays
                clustering = faiss.extract_index_ivf(index).cp
                clustering.niter, clustering.max_points_per_centroid = 4, 40
            building = timed(index.train, points)[0] + timed(index.add, points)[0]
            for value in (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 26, 32, 40, 48, 64, 96, 128):
                if parameter:
                    faiss.ParameterSpace().set_index_parameter(index, parameter, value)
                seconds, (_, rows) = timed(index.search, asked, K)
                if recall_of(rows) >= RECALL:
                    break
            results.append((f"Faiss {factory}", recall_of(rows), building + seconds * share))
        print_table(
            f"{name}: {K} nearest of {len(vectors):,} patches of {len(weights)} numbers, "
            f"for {len(queries):,} queries, build included",
            ["Index", "Recall", "CPU s", "Times ours"],
            [[index, f"{r:.3f}", f"{s:.2f}", f"{s / ours_s:.1f}"] for index, r, s in results],
        )


def recall(points, asked, farthest, rows):
    """By distance, since among equally near patches any will do."""
    distances = np.square(points[rows] - asked[:, None]).sum(axis=2)
    return np.mean((distances <= farthest * (1 + 1e-5)) & (rows >= 0))


if __name__ == "__main__":
    parts = {"geodesic": geodesic, "neighbours": neighbours}
    arguments = parser_for(__doc__, parts=list(parts)).parse_args()
    with use_threads(1):
        for part in arguments.parts:
            parts[part](arguments.data, arguments.cache)
