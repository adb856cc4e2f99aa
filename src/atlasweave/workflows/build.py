"""From labelled scans to a library, and changes to one."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from atlasweave.formats.checks import check_dataset
from atlasweave.formats.datasets import (
    Case,
    Dataset,
    LoadedCase,
    load_case,
    load_pair,
    open_dataset,
)
from atlasweave.formats.files import listed
from atlasweave.formats.labels import MAX_IDS
from atlasweave.formats.scans import DEFAULTS, ReadOptions, Source
from atlasweave.formats.structures import merged_by_name, structures_for
from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Atlas
from atlasweave.library.configure import configure
from atlasweave.library.library import Library
from atlasweave.library.settings import Settings
from atlasweave.library.store import open_library, publish, store_atlas, writing
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import require_shared, spread
lazy from atlasweave.methods import auto

Stored = tuple[tuple[Atlas, ...], tuple[Structure, ...]]
"""Atlases on disk, and the structures that they have between them."""


def build_library(
    cases: Dataset | Mapping[str, LoadedCase],
    folder: Path,
    *,
    options: ReadOptions = DEFAULTS,
    named: Sequence[Structure] = (),
    seed: int = 0,
    overwrite: bool = False,
) -> Library:
    """Make a library, reusing whatever an earlier build in that folder has finished."""
    names = [case.name for case in cases.cases] if isinstance(cases, Dataset) else list(cases)
    with writing(folder, create=True):
        if not overwrite:
            _refuse_to_lose_atlases(folder, names)
        if isinstance(cases, Dataset):
            atlases, structures = store_cases(cases, folder, options)
        else:
            folders = [store_atlas(folder, case.scan, case.labels) for case in cases.values()]
            known = [structure for case in cases.values() for structure in case.structures]
            atlases, structures = _gathered(dict(zip(names, folders, strict=True)), known)
        renames = {structure.id: structure.name for structure in named}
        structures = tuple(replace(own, name=renames.get(own.id, own.name)) for own in structures)
        library = assemble(atlases, structures, seed=seed, learned=False)
        earlier = None if overwrite else _as_built_before(folder, library)
        publish(folder, earlier or _with_learning(library))
        return open_library(folder)


def checked_dataset(path: Path, options: ReadOptions = DEFAULTS) -> tuple[Dataset, tuple[str, ...]]:
    """A data set and its warnings. All its errors are raised at once."""
    problems = check_dataset(path, options)
    if errors := [str(problem) for problem in problems if problem.severity == "error"]:
        raise InputError("\n".join(errors))
    return open_dataset(path, options), tuple(map(str, problems))


def checked_pairs(
    pairs: Mapping[str, Sequence[Source]], options: ReadOptions, known: tuple[Structure, ...]
) -> tuple[dict[str, LoadedCase], tuple[str, ...]]:
    """Named (image, labels) pairs, read, and their warnings."""
    if not pairs:
        raise InputError("A library needs at least one labelled scan.")
    cases = {}
    for name, (image, labels) in pairs.items():
        try:
            cases[name] = load_pair(image, labels, options, known=known)
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
        known = merged_by_name(known, cases[name].structures)
    return cases, tuple(f"{name}: {note}." for name, case in cases.items() for note in case.notes)


def store_cases(dataset: Dataset, folder: Path, options: ReadOptions = DEFAULTS) -> Stored:
    """Store a data set's cases as atlases under a folder, except those that are there already."""
    cases = [
        replace(c, image=c.image.absolute(), labels=c.labels.absolute()) for c in dataset.cases
    ]
    folder.mkdir(parents=True, exist_ok=True)
    require_shared(folder)
    store = partial(_store_case, dataset, folder.absolute(), options)
    folders = spread("Storing atlases", store, cases)
    names = [case.name for case in cases]
    return _gathered(dict(zip(names, folders, strict=True)), dataset.structures)


def assemble(
    atlases: Sequence[Atlas],
    structures: Sequence[Structure],
    *,
    seed: int = 0,
    settings: Settings | None = None,
    prepared: bool = True,
    learned: bool = True,
) -> Library:
    """A library of stored atlases, configured from them unless `settings` are given.

    `auto` needs it `prepared` and `learned`; other methods derive what they need as they go.
    """
    library = Library(tuple(atlases), tuple(structures), settings or configure(atlases, seed=seed))
    if prepared:
        require_shared(atlases[0].folder)
        spread("Preparing atlases", partial(_prepare, library), range(len(atlases)))
    return _with_learning(library) if learned else library


