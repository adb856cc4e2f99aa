"""The four ways of carrying labels across that Kanavati et al. compare (section 3)."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from atlasweave.correspondence.matches import Matches
from atlasweave.fusion.votes import NO_VOTE, Votes, abstaining, majority_vote, weighted_votes
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.resample import Warp, warp_labels
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.target import Target
from atlasweave.image.volumes import UNANNOTATED, LabelMap
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.localisation.atlas_summary import summary_of
from atlasweave.localisation.locate import locate
from atlasweave.localisation.template import atlas_scan, nearest_atlases, template_affines
from atlasweave.localisation.voting import TargetSupervoxels, coarse_scan, encode
from atlasweave.methods.estimate import Estimate
from atlasweave.methods.forests.atlases import supervoxel_atlas, voxel_forest
from atlasweave.methods.forests.options import (
    PRESETS,
    AffineOptions,
    ForestOptions,
    SvfOptions,
    VoxelForestOptions,
)
from atlasweave.runtime.progress import tracked_map

__all__ = ["METHODS", "PRESETS", "supervoxel_ceiling"]

_SHARPNESS = 3
"""Posteriors over thousands of supervoxels are diffuse; unsharpened, the background wins."""
_GUIDANCE = 0.15
"""How far a guided match may stray, as a share of the labelled region's size."""


def svf(library: Library, target: Target, options: SvfOptions) -> Estimate:
    """Each of the target's supervoxels takes the labels of the atlases' that it matches."""
    settings = library.settings
    voting = _Voting.of(library, target, options, voters=options.voters)
    among, keep = voting.among, options.matches
    scale, supervoxels = voting.target.scale, voting.target.supervoxels
    if options.mutual:
        reverse = encode(voting.target.scan, supervoxels, voting.mask(), scale, settings.seed)

    def candidates(atlas: Atlas, level: int) -> tuple[np.ndarray, np.ndarray]:
        source = supervoxel_atlas(atlas, settings, options, level)
        affine = voting.affines[atlas.name]
        pose = np.linalg.inv(affine[:3, :3])
        matches = voting.target.matches(source.encoding, pose, among, keep=keep)
        weights = matches.shares.astype(float) ** _SHARPNESS
        if options.guided:
            expected = transform_points(affine, supervoxels.centres_mm[among])
            misses = source.encoding.centres_mm[matches.sources] - expected[:, None]
            strays = np.square(misses).sum(axis=2) / (_GUIDANCE * scale.region_mm) ** 2
            weights *= np.exp(-_SHARPNESS * strays / 2)
        if options.mutual:
            scan = atlas_scan(atlas, settings, scale.voxel_mm)
            image = scale.forest.box_means(scan.voxels, scale.voxel_mm)
            back = reverse.forest.vote(image, source.voters, keep=keep, pose=affine[:3, :3])
            weights *= matches.mutual(Matches(*back), among)
        weights /= weights.sum(axis=1, keepdims=True) + 1e-300
        return source.labels[matches.sources], weights

    def all_scales(atlas: Atlas) -> np.ndarray:
        return np.concatenate([candidates(atlas, level) for level in range(options.scales)], axis=2)

    labels, weights = np.stack(tracked_map("Applying forests", all_scales, voting.atlases), axis=1)
    labels = labels.astype(np.uint16)
    weights /= (np.bincount(labels.ravel(), weights.ravel())[labels] + 1) ** options.balance
    votes = _weighted_vote(labels, weights, voting.atlases)
    rows = np.full(len(supervoxels.sizes), -1)
    rows[among] = np.where((votes.labels * votes.shares).any(axis=1), np.arange(len(among)), -1)
    rows = rows[supervoxels.indices]
    voted = rows[rows >= 0]
    empty = LabelMap(np.zeros(rows.shape, np.uint16), supervoxels.grid)
    soft = Votes(votes.labels[voted], votes.shares[voted]).onto(empty, np.argwhere(rows >= 0))
    return Estimate(soft, tuple(atlas.name for atlas in voting.atlases))


def label_forest(library: Library, target: Target, options: VoxelForestOptions) -> Estimate:
    """Each atlas's forest names the structure of each voxel."""
    voting = _Voting.of(library, target, options)

    def predict(atlas: Atlas, points: np.ndarray, pose: np.ndarray) -> np.ndarray:
        forest, _ = voxel_forest(atlas, library.settings, options, regression=False)
        return forest.vote(voting.target.image, points[:, None], pose=pose)[0][:, 0]

    return _vote_on_voxels(voting, predict, options)


def regression_forest(library: Library, target: Target, options: VoxelForestOptions) -> Estimate:
    """Each atlas's forest places each voxel in the atlas, whose label it then takes."""
    voting = _Voting.of(library, target, options)

    def predict(atlas: Atlas, points: np.ndarray, pose: np.ndarray) -> np.ndarray:
        forest, labels = voxel_forest(atlas, library.settings, options, regression=True)
        places = forest.regress(voting.target.image, points, pose=pose) / labels.grid.spacing_mm
        return labels.voxels[tuple(np.rint(places).astype(int).T)]

    return _vote_on_voxels(voting, predict, options)


