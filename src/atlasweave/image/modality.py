"""Telling CT in Hounsfield units from other scans."""

import numpy as np

from atlasweave.image.intensity import sample_of
from atlasweave.image.volumes import Scan

type Band = tuple[float, float]
"""A range of HU."""

_AIR: Band = (-1100, -700)
_ABOVE_AIR: Band = (-700, -300)
_FAT: Band = (-130, -70)
_ABOVE_FAT: Band = (-60, 0)
_SOFT_TISSUE: Band = (-200, 350)
"""From fat to enhanced vessels."""
_DARK_HU = -40
_LEAST_DARK_SHARE = 0.02
_LEAST_SPREAD_HU = 20
"""Noise alone spreads a CT this far. Standardised values span about half of it at the most."""
_LEAST_SOFT_SHARE = 0.3
"""Of soft tissue and all that is brighter. The rest is bone, which can fill most of a crop."""
_LEAST_SOFT_SHARE_WITHOUT_PEAK = 0.75
_PEAK_RATIO = 1.2
"""Sampling does not lift a band of a falling histogram this far above its neighbour."""
_NOISE_ASYMMETRY = 1.25
"""How much more of a zero-centred background may lie above 0, where dark tissue adds to it."""
_NOISE_FALL = 2
"""Gaussian noise falls 3.7-fold over two median widths. Tissue may fill in the rest."""
_LEAST_SIGNAL = 6
"""In median widths of the noise, which by itself reaches 3.5."""
_CENTRED_MEAN = 0.001
"""In standard deviations. A mean this near 0 has been subtracted."""


def is_hounsfield(scan: Scan) -> bool:
    """Whether a scan is CT with its values in Hounsfield units.

    Stated MR never is, and stated CT needs only values that can be HU. Otherwise the values must
    show it: soft tissue near 0, and below it fat or air rather than noise or ringing.
    """
    sample = sample_of(scan.voxels)
    if scan.modality == "MR" or not sample.size:
        return False
    # Padding, masking and clipping pile voxels up at the lowest value, or at 0.
    lowest = sample.min()
    values = sample[(sample > lowest) & (sample != 0)]
    if lowest >= 0 or not values.size or np.ptp(np.percentile(values, [1, 99])) < _LEAST_SPREAD_HU:
        return False
    if scan.modality is None and (
        np.mean(sample < _DARK_HU) < _LEAST_DARK_SHARE
        or abs(scan.voxels.mean(dtype=float)) < _CENTRED_MEAN * sample.std(dtype=float)
    ):
        return False
    soft, bright = _share(values, _SOFT_TISSUE), np.mean(values > _SOFT_TISSUE[1])
    if _shows_fat_or_air(sample, values):
        return bool(soft > _LEAST_SOFT_SHARE * (soft + bright))
    mostly_soft = soft > _LEAST_SOFT_SHARE_WITHOUT_PEAK * (soft + bright)
    return bool(mostly_soft and not _is_noise_about_zero(values))


def _share(values: np.ndarray, band: Band) -> float:
    return float(np.mean((values >= band[0]) & (values <= band[1])))


def _shows_fat_or_air(sample: np.ndarray, values: np.ndarray) -> bool:
    """Fat and air form peaks, or a pile where clipped. Noise and ringing only fall away from 0."""
    lowest = sample.min()
    pile = min(np.mean(sample == lowest), np.mean(values < 0))
    return bool(_AIR[0] < lowest < _DARK_HU and pile > _LEAST_DARK_SHARE) or any(
        _share(values, band) > max(_PEAK_RATIO * _share(values, above), _LEAST_DARK_SHARE)
        for band, above in ((_AIR, _ABOVE_AIR), (_FAT, _ABOVE_FAT))
    )


def _is_noise_about_zero(values: np.ndarray) -> bool:
    """Whether the negative values are half of a peak at 0, with the signal far above it."""
    negative = values[values < 0]
    if not negative.size:
        return False
    width = -float(np.median(negative))
    below, above, beyond = (_share(values, (n * width, (n + 1) * width)) for n in (-1, 0, 2))
    has_signal = bool(np.percentile(values, 99) > _LEAST_SIGNAL * width)
    return has_signal and _NOISE_FALL * beyond < above < _NOISE_ASYMMETRY * below
