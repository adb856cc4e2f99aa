"""Adding and removing atlases, and renaming structures."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from atlasweave.formats.datasets.cases import load_pair
from atlasweave.formats.files import listed, one_line, portable
from atlasweave.formats.scans import DEFAULTS, ReadOptions
from atlasweave.formats.structures.choice import as_choice
from atlasweave.formats.structures.lists import ignore_id, merged_by_name
from atlasweave.formats.structures.names import name_key
from atlasweave.image.annotation import label_values
from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.library.manifest import Manifest, read_manifest
from atlasweave.library.mirrors import unmirrored, with_mirror_images
from atlasweave.library.model_labelled import by_model, by_persons, giving_way, with_scores
from atlasweave.library.store import LearnedArraysError, open_library, read_learned, writing
from atlasweave.library.subjects import likeness_notes
from atlasweave.library.succession import are_equal
from atlasweave.runtime.errors import InputError
from atlasweave.workflows.additions import Addition
from atlasweave.workflows.build import (
    assemble,
    gathered,
    is_current,
    save,
    store_case,
    with_learning,
)
from atlasweave.workflows.migration import update


def add_atlases(
    folder: Path,
    additions: Sequence[Addition],
    *,
    options: ReadOptions = DEFAULTS,
    overwrite: bool = False,
) -> tuple[Library, tuple[str, ...]]:
    """Add all of the atlases or none, and learn once. The other atlases' work is kept."""
    with writing(folder):
        manifest = read_manifest(folder)
        atlases = {atlas.name: atlas for atlas in manifest.stored_atlases(folder)}
        known, added, notes, errors = manifest.structures, [], [], []
        if manifest.is_chosen and not options.structures:
            options = replace(options, structures=as_choice(known))
            notes.append(
                "Only the library's structures were read, as they were chosen. "
                "To add another, name it and them with --structure."
            )
        for addition in additions:
            known = addition.with_result_structures(known)
            name = _stored_name(addition.name, atlases)
            try:
                case = load_pair(
                    addition.image, addition.labels, options, known=(*known, *addition.ignored)
                )
            except InputError as error:
                errors.append(str(error) if name in str(error) else f"{name}: {error}")
                continue
            namesake = atlases.get(name)
            subject = addition.subject or (namesake.subject if namesake else None)
            atlases[name] = Atlas(name, store_case(folder, case), (), subject, added=True)
            if namesake and not overwrite and not are_equal(atlases[name], namesake):
                errors.append(
                    f"{folder}: it has another atlas named '{name}'. "
                    "Choose a name with --name, or pass --overwrite to replace that atlas."
                )
            known = merged_by_name(known, case.structures)
            added.append(atlases[name])
            notes += [f"{name}: {note}." for note in case.notes]
        if errors:
            raise InputError("\n".join(errors))
        changed = _with_atlases(folder, manifest, giving_way(atlases.values()), known)
    return changed, (*notes, *_novelties(changed, added, len(manifest.structures)))


def remove_atlas(folder: Path, name: str) -> Library:
    """Remove an atlas, which may be a damaged one, and learn again."""
    with writing(folder):
        manifest = read_manifest(folder)
        atlases = {atlas.name: atlas for atlas in manifest.stored_atlases(folder)}
        if (name := _stored_name(name, atlases)) not in atlases:
            raise InputError(
                f"{folder}: it has no atlas named '{name}'. It has {listed(list(atlases))}."
            )
        del atlases[name]
        if not by_persons(atlases.values()):
            kind = "atlas that a person labelled" if atlases else "atlas"
            raise InputError(f"{folder}: '{name}' is its only {kind}. Delete the folder instead.")
        return _with_atlases(folder, manifest, list(atlases.values()))


