"""What to show of a labelled scan: which part, which slices, and which range of intensities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from atlasweave.image.grid import Box, Grid, bounding_box
from atlasweave.image.intensity import Window
from atlasweave.image.orientation import Orientation

_SURVEY_VOXELS = 64
_SOFT_TISSUE_HU = -160.0, 240.0
_HEADROOM = 0.1
"""Of the window's width, above the brightest tissue, so that it keeps its texture."""


class Survey(NamedTuple):
    box: Box
    """Around the labels or, if there are none, around all voxels."""
    richest: list[int]
    """Along each axis, the slice that shows the most of them."""


def survey(maps: Sequence[np.ndarray]) -> Survey:
    """Where the labels of some maps lie, judged from a regular sample of their voxels."""
    shape = maps[0].shape
    strides = np.maximum(np.array(shape) // _SURVEY_VOXELS, 1)
    for steps in strides, np.ones(3, int):  # tiny labels may fall between the surveyed voxels
        samples = np.stack([each[:: steps[0], :: steps[1], :: steps[2]] for each in maps])
        if found := bounding_box(samples.max(axis=0)):
            break
    else:
        return Survey(tuple(slice(0, n) for n in shape), [n // 2 for n in shape])
    _, *positions = where = np.nonzero(samples)
    ids, which = np.unique(samples[where], return_inverse=True)
    slices = []
    for along, step in zip(positions, steps, strict=True):
        areas = np.bincount(along * len(ids) + which, minlength=(along.max() + 1) * len(ids))
        # The root favours many structures over one large one.
        slices.append(int(np.sqrt(areas).reshape(-1, len(ids)).sum(axis=1).argmax() * step))
    box = tuple(
        slice(span.start * step, min(span.stop * step, n))
        for span, step, n in zip(found, steps.tolist(), shape, strict=True)
    )
    return Survey(box, slices)


def slice_axis(grid: Grid) -> int:
    """The canonical axis across a scan's own slices, whose pixels are usually square."""
    sizes = np.log(grid.spacing_mm)
    square = [axis for axis in (2, 1, 0) if np.ptp(np.delete(sizes, axis)) < 0.01]
    return Orientation.of(grid).order.axes.index(square[0] if square else int(sizes.argmax()))


def display_window(values: np.ndarray, labelled: np.ndarray, *, is_ct: bool) -> Window:
    """A window in which the `labelled` ones of the values in view do not saturate.

    Nor does the tissue around them, but for air and bone beside a CT's soft tissue.
    """
    measured = np.isfinite(values)
    if not measured.any():
        return 0.0, 1.0
    low, high = np.percentile(values[measured], [0.5, 99.5])
    if is_ct and low < _SOFT_TISSUE_HU[1] and high > _SOFT_TISSUE_HU[0]:
        low, high = np.clip([low, high], *_SOFT_TISSUE_HU)
    if (inside := values[labelled & measured]).size:
        darkest, brightest = np.percentile(inside, [2, 99.5])
        low, high = min(low, darkest), max(high, brightest)
    return float(low), float(high + _HEADROOM * (high - low) if high > low else low + 1)
