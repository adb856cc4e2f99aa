"""Making, changing and describing libraries."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from atlasweave.api.common import (
    PathLike,
    Progress,
    Structures,
    as_path,
    as_source,
    checked_name,
    checked_seed,
    is_path,
    read_options,
    working,
)
from atlasweave.api.requests import Scans, requests_for
from atlasweave.formats.datasets.cases import Dataset, LoadedCase
from atlasweave.formats.datasets.checks import Problem, check_dataset
from atlasweave.formats.files import folded, name_of, require_existing
from atlasweave.formats.finding import ScanSource, named_apart
from atlasweave.formats.scans import ReadOptions, Source
from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.library.manifest import read_manifest
from atlasweave.library.summary import LibraryInfo, summarise
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
from atlasweave.runtime.threads import thread_map
from atlasweave.workflows.additions import Addition, additions_in, are_folders_of_cases
from atlasweave.workflows.build import build_library, checked_pairs, opened_dataset
from atlasweave.workflows.changes import add_atlases, remove_atlas, rename_structure
from atlasweave.workflows.migration import current_library
from atlasweave.workflows.segment import Request, for_channels_of

type Names = str | Sequence[str] | None


def check(
    dataset: PathLike,
    output: PathLike | None = None,
    *,
    structures: Structures = (),
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    threads: int | None = None,
    progress: Progress = False,
) -> list[Problem]:
    """List every problem in a data set, errors first, each with its file and fix.

    `output` becomes a `dataset.json` to edit, with all structures and their likely aliases.
    """
    options = read_options(channel, series, same_grid, structures)
    with working(threads, None, progress):
        return check_dataset(as_path(dataset), options, as_source(output))


def build(
    dataset: PathLike | Mapping[str, tuple[Source, Source]],
    output: PathLike,
    *,
    unlabelled: Scans | None = None,
    mirror: bool = False,
    names: Mapping[int, str] | None = None,
    structures: Structures = (),
    overwrite: bool = False,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    seed: int = 0,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> LibraryInfo:
    """Turn labelled scans into a library. Called again, it resumes.

    Parameters
    ----------
    dataset
        A data set's folder or CSV, or a mapping from atlas names to (image, labels).
    output
        The library's folder.
    unlabelled
        Scans without labels, as `segment` takes them, to learn from too.
    mirror
        Also use each atlas mirrored, with its left and right structures exchanged.
    names
        Structures' names by label id, in place of those that the data set gives.
    structures
        The only ones to learn.
    overwrite
        Learn again even if nothing has changed, and drop all that the data set lacks: other
        atlases, replacements for its own, and new names of structures.
    """
    options = read_options(channel, series, same_grid, structures)
    seed = checked_seed(seed)
    named = tuple(Structure(int(label), name) for label, name in (names or {}).items() if label)
    folder = as_path(output)
    cases: Dataset | Mapping[str, LoadedCase]
    notes: list[str] = []
    with working(threads, scheduler, progress):
        if isinstance(dataset, Mapping):
            pairs = {checked_name(n): tuple(map(as_source, pair)) for n, pair in dataset.items()}
            if len(pairs) < len(dataset):
                raise InputError("Two atlases' names are the same once escaped. Name them apart.")
            cases, warnings = checked_pairs(pairs, options, named)
            notes += warnings
        elif is_path(dataset):
            cases = opened_dataset(as_path(dataset), options)
        else:
            raise InputError("A data set is a path, or a mapping from names to (image, labels).")
        library = build_library(
            cases,
            folder,
            options=options,
            named=named,
            unlabelled=partial(_unlabelled_requests, unlabelled, options),
            mirror=mirror,
            seed=seed,
            overwrite=overwrite,
            warn=notes.extend,
        )
    return summarise(folder, library, tuple(notes))


def add(
    library: PathLike,
    image: Source | Sequence[Source],
    labels: Source | Sequence[Source],
    *,
    name: Names = None,
    subject: Names = None,
    structures: Structures = (),
    overwrite: bool = False,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> LibraryInfo:
    """Add labelled scans to a library, and learn once.

    Parameters
    ----------
    image, labels
        A scan and its labels, two lists of those, or two folders whose files pair up by name.
        From a folder of `segment`'s, only the corrected and accepted results are taken.
    name
        By default the image file's. Several scans take a list.
    subject
        One for all, or a list. Atlases of one subject are never labelled from each other.
    overwrite
        Replace atlases of the same names.
    """
    folder = as_path(library)
    options = read_options(channel, series, same_grid, structures)
    options = for_channels_of(read_manifest(folder).stored_atlases(folder), options)
    with working(threads, scheduler, progress):
        additions, skipped = _additions(image, labels, name, subject, options)
        changed, notes = add_atlases(folder, additions, options=options, overwrite=overwrite)
    return summarise(folder, changed, (*skipped, *notes))


def remove(
    library: PathLike,
    name: str,
    *,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> LibraryInfo:
    """Remove an atlas from a library, and learn again."""
    with working(threads, scheduler, progress):
        return summarise(as_path(library), remove_atlas(as_path(library), name))


def rename(
    library: PathLike,
    structure: str | int,
    name: str,
    *,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> LibraryInfo:
    """Give a structure, picked by its name or id, a new name. Nothing is learned again."""
    with working(threads, scheduler, progress):
        return summarise(as_path(library), rename_structure(as_path(library), structure, name))


def info(
    library: PathLike,
    *,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> LibraryInfo:
    """Describe a library, after checking its atlases and what it has learned for damage."""
    with working(threads, scheduler, progress), current_library(as_path(library)) as opened:
        thread_map(lambda atlas: atlas.verify(thorough=True), opened.atlases)
        return summarise(as_path(library), opened)


@contextmanager
def opened_library(
    library: PathLike, threads: int | None, scheduler: Scheduler, progress: Progress
) -> Iterator[Library]:
    """A library to read. If it must learn again first, it does so with the caller's resources."""
    with ExitStack() as stack:
        with working(threads, scheduler, progress):
            opened = stack.enter_context(current_library(as_path(library)))
        yield opened


