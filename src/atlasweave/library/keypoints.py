"""Recognising copies of a scan by its keypoints.

Keypoints are the strongest extrema of a scan's fine texture, each with the normalised patch around
it. Cropping, a linear change of intensities, resampling and slight noise leave most of them as they
were. Different people have similar patches too, but few at one common offset, even when aligned.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
lazy from scipy import ndimage

from atlasweave.image.grid import Box, Grid, bounding_box
from atlasweave.image.volumes import LabelMap, Scan

_COUNT = 128
_MARGIN_VOXELS = 4
_MOST_VOXELS_ACROSS = 96

# Lengths are in units of the scale.
_PATCH_OFFSETS = np.array(list(product(range(-2, 3), repeat=3)))
_CONTRAST_SIGMA = 2.0
_OFFSET_TOLERANCE = 1.5

_LEAST_SIGMA_VOXELS = 0.5
"""A narrower Gaussian is too coarsely sampled to have a derivative."""
_LEAST_CONTRAST_SHARE = 0.2
"""Of the mean contrast. It keeps the noise in flat regions from being magnified."""

# Fitted on CT, MR and phantoms, between the best pairs of people and noisy or cropped copies.
_LEAST_CORRELATION = 0.85
_LEAST_MATCHES = 12
_LEAST_MATCHED_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Keypoints:
    positions: np.ndarray
    """Shape (n, 3), in units of the scale."""
    patches: np.ndarray
    """Shape (n, 125), each with a mean of 0 and a length of 1."""

    @classmethod
    def of(cls, scan: Scan, labels: LabelMap, scale_mm: float) -> Keypoints:
        """Those of the labelled region, which even a cropped copy holds."""
        region = scan.crop(_central(bounding_box(labels.voxels) or scan.grid.whole, scan.grid))
        voxels_per_unit = scale_mm / region.grid.spacing_mm
        texture = _texture(region.voxels, voxels_per_unit)
        strength = np.abs(texture)
        window = 2 * np.maximum(np.round(voxels_per_unit), 1).astype(int) + 1
        peaks = np.argwhere((strength == ndimage.maximum_filter(strength, window)) & (strength > 0))
        peaks = peaks[np.argsort(-strength[*peaks.T], kind="stable")[:_COUNT]]
        points = peaks[:, None] + _PATCH_OFFSETS * voxels_per_unit
        patches = ndimage.map_coordinates(texture, np.moveaxis(points, -1, 0), float, order=1)
        patches -= patches.mean(axis=1, keepdims=True)
        patches /= np.linalg.norm(patches, axis=1, keepdims=True)
        return cls(peaks / voxels_per_unit, patches.astype(np.float32))

    def show_same_scan_as(self, other: Keypoints) -> bool:
        """Whether enough of those that both scans cover match, at one common offset."""
        correlations = self.patches @ other.patches.T
        matched = np.flatnonzero(np.any(correlations > _LEAST_CORRELATION, axis=1))
        if matched.size < _LEAST_MATCHES:
            return False
        offsets = self.positions[matched] - other.positions[correlations[matched].argmax(axis=1)]
        votes = np.sum(np.linalg.norm(offsets[:, None] - offsets, axis=2) <= _OFFSET_TOLERANCE, 1)
        moved = self.positions - offsets[votes.argmax()]
        covered = min(_count_within(moved, other.positions), _count_within(other.positions, moved))
        return bool(votes.max() >= max(_LEAST_MATCHES, _LEAST_MATCHED_SHARE * covered))


def _texture(voxels: np.ndarray, voxels_per_unit: np.ndarray) -> np.ndarray:
    """The mixed derivative along all three axes, over its local mean magnitude.

    Both steps weaken the long, strong edges that all scans of an anatomy share.
    """
    measured = np.isfinite(voxels)
    centred = np.where(measured, voxels - voxels[measured].sum() / max(measured.sum(), 1), 0)
    sigma = np.maximum(voxels_per_unit, _LEAST_SIGMA_VOXELS)
    derivative = ndimage.gaussian_filter(centred, sigma, order=1)
    contrast = ndimage.gaussian_filter(np.abs(derivative), _CONTRAST_SIGMA * voxels_per_unit)
    return derivative / (contrast + (_LEAST_CONTRAST_SHARE * contrast.mean() or 1))


def _central(box: Box, grid: Grid) -> Box:
    """The box with a margin, cut down to its middle where it is large."""
    spans = grid.grow(box, _MARGIN_VOXELS * grid.spacing_mm)
    cuts = [max(span.stop - span.start - _MOST_VOXELS_ACROSS, 0) // 2 for span in spans]
    return tuple(slice(s.start + cut, s.stop - cut) for s, cut in zip(spans, cuts, strict=True))


def _count_within(points: np.ndarray, others: np.ndarray) -> int:
    """How many points lie in the box around the others."""
    low, high = others.min(axis=0) - _OFFSET_TOLERANCE, others.max(axis=0) + _OFFSET_TOLERANCE
    return int(np.all((low <= points) & (points <= high), axis=1).sum())
