"""Filling the gaps between drawn slices, by their shapes and by the image."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from atlasweave.fusion.propagation.carry import carried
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
from atlasweave.image.grid import Box, Grid
from atlasweave.image.soft_labels import label_boxes
from atlasweave.image.volumes import UNANNOTATED, Scan
from atlasweave.runtime.threads import thread_map

_WIDEST_GAP_MM, _WIDEST_GAP_SLICES = 40, 12
"""A gap that is wider than both stays unannotated."""
_REACH = 40
"""Pixels, up to which depths are measured."""
# The rest were chosen by drawing every fifth slice of complete atlases.
_TAPER = 5
"""By shape alone, a structure that the next drawn slice lacks ends after `1 / _TAPER` of a gap."""
_KERNEL = Scales(
    position=0.05,
    intensity=0.5,
    fine_mean=1.1,
    local_mean=0.9,
    wide_mean=0.7,
    texture=2,
    gradient=1.5,
    inward_gradient=1.1,
)
_SAMPLES = 1000
_NOISE = 0.12
_APPEARANCE_WEIGHT, _CARRIED_WEIGHT = 10, 5
"""Against 1 for the interpolated shape."""
_BULGE_PER_SLICE, _LARGEST_BULGE = 0.75, 3
"""Added to a score for each slice that a gap lacks, as chords cut a rounded structure short."""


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

    def widths(self, box: Box) -> np.ndarray:
        """In slices, from one annotated voxel to the next. It is 1 at an annotated voxel."""
        return np.maximum(np.abs(self.back[box]) + np.abs(self.ahead[box]), 1)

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
    likeliest, best = np.zeros_like(drawn), np.zeros(drawn.shape, np.float32)
    for (index, box), values in zip(boxes.items(), scores, strict=True):
        np.copyto(likeliest[box], index, where=values > best[box])
        np.maximum(best[box], values, out=best[box])
    np.copyto(result, likeliest, where=fillable)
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
    weights = [
        (each.fillable[box] | annotated)
        / np.square(each.widths(box) * spacing[each.axis], dtype=np.float32)
        for each in gaps
    ]

    def blended(by_axis: Iterable[np.ndarray], elsewhere: float = 0) -> np.ndarray:
        """Where gaps along several axes meet, the narrowest counts most."""
        total = sum(weight * values for weight, values in zip(weights, by_axis, strict=True))
        weight, result = sum(weights), np.full(mask.shape, elsewhere, np.float32)
        return np.divide(total, weight, out=result, where=weight > 0)

    depth = blended((_interpolated(mask, annotated, spacing, each, box) for each in gaps), -_REACH)
    samples = sample_voxels(annotated, np.abs(depth), _SAMPLES)
    image = standardised(scan.voxels[box], samples)
    evidence = blended(carried(image, mask, annotated, each.axis) for each in gaps)
    prior = shape_score(depth) + _CARRIED_WEIGHT * evidence
    missing_slices = blended(each.widths(box) - 1 for each in gaps)
    features = Features(image, depth, spacing)
    sides = np.where(mask.take(samples), _APPEARANCE_WEIGHT, -_APPEARANCE_WEIGHT)
    scales = _KERNEL.by_column()[None]
    appearance = Regression.fit(scales, features.at(samples), sides, noise=_NOISE)

    def score(voxels: np.ndarray) -> np.ndarray:
        bulge = np.minimum(_BULGE_PER_SLICE * missing_slices.take(voxels), _LARGEST_BULGE)
        return prior.take(voxels) + bulge + appearance(features.at(voxels))

    changes = moved(prior > 0, score, surface(prior > 0), fillable[box])
    return np.where(changes, changes, prior)


def _interpolated(
    mask: np.ndarray, annotated: np.ndarray, spacing: np.ndarray, gaps: _Gaps, box: Box
) -> np.ndarray:
    """In-slice depths, blended across the gaps of one axis."""
    axis, back, ahead = gaps.axis, gaps.back[box], gaps.ahead[box]
    slices_apart = np.where(np.arange(3) == axis, 2 * _REACH, spacing)
    depth = signed_distance(mask, slices_apart, _REACH, annotated)
    deepest = depth.max(axis=tuple({0, 1, 2} - {axis})) + 0.5
    places = _places(mask, axis)
    ends = [np.clip(end, 0, len(deepest) - 1) for end in (places - back, places + ahead)]
    first, second = (np.take_along_axis(depth, end, axis) for end in ends)
    first_peak, second_peak = (deepest[end] for end in ends)
    share = np.abs(back) / gaps.widths(box).astype(np.float32)
    blend = first + share * (second - first)
    np.copyto(blend, first - _TAPER * first_peak * share, where=second_peak < 0)
    np.copyto(blend, second - _TAPER * second_peak * (1 - share), where=first_peak < 0)
    np.copyto(blend, -_REACH, where=(first_peak < 0) & (second_peak < 0))
    return blend


def _places(voxels: np.ndarray, axis: int) -> np.ndarray:
    """Each voxel's index along an axis, in a shape that broadcasts."""
    return np.indices(voxels.shape, np.int16, sparse=True)[axis]


def _steps_back(annotated: np.ndarray, axis: int) -> np.ndarray:
    """To the last annotated voxel, or else to just before the scan."""
    places = _places(annotated, axis)
    return places - np.maximum.accumulate(np.where(annotated, places, np.int16(-1)), axis)
