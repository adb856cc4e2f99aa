"""Spreading a person's corrections of a label map in 3D."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from atlasweave.fusion.propagation.edits import interpret
from atlasweave.fusion.propagation.features import Features, Scales, standardised
from atlasweave.fusion.propagation.outline import (
    SURROUNDINGS,
    moved,
    pixel_mm,
    sample_voxels,
    shape_score,
    signed_distance,
    surface,
)
from atlasweave.fusion.propagation.regression import Regression
from atlasweave.image.grid import Box, bounding_box
from atlasweave.image.volumes import Scan
from atlasweave.runtime.threads import thread_map

# These were fitted by gradient descent on atlases that were labelled from the others.
_LOCAL = Scales(
    position=0.12,
    normal=0.6,
    fine_mean=0.3,
    texture=0.5,
    inward_gradient=0.8,
    side=0.2,
    others_share=3,
)
"""Repeats a correction on the same stretch of the outline in nearby slices."""
_GLOBAL = Scales(
    normal=0.05,
    intensity=0.3,
    fine_mean=0.45,
    wide_mean=0.4,
    texture=0.1,
    gradient=0.5,
    inward_gradient=0.55,
    side=2.5,
    depth=0.2,
    own_share=0.5,
)
"""Ignores position, and so learns a bias of the whole outline."""
_SAMPLES = 1000
_NOISE = 0.12
_DEPTH_WEIGHT, _SHARE_WEIGHT = 0.8, 4.5
"""Of the old outline's score. By the second, flat faces hold better than corners."""
_LEAST_PRIOR = 0.05
"""Smoothing would wear a thin structure away, so every voxel starts this far on its own side."""
_CAUTION = 0.4
"""The further evidence that a change needs, at one error's thickness from an edit of its kind."""
_REACH = 30
"""Pixels from the edits' bounding box, beyond which nothing changes."""


@dataclass(frozen=True, eq=False)
class Refinement:
    labels: np.ndarray
    known: np.ndarray
    """The voxels that a person has edited or vouched for, in this round or an earlier one."""


def spread_corrections(
    scan: Scan, before: np.ndarray, after: np.ndarray, known: np.ndarray | None = None
) -> Refinement:
    """Redraw the labels around the edits that made `after` of `before`.

    The edited voxels and the `known` ones keep their labels. Elsewhere, a label gives way to
    another only if it did so somewhere in the edits. A voxel passes between two structures only
    if the scores of both say so.
    """
    edits = interpret(scan, before, after)
    labels, vouched, corrected = edits.labels, edits.known, edits.corrected
    if known is not None:
        np.copyto(labels, after, where=known)
        vouched |= known
    places, old, new = np.argwhere(corrected), before[corrected], after[corrected]
    structures = np.setdiff1d([old, new], 0).tolist()
    redraw = partial(_redrawn, scan, np.where(corrected, before, after), labels, vouched)
    changes = dict(zip(structures, thread_map(redraw, structures), strict=True))

    # A voxel that leaves becomes background if the nearest edit that took from its structure did.
    result, is_free, spacing_mm = labels.copy(), labels == 0, scan.grid.spacing_mm
    for label, (box, scores) in changes.items():
        if (is_taken := old == label).any():
            lost = np.argwhere(scores < 0) + [span.start for span in box]
            _, nearest = KDTree(places[is_taken] * spacing_mm).query(lost * spacing_mm)
            is_free[tuple(lost.T)] = True
            result[tuple(lost[new[is_taken][nearest] == 0].T)] = 0
    best = np.zeros(labels.shape, np.float32)
    for label, (box, scores) in changes.items():
        gained = (scores > best[box]) & is_free[box] & np.isin(labels[box], old[new == label])
        result[box][gained], best[box][gained] = label, scores[gained]
    return Refinement(result, vouched)


def _redrawn(
    scan: Scan, before: np.ndarray, after: np.ndarray, known: np.ndarray, label: int
) -> tuple[Box, np.ndarray]:
    """A box, and in it the score of each voxel that joins (+) or leaves (-) a structure."""
    unit_mm = pixel_mm(scan.grid)
    spacing = scan.grid.spacing_mm / unit_mm
    changed = bounding_box((before == label) != (after == label))
    box = scan.grid.grow(changed or scan.grid.whole, _REACH * unit_mm)
    image, before, known, is_now = scan.voxels[box], before[box], known[box], after[box] == label
    # Strokes have been grown already, and count as part of the old outline.
    was = np.where(known, before == label, is_now)
    is_edited = was != is_now
    depth = signed_distance(was, spacing, _REACH)
    thickness = np.percentile(np.abs(depth[is_edited]), 90)

    drawn_depth = signed_distance(is_now, spacing, 2 * SURROUNDINGS, known)
    to_outline = np.minimum(np.abs(depth), np.abs(drawn_depth) + 0.5)
    samples = sample_voxels(known, np.where(is_edited, 0, to_outline), _SAMPLES)
    features = Features(standardised(image, samples), depth, spacing, (before > 0) & ~was)
    prior = _DEPTH_WEIGHT * shape_score(depth) + _SHARE_WEIGHT * (features.own_share - 0.5)

    # A thick error reaches further than a thin one.
    local = replace(_LOCAL, position=_LOCAL.position / np.sqrt(thickness))
    scales = np.array([local.by_column(), _GLOBAL.by_column()])
    is_inside = is_now.take(samples)
    bounds = np.where(is_inside, 1, -1) - prior.take(samples)
    shift = Regression.fit_bounds(scales, features.at(samples), bounds, is_inside, noise=_NOISE)
    erased, painted = (KDTree(np.argwhere(m) * spacing) for m in (was > is_now, was < is_now))

    def score(voxels: np.ndarray) -> np.ndarray:
        rows, inside = features.at(voxels), is_now.take(voxels)
        to_edit = np.empty(len(voxels))
        for edits, chosen in (erased, inside), (painted, ~inside):
            to_edit[chosen], _ = edits.query(rows[chosen, :3])
        sides = np.where(inside, 1, -1)
        inertia = np.maximum(sides * prior.take(voxels), _LEAST_PRIOR)
        return sides * (inertia + _CAUTION * np.sqrt(to_edit / thickness)) + shift(rows)

    start = surface(is_now) | surface(is_edited)
    return box, moved(is_now, score, start, ~known & np.isfinite(image))
