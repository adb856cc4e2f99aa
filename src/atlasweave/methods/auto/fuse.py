"""Patch fusion of aligned atlases."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from atlasweave.alignment.descriptors import dissimilarity, self_similarity
from atlasweave.fusion.context import CHANNELS, channels_of, spatial_context
from atlasweave.fusion.patches import Patches, Stencil, boundary_band
from atlasweave.fusion.votes import abstaining, majority_vote, weighted_votes
from atlasweave.fusion.window import Describe, Voter, window_fusion
from atlasweave.image.filters import gaussian
from atlasweave.image.intensity import matched
from atlasweave.image.offsets import nearest_offsets
from atlasweave.image.resample import Warp, warp_labels, warp_scan
from atlasweave.image.soft_labels import SoftLabels, label_boxes
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.library.settings import Settings
from atlasweave.methods.auto.options import AutoOptions
from atlasweave.methods.auto.regions import AtlasRegion, View, fusion_mm
from atlasweave.runtime.threads import thread_map

_REGIONAL_SHARPNESS = 5
_FEW_VOTERS = 3
"""With more, the regional vote and the U-Net leave nothing for patches to gain."""
_PATCH_VOXELS = 32
_WINDOW_VOXELS = 19
_SHARPNESS = 1.2
_MATCHED_SAMPLES = 5000
_GEODESIC_GAMMA = 0.1
"""Voxels of distance per grey level."""


@dataclass(frozen=True, eq=False)
class WarpedAtlas:
    region: AtlasRegion
    warp: Warp


@dataclass(frozen=True, eq=False)
class Fusion:
    vote: SoftLabels
    """Each atlas is weighted by how well it matches around each voxel. Patches may vote too."""
    mismatch: float
    """The atlases' mean dissimilarity to the scan, over the structures."""


def fuse(
    view: View, aligned: Sequence[WarpedAtlas], settings: Settings, options: AutoOptions
) -> Fusion:
    medium = _Level.of(view, "medium", aligned, fusion_mm(settings))
    majority, start = medium.majority, medium.majority.labels()
    disputed = np.zeros(majority.grid.shape, bool)
    for region in majority.regions.values():
        disputed[region.box] |= (region.values > 0) & (region.values < 1)
    regional = medium.regional_vote(start, disputed)
    unlike, labelled = reduce(np.add, medium.dissimilarities) / len(aligned), majority.total() > 0.3
    mismatch = float(unlike[labelled].sum()) / max(int(labelled.sum()), 1)
    if not _searches_patches(options, len(aligned)):
        return Fusion(regional, mismatch)
    band = disputed | boundary_band(start.voxels)
    patched = medium.patch_vote(start, band, options.context_weight)
    if options.fine_patches:
        start = patched.resampled(view.fine.grid).labels()
        fine = _Level.of(view, "fine", aligned, settings.fine_mm)
        patched = fine.patch_vote(start, boundary_band(start.voxels, 2), options.context_weight)
    if len(aligned) > 1:  # a lone atlas is sure of everything, and would outvote its patches
        patched = patched.blended(regional.resampled(patched.grid))
    return Fusion(patched, mismatch)


def _searches_patches(options: AutoOptions, voters: int) -> bool:
    if options.patches is not None:
        return options.patches
    return voters <= _FEW_VOTERS or options.fine_patches or options.context_weight > 0


def _regional_dissimilarity(
    image: ByteImage, descriptors: np.ndarray, unit_mm: float
) -> np.ndarray:
    """How unlike the target's `descriptors` an aligned image is around each voxel; at least 1."""
    differences = dissimilarity(self_similarity(image), descriptors)
    return gaussian(differences, 2 * unit_mm / image.grid.spacing_mm) + 1


@dataclass(frozen=True, eq=False)
class _Level:
    """The target and the aligned atlases, on one grid."""

    scan: ByteImage
    images: Sequence[ByteImage]
    dissimilarities: Sequence[np.ndarray]
    labels: Sequence[LabelMap]
    majority: SoftLabels
    unit_mm: float

    @classmethod
    def of(cls, view: View, name: str, aligned: Sequence[WarpedAtlas], unit_mm: float) -> _Level:
        scan = getattr(view, name)
        labels = thread_map(
            lambda atlas: warp_labels(atlas.region.labels, scan.grid, atlas.warp), aligned
        )
        labels = abstaining(labels, [atlas.region.atlas.known_indices for atlas in aligned])
        majority, descriptors = majority_vote(labels), self_similarity(scan)
        samples = np.flatnonzero(majority.total() > 0)
        samples = samples[:: len(samples) // _MATCHED_SAMPLES + 1]

        def compare(atlas: WarpedAtlas) -> tuple[ByteImage, np.ndarray]:
            image = warp_scan(getattr(atlas.region.view, name), scan.grid, atlas.warp)
            image = matched(image, scan, samples)
            return image, _regional_dissimilarity(image, descriptors, unit_mm)

        images, dissimilarities = zip(*thread_map(compare, aligned), strict=True)
        return cls(scan, images, dissimilarities, labels, majority, unit_mm)

    def regional_vote(self, start: LabelMap, band: np.ndarray) -> SoftLabels:
        flat = np.flatnonzero(band)
        distances = np.stack([volume.take(flat) for volume in self.dissimilarities], axis=1)
        labels = np.stack([volume.voxels.take(flat) for volume in self.labels], axis=1)
        votes = weighted_votes(distances, labels, sharpness=_REGIONAL_SHARPNESS)
        return votes.onto(start, np.argwhere(band))

    def patch_vote(self, start: LabelMap, band: np.ndarray, context_weight: float) -> SoftLabels:
        scan, unit_mm = self.scan, self.unit_mm
        offsets = nearest_offsets(scan.grid.spacing_mm, _PATCH_VOXELS)
        blur = unit_mm / scan.grid.spacing_mm
        stencils = [Stencil(offsets, 0, 0.9), Stencil(3 * offsets, blur, 0.9)]
        scales = self._context_scales(start, context_weight)

        def describe(image: ByteImage, labels: LabelMap) -> Describe:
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
            labels = self.labels[n]
            return Voter(describe(self.images[n], labels), labels.voxels, self.dissimilarities[n])

        voters = thread_map(voter, range(len(self.labels)))
        window = nearest_offsets(scan.grid.spacing_mm, _WINDOW_VOXELS)
        target = describe(scan, start)
        return window_fusion(target, voters, start, band, window=window, sharpness=_SHARPNESS)

    def _context_scales(self, start: LabelMap, weight: float) -> np.ndarray:
        """A factor for each channel. One that any side lacks drops out of the comparison."""
        if not weight:
            return np.zeros(CHANNELS, np.float32)
        present = [channels_of(label_boxes(labels.voxels)) for labels in (start, *self.labels)]
        return np.all(present, axis=0) * np.float32(np.sqrt(weight))