def rename_structure(folder: Path, old: str | int, name: str) -> Library:
    """Rename a structure, given its name or id. Its old name stays, as an alias."""
    if not (name := one_line(name)):
        raise InputError("A structure's new name cannot be empty.")
    with writing(folder):
        manifest = read_manifest(folder)
        structures = manifest.structures
        target = _structure_called(folder, structures, old)
        aliases = tuple(alias for alias in (*target.aliases, target.name) if alias != name)
        renamed = replace(target, name=name, aliases=aliases)
        if ignore_id([renamed]):
            raise InputError(f"'{name}' marks voxels that nobody labelled. Choose another name.")
        for other in structures:
            if other is not target and name_key(other.name) == name_key(name):
                raise InputError(
                    f"{folder}: structure {other.id} is called '{other.name}' already. "
                    "Choose another name, or rename that one first."
                )
        update(folder)
        library = open_library(folder)
        structures = tuple(renamed if s.id == target.id else s for s in library.structures)
        return save(folder, replace(library, structures=structures), is_chosen=manifest.is_chosen)


def _novelties(library: Library, added: Sequence[Atlas], earlier_structures: int) -> list[str]:
    """What the added atlases bring that is new, or that the library has already."""
    notes, names = [], {atlas.name for atlas in added}
    for atlas in added:
        structures = library.structures[earlier_structures:]
        if new := [s.name for s in structures if not s.values.isdisjoint(atlas.ids)]:
            notes.append(f"{atlas.name} brings labels that are new to the library: {listed(new)}.")
        twins = [
            a.name
            for a in unmirrored(library.atlases)
            if a.folder == atlas.folder and a.name != atlas.name
        ]
        if twins:
            notes.append(
                f"{atlas.name} is the same as atlas {twins[0]}, and so counts twice in votes."
            )
    groups = (
        unmirrored(group) for group in library.by_subject if names & {atlas.name for atlas in group}
    )
    return [*notes, *likeness_notes(groups)]


def _stored_name(name: str, stored: Collection[str]) -> str:
    """An atlas answers to its name whether or not that is escaped. Release 0.2.0 escaped none."""
    if name in stored:
        return name
    return next((other for other in stored if portable(other) == portable(name)), name)


def _structure_called(folder: Path, structures: Sequence[Structure], name: str | int) -> Structure:
    text = name if isinstance(name, str) else None
    found = (
        [s for s in structures if s.name == text]
        or [s for s in structures if str(s.id) == str(name)]
        or [s for s in structures if text and name_key(s.name) == name_key(text)]
    )
    if len(found) != 1:
        problem = f"several structures are called '{name}'" if found else f"it has no '{name}'"
        known = listed([f"{s.id} ({s.name})" for s in found or structures])
        raise InputError(f"{folder}: {problem}. Give one of the ids {known}.")
    return found[0]


def _with_atlases(
    folder: Path, manifest: Manifest, atlases: Sequence[Atlas], named: Iterable[Structure] = ()
) -> Library:
    """Learn from these atlases. A library of an earlier release is configured again too."""
    settings = earlier = None
    with suppress(LearnedArraysError):
        if is_current(manifest):
            settings, learned = read_learned(folder, manifest)
            known = with_mirror_images(manifest.stored_atlases(folder), manifest.mirror)
            earlier = Library(known, manifest.structures, settings, learned)
    # Structures keep their indices, on which the atlases' derived arrays depend.
    atlases, structures = gathered(atlases, named, first=manifest.structures)
    mirror, seed = manifest.mirror is not None, manifest.seed(folder)
    added = _added_since(earlier, atlases, structures) if earlier else set()
    library = assemble(
        atlases, structures, mirror=mirror, seed=seed, settings=settings, learned=False, added=added
    )
    library = with_scores(with_learning(library, earlier if added else None), manifest.atlas_dice)
    return save(folder, library, manifest.stored_atlases(folder), is_chosen=manifest.is_chosen)


def _added_since(
    earlier: Library, atlases: Sequence[Atlas], structures: Sequence[Structure]
) -> set[str]:
    """The new atlases' names, or none if what was learned no longer holds."""
    before, now = (
        {(atlas.name, atlas.fingerprint, atlas.subject) for atlas in by_persons(some)}
        for some in (unmirrored(earlier.atlases), atlases)
    )
    holds = (
        before <= now
        and label_values(earlier.structures) == label_values(structures)
        # Only their presence caps the confidence that model-labelled atlases have taught.
        and bool(by_model(earlier.atlases)) == bool(by_model(atlases))
    )
    return {name for name, *_ in now - before} if holds else set()
