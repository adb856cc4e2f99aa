"""Splitting atlases so that nobody is on both sides."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from atlasweave.library.atlas import Atlas
from atlasweave.library.subjects import grouped_by_subject
from atlasweave.runtime.errors import InputError

LEAVE_ONE_OUT = 0

Groups = list[tuple[str, ...]]
"""Names of atlases."""


def same_person(atlases: Sequence[Atlas], subjects: Mapping[str, str | None]) -> Groups:
    """The names of each subject's atlases, given the subjects that the data set states."""
    stated = [replace(atlas, subject=subjects.get(atlas.name)) for atlas in atlases]
    groups = grouped_by_subject(stated)
    return sorted(tuple(sorted(atlas.name for atlas in group)) for group in groups)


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
