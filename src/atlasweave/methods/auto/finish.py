"""The last touches: stray pieces go, and boundaries are smoothed."""

from collections.abc import Collection

import numpy as np
lazy from scipy.ndimage import label

from atlasweave.fusion.graph_cut import graph_cut
from atlasweave.image.filters import dilate
from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import ByteImage


def largest_pieces(belief: SoftLabels, indices: Collection[int]) -> SoftLabels:
    """Keep only the largest connected piece of each chosen structure."""
    kept = {
        n: _largest_piece(own, belief.grid) for n, own in belief.regions.items() if n in indices
    }
    return SoftLabels(belief.grid, belief.regions | kept)


def smoothed(belief: SoftLabels, scan: ByteImage, smoothness: float) -> SoftLabels:
    """The graph cut's labels, if there is to be one."""
    if not smoothness:
        return belief
    return SoftLabels.of(graph_cut(belief.resampled(scan.grid), scan, smoothness=smoothness))


def _largest_piece(region: Region, grid: Grid) -> Region:
    pieces, count = label(region.values > 0.5, np.ones((3, 3, 3)))
    if count < 2:
        return region
    largest = int(np.bincount(pieces[pieces > 0]).argmax())
    cut_off = {
        int(piece)
        for axis, (span, size) in enumerate(zip(region.box, grid.shape, strict=True))
        for end, at_edge in ((0, span.start == 0), (-1, span.stop == size))
        if at_edge
        for piece in np.unique(pieces.take(end, axis))
    }
    # Pieces that both leave the view may be joined beyond it.
    strays = ~np.isin(pieces, [0, *(cut_off if largest in cut_off else [largest])])
    # The fringe goes too, or it could rise again on the scan's own grid.
    return Region(region.box, np.where(dilate(strays, 1), 0, region.values))
