"""Which atlases show the same person."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import combinations

import numpy as np

from atlasweave.formats.files import folded, listed
from atlasweave.library.atlas import Arrays, Atlas
from atlasweave.library.keypoints import Keypoints
from atlasweave.runtime.threads import thread_map


def grouped_by_subject(atlases: Sequence[Atlas]) -> list[tuple[Atlas, ...]]:
    """Join those that share a subject or nearly the same scan, directly or through others.

    The groups, and the atlases in each, keep the given order.
    """
    if len(atlases) < 2:
        return [(atlas,) for atlas in atlases]
    keypoints = thread_map(partial(_keypoints, scale_mm=_scale_mm(atlases)), atlases)
    scans = thread_map(Atlas.scan_fingerprint, atlases)
    subjects = list(map(_subject_key, atlases))
    groups = np.arange(len(atlases))
    for first, second in combinations(range(len(atlases)), 2):
        if groups[first] != groups[second] and (
            (subjects[first] and subjects[first] == subjects[second])
            or scans[first] == scans[second]
            or keypoints[first].show_same_scan_as(keypoints[second])
        ):
            earlier, later = sorted(groups[[first, second]])
            groups[groups == later] = earlier
    return [
        tuple(atlases[place] for place in np.flatnonzero(groups == group).tolist())
        for group in np.unique(groups)
    ]


def likeness_notes(groups: Iterable[Sequence[Atlas]]) -> list[str]:
    """A warning for each group that neither a stated subject nor an exact copy accounts for."""
    return [
        f"{listed([atlas.name for atlas in group])} count as one subject, "
        "as some of their scans are nearly the same."
        for group in groups
        if len({_subject_key(atlas) or atlas.folder for atlas in group}) > 1
        and len({atlas.scan_fingerprint() for atlas in group}) > 1
    ]


def _subject_key(atlas: Atlas) -> str:
    return folded(atlas.subject or "").strip()


def _scale_mm(atlases: Sequence[Atlas]) -> float:
    """The typical voxel size, rounded so that similar sets of atlases share their keypoints."""
    typical_mm = np.median([atlas.orientation.grid.spacing_mm for atlas in atlases])
    return float(2 ** (np.round(2 * np.log2(typical_mm)) / 2))


def _keypoints(atlas: Atlas, scale_mm: float) -> Keypoints:
    def find() -> Arrays:
        return vars(Keypoints.of(atlas.scan(), atlas.annotation().labels, scale_mm))

    return Keypoints(**atlas.derived("keypoints", (2, scale_mm), find))
