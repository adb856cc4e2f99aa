"""From labelled scans to a library."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from atlasweave.formats.datasets.cases import (
    Case,
    Dataset,
    LoadedCase,
    load_pair,
    open_dataset,
)
from atlasweave.formats.datasets.checks import (
    Findings,
    check_dataset,
    examine,
    problems_in,
)
from atlasweave.formats.datasets.problems import warnings_among
from atlasweave.formats.files import listed
from atlasweave.formats.labels.reading import MAX_IDS
from atlasweave.formats.scans import DEFAULTS, ReadOptions, Source
from atlasweave.formats.structures.lists import merged_by_name, structures_for, structures_having
from atlasweave.formats.structures.sides import exchanged_values, with_both_sides
from atlasweave.image.annotation import Annotation, label_values
from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Atlas
from atlasweave.library.configure import configure
from atlasweave.library.inventory import store_atlas
from atlasweave.library.library import Library
from atlasweave.library.manifest import FORMAT_VERSION, Manifest, read_manifest
from atlasweave.library.mirrors import exchanged_in, unmirrored, with_mirror_images
from atlasweave.library.model_labelled import by_model, with_scores
from atlasweave.library.settings import Settings
from atlasweave.library.store import open_library, publish, writing
from atlasweave.library.subjects import likeness_notes
from atlasweave.library.succession import Predecessor
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import cluster_threads, require_shared, spread
lazy from atlasweave.methods import auto
lazy from atlasweave.methods.auto.model import EDITION
lazy from atlasweave.workflows.segment import Request
lazy from atlasweave.workflows.self_training import model_labelled_atlases

Stored = tuple[tuple[Atlas, ...], tuple[Structure, ...]]
"""Atlases on disk, and the structures that they have between them."""

Warn = Callable[[Iterable[str]], object]
"""Receives warnings, in the user's words."""


def build_library(
    cases: Dataset | Mapping[str, LoadedCase],
    folder: Path,
    *,
    options: ReadOptions = DEFAULTS,
    named: Sequence[Structure] = (),
    unlabelled: Callable[[Sequence[Atlas]], Sequence[Request]] = lambda atlases: (),
    mirror: bool = False,
    seed: int = 0,
    overwrite: bool = False,
    warn: Warn = list,
) -> Library:
    """Make a library, reusing whatever an earlier build in that folder has finished.

    `unlabelled` finds the further scans to learn from, which must have the atlases' channels.
    """
    with writing(folder, create=True):
        predecessor = Predecessor.of(folder)
        if isinstance(cases, Dataset):
            atlases, structures = store_cases(cases, folder, options, warn=warn)
            unused = (*named, *cases.structures, *cases.left_out)
            is_chosen = cases.is_chosen or bool(cases.left_out)
        else:
            unused, is_chosen = tuple(named), bool(options.structures)
            stored = [Atlas(name, store_case(folder, case), ()) for name, case in cases.items()]
            atlases, structures = gathered(
                stored, [s for c in cases.values() for s in c.structures]
            )
        if overwrite:
            earlier = [*predecessor.listed_atlases, *predecessor.unlisted_atlases]
        else:
            atlases, structures = _succeeding(predecessor, atlases, structures, warn)
            earlier = predecessor.superseded()
        names = {structure.id: structure.name for structure in named}
        structures = tuple(replace(s, name=names.get(s.id, s.name)) for s in structures)
        if mirror:
            count, structures = len(structures), with_both_sides(structures, unused)
            sides = structures[count:]
            structures = structures[:count] + (
                sides if overwrite else predecessor.with_earlier_names(sides)
            )
            if not exchanged_values(structures):
                warn(["No structure's name has a side, so the mirror images keep all labels."])
        elif predecessor.is_mirrored:
            warn(["The atlases are no longer used mirrored. Pass --mirror to keep that."])
        scans = unlabelled(atlases)
        library = assemble(atlases, structures, mirror=mirror, seed=seed, learned=False)
        warn(likeness_notes(map(unmirrored, library.by_subject)))
        reused = None if overwrite else _with_earlier_learning(folder, library)
        library = reused or with_learning(library)
        if scans:
            library = _self_trained(library, folder, scans, options, warn)
        elif by_model(predecessor.listed_atlases):
            warn(["The model-labelled atlases were dropped. Pass --unlabelled to make new ones."])
        return save(folder, library, earlier, is_chosen=is_chosen)


def opened_dataset(path: Path, options: ReadOptions = DEFAULTS) -> Dataset:
    """A data set, unread. If it cannot even be paired up, all its errors are raised at once."""
    try:
        return open_dataset(path, options)
    except InputError:
        warnings_among(check_dataset(path, options))
        raise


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


def store_cases(
    dataset: Dataset, folder: Path, options: ReadOptions = DEFAULTS, *, warn: Warn = list
) -> Stored:
    """Read each case once, check it, and store it under a folder. All errors are raised at once."""
    cases: Sequence[Case] = dataset.cases
    if cluster_threads():
        cases = [replace(c, image=c.image.absolute(), labels=c.labels.absolute()) for c in cases]
    folder.mkdir(parents=True, exist_ok=True)
    require_shared(folder)
    store = partial(_check_and_store, dataset, folder.absolute(), options)
    results = spread("Checking and storing atlases", store, cases)
    warn(warnings_among(problems_in(dataset, [findings for findings, _ in results])))
    return gathered([atlas for _, atlas in results if atlas], dataset.structures)


def store_case(folder: Path, case: LoadedCase) -> Path:
    return store_atlas(folder, case.scan, Annotation(case.labels, case.annotated, case.absent_ids))


