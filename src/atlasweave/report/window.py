"""The range of intensities to show around a scan's labels."""

import numpy as np

from atlasweave.image.intensity import Window

_SOFT_TISSUE_HU = -160.0, 240.0
_HEADROOM = 0.1
"""Of the window's width, above the brightest tissue, so that it keeps its texture."""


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
