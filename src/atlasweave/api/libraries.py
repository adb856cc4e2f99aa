"""Making, changing and describing libraries."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from atlasweave.api.additions import Names, additions_for
from atlasweave.api.common import (
    PathLike,
    Progress,
    Structures,
    as_list,
    as_path,
    as_source,
    checked_name,
    checked_seed,
    is_path,
    read_options,
    structures_named,
    working,
)
from atlasweave.api.requests import Scans, requests_for
from atlasweave.formats.datasets.cases import Dataset, LoadedCase
from atlasweave.formats.datasets.checks import Problem, check_dataset
from atlasweave.formats.files import require_existing
from atlasweave.formats.scans import ReadOptions, Source
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.library.manifest import read_manifest
from atlasweave.library.summary import LibraryInfo, summarise
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
from atlasweave.runtime.threads import thread_map
from atlasweave.workflows.additions import (
    in_library_numbering,
)
from atlasweave.workflows.build import build_library, checked_pairs, opened_dataset
from atlasweave.workflows.changes import add_atlases, remove_atlas, rename_structure
from atlasweave.workflows.migration import current_library
from atlasweave.workflows.segment import Request, for_channels_of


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
    named = structures_named(names or {})
    folder = as_path(output)
    cases: Dataset | Mapping[str, LoadedCase]
    notes: list[str] = []
    with working(threads, scheduler, progress):
        if isinstance(dataset, Mapping):
            cases, warnings = checked_pairs(_pairs_in(dataset), options, named)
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
        A BIDS root or a DICOM export may be given as both. From a folder of `segment`'s,
        only the corrected and accepted results are taken.
    name
        By default the image file's. Several scans take a list.
    subject
        One for all, or a list; by default what a BIDS name states. Atlases of one subject are
        never labelled from each other.
    overwrite
        Replace atlases of the same names.
    """
    folder = as_path(library)
    options = read_options(channel, series, same_grid, structures)
    manifest = read_manifest(folder)
    options = for_channels_of(manifest.stored_atlases(folder), options)
    with working(threads, scheduler, progress):
        additions, skipped = additions_for(image, labels, name, subject, options)
        additions, remarks = in_library_numbering(additions, manifest.structures)
        changed, notes = add_atlases(folder, additions, options=options, overwrite=overwrite)
    return summarise(folder, changed, (*skipped, *remarks, *notes))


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
        return summarise(as_path(library), remove_atlas(as_path(library), str(name)))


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
        return summarise(as_path(library), rename_structure(as_path(library), structure, str(name)))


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


def _pairs_in(dataset: Mapping[str, tuple[Source, Source]]) -> dict[str, list[Source]]:
    pairs = {
        checked_name(name): list(map(as_source, as_list(pair))) for name, pair in dataset.items()
    }
    if len(pairs) < len(dataset):
        raise InputError("Two atlases' names are the same once escaped. Name them apart.")
    for name, pair in pairs.items():
        if len(pair) != 2:
            raise InputError(f"{name}: give a pair (image, labels).")
    return pairs