def gathered(
    atlases: Sequence[Atlas], named: Iterable[Structure], first: tuple[Structure, ...] = ()
) -> Stored:
    """The atlases by name, indexed by one list of structures that starts with `first`."""
    found = {value for atlas in atlases for value in atlas.ids}
    structures = structures_having(found, named, first)
    if odd := next((a for a in atlases if a.channel_count != atlases[0].channel_count), None):
        raise InputError(
            f"Atlases differ in their number of channels: {atlases[0].name} has "
            f"{atlases[0].channel_count}, and {odd.name} has {odd.channel_count}. "
            "Give each all channels, or pick one with --channel."
        )
    if len(label_values(structures)) > MAX_IDS:
        raise InputError(
            f"The atlases have {len(label_values(structures)):,} different labels, over the "
            f"limit of {MAX_IDS:,}. Give each structure one id in all of them."
        )
    values, ordered = label_values(structures), sorted(atlases, key=lambda atlas: atlas.name)
    return tuple(replace(atlas, structure_ids=values) for atlas in ordered), structures


def assemble(
    atlases: Sequence[Atlas],
    structures: Sequence[Structure],
    *,
    mirror: bool = False,
    seed: int = 0,
    settings: Settings | None = None,
    prepared: bool = True,
    learned: bool = True,
    added: Collection[str] = (),
) -> Library:
    """A library of stored atlases, configured from them unless `settings` are given.

    `auto` needs it `prepared` and `learned`; other methods derive what they need as they go.
    If some atlases are named as `added`, the others keep their poses.
    """
    if mirror:
        structures = with_both_sides(structures)
        atlases = [replace(atlas, structure_ids=label_values(structures)) for atlas in atlases]
    library = Library(tuple(atlases), tuple(structures), settings or configure(atlases, seed=seed))
    if prepared:
        require_shared(atlases[0].folder)
        library = auto.joined_in_pose(library, added) if added else auto.alike_in_pose(library)
    # Only now, since the search for poses would turn a mirror image back.
    exchanged = exchanged_values(structures) if mirror else None
    library = replace(library, atlases=with_mirror_images(library.atlases, exchanged))
    if prepared:
        spread("Preparing atlases", partial(_prepare, library), range(len(library.atlases)))
    return with_learning(library) if learned else library


def with_learning(library: Library, earlier: Library | None = None) -> Library:
    """If it can, it goes on from an `earlier` library that only lacks some of the atlases."""
    # Each overlap is a class too.
    classes = replace(library, structures=structures_for(label_values(library.structures)))
    learned = None
    if earlier:
        added = {a.name for a in library.atlases} - {a.name for a in earlier.atlases}
        learned = auto.learn_further(classes, earlier.learned, added)
    return with_scores(replace(library, learned=learned or auto.learn(classes)), {})


def save(
    folder: Path, library: Library, earlier: Iterable[Atlas] = (), *, is_chosen: bool
) -> Library:
    """Publish a library in place of the `earlier` atlases, and read it back. Needs `writing`."""
    publish(folder, library, EDITION, earlier, is_chosen=is_chosen)
    return open_library(folder)


def is_current(manifest: Manifest) -> bool:
    """Whether a library's settings, and what it has learned, fit this release's code."""
    return (manifest.format_version, manifest.edition) == (FORMAT_VERSION, EDITION)


def _check_and_store(
    dataset: Dataset, folder: Path, options: ReadOptions, case: Case
) -> tuple[Findings, Atlas | None]:
    findings, loaded = examine(dataset, options, case)
    if loaded is None:
        return findings, None
    return findings, Atlas(case.name, store_case(folder, loaded), (), case.subject)


def _succeeding(
    predecessor: Predecessor, atlases: Sequence[Atlas], named: Sequence[Structure], warn: Warn
) -> Stored:
    """A data set's atlases and structures, with all of an earlier library's that must stay."""
    predecessor = predecessor.without_model_labelled()
    predecessor.refuse_to_lose(atlases)
    if rescued := predecessor.rescued(atlases):
        names = listed([atlas.name for atlas in rescued])
        warn([f"Restored {names} from the library's own folders, as the data set lacks them."])
    by_name = {atlas.name: atlas for atlas in (*atlases, *rescued)}
    atlases, structures = gathered(list(by_name.values()), named)
    return atlases, predecessor.with_earlier_names(structures)


def _prepare(library: Library, place: int) -> None:
    auto.prepare(library, library.atlases[place])


def _self_trained(
    library: Library, folder: Path, scans: Sequence[Request], options: ReadOptions, warn: Warn
) -> Library:
    """Learn again, with the scans that a library labels without doubt as further atlases.

    They are labelled twice. The second time they also vote on each other, which evens out their
    errors, while the networks still know only what persons drew.
    """
    stored, mirror = unmirrored(library.atlases), exchanged_in(library.atlases) is not None
    larger = library
    for told in list, warn:
        further = model_labelled_atlases(larger, folder, scans, options, told)
        atlases, structures = gathered([*stored, *further], (), first=library.structures)
        larger = assemble(
            atlases,
            structures,
            mirror=mirror,
            settings=library.settings,
            learned=False,
            added={atlas.name for atlas in further},
        )
        larger = replace(larger, learned=library.learned)
    return with_scores(with_learning(larger), library.learned.atlas_dice) if further else library


def _with_earlier_learning(folder: Path, library: Library) -> Library | None:
    def inputs(library: Library) -> object:
        atlases = [
            (a.name, a.fingerprint, a.subject, a.labelled_by, a.axis_order, a.ids)
            for a in library.atlases
        ]
        return atlases, label_values(library.structures), library.settings

    with suppress(InputError):
        if is_current(read_manifest(folder)):
            earlier = open_library(folder)
            if inputs(earlier) == inputs(library):
                return replace(library, learned=earlier.learned)
    return None
