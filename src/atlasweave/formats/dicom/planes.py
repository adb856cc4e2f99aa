"""Masks drawn on parallel planes, as a volume on a scan's grid. Depths count in its slices."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from atlasweave.formats.labels.placement import Noted
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap

OFF_PLANE = 0.25
"""How far from a slice a point may lie, and still be on it."""
_SAME_PLANE = 0.08
"""More than positions lose as text, and less than the step of 1 mm planes in 10 mm slices."""
_SAME_STEP = 1.1
"""The ratio up to which two steps count as equal."""
_NEIGHBOURS = 1.5
"""Planes less than this many steps apart have no empty plane between them."""
_THICKEST_MM = 15
"""CT and MR slices lie closer than this, so contours further apart are separate parts."""


def merged_depths(depths: Iterable[float]) -> np.ndarray:
    """The distinct planes, in order."""
    ordered = np.sort(list(depths))
    return ordered[np.diff(ordered, prepend=-np.inf) > _SAME_PLANE]


def smallest_gap(depths: Iterable[float]) -> float:
    """The least distance between distinct planes; infinite if there is one plane."""
    return float(np.diff(merged_depths(depths)).min(initial=np.inf))


def step_of_frames(depths: Iterable[float], spacing: float, thickness: float) -> float:
    """The step between a SEG's planes, of which it may omit the empty ones. 0 means unknown."""
    gap = smallest_gap(depths)
    if spacing:
        return min(spacing, gap)
    # Slices may overlap or leave a space, but not one that would hold another slice.
    return gap if gap * _SAME_STEP < 2 * thickness else thickness


def step_of_contours(depths: np.ndarray, fallback: float, slice_mm: float) -> float:
    """The usual gap between one structure's planes if it recurs, or else `fallback`."""
    gaps = np.diff(depths)
    usual = float(np.quantile(gaps, 0.5, method="lower")) if gaps.size else 0
    recurs = np.count_nonzero((gaps < usual * _SAME_STEP) & (usual < gaps * _SAME_STEP)) > 1
    step = usual if recurs else fallback
    return step if step * slice_mm <= _THICKEST_MM else 0


@dataclass(frozen=True, eq=False)
class Slices:
    """A grid, seen along the axis that is normal to the drawn planes."""

    grid: Grid
    axis: int
    sources: np.ndarray
    """The depths of the scan's source slices, which are not the grid's if it was resampled."""
    drawn_on: bool
    """Whether the labels' file refers to those source slices."""

    @property
    def step_mm(self) -> float:
        return float(self.grid.spacing_mm[self.axis])

    def stacked(
        self, name: str, depths: np.ndarray, masks: Iterable[np.ndarray], step: float
    ) -> Noted:
        """Each source slice takes the mask whose slab, `step` thick, holds it.

        Each slice of the grid then takes what its nearest source slice has.
        """
        voxels = np.zeros(self.grid.shape, np.uint8, "F")
        stack, sources = np.moveaxis(voxels, self.axis, 0), self.sources
        nearest = np.abs(np.arange(len(stack))[:, None] - sources).argmin(axis=1)
        one_each, notes = self._one_slice_each(depths, step), set()
        for depth, mask in zip(depths, masks, strict=True):
            inside = -0.5 <= depth <= len(stack) - 0.5
            if one_each:
                covered = [np.abs(sources - depth).argmin()] * int(inside)
            else:
                low, high = _slab(depth, depths, step)
                covered = list(np.flatnonzero((low <= sources) & (sources < high)))
            if not inside and mask.any():
                notes.add(f"{name} reaches beyond the scan")
            elif inside and len(covered) != 1:
                spacing = f"{step * self.step_mm:.3g} mm"
                notes.add(f"the labels were drawn every {spacing}; each slice took the nearest")
            elif inside and abs(sources[covered[0]] - depth) > OFF_PLANE:
                notes.add(
                    "the labels were drawn between the scan's slices; each went to the nearest"
                )
            for k in np.flatnonzero(np.isin(nearest, covered)):
                stack[k] |= mask
        return LabelMap(voxels, self.grid), tuple(sorted(notes))

    def _one_slice_each(self, depths: np.ndarray, step: float) -> bool:
        """Whether the planes are neither coarser nor finer than the source slices."""
        gaps = np.diff(self.sources) if len(self.sources) > 1 else np.ones(1)
        coarser = step > _SAME_STEP * (gaps.max() if self.drawn_on else gaps.min())
        between = np.abs(depths[:, None] - self.sources).min(axis=1) > OFF_PLANE
        finer = between.any() and smallest_gap(depths) * _SAME_STEP < gaps.min()
        return not (step and (coarser or finer))


def _slab(depth: float, depths: np.ndarray, step: float) -> tuple[float, float]:
    """A plane reaches half a step to each side, or half way to a neighbouring plane."""
    reaches = []
    for gaps in (depth - depths, depths - depth):
        gap = gaps[gaps > _SAME_PLANE].min(initial=np.inf)
        reaches.append((gap if gap < _NEIGHBOURS * step else step) / 2)
    # The shift sends every slice that lies half way between two planes the same way.
    return depth - reaches[0] - 0.01, depth + reaches[1] - 0.01
