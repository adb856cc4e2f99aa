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
_LABEL_MARGIN = 2

_SMOOTH_SHARE = 0.7
"""The rest of a region lies on edges, which scans share if they were cut out with one mask."""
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
        box = _central(bounding_box(labels.voxels) or scan.grid.whole, scan.grid)
        voxels, voxels_per_unit = _centred(scan.voxels[box]), scale_mm / scan.grid.spacing_mm
        texture = _texture(voxels, voxels_per_unit)
        strength = np.abs(texture)
        is_peak = (strength == _nearby_maximum(strength, voxels_per_unit)) & (strength > 0)
        near_labels = _nearby_maximum(labels.voxels[box] > 0, _LABEL_MARGIN * voxels_per_unit)
        peaks = np.argwhere(is_peak & _off_edges(voxels, near_labels, voxels_per_unit))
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


def _centred(voxels: np.ndarray) -> np.ndarray:
    """Less their mean, with 0 where nothing was measured."""
    measured = np.isfinite(voxels)
    return np.where(measured, voxels - voxels[measured].sum() / max(int(measured.sum()), 1), 0)


def _off_edges(voxels: np.ndarray, region: np.ndarray, voxels_per_unit: np.ndarray) -> np.ndarray:
    """The part of a mask with the weakest gradients nearby."""
    if not region.any():
        return region
    sigma = np.maximum(voxels_per_unit, _LEAST_SIGMA_VOXELS)
    gradient = _nearby_maximum(ndimage.gaussian_gradient_magnitude(voxels, sigma), voxels_per_unit)
    return region & (gradient <= np.quantile(gradient[region], _SMOOTH_SHARE))


def _nearby_maximum(voxels: np.ndarray, radius_voxels: np.ndarray) -> np.ndarray:
    return ndimage.maximum_filter(voxels, 2 * np.maximum(radius_voxels.round(), 1).astype(int) + 1)


def _texture(voxels: np.ndarray, voxels_per_unit: np.ndarray) -> np.ndarray:
    """The mixed derivative along all three axes, over its local mean magnitude.

    Both steps favour spots over the long, strong edges that all scans of an anatomy share.
    """
    sigma = np.maximum(voxels_per_unit, _LEAST_SIGMA_VOXELS)
    derivative = ndimage.gaussian_filter(voxels, sigma, order=1)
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
