"""Supervoxel matches between two scans, and the affine that they agree on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasweave.correspondence.matches import Matches
from atlasweave.image.volumes import LabelMap
from atlasweave.localisation.pose_search import search_poses
from atlasweave.localisation.voting import Encoding, TargetSupervoxels, encode, focus_of
from atlasweave.matching.options import MatchOptions

_KEPT = 8
_MOST_STARTS, _RIVAL_SHARE = 4, 0.5
_FOCUS_BEYOND_LABELS = 0.5
"""Unlabelled tissue keeps a say: with one forest, the labelled region alone can mislead."""


@dataclass(frozen=True, eq=False)
class Vote:
    source: TargetSupervoxels
    target: TargetSupervoxels
    matches: Matches
    affine: np.ndarray
    """From the target's mm to the source's."""
    agreement: float
    """How much more often than by chance the matches agree with it, from 0 to 1."""


class Voters:
    """A forest on the source's supervoxels, and the target's supervoxels that vote with it."""

    def __init__(
        self,
        source: TargetSupervoxels,
        target: TargetSupervoxels,
        labels: LabelMap | None,
        options: MatchOptions,
        seed: int,
    ) -> None:
        self._source, self._target, self._options, self._seed = source, target, options, seed
        self._focus = self.region = _body(source)
        """How much each voxel of the source's coarse grid is to be aligned, from 0 to 1."""
        if labels is not None:
            self.region = focus_of(labels, source.scan.grid, 2.5 * source.scale.focus_mm)
            self._focus = np.maximum(self.region, _FOCUS_BEYOND_LABELS * self._focus)
        self._encoding = encode(source.scan, source.supervoxels, self._focus, source.scale, seed)

    def starts(self, tilt: np.ndarray, slice_axes: tuple[int, int] | None) -> list[np.ndarray]:
        """The likeliest few affines for `vote_from`, best first."""
        found = search_poses(self._target, [self._encoding], tilt, slice_axes)
        close = [pose for pose in found if pose.support > _RIVAL_SHARE * found[0].support]
        return [pose.affine for pose in close[:_MOST_STARTS] or found[:1]]

    def vote_from(self, forward: np.ndarray) -> Vote:
        """`forward` takes the source's mm to the target's, roughly."""
        target, encoding = self._target, self._encoding
        everywhere = np.arange(len(target.voters))
        for radii in ([3, 2.5, 2, 2], [2, 2, 1.5, 1.5]):
            pose = forward[:3, :3]
            matches = target.matches(encoding, pose, everywhere, keep=_KEPT)
            pairs = target.paired(encoding, matches, everywhere)
            forward = target.fit(pairs, forward, radii, regularisation=0.1)
        agreement = target.excess_agreement(pairs, forward)
        if self._options.mutual or self._options.scales > 1:
            matches = self._cross_checked(matches, pose)
            pairs = target.paired(encoding, matches, everywhere)
            forward = target.fit(pairs, forward, radii, regularisation=0.1)
        return Vote(self._source, target, matches, np.linalg.inv(forward), agreement)

    @cached_property
    def _coarser(self) -> list[tuple[Encoding, np.ndarray]]:
        """For each further scale, its forest and the parent of each of the source's supervoxels."""
        source, found = self._source, []
        for level in range(1, self._options.scales):
            coarse = source.scale.coarser(level).supervoxels(source.scan)
            encoding = encode(source.scan, coarse, self._focus, source.scale, self._seed + level)
            found.append((encoding, source.supervoxels.majority(coarse.indices)))
        return found

    @cached_property
    def _target_encoding(self) -> Encoding:
        target = self._target
        return encode(target.scan, target.supervoxels, _body(target), target.scale, self._seed)

    def _cross_checked(self, matches: Matches, pose: np.ndarray) -> Matches:
        """Weigh matches by coarser scales' votes, and by the votes the other way round."""
        source, target = self._source, self._target
        everywhere, shares = np.arange(len(target.voters)), matches.shares.astype(float)
        for encoding, parents in self._coarser:
            votes = target.matches(encoding, pose, everywhere, keep=2 * _KEPT)
            is_parent = votes.sources[:, None] == parents[matches.sources][..., None]
            shares *= (is_parent * votes.shares[:, None]).sum(axis=2) + votes.shares[:, -1:] / 2
        shares **= 1 / self._options.scales
        if self._options.mutual:
            among = np.arange(len(source.voters))
            back = source.matches(self._target_encoding, np.linalg.inv(pose), among, keep=_KEPT)
            shares *= matches.mutual(back, everywhere)
        order = np.argsort(-shares, axis=1, kind="stable")
        return Matches(*(np.take_along_axis(part, order, 1) for part in (matches.sources, shares)))


def _body(side: TargetSupervoxels) -> np.ndarray:
    return np.isin(side.supervoxels.indices, side.informative, kind="table").astype(np.float32)
