"""Between a slice's mask and the closed contours around it, in pixel indices."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
lazy from contourpy import contour_generator

_ON_LINE = 2e-3
_LEVEL = 0.51
"""Just inside the edge between a pixel of 1 and one of 0."""


def outline(mask: np.ndarray) -> list[np.ndarray]:
    """One contour of shape (points, 2) around each part of a mask.

    They run just inside the pixels' edges, so that a reader which rounds them to pixel centres
    and one which tests the centres against them get the same mask. Many readers would fill a
    hole's own contour, so a channel of no width joins it to the one around it: a keyhole.
    """
    spans = [np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0)]
    part = np.pad(mask[spans[0][0] : spans[0][-1] + 1, spans[1][0] : spans[1][-1] + 1], 1)
    lines = contour_generator(z=part.T.astype(float), line_type="Separate").lines(_LEVEL)
    contours = []
    for points in _keyholed([np.asarray(line)[:-1] for line in lines], part):
        bends = np.roll(points, 1, axis=0) + np.roll(points, -1, axis=0) - 2 * points
        contours.append(points[np.abs(bends).max(axis=1) > 1e-6] + [span[0] - 1 for span in spans])
    return contours


def _keyholed(rings: list[np.ndarray], mask: np.ndarray) -> Iterator[np.ndarray]:
    """Join each hole to the ring that is next on its left, beginning on the right."""
    # The ring at the left edge of each pixel that has one there.
    passing = {
        (math.ceil(x), round(y)): n
        for n, ring in enumerate(rings)
        for x, y in ring[np.abs(ring[:, 0] % 1 - _LEVEL) < 1e-6].tolist()
    }
    for n in sorted(range(len(rings)), key=lambda n: -rings[n][:, 0].min()):
        ring = np.roll(rings[n], -rings[n][:, 0].argmin(), axis=0)
        last, row = int(ring[0, 0]), round(ring[0, 1])
        if not mask[last, row]:  # nothing of the mask lies just left of it
            yield ring
            continue
        first = np.flatnonzero(~mask[:last, row])[-1] + 1
        other = passing[first, row]
        at = np.abs(rings[other] - [first - 1 + _LEVEL, row]).max(axis=1).argmin()
        # Beside the pixels' centres, which some readers leave out if they are on a line.
        channel = [[column, row + 0.25] for column in sorted({first, last})]
        before, after = rings[other][: at + 1], rings[other][at:]
        rings[other] = np.concatenate([before, channel, ring, ring[:1], channel[::-1], after])


def fill(contours: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """The pixels whose centres lie on a contour, or inside an odd number of them."""
    starts = np.concatenate(contours)
    ends = np.concatenate([np.roll(points, -1, axis=0) for points in contours])
    lines, places = _crossings(starts, ends, shape[0], 0)
    flips = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(flips, (lines, np.ceil(places).clip(0, shape[1]).astype(int)), True)
    mask = np.logical_xor.accumulate(flips, axis=1)[:, :-1]
    across = np.column_stack(_crossings(starts, ends, shape[0], _ON_LINE))
    along = np.column_stack(_crossings(starts[:, ::-1], ends[:, ::-1], shape[1], _ON_LINE)[::-1])
    points = np.concatenate([starts, across, along])
    pixels = np.rint(points)
    hits = ((np.abs(points - pixels) < _ON_LINE) & (pixels >= 0) & (pixels < shape)).all(axis=1)
    mask[tuple(pixels[hits].astype(int).T)] = True
    return mask


def _crossings(
    starts: np.ndarray, ends: np.ndarray, size: int, margin: float
) -> tuple[np.ndarray, np.ndarray]:
    """Each whole first coordinate that an edge passes, and the edge's second coordinate there."""
    low, high = np.sort([starts[:, 0], ends[:, 0]], axis=0)
    first, stop = np.ceil([low - margin, high + margin]).clip(0, size).astype(int)
    counts = np.where(high > low, stop - first, 0)
    edges = np.repeat(np.arange(len(counts)), counts)
    lines = np.arange(len(edges)) - (np.cumsum(counts) - counts - first)[edges]
    start, step = starts[edges], (ends - starts)[edges]
    return lines, start[:, 1] + step[:, 1] * ((lines - start[:, 0]) / step[:, 0]).clip(0, 1)
