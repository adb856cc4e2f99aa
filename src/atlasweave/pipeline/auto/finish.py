"""The last touches: stray pieces go, and boundaries are smoothed."""

from collections.abc import Collection

import numpy as np

from atlasweave.image.filters import dilate
from atlasweave.image.soft_labels import Region, SoftLabels


def largest_pieces(belief: SoftLabels, indices: Collection[int]) -> SoftLabels:
    """Keep only the largest connected piece of each chosen structure."""
    kept = {n: _largest_piece(own) for n, own in belief.regions.items() if n in indices}
    return SoftLabels(belief.grid, belief.regions | kept)


def _largest_piece(region: Region) -> Region:
    from scipy.ndimage import label

    pieces, count = label(region.values > 0.5, np.ones((3, 3, 3)))
    if count < 2:
        return region
    largest = np.bincount(pieces[pieces > 0]).argmax()
    # The fringe goes too, or it could rise again on the scan's own grid.
    strays = dilate((pieces > 0) & (pieces != largest), 1)
    return Region(region.box, np.where(strays, 0, region.values))
