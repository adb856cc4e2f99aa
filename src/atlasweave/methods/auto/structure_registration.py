"""A second alignment, of one structure alone, around its first estimate."""

from collections.abc import Collection, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np

from atlasweave.alignment.deformable import Aligner, Level
from atlasweave.alignment.descriptors import self_similarity
from atlasweave.alignment.moments import Moments, fit_moments, stack_regularisation
from atlasweave.image.resample import Warp, rescale, rescale_scan, warp_scan
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import ByteImage, LabelMap, ProbabilityMap
from atlasweave.library.settings import Settings
from atlasweave.methods.auto.fuse import REGIONAL_SHARPNESS, regional_dissimilarity
from atlasweave.methods.auto.regions import PlacedAtlas
from atlasweave.runtime.threads import chunks, thread_count, thread_map

_LEVELS = (
    Level(2.8, cell=4, radius=3, regularisation=0.2),
    Level(1.8, cell=4, radius=2, regularisation=0.2),
    Level(1.2, cell=4, radius=2, regularisation=0.2),
    Level(1.2, cell=2, radius=1, regularisation=0.5, smoothing=0.7),
    Level(1, cell=2, radius=1, regularisation=0.5, smoothing=0.7),
)
_VOXELS_ACROSS = 56


class _WarpedMask(NamedTuple):
    mask: np.ndarray
    dissimilarity: np.ndarray


def register_structures(
    scan: ByteImage,
    estimate: SoftLabels,
    placed: Sequence[PlacedAtlas],
    indices: Collection[int],
    settings: Settings,
) -> SoftLabels:
    """The estimate, on the scan's grid, with the atlases' new vote for the chosen structures."""
    regions = estimate.regions
    chosen = [index for index in indices if index in regions]
    votes: list[Region | None] = []
    # The warped masks of a few structures at a time keep every thread busy, and memory small.
    for few in chunks(len(chosen), thread_count()):
        surroundings = thread_map(
            lambda n: _Surroundings(scan, regions[n], n, settings), chosen[few]
        )
        votes += _votes(surroundings, placed)
    revised = {index: region for index, region in zip(chosen, votes, strict=True) if region}
    return SoftLabels(scan.grid, regions | revised)


def _votes(
    surroundings: Sequence[_Surroundings], placed: Sequence[PlacedAtlas]
) -> list[Region | None]:
    masks = thread_map(lambda pair: pair[0].warped_mask(pair[1]), product(surroundings, placed))
    shares = zip(surroundings, chunks(len(masks), len(placed)), strict=True)
    return thread_map(lambda share: share[0].vote(list(filter(None, masks[share[1]]))), shares)


class _Surroundings:
    """The surroundings of one structure, on a grid of its own scale."""

    def __init__(self, scan: ByteImage, estimate: Region, index: int, settings: Settings) -> None:
        peak = estimate.values.max()
        body = (estimate.values >= peak / 2).astype(np.uint16)
        self._index, self._regularisation = index, stack_regularisation(scan.grid, 1.0)
        self._moments = Moments.of(LabelMap(body, scan.grid.crop(estimate.box)), 1)
        box = (estimate.trimmed(0.2 * peak) or estimate).box
        self._margin_mm = 6 * settings.fine_mm + 0.12 * scan.grid.crop(box).side_mm
        self._box = scan.grid.grow(box, self._margin_mm)
        around = scan.crop(self._box)
        self._unit_mm = max(0.9 * settings.fine_mm, around.grid.side_mm / _VOXELS_ACROSS)
        target = rescale_scan(around, around.grid.coarsened(self._unit_mm))
        self._fine, self._grid = around.grid, target.grid
        self._aligner = Aligner(target, self._unit_mm, _LEVELS)
        self._descriptors = self_similarity(target)

    def warped_mask(self, atlas: PlacedAtlas) -> _WarpedMask | None:
        """None if the atlas lacks the structure."""
        region, unit_mm = atlas.region, self._unit_mm
        if not (found := region.structure(self._index)):
            return None
        box, moments = found
        around = region.labels.grid.grow(box, 1.5 * self._margin_mm)
        source = region.view.fine.crop(around)
        mask = ProbabilityMap(
            (region.labels.voxels[around] == self._index) * np.uint8(255), source.grid
        )
        source = rescale_scan(source, source.grid.coarsened(unit_mm))
        start = fit_moments(
            self._moments, moments, start=atlas.affine, regularisation=self._regularisation
        )
        warp = self._aligner.align(source, Warp(start))
        image = warp_scan(source, self._grid, warp)
        dissimilarity = regional_dissimilarity(image, self._descriptors, unit_mm)
        return _WarpedMask(warp_scan(mask, self._grid, warp).voxels, dissimilarity)

    def vote(self, masks: Sequence[_WarpedMask]) -> Region | None:
        if not masks:
            return None
        least = reduce(np.minimum, (warped_mask.dissimilarity for warped_mask in masks))
        votes, total = np.zeros((2, *self._grid.shape), np.float32)
        for mask, dissimilarity in masks:
            weight = np.exp(REGIONAL_SHARPNESS * (1 - dissimilarity / least))
            votes += weight * mask
            total += weight
        shares = rescale(votes / (255 * total), self._grid, self._fine)
        return Region(self._box, shares).trimmed(0.02)
