"""A first affine from forests' votes, with nothing known about a scan's position or pose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from atlasweave.alignment.affine import Pairs, is_mirrored, likeliest_shifts, plausibility
from atlasweave.localisation import poses
from atlasweave.localisation.voting import Encoding, TargetSupervoxels
from atlasweave.runtime.threads import thread_map

_SCREENING_SOURCES = 3
_SCREENING_VOTES = 1500
_STACK_VOTES = 6000
_FULL_VOTES = 16_000
_MOST_RIVALS = 5
_RIVAL_SHARE = 0.6
"""Of the best screened pose's support."""
_PLACES_PER_POSE = 3
_CONVINCING_RATIO = 1.5
"""A right pose has about twice the agreement of any distant one. Wrong ones are nearly level."""
_RIVAL_DEGREES, _DISTANT_DEGREES = 25, 50
_CROSSED_STACKS_PRIOR = 0.6
"""Where thick slices cross, so little overlaps that votes agree by chance."""
_MIRROR_RATIO = 1.1
"""The mirror image of a symmetric anatomy comes within this of the anatomy's own agreement."""


@dataclass(frozen=True, eq=False)
class CandidatePose:
    pose: np.ndarray
    """The rotation, perhaps with a reflection, that the forests voted in."""
    affine: np.ndarray
    """From the sources' frame to the scan's."""
    agreement: float
    """The share of the votes that agree with it."""
    prior: float
    """1 for the header's pose, and less for others."""

    @property
    def support(self) -> float:
        return self.agreement * self.prior


def search_poses(
    target: TargetSupervoxels,
    sources: Sequence[Encoding],
    tilt: np.ndarray,
    slice_axes: tuple[int, int] | None = None,
) -> list[CandidatePose]:
    """Where the sources' shared frame may lie in the scan, best first.

    Likely poses are screened with few votes, and more of them until one stands out. The best, and
    the header's, then get a full vote. `slice_axes` are the sources' and the target's.
    """
    vote = partial(_vote, target, slice_axes)

    def screen(candidates: Sequence[np.ndarray]) -> list[CandidatePose]:
        team = sources[:_SCREENING_SOURCES]
        return thread_map(lambda pose: vote(team, pose, _SCREENING_VOTES, 1, 1)[0], candidates)

    likely = _distinct([*poses.flips(), *poses.likely_poses(tilt)])
    screened = screen(likely)
    if not (_is_convincing(screened) and max(screened, key=lambda c: c.support) is screened[0]):
        screened += screen(_distinct([*likely, *poses.axis_poses()])[len(likely) :])
    rivals = _peaks(screened, _RIVAL_DEGREES)
    if not _is_convincing(screened):
        if slice_axes and slice_axes[0] != slice_axes[1]:
            # The header is no guide, so all rests on these poses, and each gets more votes.
            stacked = poses.stack_poses(*slice_axes)
            screened = thread_map(lambda pose: vote(sources, pose, _STACK_VOTES, 2, 1)[0], stacked)
        elif slice_axes:
            screened += screen(poses.stack_poses(*slice_axes))
        else:
            screened += screen(poses.all_poses())
            for degrees in (20, 10):
                peaks = _peaks(screened, _DISTANT_DEGREES)
                screened += screen([p for c in peaks for p in poses.nearby_poses(c.pose, degrees)])
        rivals += _peaks(screened, _RIVAL_DEGREES)

    voters = 2 if len(sources) > 2 else 8
    found = thread_map(
        lambda pose: vote(sources, pose, _FULL_VOTES, voters, _PLACES_PER_POSE),
        _distinct([np.eye(3), *(rival.pose for rival in rivals)]),
    )
    return _ranked(list(chain(*found)))


def _vote(
    target: TargetSupervoxels,
    slice_axes: tuple[int, int] | None,
    sources: Sequence[Encoding],
    pose: np.ndarray,
    count: int,
    voters: int,
    places: int,
) -> list[CandidatePose]:
    """The likeliest places in one pose, by about `count` votes of `voters` voxels each."""
    among = target.informative
    stride = max(len(among) * len(sources) // count, 1)
    votes = [
        target.pairs(source, pose, among[n % stride :: stride], voters=voters, keep=2)
        for n, source in enumerate(sources)
    ]
    pairs = Pairs.pooled(votes)
    starts = likeliest_shifts(pairs, pose, target.scale.supervoxel_mm, places)
    affines = [target.fit(pairs, start, [4, 3, 2], regularisation=0.25) for start in starts]
    prior = plausibility(pose)
    if slice_axes and abs(pose[slice_axes[::-1]]) < 0.5:
        prior *= _CROSSED_STACKS_PRIOR
    return [CandidatePose(pose, at, target.agreement(pairs, at), prior) for at in affines]


def _ranked(candidates: Sequence[CandidatePose]) -> list[CandidatePose]:
    """Best first. A mirror image that does not clearly beat every proper pose gets no support."""
    proper = max(found.agreement for found in candidates if not is_mirrored(found.pose))
    judged = [
        replace(found, prior=0)
        if is_mirrored(found.pose) and found.agreement <= _MIRROR_RATIO * proper
        else found
        for found in candidates
    ]
    return sorted(judged, key=lambda found: (-found.support, -found.agreement))


def _peaks(candidates: Sequence[CandidatePose], degrees: float) -> list[CandidatePose]:
    """The best few that are at least so far apart."""
    ranked = sorted(candidates, key=lambda found: -found.support)
    peaks = ranked[:1]
    for found in ranked:
        if len(peaks) == _MOST_RIVALS or found.support < _RIVAL_SHARE * peaks[0].support:
            break
        if all(_are_apart(found.pose, peak.pose, degrees) for peak in peaks):
            peaks.append(found)
    return peaks


def _is_convincing(candidates: Sequence[CandidatePose]) -> bool:
    best = max(candidates, key=lambda found: found.support)
    distant = [
        found.agreement
        for found in candidates
        if is_mirrored(found.pose) == is_mirrored(best.pose)
        and _are_apart(found.pose, best.pose, _DISTANT_DEGREES)
    ]
    return best.agreement > _CONVINCING_RATIO * max(distant)


def _are_apart(first: np.ndarray, second: np.ndarray, degrees: float) -> bool:
    return (
        is_mirrored(first) != is_mirrored(second) or poses.degrees_between(first, second) > degrees
    )


def _distinct(candidates: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list({(pose.round(6) + 0).tobytes(): pose for pose in candidates}.values())