def add_atlas(
    folder: Path,
    name: str,
    image: Source,
    labels: Source,
    *,
    options: ReadOptions = DEFAULTS,
    overwrite: bool = False,
) -> tuple[Library, tuple[str, ...]]:
    """Add an atlas, and learn again. The settings and the other atlases' work are kept."""
    with writing(folder):
        library = open_library(folder, verify=False)
        case = load_pair(image, labels, options, known=library.structures)
        folders = {atlas.name: atlas.folder for atlas in library.atlases}
        own = store_atlas(folder, case.scan, case.labels)
        if folders.get(name, own) != own and not overwrite:
            publish(folder, open_library(folder))  # clears the refused atlas away
            raise InputError(
                f"{folder}: it has another atlas named '{name}'. "
                "Choose a name with --name, or pass --overwrite to replace that atlas."
            )
        changed = _changed(folder, library, folders | {name: own}, case.structures)
        notes = [f"{name}: {note}." for note in case.notes]
        if new := [structure.name for structure in changed.structures[len(library.structures) :]]:
            notes.append(f"{name} brings labels that are new to the library: {listed(new)}.")
        if twins := [other for other in folders if other != name and folders[other] == own]:
            notes.append(f"{name} is the same as atlas {twins[0]}, and so counts twice in votes.")
        return changed, tuple(notes)


def remove_atlas(folder: Path, name: str) -> Library:
    """Remove an atlas, which may be a damaged one, and learn again."""
    with writing(folder):
        library = open_library(folder, verify=False)
        folders = {atlas.name: atlas.folder for atlas in library.atlases}
        if name not in folders:
            raise InputError(
                f"{folder}: it has no atlas named '{name}'. It has {listed(list(folders))}."
            )
        if len(folders) == 1:
            raise InputError(f"{folder}: '{name}' is its only atlas. Delete the folder instead.")
        del folders[name]
        return _changed(folder, library, folders)


def _changed(
    folder: Path, library: Library, folders: Mapping[str, Path], named: Iterable[Structure] = ()
) -> Library:
    # Structures keep their indices, on which the atlases' derived arrays depend.
    atlases, structures = _gathered(folders, named, first=library.structures)
    publish(folder, assemble(atlases, structures, settings=library.settings))
    return open_library(folder)


def _gathered(
    folders: Mapping[str, Path], named: Iterable[Structure], first: tuple[Structure, ...] = ()
) -> Stored:
    found = {label for name, own in folders.items() for label in Atlas(name, own, ()).ids}
    structures = first + structures_for(sorted(found - {s.id for s in first}), named)
    if len(structures) > MAX_IDS:
        raise InputError(
            f"The atlases have {len(structures):,} different labels, over the limit of "
            f"{MAX_IDS:,}. Give each structure one id in all of them."
        )
    ids = tuple(structure.id for structure in structures)
    return tuple(Atlas(name, folders[name], ids) for name in sorted(folders)), structures


def _store_case(dataset: Dataset, folder: Path, options: ReadOptions, case: Case) -> Path:
    loaded = load_case(dataset, case, options)
    return store_atlas(folder, loaded.scan, loaded.labels)


def _prepare(library: Library, place: int) -> None:
    auto.prepare(library, library.atlases[place])


def _with_learning(library: Library) -> Library:
    return replace(library, learned=auto.learn(library))


def _as_built_before(folder: Path, library: Library) -> Library | None:
    with suppress(InputError):
        earlier = open_library(folder)
        if replace(library, learned=earlier.learned).fingerprint == earlier.fingerprint:
            return earlier
    return None


def _refuse_to_lose_atlases(folder: Path, names: Sequence[str]) -> None:
    try:
        earlier = open_library(folder, verify=False)
    except InputError:
        return
    if lost := sorted({atlas.name for atlas in earlier.atlases} - set(names)):
        raise InputError(
            f"{folder}: this library has atlases that the data set lacks ({listed(lost)}). "
            "Build into another folder, or pass --overwrite to drop them."
        )
