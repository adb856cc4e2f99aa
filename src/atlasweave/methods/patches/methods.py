"""The methods that Wang et al. compare in "Geodesic Patch-based Segmentation" (MICCAI 2014)."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from atlasweave.fusion.graph_cut import graph_cut
from atlasweave.fusion.patches import Patches
from atlasweave.fusion.votes import majority_vote
from atlasweave.fusion.window import Voter, window_fusion
from atlasweave.image.offsets import cube_offsets
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.methods.estimate import Estimate
from atlasweave.methods.patches.alpha import choose_alpha
from atlasweave.methods.patches.atlases import AlignedAtlases, align
from atlasweave.methods.patches.options import (
    CoordinateOptions,
    EuclideanOptions,
    GeodesicOptions,
    PatchOptions,
    WindowOptions,
)
from atlasweave.methods.patches.pyramid import (
    Context,
    Pyramid,
    coordinate_context,
    disputes,
    distance_context,
    measured_from,
    radii,
    stencil_of,
)
from atlasweave.runtime.progress import report

_REFINING = "Comparing patches"


def _by_distances(
    aligned: AlignedAtlases, rough: SoftLabels | None, settings: Settings, options: EuclideanOptions
) -> SoftLabels:
    """`geodesic` and `euclidean`: context from the last estimate, renewed at each level."""
    pyramid = Pyramid.of(aligned, settings, options)
    coarsest, *finer = pyramid.grids
    gamma = None
    if isinstance(options, GeodesicOptions):
        gamma = (settings.region_mm / 3 if options.gamma_mm is None else options.gamma_mm) / 255
    coarse_mm = float(coarsest.spacing_mm.min())
    context = distance_context(
        reach_mm=options.reach_mm or 6 * coarse_mm, erosion_mm=coarse_mm / 2, gamma=gamma
    )
    examples = pyramid.examples(context, pyramid.grids)
    alpha = choose_alpha(pyramid, context, examples[0]) if options.alpha is None else options.alpha
    if rough:
        place = context(aligned.target, rough)
        estimate = pyramid.refine(disputes(rough.resampled(coarsest)), place, examples[0], alpha)
    elif options.start == "intersection":
        # It lies inside each atlas's structures, so the atlases measure from it too.
        fixed = measured_from(pyramid.intersection(), context)
        estimate = _by_fixed_context(pyramid, fixed, options.alpha, pyramid.vote(), levels=1)
    else:
        given = options.coordinate_alpha
        estimate = _by_fixed_context(pyramid, coordinate_context, given, pyramid.vote(), levels=1)
    for level, grid in enumerate(pyramid.grids):
        if level or not finer:
            place, contested = context(aligned.target, estimate), pyramid.boundaries(estimate, grid)
            grown = alpha * options.alpha_growth**level
            estimate = pyramid.refine(contested, place, examples[level], grown)
        report(_REFINING, level + 1, len(pyramid.grids))
    return estimate


def _by_coordinates(
    aligned: AlignedAtlases,
    rough: SoftLabels | None,
    settings: Settings,
    options: CoordinateOptions,
) -> SoftLabels:
    """`coordinates`: position in the aligned frame as context, at every level."""
    pyramid = Pyramid.of(aligned, settings, options)
    start = rough.resampled(pyramid.grids[0]) if rough else pyramid.vote()
    alpha, levels = options.coordinate_alpha, len(pyramid.grids)
    return _by_fixed_context(pyramid, coordinate_context, alpha, start, levels=levels)


def _by_fixed_context(
    pyramid: Pyramid, context: Context, alpha: float | None, estimate: SoftLabels, *, levels: int
) -> SoftLabels:
    """Refine over the coarsest `levels`, with a context that does not depend on the estimate."""
    grids = pyramid.grids[:levels]
    examples = pyramid.examples(context, grids)
    alpha = choose_alpha(pyramid, context, examples[0]) if alpha is None else alpha
    place = context(pyramid.aligned.target, estimate)
    for level, grid in enumerate(grids):
        contested = pyramid.boundaries(estimate, grid) if level else disputes(estimate)
        estimate = pyramid.refine(contested, place, examples[level], alpha)
        report(_REFINING, level + 1, len(pyramid.grids))
    return estimate


def _by_window(
    aligned: AlignedAtlases, rough: SoftLabels | None, _: Settings, options: WindowOptions
) -> SoftLabels:
    """Coupé et al. (2011): every patch in a window, wherever any atlas has a structure."""
    grid = aligned.target.grid
    vote = majority_vote(aligned.labels)
    union = vote.total() > 0
    if rough:
        union |= rough.resampled(grid).total() > 0
    stencils = [stencil_of(grid, options)]
    voters = [
        Voter.of(Patches(scan.voxels, stencils), labels)
        for scan, labels in zip(aligned.scans, aligned.labels, strict=True)
    ]
    window = cube_offsets(radii(options.window // 2, grid, thin=options.thin))
    target = Patches(aligned.target.voxels, stencils).at
    return window_fusion(
        target, voters, vote.labels(), union, window=window, sharpness=options.sharpness
    )


def _segment(
    fuse: Callable[..., SoftLabels], library: Library, target: Target, options: PatchOptions
) -> Estimate:
    aligned = align(library, target, options)
    if aligned is None:
        doubt = "Once aligned, the atlases' structures lie outside the scan."
        return Estimate(SoftLabels(target.scan.grid, {}), (), doubts=(doubt,))
    rough = target.rough_labels
    start = SoftLabels.of(rough) if rough and np.any(rough.voxels) else None
    result = fuse(aligned, start, library.settings, options)
    if options.graph_cut:
        result = SoftLabels.of(graph_cut(result, aligned.target, smoothness=options.smoothness))
    return Estimate(result, aligned.names)


METHODS: dict[str, Callable[..., Estimate]] = {
    "geodesic": partial(_segment, _by_distances),
    "euclidean": partial(_segment, _by_distances),
    "coordinates": partial(_segment, _by_coordinates),
    "window": partial(_segment, _by_window),
}


def _presets(default: PatchOptions) -> dict[str, PatchOptions]:
    """The paper's two experiments, in as many of their settings as a method has."""
    both: dict[str, Any] = {"thin": False, "sharpness": 1.0, "most_patches": None}
    both |= {"alpha_growth": 1.0, "gamma_mm": 100.0}
    papers: dict[str, dict[str, Any]] = {
        "paper-cardiac": {
            "atlases": None,
            "levels": 3,
            "start": "intersection",
            "graph_cut": False,
        },
        "paper-abdomen": {
            "atlases": 50,
            "voxel_mm": 1.0,
            "levels": 3,
            "coarsest_mm": 4.0,
            "start": "coordinates",
            "graph_cut": True,
        },
    }
    return {"default": default} | {
        name: replace(default, **{k: v for k, v in (both | paper).items() if hasattr(default, k)})
        for name, paper in papers.items()
    }


PRESETS = {
    "geodesic": _presets(GeodesicOptions()),
    "euclidean": _presets(EuclideanOptions()),
    "coordinates": _presets(CoordinateOptions()),
    "window": _presets(WindowOptions()),
}
