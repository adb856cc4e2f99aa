"""Filling the gaps between drawn slices, by their shapes and by the image."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from atlasweave.fusion.propagation.outline import (
    BAND,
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
from atlasweave.image.grid import Box, Grid, hull
from atlasweave.image.soft_labels import label_boxes
from atlasweave.image.volumes import UNANNOTATED, Scan
from atlasweave.runtime.threads import thread_map

_WIDEST_GAP_MM, _WIDEST_GAP_SLICES = 40, 12
"""A gap that is wider than both stays unannotated."""
_REACH = 40
"""Pixels, up to which depths are measured."""
_TAPER = 1.5
"""A structure that the next drawn slice lacks ends after `_TAPER ** -0.5` of the gap."""
# These were chosen by drawing every fifth slice of complete atlases.
_KERNEL = Similarity(
    per_pixel=1 / 20, intensity=1.2, local_mean=0.4, wide_mean=0.5, texture=1.5, normal=0.2
)
_SAMPLES = 1000
_NOISE = 0.2
_IMAGE_WEIGHT = 4
_BULGE = 0.25
"""Added to every score, since chords cut a rounded structure short."""


@dataclass(frozen=True, eq=False)
class _Gaps:
    """Along one axis: the steps from each voxel to the annotated ones before and after it."""

    axis: int
    back: np.ndarray
    ahead: np.ndarray
    """Both are 0 for a voxel that is annotated, and one is negative at an end of the scan."""
    fillable: np.ndarray

    @classmethod
    def along(cls, axis: int, annotated: np.ndarray, grid: Grid) -> _Gaps:
        widest = max(_WIDEST_GAP_MM / grid.spacing_mm[axis], _WIDEST_GAP_SLICES)
        back = _steps_back(annotated, axis)
        ahead = np.flip(_steps_back(np.flip(annotated, axis), axis), axis)
        size = annotated.shape[axis]
        places = _places(annotated, axis)
        is_first, is_last = back > places, ahead >= size - places
        widths = back + ahead
        between = ~annotated & ~is_first & ~is_last & (widths <= widest)
        # What is left at an end of the scan is filled if it is no wider than those gaps.
        usual = np.median(widths[between]) if between.any() else 0
        at_end = (is_first ^ is_last) & (widths <= usual)
        back, ahead = np.where(is_first, -ahead, back), np.where(is_last, -back, ahead)
        return cls(axis, back, ahead, between | at_end)

    @property
    def widest(self) -> int:
        return int(np.max(np.abs(self.back) + np.abs(self.ahead), where=self.fillable, initial=0))


def fill_gaps(scan: Scan, indices: np.ndarray, annotated: np.ndarray) -> np.ndarray:
    """Structure indices in which only wide or open-ended gaps are left as `UNANNOTATED`."""
    drawn = np.where(annotated, indices, 0).astype(np.uint16)
    result = np.where(annotated, drawn, np.uint16(UNANNOTATED))
    every_axis = (_Gaps.along(axis, annotated, scan.grid) for axis in range(3))
    gaps = [each for each in every_axis if each.fillable.any()]
    if not (gaps and (boxes := label_boxes(drawn))):
        return result
    fillable = np.logical_or.reduce([each.fillable for each in gaps])
    margins_mm = np.full(3, SURROUNDINGS * pixel_mm(scan.grid))
    for each in gaps:
        margins_mm[each.axis] = (each.widest + 1) * scan.grid.spacing_mm[each.axis]
    boxes = {index: scan.grid.grow(box, margins_mm) for index, box in boxes.items()}
    score = partial(_scores, scan, annotated, fillable, gaps)
    scores = thread_map(lambda index: score(boxes[index], drawn[boxes[index]] == index), boxes)
    likeliest, best = np.zeros_like(drawn), np.full(drawn.shape, -np.inf, np.float32)
    for (index, box), values in zip(boxes.items(), scores, strict=True):
        np.copyto(likeliest[box], index, where=values > best[box])
        np.maximum(best[box], values, out=best[box])
    is_inside = best > 0
    if len(boxes) > 1:
        # Two structures that touch may both shrink from their border. Their union does not.
        box = hull(boxes.values())
        is_near = best[box] > shape_score(np.array(-BAND))
        is_inside[box] |= is_near & (score(box, drawn[box] > 0) > 0)
    np.copyto(result, likeliest * is_inside, where=fillable)
    return result


def _scores(
    scan: Scan,
    annotated: np.ndarray,
    fillable: np.ndarray,
    gaps: list[_Gaps],
    box: Box,
    mask: np.ndarray,
) -> np.ndarray:
    """A drawn mask's score in a box. It is positive inside the filled structure."""
    spacing, annotated = scan.grid.spacing_mm / pixel_mm(scan.grid), annotated[box]
    total, weight = np.zeros((2, *mask.shape), np.float32)
    for each in gaps:
        depth, widths = _interpolated(mask, annotated, spacing, each, box)
        share = (each.fillable[box] | annotated) / np.square(
            widths * spacing[each.axis], dtype="f4"
        )
        total += share * depth
        weight += share
    depth = np.divide(total, weight, out=np.full_like(total, -_REACH), where=weight > 0)
    prior = shape_score(depth) + np.float32(_BULGE)
    samples = sample_voxels(annotated, np.abs(depth), _SAMPLES)
    features = Features.of(scan.voxels[box], depth, spacing, samples)
    sides = np.where(mask.take(samples), _IMAGE_WEIGHT, -_IMAGE_WEIGHT)
    appearance = Regression.fit(_KERNEL.scales[None], features.at(samples), sides, noise=_NOISE)

    def score(voxels: np.ndarray) -> np.ndarray:
        return prior.take(voxels) + appearance(features.at(voxels))

    changes = moved(depth > 0, score, surface(depth > 0), fillable[box])
    return np.where(changes, changes, prior)


