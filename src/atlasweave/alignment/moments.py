"""Affine transforms between label maps, from each structure's centre and spread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.alignment.affine import Pairs, fit_affine
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.soft_labels import label_boxes
from atlasweave.image.volumes import LabelMap

_ROUNDS = 3
_STAR = np.sqrt(3) * np.concatenate([np.eye(3), -np.eye(3)])
"""Six points with the mean and covariance of a standard normal distribution."""


@dataclass(frozen=True, eq=False)
class Moments:
    """Row `n` describes structure index `n + 1`. An absent structure has no volume."""

    volumes_ml: np.ndarray
    centres_mm: np.ndarray
    covariances_mm2: np.ndarray

    @classmethod
    def of(cls, labels: LabelMap, structure_count: int) -> Moments:
        volumes, centres = np.zeros(structure_count), np.zeros((structure_count, 3))
        covariances = np.tile(np.eye(3), (structure_count, 1, 1))
        for index, box in label_boxes(labels.voxels).items():
            grid = labels.grid.crop(box)
            points, linear = np.array(np.nonzero(labels.voxels[box] == index)), grid.affine[:3, :3]
            volumes[index - 1] = points.shape[1] * grid.voxel_ml
            centres[index - 1] = grid.to_mm(points.mean(axis=1))
            # A voxel is a little box, whose own variance is 1 / 12.
            covariances[index - 1] = linear @ (np.cov(points, ddof=0) + np.eye(3) / 12) @ linear.T
        return cls(volumes, centres, covariances)

    @classmethod
    def mean(cls, group: Sequence[Moments]) -> Moments:
        """Each structure's average over the members that have it."""
        volumes, centres, covariances = (
            np.array(field)
            for field in zip(*(vars(member).values() for member in group), strict=True)
        )
        shares = (volumes > 0) + 1e-12
        shares /= shares.sum(axis=0)
        fields = volumes, centres, covariances
        return cls(*(np.einsum("as,as...->s...", shares, field) for field in fields))

    def moved(self, affine: np.ndarray) -> Moments:
        linear = affine[:3, :3]
        return Moments(
            self.volumes_ml * abs(np.linalg.det(linear)),
            transform_points(affine, self.centres_mm),
            linear @ self.covariances_mm2 @ linear.T,
        )


def fit_moments(
    source: Moments,
    target: Moments,
    *,
    start: np.ndarray | None = None,
    regularisation: ArrayLike = 0.3,
) -> np.ndarray:
    """The affine that takes the source's structures onto the target's, in mm.

    Each structure counts as a normal distribution, and the fit shortens the Wasserstein distances
    between them. The linear part is pulled towards `start`'s or, without one, towards the
    smallest rotation that lines the centres up. `regularisation` is relative to the structures'
    joint size, and may come from `stack_regularisation`. With no structure in common, the start
    is returned.
    """
    shared = (source.volumes_ml > 0) & (target.volumes_ml > 0)
    if not shared.any():
        return np.eye(4) if start is None else start
    volumes = np.sort([source.volumes_ml[shared], target.volumes_ml[shared]], axis=0)
    # Unlike volumes mean that a structure is cut off or diseased on one side.
    weights = np.cbrt(volumes[0]) * volumes[0] / volumes[1]
    centres = Pairs(source.centres_mm[shared], target.centres_mm[shared], weights)
    source_roots = np.linalg.cholesky(source.covariances_mm2[shared])
    target_roots = np.linalg.cholesky(target.covariances_mm2[shared])
    points = (centres.points_mm[:, None] + _STAR @ source_roots.mT).reshape(-1, 3)
    weights = weights.repeat(len(_STAR))
    size_mm = np.sqrt(np.cov(points.T, aweights=weights, ddof=0).trace() / 3)
    regularisation_mm = size_mm * np.broadcast_to(regularisation, (3, 3))
    if start is None:
        start = fit_affine(centres, model="rigid", regularisation_mm=np.diag(regularisation_mm) / 2)
    affine = start
    for _ in range(_ROUNDS):
        left, _, right = np.linalg.svd(target_roots.mT @ affine[:3, :3] @ source_roots)
        matches = centres.matches_mm[:, None] + _STAR @ (target_roots @ left @ right).mT
        pairs = Pairs(points, matches.reshape(-1, 3), weights)
        affine = fit_affine(pairs, prior=start, regularisation_mm=regularisation_mm)
    return affine


def stack_regularisation(grid: Grid, regularisation: float) -> np.ndarray:
    """A weight for each entry of an affine, which keeps a thin stack from tilting or collapsing."""
    thinness = np.clip(np.median(grid.extent_mm) / grid.extent_mm / 1.5, 1, 3) ** 2
    return regularisation * np.maximum.outer(thinness, thinness)


def common_frame(group: Sequence[Moments], *, regularisation: ArrayLike = 0.3) -> list[np.ndarray]:
    """For each member, the affine from the group's mean anatomy to its own."""
    mean = max(group, key=lambda member: np.count_nonzero(member.volumes_ml))
    for _ in range(2):
        affines = [fit_moments(mean, member, regularisation=regularisation) for member in group]
        # The frame takes the most typical member's pose, so that others need the least turning.
        linears = np.array(affines)[:, :3, :3]
        typical = affines[np.square(linears - np.median(linears, axis=0)).sum((1, 2)).argmin()]
        moved = zip(group, typical @ np.linalg.inv(affines), strict=True)
        mean = Moments.mean([member.moved(affine) for member, affine in moved])
    return [fit_moments(mean, member, regularisation=regularisation) for member in group]
