"""A first affine from forests' votes, with nothing known about a scan's position or pose."""

from collections.abc import Sequence

import numpy as np

from atlasweave.alignment.affine import Pairs, likeliest_shift, plausibility, rotation_about
from atlasweave.pipeline.voting import Ballot, Encoding
from atlasweave.runtime.threads import thread_map

_SOURCES_PER_GLANCE = 3
_VOTES_PER_GLANCE = 4000
_VOTES_PER_LOOK = 16_000
_POSES_LOOKED_AT = 2

_Sighting = tuple[float, np.ndarray]


def likely_poses(tilt: np.ndarray) -> list[np.ndarray]:
    """Turns to try: any within the slices, slight ones across them, and the header's own."""
    turns = [(0, degrees) for degrees in range(30, 360, 30)]
    turns += [(axis, degrees) for axis in (1, 2) for degrees in (-30, 30)]
    poses = [rotation_about(*turn) for turn in turns]
    return poses if np.allclose(tilt, np.eye(3), atol=0.2) else [*poses, tilt]


def scout(ballot: Ballot, sources: Sequence[Encoding], poses: Sequence[np.ndarray]) -> np.ndarray:
    """The affine from the sources' shared frame to the scan.

    Every pose gets a glance. The upright one, and the best that rival it, get a longer look.
    """

    def look(pose: np.ndarray, team: Sequence[Encoding], count: int, voters: int) -> _Sighting:
        among = ballot.informative
        stride = max(len(among) * len(team) // count, 1)
        votes = [
            ballot.pairs(source, pose, among[n % stride :: stride], voters=voters, keep=2)
            for n, source in enumerate(team)
        ]
        pairs = Pairs.pooled(votes)
        start = likeliest_shift(pairs, pose, ballot.scale.supervoxel_mm)
        affine = ballot.fit(pairs, start, [4, 3, 2], stiffness=0.25)
        return plausibility(pose) * ballot.agreement(pairs, affine), affine

    def glance(pose: np.ndarray) -> float:
        return look(pose, sources[:_SOURCES_PER_GLANCE], _VOTES_PER_GLANCE, 1)[0]

    upright, *glances = thread_map(glance, [np.eye(3), *poses])
    best = np.argsort(glances, kind="stable")[-_POSES_LOOKED_AT:]
    rivals = [poses[n] for n in best if glances[n] > 0.8 * upright]
    voters = 2 if len(sources) > 2 else 8
    found = thread_map(
        lambda pose: look(pose, sources, _VOTES_PER_LOOK, voters), [np.eye(3), *rivals]
    )
    return max(found, key=lambda own: own[0])[1]
