"""A second alignment, of one structure alone, around its first estimate."""

from collections.abc import Collection, Sequence

import numpy as np

from atlasweave.alignment.deformable import Aligner, Level
from atlasweave.alignment.descriptors import self_similarity
from atlasweave.alignment.moments import Moments, fit_moments, stack_stiffness
from atlasweave.image.resample import Warp, rescale, rescale_scan, warp_scan
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import LabelMap, Scan
from atlasweave.library.settings import Settings
from atlasweave.pipeline.auto.fuse import REGIONAL_SHARPNESS, regional_unlikeness
from atlasweave.pipeline.auto.regions import Placed, focus_on
from atlasweave.runtime.threads import thread_map

_LEVELS = (
    Level(2.8, cell=4, reach=3),
    Level(1.8, cell=4, reach=2),
    Level(1.2, cell=4, reach=2),
    Level(1, cell=2, reach=1, stiffness=1, smoothing=0.8),
)
_VOXELS_ACROSS = 56


def revisit(
    scan: Scan,
    estimate: SoftLabels,
    placed: Sequence[Placed],
    indices: Collection[int],
    settings: Settings,
) -> SoftLabels:
    """The estimate, on the scan's grid, with the atlases' new vote for the chosen structures."""
    regions = estimate.regions

    def vote(index: int) -> Region | None:
        return _vote(scan, regions[index], index, placed, settings)

    chosen = [index for index in indices if index in regions]
    votes = zip(chosen, thread_map(vote, chosen), strict=True)
    return SoftLabels(scan.grid, regions | {index: region for index, region in votes if region})


def _vote(
    scan: Scan, estimate: Region, index: int, placed: Sequence[Placed], settings: Settings
) -> Region | None:
    peak = estimate.values.max()
    body = (estimate.values >= peak / 2).astype(np.uint16)
    moments = Moments.of(LabelMap(body, scan.grid.crop(estimate.box)), 1)
    box = (estimate.trimmed(0.2 * peak) or estimate).box
    margin_mm = 6 * settings.fine_mm + 0.12 * np.cbrt(scan.grid.crop(box).extent_mm.prod())
    box = scan.grid.grow(box, margin_mm)
    whole = scan.grid.crop(box)
    unit_mm = max(0.9 * settings.fine_mm, np.cbrt(whole.extent_mm.prod()) / _VOXELS_ACROSS)
    target = rescale_scan(scan.crop(box), whole.coarsened(unit_mm))
    aligner, descriptors = Aligner(target, unit_mm, _LEVELS), self_similarity(target)
    stiffness = stack_stiffness(scan.grid, 1.0)
    masks, costs = [], []
    for own in placed:
        if not (found := own.region.structure(index)):
            continue
        around = own.region.labels.grid.grow(found[0], 1.5 * margin_mm)
        source = own.region.view.fine.crop(around)
        mask = Scan((own.region.labels.voxels[around] == index) * np.uint8(255), source.grid)
        source = rescale_scan(source, source.grid.coarsened(unit_mm))
        coarse = source.grid.coarsened(2 * unit_mm)
        focus = focus_on(rescale_scan(mask, coarse).voxels > 0, coarse, 2 * unit_mm)
        start = Warp(fit_moments(moments, found[1], start=own.affine, stiffness=stiffness))
        warp = aligner.align(source, start, focus=focus)
        masks.append(warp_scan(mask, target.grid, warp).voxels)
        costs.append(
            regional_unlikeness(warp_scan(source, target.grid, warp), descriptors, unit_mm)
        )
    if not masks:
        return None
    weights = np.exp(REGIONAL_SHARPNESS * (1 - np.array(costs) / np.min(costs, axis=0)))
    shares = np.einsum("a...,a...->...", weights, np.array(masks)) / (255 * weights.sum(axis=0))
    return Region(box, rescale(shares, target.grid, whole)).trimmed(0.02)
