"""A first affine from forests' votes, with nothing known about a scan's position or pose."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from atlasweave.alignment.affine import Pairs, likeliest_shifts, plausibility, rotation_about
from atlasweave.localisation.voting import Encoding, TargetSupervoxels
from atlasweave.runtime.threads import thread_map

_SOURCES_PER_GLANCE = 3
_VOTES_PER_GLANCE = 4000
_VOTES_PER_LOOK = 16_000
_POSES_LOOKED_AT = 4
_RIVAL_SHARE = 0.6
"""Of the upright pose's support."""
_PLACES_PER_POSE = 3


class CandidatePose(NamedTuple):
    support: float
    """The share of the votes that agree, marked down for an unlikely pose."""
    affine: np.ndarray
    plausibility: float


def likely_poses(tilt: np.ndarray) -> list[np.ndarray]:
    """Turns to try: any within the slices, slight ones across them, and the header's own."""
    turns = [(0, degrees) for degrees in range(30, 360, 30)]
    turns += [(axis, degrees) for axis in (1, 2) for degrees in (-30, 30)]
    poses = [rotation_about(*turn) for turn in turns]
    return poses if np.allclose(tilt, np.eye(3), atol=0.2) else [*poses, tilt]


def search_poses(
    ballot: TargetSupervoxels, sources: Sequence[Encoding], poses: Sequence[np.ndarray]
) -> list[CandidatePose]:
    """Where the sources' shared frame may lie in the scan, best first.

    Every pose gets a glance. The upright one, and the best that rival it, get a longer look.
    """

    def look(
        pose: np.ndarray, team: Sequence[Encoding], count: int, voters: int, places: int
    ) -> list[CandidatePose]:
        among = ballot.informative
        stride = max(len(among) * len(team) // count, 1)
        votes = [
            ballot.pairs(source, pose, among[n % stride :: stride], voters=voters, keep=2)
            for n, source in enumerate(team)
        ]
        pairs = Pairs.pooled(votes)
        starts = likeliest_shifts(pairs, pose, ballot.scale.supervoxel_mm, places)
        affines = [ballot.fit(pairs, start, [4, 3, 2], regularisation=0.25) for start in starts]
        prior = plausibility(pose)
        return [CandidatePose(prior * ballot.agreement(pairs, own), own, prior) for own in affines]

    def glance(pose: np.ndarray) -> float:
        return look(pose, sources[:_SOURCES_PER_GLANCE], _VOTES_PER_GLANCE, 1, 1)[0].support

    orientation, *glances = thread_map(glance, [np.eye(3), *poses])
    best = np.argsort(glances, kind="stable")[-_POSES_LOOKED_AT:]
    rivals = [poses[n] for n in best if glances[n] > _RIVAL_SHARE * orientation]
    voters = 2 if len(sources) > 2 else 8
    found = thread_map(
        lambda pose: look(pose, sources, _VOTES_PER_LOOK, voters, _PLACES_PER_POSE),
        [np.eye(3), *rivals],
    )
    return sorted(chain(*found), key=lambda own: -own.support)
