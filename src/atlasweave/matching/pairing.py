"""From two scans in canonical orientation to supervoxel matches, an affine and a deformation."""

from dataclasses import dataclass, replace

import numpy as np

from atlasweave.alignment.affine import Model, Pairs, fit_affine, fit_robustly, is_mirrored
from atlasweave.correspondence.matches import Matches
from atlasweave.image.grid import bounding_box
from atlasweave.image.resample import Warp, rescale_scan, warp_labels
from atlasweave.image.target import Target
from atlasweave.image.volumes import ByteImage, LabelMap, Scan
from atlasweave.library.configure import derive_settings
from atlasweave.library.settings import Settings
from atlasweave.localisation.poses import slice_axes
from atlasweave.localisation.voting import Scale, TargetSupervoxels, coarse_scan
from atlasweave.matching.contrast import detailed_bytes, edge_strength, hounsfield_window
from atlasweave.matching.deformation import ImagePair, RoughFit
from atlasweave.matching.options import MatchOptions
from atlasweave.matching.votes import Vote, Voters
from atlasweave.runtime.progress import report

_POOR_FIT, _GOOD_FIT = 0.35, 0.75
"""Local correlations. T1 and T2 can reach 0.6, so only a good fit proves two MR scans alike."""
_CONVINCING = 0.55
"""From this correlation on, other starts are not worth their time."""
_ABOVE_AIR = 8
"""In grey levels."""
_MOST_REFITS, _SETTLED = 6, 0.025
_MOST_EXAMPLES = 12_000
"""For each tree. More would not improve on what the alignment makes of its votes."""
_UNLABELLED_REGION = 0.7
"""Of the source's side."""


@dataclass(frozen=True, eq=False)
class Pairing:
    """Everything is in the two scans' canonical frames, and maps the target to the source."""

    source: TargetSupervoxels
    target: TargetSupervoxels
    matches: Matches
    affine: np.ndarray
    warp: Warp
    agreement: float
    """How much more often than by chance the votes agree with one affine, from 0 to 1."""


def pair(
    source: Target, target: Target, labels: LabelMap | None, options: MatchOptions, seed: int
) -> Pairing:
    """Match two scans. The source's labels, if any, say which region matters."""
    scans = [source.scan, target.scan]
    settings = _configure(scans, labels, options, seed)
    scale = _scale(settings, source.scan, options)
    is_ct = settings.hounsfield_window is not None
    tilt = target.orientation.tilt @ source.orientation.tilt.T
    axes = slice_axes(source.scan.grid.spacing_mm, target.scan.grid.spacing_mm)

    def voters_on(images: list[ByteImage]) -> Voters:
        there, here = (TargetSupervoxels.of(image, scale) for image in images)
        return Voters(there, here, labels, options, seed)

    report("Matching", 0, 3)
    each = [_windowing(scan, settings) for scan in scans]
    coarse = [coarse_scan(*side, scale.voxel_mm) for side in zip(scans, each, strict=True)]
    moving, fixed = detailed_bytes(scans, each)
    voters = voters_on(coarse)
    report("Matching", 1, 3)
    region = voters.region
    if labels is None:  # the forest takes a lung for air
        region = np.maximum(region, rescale_scan(moving, coarse[0].grid).voxels > _ABOVE_AIR)
    focus = LabelMap(np.round(255 * region).astype(np.uint16), coarse[0].grid)
    images = ImagePair(fixed, moving, focus, settings.medium_mm)
    vote, fit = _best_start(images, voters, voters.starts(tilt, axes))
    if fit.correlation < (_POOR_FIT if is_ct else _GOOD_FIT):
        # The forest's features are intensities, so it tries again on edges.
        voters = voters_on([edge_strength(image) for image in coarse])
        by_headers = target.orientation.from_world @ np.linalg.inv(source.orientation.from_world)
        by_edges = _best_start(images, voters, [by_headers, *voters.starts(tilt, axes)])
        vote, fit = min((vote, fit), by_edges, key=lambda found: found[1].cost)
    report("Matching", 2, 3)

    warp = Warp(vote.affine)
    if options.deformable:
        same_contrast = is_ct or (
            fit.correlation >= _GOOD_FIT and not any(side.hounsfield_window for side in each)
        )
        start = _refitted(images, fit, coarse[1], settings)
        warp = images.deformed(start, same_contrast=same_contrast, is_near=fit.is_near)
    affine = _linear_part(warp, coarse[1], focus, options.model, settings)
    report("Matching", 3, 3)
    there, here = replace(vote.source, scan=coarse[0]), replace(vote.target, scan=coarse[1])
    warp = warp if options.deformable else Warp(affine)
    return Pairing(there, here, vote.matches, affine, warp, vote.agreement)


