"""From two upright scans to supervoxel matches, an affine and a deformation."""

from dataclasses import dataclass, replace

import numpy as np

from atlasweave.alignment.affine import Model, Pairs, fit_affine, fit_robustly
from atlasweave.alignment.deformable import LEVELS, Aligner
from atlasweave.correspondence.matches import Matches
from atlasweave.image.grid import bounding_box, transform_points
from atlasweave.image.intensity import Window, sample_of
from atlasweave.image.modality import is_hounsfield
from atlasweave.image.resample import Warp, rescale_scan, warp_labels
from atlasweave.image.target import Target
from atlasweave.image.volumes import ByteImage, LabelMap, Scan
from atlasweave.library.settings import Settings
from atlasweave.localisation.pose_search import search_poses
from atlasweave.localisation.poses import slice_axes
from atlasweave.localisation.voting import (
    MOST_SCALES,
    Scale,
    TargetSupervoxels,
    coarse_scan,
    encode,
    focus_of,
)
from atlasweave.runtime.errors import InputError, require_positive
from atlasweave.runtime.progress import report

_SOFT_TISSUE = (-150.0, 250.0)
_LEVELS = (*LEVELS[:-1], *LEVELS[1:])
"""One pair can afford to go from coarse to fine twice."""
_KEPT = 8
_FOCUS_BEYOND_LABELS = 0.5


@dataclass(frozen=True)
class MatchOptions:
    model: Model = "affine"
    """The kind of linear transform. The field holds the whole mapping whichever it is."""
    deformable: bool = True
    voxel_mm: float | None = None
    """The voxel size at which the forest looks. With None, it follows the scans' size."""
    supervoxels: int | None = None
    """About how many the source has. With None, they are four voxels across."""
    trees: int = 6
    mutual: bool = False
    """Train a forest on the target too, and keep only the matches that are found both ways."""
    scales: int = 1
    """Sizes of supervoxel. A match counts for more if coarser ones agree with it."""

    def __post_init__(self) -> None:
        require_positive(self, "voxel_mm", "supervoxels", "trees", "scales")
        if self.scales > MOST_SCALES:
            raise InputError(f"Option scales can be at most {MOST_SCALES}, not {self.scales}.")


@dataclass(frozen=True, eq=False)
class Pairing:
    """Everything is in the two scans' upright frames, and maps the target to the source."""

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
    settings = _configure(source.scan, target.scan, labels, options, seed)
    scale = Scale.of(settings)
    scale = replace(scale, forest=replace(scale.forest, trees=options.trees))
    if options.supervoxels:
        size_mm = float(np.cbrt(source.scan.grid.extent_mm.prod() / options.supervoxels))
        scale = replace(scale, supervoxel_mm=max(size_mm, scale.voxel_mm))
    report("Matching", 0, 3)
    there, here = (
        TargetSupervoxels.of(coarse_scan(own.scan, settings, scale.voxel_mm), scale)
        for own in (source, target)
    )
    focus = region = _body(there)
    if labels is not None:
        # Unlabelled tissue keeps a say: with one forest, the labelled region alone can mislead.
        region = focus_of(labels, there.scan.grid, 2.5 * scale.focus_mm)
        focus = np.maximum(region, _FOCUS_BEYOND_LABELS * focus)
    encoding = encode(there.scan, there.supervoxels, focus, scale, seed)
    report("Matching", 1, 3)

    tilt = target.orientation.tilt @ source.orientation.tilt.T
    axes = slice_axes(source.scan.grid.spacing_mm, target.scan.grid.spacing_mm)
    forward = search_poses(here, [encoding], tilt, axes)[0].affine
    everywhere = np.arange(len(here.voters))
    for radii in ([3, 2.5, 2, 2], [2, 2, 1.5, 1.5]):
        pose = forward[:3, :3]
        matches = here.matches(encoding, pose, everywhere, keep=_KEPT)
        forward = here.fit(
            here.paired(encoding, matches, everywhere), forward, radii, regularisation=0.1
        )
    agreement = here.excess_agreement(here.paired(encoding, matches, everywhere), forward)
    if options.mutual or options.scales > 1:
        matches = _cross_checked(matches, there, here, focus, pose, options, seed)
        pairs = here.paired(encoding, matches, everywhere)
        forward = here.fit(pairs, forward, [2, 2, 1.5, 1.5], regularisation=0.1)
    report("Matching", 2, 3)

    warp = Warp(np.linalg.inv(forward))
    weights = LabelMap(np.round(255 * region).astype(np.uint16), there.scan.grid)
    if options.deformable:
        warp = _deformed(source.scan, target.scan, warp, weights, settings)
    affine = _linear_part(warp, here.scan, weights, options.model, settings)
    report("Matching", 3, 3)
    return Pairing(
        there, here, matches, affine, warp if options.deformable else Warp(affine), agreement
    )


