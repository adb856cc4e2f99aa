"""The last touches: stray pieces go, and boundaries are smoothed."""

from collections.abc import Collection

import numpy as np
lazy from scipy.ndimage import label

from atlasweave.fusion.graph_cut import graph_cut
from atlasweave.image.filters import dilate
from atlasweave.image.grid import Grid, bounding_box, nested
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import ByteImage
from atlasweave.runtime.threads import thread_map

_WHOLE_SHARE = 0.98
_LARGE_SHARE = 0.25
"""Of the largest piece. Such a piece is more likely a part of a broken structure than a stray."""
_NEIGHBOURS = np.ones((3, 3, 3))


def is_one_piece(region: Region) -> bool:
    """But for specks."""
    sizes = np.bincount(label(region.values > 0.5, _NEIGHBOURS)[0].ravel())[1:]
    return bool(sizes.max(initial=0) >= _WHOLE_SHARE * sizes.sum())


def largest_pieces(soft: SoftLabels, indices: Collection[int]) -> SoftLabels:
    """Keep only the largest connected pieces of each chosen structure."""
    chosen = [index for index in soft.regions if index in indices]
    kept = thread_map(lambda index: _largest_piece(soft.regions[index], soft.grid), chosen)
    return SoftLabels(soft.grid, soft.regions | dict(zip(chosen, kept, strict=True)))


def smoothed(soft: SoftLabels, scan: ByteImage, smoothness: float) -> SoftLabels:
    """The graph cut's labels, if there is to be one."""
    if not smoothness:
        return soft
    return SoftLabels.of(graph_cut(soft.resampled(scan.grid), scan, smoothness=smoothness))


def _largest_piece(region: Region, grid: Grid) -> Region:
    body, own = region.values > 0.5, grid.crop(region.box)
    if not (tight := bounding_box(body)):
        return region
    inner = own.grow(tight, own.spacing_mm)
    pieces, count = label(body[inner], _NEIGHBOURS)
    if count < 2:
        return region
    sizes = np.bincount(pieces[pieces > 0])
    is_stray = sizes < _LARGE_SHARE * sizes.max()
    cut_off = [
        piece
        for axis, (span, size) in enumerate(zip(nested(region.box, inner), grid.shape, strict=True))
        for end, at_edge in ((0, span.start == 0), (-1, span.stop == size))
        if at_edge
        for piece in np.unique(pieces.take(end, axis))
    ]
    is_stray[0] = False
    if sizes.argmax() in cut_off:  # pieces that both leave the view may be joined beyond it
        is_stray[cut_off] = False
    values = region.values.copy()
    # The fringe goes too, or it could rise again on the scan's own grid.
    values[inner][dilate(is_stray.take(pieces), 1)] = 0
    return Region(region.box, values)
