"""Patch fusion of aligned atlases."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from atlasweave.alignment.descriptors import self_similarity, unlikeness
from atlasweave.fusion.context import CHANNELS, channels_of, spatial_context
from atlasweave.fusion.patches import Patches, Stencil, boundary_band
from atlasweave.fusion.votes import abstaining, majority_vote
from atlasweave.fusion.window import Describe, Voter, window_fusion
from atlasweave.image.filters import gaussian
from atlasweave.image.intensity import matched
from atlasweave.image.offsets import nearest_offsets
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.image.soft_labels import SoftLabels, label_boxes
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.library.settings import Settings
from atlasweave.pipeline.auto.options import AutoOptions
from atlasweave.pipeline.auto.regions import AtlasRegion, View, fusion_mm
from atlasweave.runtime.threads import thread_map

_PATCH_VOXELS = 32
_WINDOW_VOXELS = 19
_SHARPNESS = 0.7
_GEODESIC_GAMMA = 0.1
"""Voxels of distance per grey level."""


@dataclass(frozen=True, eq=False)
class Aligned:
    region: AtlasRegion
    warp: Warp


def fuse(
    view: View, aligned: Sequence[Aligned], settings: Settings, options: AutoOptions
) -> tuple[SoftLabels, SoftLabels]:
    """The atlases' plain majority, and their vote weighted by patches, from coarse to fine."""

    def level(name: str, unit_mm: float) -> _Level:
        scan = getattr(view, name)
        labels = thread_map(lambda a: warp_labels(a.region.labels, scan.grid, a.warp), aligned)
        labels = abstaining(labels, [own.region.atlas.indices for own in aligned])
        sources = [getattr(own.region.view, name) for own in aligned]
        return _Level(scan, sources, [own.warp for own in aligned], labels, unit_mm)

    medium = level("medium", fusion_mm(settings))
    majority = majority_vote(medium.labels)
    if not options.patches:
        return majority, majority
    disputed = np.zeros(majority.grid.shape, bool)
    for region in majority.regions.values():
        disputed[region.box] |= (region.values > 0) & (region.values < 1)
    fused = medium.vote(majority.labels(), disputed, options.context_weight)
    if options.fine_patches:
        start, fine = fused.resampled(view.fine.grid).labels(), level("fine", settings.fine_mm)
        fused = fine.vote(start, boundary_band(start.voxels, 2), options.context_weight)
    return majority, fused


def regional_unlikeness(image: Scan, descriptors: np.ndarray, unit_mm: float) -> np.ndarray:
    """How unlike the target's `descriptors` an aligned image is around each voxel; at least 1."""
    differences = unlikeness(self_similarity(image), descriptors)
    return gaussian(differences, 2 * unit_mm / image.grid.spacing_mm) + 1


@dataclass(frozen=True, eq=False)
class _Level:
    scan: Scan
    sources: list[Scan]
    warps: list[Warp]
    labels: list[LabelMap]
    unit_mm: float

    def vote(self, start: LabelMap, band: np.ndarray, context_weight: float) -> SoftLabels:
        scan, unit_mm = self.scan, self.unit_mm
        offsets = nearest_offsets(scan.grid.spacing_mm, _PATCH_VOXELS)
        blur = unit_mm / scan.grid.spacing_mm
        stencils = [Stencil(offsets, 0, 0.9), Stencil(3 * offsets, blur, 0.9)]
        descriptors = self_similarity(scan)
        samples = np.flatnonzero(band | (start.voxels > 0))
        samples = samples[:: len(samples) // 5000 + 1]
        scales = self._context_scales(start, context_weight)

        def describe(image: Scan, labels: LabelMap) -> Describe:
            patches = Patches(image.voxels, stencils)
            if not scales.any():
                return patches.at
            context = spatial_context(
                image,
                labels,
                reach_mm=8 * unit_mm,
                erosion_mm=2 * unit_mm,
                gamma=_GEODESIC_GAMMA * unit_mm,
            ).distances
            return lambda voxels: patches.at(voxels, context[tuple(voxels.T)] * scales)

        def voter(n: int) -> Voter:
            image = matched(warp_scan(self.sources[n], scan.grid, self.warps[n]), scan, samples)
            factors = regional_unlikeness(image, descriptors, unit_mm) ** 2
            return Voter(describe(image, self.labels[n]), self.labels[n].voxels, factors)

        voters = thread_map(voter, range(len(self.labels)))
        window = nearest_offsets(scan.grid.spacing_mm, _WINDOW_VOXELS)
        target = describe(scan, start)
        return window_fusion(target, voters, start, band, window=window, sharpness=_SHARPNESS)

    def _context_scales(self, start: LabelMap, weight: float) -> np.ndarray:
        """A factor for each channel. One that any side lacks drops out of the comparison."""
        if not weight:
            return np.zeros(CHANNELS, np.float32)
        present = [channels_of(label_boxes(own.voxels)) for own in (start, *self.labels)]
        return np.all(present, axis=0) * np.float32(np.sqrt(weight))
