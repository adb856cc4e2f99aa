"""Between a slice's mask and the closed contours around it, in pixel indices."""

from collections.abc import Sequence

import numpy as np
lazy from contourpy import contour_generator

_ON_LINE = 2e-3


def outline(mask: np.ndarray) -> list[np.ndarray]:
    """The contours around a mask and around its holes, each of shape (points, 2).

    They run just inside the pixels' edges, so that a reader which rounds them to pixel centres
    and one which tests the centres against them get the same mask.
    """
    spans = [np.flatnonzero(mask.any(axis=axis)) for axis in (1, 0)]
    part = mask[spans[0][0] : spans[0][-1] + 1, spans[1][0] : spans[1][-1] + 1]
    contours = []
    for line in contour_generator(z=np.pad(part, 1).T.astype(float), line_type="Separate").lines(
        0.51
    ):
        points = np.asarray(line)[:-1] + np.array([span[0] - 1 for span in spans])
        bends = np.roll(points, 1, axis=0) + np.roll(points, -1, axis=0) - 2 * points
        contours.append(points[np.abs(bends).max(axis=1) > 1e-6])
    return contours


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
