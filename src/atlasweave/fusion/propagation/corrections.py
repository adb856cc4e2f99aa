"""Spreading a person's corrections of a label map in 3D."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.spatial import KDTree

from atlasweave.fusion.propagation.edits import interpret
from atlasweave.fusion.propagation.outline import (
    SURROUNDINGS,
    Features,
    Similarity,
    moved,
    pixel_mm,
    sample_voxels,
    shape_score,
    signed_distance,
    surface,
)
from atlasweave.fusion.propagation.regression import Regression
from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Box, bounding_box
from atlasweave.image.volumes import Scan
from atlasweave.runtime.threads import thread_map

# These were chosen on atlases that were labelled from the others.
_KERNELS = (
    Similarity(per_pixel=1 / 8, intensity=0.3, local_mean=0, wide_mean=0.1, texture=0.2, normal=2),
    Similarity(
        per_pixel=1 / 18, intensity=1, local_mean=0.4, wide_mean=0.5, texture=1.5, normal=0.15
    ),
)
_SAMPLES = 1000
_NOISE = 1.0
_DEEPEST = 6
"""Pixels. The old outline is no surer of what lies deeper than this."""
_FLATNESS = 5
"""The weight of the smoothed mask, by which flat faces hold better than corners."""
_MARGIN_POWER = 0.15
"""A known voxel's score must reach its depth in the corrected slice, to this power."""
_USUAL_THICKNESS, _THICKNESS_POWER = 4, 0.6
"""A thick error reaches further than a thin one, so kernels widen with its depth in pixels."""
_LEAST_PRIOR = 0.3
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
    labels, vouched, edited = edits.labels, edits.known, edits.corrected
    before = np.where(edited, before, after)
    if known is not None:
        np.copyto(labels, after, where=known)
        vouched |= known
    places = np.argwhere(edited)
    old, new = before[edited], after[edited]
    structures = np.setdiff1d([old, new], 0).tolist()
    redraw = partial(_redrawn, scan, before, labels, vouched)
    changes = dict(zip(structures, thread_map(redraw, structures), strict=True))
    result, best = labels.copy(), np.zeros(labels.shape, np.float32)
    is_free = labels == 0
    for label, (box, scores) in changes.items():
        if (was := old == label).any():
            lost = np.argwhere(scores < 0) + [span.start for span in box]
            _, nearest = KDTree(places[was] * scan.grid.spacing_mm).query(
                lost * scan.grid.spacing_mm
            )
            is_free[tuple(lost.T)] = True
            result[tuple(lost[new[was][nearest] == 0].T)] = 0
    for label, (box, scores) in changes.items():
        gained = (scores > best[box]) & is_free[box] & np.isin(labels[box], old[new == label])
        result[box][gained], best[box][gained] = label, scores[gained]
    return Refinement(result, vouched)


def _redrawn(
    scan: Scan, before: np.ndarray, after: np.ndarray, known: np.ndarray, label: int
) -> tuple[Box, np.ndarray]:
    """A box, and in it the score of each voxel that joins (+) or leaves (-) a structure."""
    was, is_now, unit_mm = before == label, after == label, pixel_mm(scan.grid)
    box = scan.grid.grow(bounding_box(was != is_now) or scan.grid.whole, _REACH * unit_mm)
    spacing = scan.grid.spacing_mm / unit_mm
    was, is_now, known = was[box], is_now[box], known[box]
    # Strokes have been grown already, and count as part of the old outline.
    was = np.where(known, was, is_now)
    depth = signed_distance(was, spacing, _REACH)
    thickness = np.percentile(np.abs(depth[was != is_now]), 90)
    prior = shape_score(depth.clip(-_DEEPEST, _DEEPEST))
    prior += _FLATNESS * (gaussian(was, 1 / spacing) - 0.5)
    drawn_depth = np.abs(signed_distance(is_now, spacing, 2 * SURROUNDINGS, known)) + 0.5
    distance = np.where(was != is_now, 0, np.minimum(np.abs(depth), drawn_depth))
    samples = sample_voxels(known, distance, _SAMPLES)
    features = Features.of(scan.voxels[box], depth, spacing, samples)
    scales = np.array([kernel.scales for kernel in _KERNELS])
    scales[:, :3] /= (thickness / _USUAL_THICKNESS) ** _THICKNESS_POWER
    is_inside = is_now.take(samples)
    margins = np.where(is_inside, 1, -1) * drawn_depth.take(samples) ** _MARGIN_POWER
    shift = Regression.fit_bounds(
        scales, features.at(samples), margins - prior.take(samples), is_inside, noise=_NOISE
    )

    erased, painted = (KDTree(np.argwhere(m) * spacing) for m in (was > is_now, was < is_now))

    def score(voxels: np.ndarray) -> np.ndarray:
        rows, inside = features.at(voxels), is_now.take(voxels)
        to_edit = np.empty(len(voxels))
        for edits, chosen in (erased, inside), (painted, ~inside):
            to_edit[chosen], _ = edits.query(rows[chosen, :3])
        sides = np.where(inside, 1, -1)
        inertia = np.maximum(sides * prior.take(voxels), _LEAST_PRIOR)
        return sides * (inertia + _CAUTION * np.sqrt(to_edit / thickness)) + shift(rows)

    start = surface(is_now) | surface(was != is_now)
    return box, moved(is_now, score, start, ~known & np.isfinite(scan.voxels[box]))