def _configure(
    source: Scan, target: Scan, labels: LabelMap | None, options: MatchOptions, seed: int
) -> Settings:
    """What `build` would derive, from two scans."""
    smaller, larger = sorted(scan.grid.side_mm for scan in (source, target))
    region_mm = 0.7 * source.grid.side_mm
    if labels and (box := bounding_box(labels.voxels)):
        region_mm = labels.grid.crop(box).side_mm
    finest_mm = max(float(scan.grid.spacing_mm.min()) for scan in (source, target))
    medium_mm = max(region_mm / 70, 1.4 * finest_mm)
    coarse_mm = max(min(smaller / 55, region_mm / 18), larger / 110, medium_mm)
    region_mm = max(region_mm, 8 * coarse_mm)
    window = _shared_window(source, target, labels)
    return Settings(window, region_mm, options.voxel_mm or coarse_mm, medium_mm, finest_mm, seed)


def _shared_window(source: Scan, target: Scan, labels: LabelMap | None) -> Window | None:
    """For CT: soft tissue and whatever is labelled, as far as neither scan has clipped it."""
    if not (is_hounsfield(source) and is_hounsfield(target)):
        return None
    low, high = _SOFT_TISSUE
    if labels is not None:
        values = source.voxels[labels.voxels > 0]
        if (values := values[np.isfinite(values)]).size:
            darkest, brightest = np.percentile(values, [10, 90]).tolist()
            low, high = min(low, darkest), max(high, brightest)
    samples = [sample_of(scan.voxels) for scan in (source, target)]
    low = max(low, *(float(own.min()) for own in samples))
    return low, min(high, *(float(own.max()) for own in samples))


def _body(ballot: TargetSupervoxels) -> np.ndarray:
    return np.isin(ballot.supervoxels.indices, ballot.informative, kind="table").astype(np.float32)


def _cross_checked(
    matches: Matches,
    there: TargetSupervoxels,
    here: TargetSupervoxels,
    focus: np.ndarray,
    pose: np.ndarray,
    options: MatchOptions,
    seed: int,
) -> Matches:
    """Weigh matches by coarser scales' votes, and by the votes the other way round."""
    everywhere, shares = np.arange(len(here.voters)), matches.shares.astype(float)
    for level in range(1, options.scales):
        coarse = there.scale.coarser(level).supervoxels(there.scan)
        encoding = encode(there.scan, coarse, focus, there.scale, seed + level)
        votes = here.matches(encoding, pose, everywhere, keep=2 * _KEPT)
        parents = there.supervoxels.majority(coarse.indices)[matches.sources]
        backing = (votes.sources[:, None] == parents[..., None]) * votes.shares[:, None]
        shares *= backing.sum(axis=2) + votes.shares[:, -1:] / 2
    shares **= 1 / options.scales
    if options.mutual:
        encoding = encode(here.scan, here.supervoxels, _body(here), here.scale, seed)
        back = there.matches(
            encoding, np.linalg.inv(pose), np.arange(len(there.voters)), keep=_KEPT
        )
        shares *= matches.mutual(back, everywhere)
    order = np.argsort(-shares, axis=1, kind="stable")
    return Matches(*(np.take_along_axis(own, order, 1) for own in (matches.sources, shares)))


def _deformed(
    source: Scan, target: Scan, warp: Warp, weights: LabelMap, settings: Settings
) -> Warp:
    region = weights.grid.crop(bounding_box(weights.voxels) or weights.grid.whole)
    box = target.grid.box_around(transform_points(np.linalg.inv(warp.affine), region.corners_mm))
    if box is None:
        return warp
    finest_mm = settings.medium_mm * LEVELS[-1].voxel
    fixed, moving = (
        rescale_scan(settings.windowed(own), own.grid.coarsened(finest_mm))
        for own in (target.crop(box), source)
    )
    return Aligner(fixed, settings.medium_mm, _LEVELS).align(moving, warp, focus=weights)


def _linear_part(
    warp: Warp, target: ByteImage, weights: LabelMap, model: Model, settings: Settings
) -> np.ndarray:
    """The transform nearest to a warp, where the byte target has tissue and the source weight."""
    grid = target.grid.with_spacing(2 * settings.coarse_mm)
    trust = warp_labels(weights, grid, warp, outside=0).voxels * (
        rescale_scan(target, grid).voxels > 2
    )
    trust = trust + 1e-6
    points = grid.to_mm(np.argwhere(trust))
    pairs = Pairs(points, warp.apply(points), trust.ravel())
    start = fit_affine(pairs, model=model, prior=warp.affine)
    return fit_robustly(pairs, start, settings.region_mm * np.array([0.3, 0.2, 0.15]), model=model)
