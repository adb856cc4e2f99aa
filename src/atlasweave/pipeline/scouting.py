"""A first affine from forests' votes, with nothing known about a scan's position or pose."""

from collections.abc import Sequence

import numpy as np

from atlasweave.alignment.affine import Pairs, likeliest_shift, plausibility, rotation_about
from atlasweave.pipeline.voting import Ballot, Encoding
from atlasweave.runtime.threads import thread_map

_CLEAR_AGREEMENT = 0.2
_VOTES_PER_GLANCE = 4000
_POSES_LOOKED_AT_TWICE = 2


def likely_poses(tilt: np.ndarray) -> list[np.ndarray]:
    """Turns to try: any within the slices, slight ones across them, and the header's own."""
    turns = [(0, degrees) for degrees in range(30, 360, 30)]
    turns += [(axis, degrees) for axis in (1, 2) for degrees in (-30, 30)]
    poses = [rotation_about(*turn) for turn in turns]
    return poses if np.allclose(tilt, np.eye(3), atol=0.2) else [*poses, tilt]


def scout(ballot: Ballot, sources: Sequence[Encoding], poses: Sequence[np.ndarray]) -> np.ndarray:
    """The affine from the sources' shared frame to the scan. Poses are tried only if in doubt."""

    def look(pose: np.ndarray, effort: int) -> tuple[float, np.ndarray]:
        among = ballot.informative
        stride = max(len(among) * len(sources) // (_VOTES_PER_GLANCE * effort), 1)
        voters = 1 if effort == 1 else 2 if len(sources) > 2 else 8
        votes = [
            ballot.pairs(source, pose, among[n % stride :: stride], voters=voters, keep=2)
            for n, source in enumerate(sources)
        ]
        pairs = Pairs.pooled(votes)
        start = likeliest_shift(pairs, pose, ballot.scale.supervoxel_mm)
        affine = ballot.fit(pairs, start, [4, 3, 2.5, 2], stiffness=0.25)
        return plausibility(pose) * ballot.agreement(pairs, affine), affine

    found = [look(np.eye(3), 4)]
    if found[0][0] < _CLEAR_AGREEMENT:
        glances = thread_map(lambda pose: look(pose, 1)[0], poses)
        promising = np.argsort(glances, kind="stable")[-_POSES_LOOKED_AT_TWICE:]
        found += thread_map(lambda n: look(poses[n], 4), promising)
    return max(found, key=lambda own: own[0])[1]