def _unlabelled_requests(
    scans: Scans | None, options: ReadOptions, atlases: Sequence[Atlas]
) -> list[Request]:
    if scans is None:
        return []
    requests = requests_for(scans, None, for_channels_of(atlases, options))
    for path in (as_path(each.source) for each in requests if is_path(each.source)):
        require_existing(path)
    return requests


def _additions(
    images: Source, labels: Source, names: Names, subjects: Names, options: ReadOptions
) -> tuple[list[Addition], list[str]]:
    images, labels = as_source(images), as_source(labels)
    notes: list[str] = []
    if are_folders_of_cases(images, labels):
        found, notes = additions_in(images, labels, options)
    else:
        scans, maps = (list(map(as_source, _as_list(each))) for each in (images, labels))
        if len(scans) != len(maps) or not scans:
            raise InputError(f"Give one label map for each scan, not {len(maps)} for {len(scans)}.")
        if all(map(is_path, scans)):
            defaults = [s.name for s in named_apart([ScanSource(name_of(p), p) for p in scans])]
        elif names is None:
            raise InputError("An image in memory has no name. Give the new atlas one with name=.")
        else:
            defaults = [""] * len(scans)
        found = list(map(Addition, defaults, scans, maps, strict=True))
    names = [each.name for each in found] if names is None else _as_list(names)
    subjects = _as_list(subjects) * (len(found) if isinstance(subjects, str | None) else 1)
    if not len(names) == len(subjects) == len(found):
        raise InputError(f"There are {len(found)} scans. Give a name or subject for each, or none.")
    if len({folded(checked_name(name)) for name in names}) < len(names):
        raise InputError("Two of the new atlases have one name. Name them apart.")
    named = zip(found, map(checked_name, names), subjects, strict=True)
    return [replace(each, name=name, subject=subject) for each, name, subject in named], notes


def _as_list(given: Any) -> list[Any]:
    """A pair that starts with an array is one image, with its affine."""
    if isinstance(given, list | tuple) and not (given and isinstance(given[0], np.ndarray)):
        return list(given)
    return [given]
