"""The weight of spatial context, chosen at the coarsest level by labelling held-out atlases."""

from collections.abc import Sequence

import numpy as np

from atlasweave.fusion.global_search import LabelledPatches, QueryVoxels, global_fusion
from atlasweave.fusion.votes import has_vote
from atlasweave.methods.patches.pyramid import Context, Pyramid
from atlasweave.runtime.progress import tracked_map

_CANDIDATES = np.array([250, 1000, 4000, 16000])
"""Squared grey levels for a step of one coarse voxel."""
_HELD_OUT = 3
_VALIDATION_VOXELS = 400
_VALIDATION_PATCHES = 60_000
_TOLERANCE = 1.05


def choose_alpha(pyramid: Pyramid, context: Context, examples: Sequence[LabelledPatches]) -> float:
    """The largest alpha that labels a sample of voxels about as well as any.

    A held-out atlas takes its context from the others' vote, since a target has no true labels.
    """
    alphas = _CANDIDATES / pyramid.grids[0].spacing_mm.min() ** 2
    if len(examples) < 3:
        return float(alphas[len(alphas) // 2])
    step = sum(len(atlas.labels) for atlas in examples) // _VALIDATION_PATCHES + 1
    thinned = [atlas.thinned(step) for atlas in examples]
    k, sharpness = max(pyramid.options.k // step, 1), pyramid.options.sharpness

    def error_counts(n: int) -> list[int]:
        scan, start = pyramid.aligned.scans[n], pyramid.vote(without=n)
        query_voxels = QueryVoxels.of(start, radii=np.zeros(3, int)).thinned(_VALIDATION_VOXELS)
        samples = pyramid.samples(scan, context(scan, start), start.grid, query_voxels.voxels)
        truth = pyramid.coarse_labels[n].voxels[tuple(query_voxels.voxels.T)]
        others = thinned[:n] + thinned[n + 1 :]
        votes = (
            global_fusion(
                query_voxels, samples, others, alpha=a, k=k, recall=1, sharpness=sharpness
            )
            for a in alphas
        )
        return [np.sum((vote.labels[:, 0] != truth) & has_vote(truth)) for vote in votes]

    totals = np.sum(tracked_map("Weighing spatial context", error_counts, range(_HELD_OUT)), axis=0)
    return float(alphas[totals <= _TOLERANCE * totals.min()].max())
