"""Splitting atlases so that nobody is on both sides."""

from collections.abc import Mapping, Sequence

import numpy as np

from atlasweave.formats.files import folded
from atlasweave.library.atlas import Atlas
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.threads import thread_map

LEAVE_ONE_OUT = 0

Groups = list[tuple[str, ...]]
"""Names of atlases."""


def same_person(atlases: Sequence[Atlas], subjects: Mapping[str, str | None]) -> Groups:
    """Join the atlases that share a subject or a scan, directly or through others."""
    groups: list[tuple[set[object], list[str]]] = []
    for atlas, scan in zip(atlases, thread_map(Atlas.scan_fingerprint, atlases), strict=True):
        subject = subjects.get(atlas.name)
        marks: set[object] = {scan, folded(subject)} if subject else {scan}
        related = [group for group in groups if group[0] & marks]
        groups = [group for group in groups if not group[0] & marks]
        names = [atlas.name, *(name for _, own in related for name in own)]
        groups.append((marks.union(*(own for own, _ in related)), names))
    return sorted(tuple(sorted(names)) for _, names in groups)


def split(people: Groups, count: int, *, seed: int) -> Groups:
    """Deal people at random into folds of nearly equal size: at most one fold a person."""
    if len(people) < 2:
        raise InputError(
            "Cross-validation needs scans of at least two subjects, and copies of a scan count "
            "as one. Add more labelled scans."
        )
    if count == LEAVE_ONE_OUT or count >= len(people):
        return people
    folds: list[list[str]] = [[] for _ in range(count)]
    shuffled = [people[n] for n in np.random.default_rng(seed).permutation(len(people))]
    for names in sorted(shuffled, key=len, reverse=True):
        min(folds, key=len).extend(names)
    return sorted(tuple(sorted(fold)) for fold in folds)
