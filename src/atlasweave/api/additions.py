"""From whatever was given to `add` to a list of named pairs."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from atlasweave.api.common import (
    as_list,
    as_source,
    checked_name,
    is_path,
)
from atlasweave.formats.bids.names import subject_and_session
from atlasweave.formats.files import ending_of, folded, name_of
from atlasweave.formats.finding import ScanSource, find_scans, named_apart
from atlasweave.formats.scans import ReadOptions, Source
from atlasweave.runtime.errors import InputError
from atlasweave.workflows.additions import Addition, additions_in, are_folders_of_cases

type Names = str | Sequence[str] | None


def additions_for(
    images: Source, labels: Source, names: Names, subjects: Names, options: ReadOptions
) -> tuple[list[Addition], Sequence[str]]:
    images, labels = as_source(images), as_source(labels)
    if are_folders_of_cases(images, labels):
        found, notes = additions_in(images, labels, options)
    else:
        found, notes = _listed_pairs(images, labels, options), []
    if names is None and not all(each.name for each in found):
        raise InputError("An image in memory has no name. Give the new atlas one with name=.")
    names = [each.name for each in found] if names is None else _repeated(names, 1)
    people = _repeated(subjects, len(found))
    if not len(names) == len(people) == len(found):
        raise InputError(f"There are {len(found)} scans. Give a name or subject for each, or none.")
    names = list(map(checked_name, names))
    if len(set(map(folded, names))) < len(names):
        raise InputError("Two of the new atlases have one name. Name them apart.")
    return [
        replace(each, name=name, subject=_subject(each) if person is None else str(person))
        for each, name, person in zip(found, names, people, strict=True)
    ], notes


def _listed_pairs(images: Source, labels: Source, options: ReadOptions) -> list[Addition]:
    scans, maps = (list(map(as_source, as_list(each))) for each in (images, labels))
    if len(scans) != len(maps) or not scans:
        raise InputError(f"Give one label map for each scan, not {len(maps)} for {len(scans)}.")
    names = [""] * len(scans)
    if all(map(is_path, scans)):
        names = [scan.name for scan in named_apart([_named(path, options) for path in scans])]
    return list(map(Addition, names, scans, maps, strict=True))


def _named(path: Path, options: ReadOptions) -> ScanSource:
    """One channel's file is named after its scan, as in a data set."""
    return (
        find_scans([path], options)[0]
        if path.is_file() and ending_of(path)
        else ScanSource(name_of(path), path)
    )


def _subject(addition: Addition) -> str | None:
    return addition.subject or subject_and_session(addition.name)[0]


def _repeated(given: Names, count: int) -> list[Any]:
    """A list as it is, which may be a column of a table, or else one value so many times."""
    return (
        list(given)
        if isinstance(given, Iterable) and not isinstance(given, str)
        else [given] * count
    )