def _best_start(
    images: ImagePair, voters: Voters, starts: list[np.ndarray]
) -> tuple[Vote, RoughFit]:
    """Multi-start selection, which ends early at a convincing fit."""
    tried = []
    for start in starts:
        vote = voters.vote_from(start)
        tried.append((vote, fit := images.rough_fit(vote.affine)))
        if abs(fit.correlation) > _CONVINCING and not is_mirrored(vote.affine):
            break
    return min(tried, key=lambda found: found[1].cost)


def _refitted(
    images: ImagePair, fit: RoughFit, target: ByteImage, settings: Settings
) -> np.ndarray:
    """Alternate a rough fit with its nearest affine. Votes understate a difference in size."""
    affine = _linear_part(fit.warp, target, images.focus, "affine", settings)
    for _ in range(_MOST_REFITS):
        if fit.is_near or np.abs(affine - fit.warp.affine)[:3, :3].max() < _SETTLED:
            break
        fit = images.rough_fit(affine)
        affine = _linear_part(fit.warp, target, images.focus, "affine", settings)
    return affine


def _configure(
    scans: list[Scan], labels: LabelMap | None, options: MatchOptions, seed: int
) -> Settings:
    """What `build` would derive, with a coarser forest: one pair does not pay for a finer one."""
    smaller, larger = sorted(scan.grid.side_mm for scan in scans)
    region_mm = _UNLABELLED_REGION * scans[0].grid.side_mm
    if labels and (box := bounding_box(labels.voxels)):
        region_mm = labels.grid.crop(box).side_mm
    settings = derive_settings(
        finest_mm=max(float(scan.grid.spacing_mm.min()) for scan in scans),
        region_mm=region_mm,
        scan_mm=smaller,
        window=hounsfield_window(scans, labels),
        seed=seed,
    )
    coarse_mm = max(min(smaller / 55, region_mm / 18), larger / 110, settings.medium_mm)
    region_mm = max(settings.region_mm, 8 * coarse_mm)
    return replace(settings, region_mm=region_mm, coarse_mm=options.voxel_mm or coarse_mm)


def _windowing(scan: Scan, settings: Settings) -> Settings:
    """A CT that is matched to an MR still gets a CT's window."""
    window = settings.hounsfield_window or hounsfield_window([scan])
    return replace(settings, hounsfield_window=window)


def _scale(settings: Settings, source: Scan, options: MatchOptions) -> Scale:
    scale = Scale.of(settings)
    examples = min(scale.forest.examples or _MOST_EXAMPLES, _MOST_EXAMPLES)
    forest = replace(scale.forest, trees=options.trees, examples=examples)
    scale = replace(scale, forest=forest)
    if not options.supervoxels:
        return scale
    size_mm = float(np.cbrt(source.grid.extent_mm.prod() / options.supervoxels))
    return replace(scale, supervoxel_mm=max(size_mm, scale.voxel_mm))


def _linear_part(
    warp: Warp, target: ByteImage, focus: LabelMap, model: Model, settings: Settings
) -> np.ndarray:
    """The transform nearest to a warp, where the byte target has tissue and the source weight."""
    grid = target.grid.with_spacing(2 * settings.coarse_mm)
    weights = warp_labels(focus, grid, warp, outside=0).voxels * (
        rescale_scan(target, grid).voxels > 2
    )
    weights = weights + 1e-6
    points = grid.to_mm(np.argwhere(weights))
    pairs = Pairs(points, warp.apply(points), weights.ravel())
    start = fit_affine(pairs, model=model, prior=warp.affine)
    return fit_robustly(pairs, start, settings.region_mm * np.array([0.3, 0.2, 0.15]), model=model)