def affine(library: Library, target: Target, options: AffineOptions) -> Estimate:
    """The atlases' labels, affinely aligned, vote on each voxel."""
    by_forest = options.alignment == "forest"
    affines = locate(library, target).affines if by_forest else template_affines(library, target)
    atlases = nearest_atlases(library, target, affines, options.atlases)
    grid = target.scan.grid.coarsened(library.settings.medium_mm)

    def carry(atlas: Atlas) -> LabelMap:
        labels = atlas.labels(unknown=UNANNOTATED)
        return warp_labels(labels, grid, Warp(affines[atlas.name]), outside=0)

    return _fused(tracked_map("Carrying labels", carry, atlases), atlases)


def supervoxel_ceiling(
    library: Library, target: Target, truth: LabelMap, options: ForestOptions
) -> Estimate:
    """The best that one label per supervoxel can do, given the true labels on the target's grid."""
    scale = options.scale(library.settings, target.scan.grid)
    supervoxels = scale.supervoxels(coarse_scan(target.scan, library.settings, scale.voxel_mm))
    best = supervoxels.flattened(warp_labels(truth, supervoxels.grid, outside=0))
    return Estimate(SoftLabels.of(best), ())


@dataclass(frozen=True, eq=False)
class _Voting:
    """Which atlases vote, in what pose, and on which of the target's supervoxels."""

    target: TargetSupervoxels
    atlases: list[Atlas]
    affines: dict[str, np.ndarray]
    among: np.ndarray

    @classmethod
    def of(
        cls, library: Library, target: Target, options: ForestOptions, voters: int | None = 1
    ) -> _Voting:
        settings, atlases = library.settings, list(library.atlases)
        scale = options.scale(settings, target.scan.grid)
        supervoxels = TargetSupervoxels.of(
            coarse_scan(target.scan, settings, scale.voxel_mm), scale, voters
        )
        if not options.posed:
            if len(atlases) > options.atlases:
                affines = template_affines(library, target)
                atlases = nearest_atlases(library, target, affines, options.atlases)
            unmoved = {atlas.name: np.eye(4) for atlas in atlases}
            return cls(supervoxels, atlases, unmoved, np.arange(len(supervoxels.voters)))
        affines = locate(library, target).affines
        atlases = nearest_atlases(library, target, affines, options.atlases)
        region = [
            transform_points(
                np.linalg.inv(affines[atlas.name]), summary_of(atlas, settings).probes_mm
            )
            for atlas in atlases
        ]
        return cls(supervoxels, atlases, affines, supervoxels.near(np.concatenate(region)))

    def mask(self) -> np.ndarray:
        """The voxels that are voted on."""
        return np.isin(self.target.supervoxels.indices, self.among, kind="table")


def _vote_on_voxels(
    voting: _Voting,
    predict: Callable[[Atlas, np.ndarray, np.ndarray], np.ndarray],
    options: VoxelForestOptions,
) -> Estimate:
    supervoxels, mask = voting.target.supervoxels, voting.mask()
    points = np.argwhere(mask)

    def labels_from(atlas: Atlas) -> LabelMap:
        labels = LabelMap(np.zeros(mask.shape, np.uint16), supervoxels.grid)
        pose = np.linalg.inv(voting.affines[atlas.name][:3, :3])
        labels.voxels[mask] = predict(atlas, points, pose)
        return supervoxels.flattened(labels) if options.svpre else labels

    fused = _fused(tracked_map("Applying forests", labels_from, voting.atlases), voting.atlases)
    if not options.svpost:
        return fused
    flat = supervoxels.flattened(fused.probabilities.labels())
    return Estimate(SoftLabels.of(flat), fused.atlases_used)


def _fused(maps: list[LabelMap], atlases: list[Atlas]) -> Estimate:
    soft = majority_vote(abstaining(maps, [atlas.known_indices for atlas in atlases]))
    return Estimate(soft, tuple(atlas.name for atlas in atlases))


def _weighted_vote(labels: np.ndarray, weights: np.ndarray, atlases: list[Atlas]) -> Votes:
    """The vote on candidates shaped (atlases, supervoxels, matches)."""
    grid = Grid.regular((*labels.shape[1:], 1), 1)
    maps = [LabelMap(matched[..., None], grid) for matched in labels]
    maps = abstaining(maps, [atlas.known_indices for atlas in atlases])
    labels = np.hstack([label_map.voxels for label_map in maps])
    weights = np.hstack(list(weights))
    # With a least distance of 1, the vote's exponential gives these weights back.
    logs = np.log(weights + 1e-30)
    distances = 1 + logs.max(axis=1, keepdims=True) - logs
    return weighted_votes(distances, np.where(weights > 0, labels[..., 0], NO_VOTE))


METHODS: dict[str, Callable[..., Estimate]] = {
    "svf": svf,
    "label-forest": label_forest,
    "regression-forest": regression_forest,
    "affine": affine,
}
