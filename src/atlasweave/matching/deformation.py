"""From an affine between two scans to a fine warp without folds."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from atlasweave.alignment.affine import is_mirrored
from atlasweave.alignment.continuous import ContinuousLevel, standardised
from atlasweave.alignment.deformable import CELL_BY_CELL, LEVELS, Aligner, Level
from atlasweave.alignment.descriptors import dissimilarity, self_similarity
from atlasweave.alignment.fields import unfolded
from atlasweave.alignment.symmetric import align_symmetrically
from atlasweave.image.grid import Box, bounding_box, transform_points
from atlasweave.image.resample import Warp, rescale_scan, warp_labels, warp_scan
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.runtime.threads import thread_map

_COARSE, _MEDIUM = Level(2.4, 3, 4, smoothing=0.5), Level(1.4, 3, 4, smoothing=0.5)
_FINE = Level(0.85, cell=4, radius=3)
_FAR_LEVELS = _COARSE, _COARSE, _MEDIUM, _MEDIUM, _FINE
_NEAR_LEVELS = _COARSE, _MEDIUM, replace(_FINE, radius=2)
"""For scans that a rough fit already brings close."""
_FINE_LEVELS: list[Level | ContinuousLevel] = [
    Level(0.7, cell=3, radius=2, regularisation=0.5, smoothing=0.6),
    CELL_BY_CELL,
    ContinuousLevel(0.7, cell=2, steps=5, regularisation=0.3),
]
_FINEST_LEVEL = ContinuousLevel(0.47, cell=2, steps=5, regularisation=0.6, elasticity=0.1)
_CORRELATION_UNITS = 11
_NEAR_CORRELATION = 0.65
_MIRROR_PENALTY = 1.08
"""Of a symmetric anatomy, a mirror image fits as well to within this."""
_FINEST_GAIN = 1.15
"""The finest level runs only where the scans have at least this much more detail to give."""


@dataclass(frozen=True, eq=False)
class RoughFit:
    """A quick alignment that ignores contrast, and how alike it leaves the scans."""

    warp: Warp
    mismatch: float
    """The mean difference of their self-similarity descriptors."""
    correlation: float
    """The mean local correlation of their intensities."""

    @property
    def is_near(self) -> bool:
        return abs(self.correlation) > _NEAR_CORRELATION

    @property
    def cost(self) -> float:
        cost = self.mismatch * (1 - abs(self.correlation) / 2)
        return cost * _MIRROR_PENALTY if is_mirrored(self.warp.affine) else cost


@dataclass(frozen=True, eq=False)
class ImagePair:
    target: ByteImage
    source: ByteImage
    focus: LabelMap
    """Weighs each place in the source, from 0 to 255."""
    spacing_mm: float

    def rough_fit(self, affine: np.ndarray) -> RoughFit:
        spacing_mm, (target, source) = self.spacing_mm, self._rough_images
        if not (box := self._focus_box(target, np.linalg.inv(affine))):
            return RoughFit(Warp(affine), np.inf, 0)
        target = target.crop(box)
        aligner = Aligner(target, spacing_mm, LEVELS[:2], same_contrast=False)
        warp = aligner.align(source, Warp(affine), focus=self.focus)
        both = target, warp_scan(source, target.grid, warp)
        fixed, moved = (
            standardised(image, _CORRELATION_UNITS * spacing_mm).voxels for image in both
        )
        weights = warp_labels(self.focus, target.grid, warp, outside=0).voxels + 1e-6
        correlation = np.vdot(weights * fixed, moved) / np.sqrt(
            np.vdot(weights * fixed, fixed) * np.vdot(weights * moved, moved) + 1e-9
        )
        # Empty space matches empty space in any pose.
        weights *= np.abs(fixed) + np.abs(moved) + 1e-6
        differences = dissimilarity(*(self_similarity(image, intensity=False) for image in both))
        return RoughFit(warp, float(np.average(differences, weights=weights)), float(correlation))

    def deformed(self, affine: np.ndarray, *, same_contrast: bool, is_near: bool) -> Warp:
        if not (box := self._focus_box(self.target, np.linalg.inv(affine))):
            return Warp(affine)
        images = self._shrunk([self.target.crop(box), self.source], _FINEST_LEVEL.voxel)
        (target, source), spacing_mm, levels = images, self.spacing_mm, list(_FINE_LEVELS)
        if _FINEST_GAIN * target.grid.spacing_mm.min() < levels[-1].voxel * spacing_mm:
            levels.append(_FINEST_LEVEL)
        fixed, moving = self._shrunk(images, _FINE.voxel)
        moving = moving.crop(self._focus_box(moving, np.eye(4)) or moving.grid.whole)
        warp = align_symmetrically(
            fixed,
            moving,
            affine,
            self.focus,
            spacing_mm,
            _NEAR_LEVELS if is_near else _FAR_LEVELS,
            same_contrast=same_contrast,
        )
        aligner = Aligner(target, spacing_mm, levels, same_contrast=same_contrast)
        return unfolded(aligner.align(source, warp, focus=self.focus))

    @cached_property
    def _rough_images(self) -> list[ByteImage]:
        return self._shrunk([self.target, self.source], LEVELS[1].voxel)

    def _focus_box(self, image: ByteImage, from_source: np.ndarray) -> Box | None:
        region = self.focus.grid.crop(bounding_box(self.focus.voxels) or self.focus.grid.whole)
        return image.grid.box_around(transform_points(from_source, region.corners_mm))

    def _shrunk(self, images: list[ByteImage], voxel: float) -> list[ByteImage]:
        voxel_mm = voxel * self.spacing_mm
        return thread_map(lambda image: rescale_scan(image, image.grid.coarsened(voxel_mm)), images)
