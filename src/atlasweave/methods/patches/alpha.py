"""The weight of spatial context, chosen at the coarsest level by labelling held-out atlases."""

from collections.abc import Sequence

import numpy as np

from atlasweave.fusion.global_search import Examples, Questions, global_fusion
from atlasweave.image.volumes import OUTSIDE
from atlasweave.methods.patches.pyramid import Context, Pyramid
from atlasweave.runtime.progress import tracked_map

_LADDER = np.array([250, 1000, 4000, 16000])
"""Squared grey levels for a step of one coarse voxel."""
_HELD_OUT = 3
_TRIAL_VOXELS = 400
_TRIAL_PATCHES = 60_000
_TOLERANCE = 1.05


def choose_alpha(pyramid: Pyramid, context: Context, examples: Sequence[Examples]) -> float:
    """The largest alpha that labels a sample of voxels about as well as any.

    A held-out atlas takes its context from the others' vote, since a target has no true labels.
    """
    alphas = _LADDER / pyramid.grids[0].spacing_mm.min() ** 2
    if len(examples) < 3:
        return float(alphas[len(alphas) // 2])
    step = sum(len(own.labels) for own in examples) // _TRIAL_PATCHES + 1
    thinned = [own.thinned(step) for own in examples]
    k, sharpness = max(pyramid.options.k // step, 1), pyramid.options.sharpness

    def errors(n: int) -> list[int]:
        scan, start = pyramid.aligned.scans[n], pyramid.vote(without=n)
        questions = Questions.of(start, radii=np.zeros(3, int)).thinned(_TRIAL_VOXELS)
        samples = pyramid.samples(scan, context(scan, start), start.grid, questions.voxels)
        truth = pyramid.coarse_labels[n].voxels[tuple(questions.voxels.T)]
        others = thinned[:n] + thinned[n + 1 :]
        votes = (
            global_fusion(questions, samples, others, alpha=a, k=k, recall=1, sharpness=sharpness)
            for a in alphas
        )
        return [np.sum((own.labels[:, 0] != truth) & (truth != OUTSIDE)) for own in votes]

    totals = np.sum(tracked_map("Weighing spatial context", errors, range(_HELD_OUT)), axis=0)
    return float(alphas[totals <= _TOLERANCE * totals.min()].max())