def _interpolated(
    mask: np.ndarray, annotated: np.ndarray, spacing: np.ndarray, gaps: _Gaps, box: Box
) -> tuple[np.ndarray, np.ndarray]:
    """In-slice depths, blended across the gaps of one axis; and those gaps' widths in slices."""
    axis, back, ahead = gaps.axis, gaps.back[box], gaps.ahead[box]
    slices_apart = np.where(np.arange(3) == axis, 2 * _REACH, spacing)
    depth = signed_distance(mask, slices_apart, _REACH, annotated)
    deepest = depth.max(axis=tuple({0, 1, 2} - {axis})) + 0.5
    places = _places(mask, axis)
    ends = [np.clip(end, 0, len(deepest) - 1) for end in (places - back, places + ahead)]
    first, second = (np.take_along_axis(depth, end, axis) for end in ends)
    first_peak, second_peak = (deepest[end] for end in ends)
    widths = np.maximum(np.abs(back) + np.abs(ahead), 1)
    share = np.abs(back) / widths.astype(np.float32)
    blend = first + share * (second - first)
    np.copyto(blend, first - _TAPER * first_peak * share**2, where=second_peak < 0)
    np.copyto(blend, second - _TAPER * second_peak * (1 - share) ** 2, where=first_peak < 0)
    np.copyto(blend, -_REACH, where=(first_peak < 0) & (second_peak < 0))
    return blend, widths


def _places(voxels: np.ndarray, axis: int) -> np.ndarray:
    """Each voxel's index along an axis, in a shape that broadcasts."""
    return np.indices(voxels.shape, np.int16, sparse=True)[axis]


def _steps_back(annotated: np.ndarray, axis: int) -> np.ndarray:
    """To the last annotated voxel, or else to just before the scan."""
    places = _places(annotated, axis)
    return places - np.maximum.accumulate(np.where(annotated, places, np.int16(-1)), axis)
