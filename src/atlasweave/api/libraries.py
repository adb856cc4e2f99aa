"""Making, changing and describing libraries."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

from atlasweave.api.common import (
    PathLike,
    Progress,
    as_path,
    as_source,
    checked_name,
    checked_seed,
    is_path,
    working,
)
from atlasweave.formats.datasets.cases import Dataset, LoadedCase
from atlasweave.formats.datasets.checks import Problem, check_dataset
from atlasweave.formats.files import name_of
from atlasweave.formats.scans import ReadOptions, Source
from atlasweave.image.volumes import Structure
from atlasweave.library.library import Library
from atlasweave.library.summary import LibraryInfo, summarise
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
from atlasweave.runtime.threads import thread_map
from atlasweave.workflows.build import build_library, checked_pairs, opened_dataset
from atlasweave.workflows.changes import add_atlas, remove_atlas, rename_structure
from atlasweave.workflows.migration import current_library


def check(
    dataset: PathLike,
    *,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    threads: int | None = None,
    progress: Progress = False,
) -> list[Problem]:
    """List every problem in a data set, errors first, each with its file and fix."""
    with working(threads, None, progress):
        return check_dataset(as_path(dataset), ReadOptions(channel, series, same_grid))


def build(
    dataset: PathLike | Mapping[str, tuple[Source, Source]],
    output: PathLike,
    *,
    names: Mapping[int, str] | None = None,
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
    names
        Structures' names by label id, in place of those that the data set gives.
    overwrite
        Learn again even if nothing has changed, and drop all that the data set lacks: other
        atlases, replacements for its own, and new names of structures.
    """
    options, seed = ReadOptions(channel, series, same_grid), checked_seed(seed)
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
            seed=seed,
            overwrite=overwrite,
            warn=notes.extend,
        )
    return summarise(folder, library, tuple(notes))


def add(
    library: PathLike,
    image: Source,
    labels: Source,
    *,
    name: str | None = None,
    subject: str | None = None,
    overwrite: bool = False,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> LibraryInfo:
    """Add a labelled scan to a library, and refresh the corrector and the expected Dice.

    `name` defaults to the image file's. `overwrite` replaces an atlas of that name. Atlases of
    one `subject` are never labelled from each other.
    """
    if name is None and not is_path(image):
        raise InputError("An image in memory has no name. Give the new atlas one with name=.")
    name = checked_name(name_of(as_path(image)) if name is None else name)
    folder, options = as_path(library), ReadOptions(channel, series, same_grid)
    with working(threads, scheduler, progress):
        changed, notes = add_atlas(
            folder,
            name,
            as_source(image),
            as_source(labels),
            subject=subject,
            options=options,
            overwrite=overwrite,
        )
    return summarise(folder, changed, notes)


def remove(
    library: PathLike,
    name: str,
    *,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> LibraryInfo:
    """Remove an atlas from a library, and refresh the corrector and the expected Dice."""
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
