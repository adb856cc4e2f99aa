"""A library as a folder. Replacing `library.json` is the one step that changes it.

Atlases and learned arrays lie in folders that are named after their contents, so a change only
adds folders, switches the manifest, and deletes what no reader needs any more.
"""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct, ValidationError, convert

from atlasweave import __version__
from atlasweave.image.annotation import label_values
from atlasweave.library.arrays import UNREADABLE, load_arrays, save_arrays, verified
from atlasweave.library.atlas import DERIVED, Atlas
from atlasweave.library.inventory import mark_as_unused, mark_as_used, unused_folders
from atlasweave.library.library import Learned, Library
from atlasweave.library.manifest import (
    ATLASES,
    FINGERPRINTS,
    FORMAT_VERSION,
    MANIFEST,
    MARKER,
    AtlasEntry,
    Manifest,
    ManifestError,
    damaged,
    is_library,
    read_manifest,
)
from atlasweave.library.mirrors import exchanged_in, unmirrored, with_mirror_images
from atlasweave.library.settings import Settings
from atlasweave.runtime.atomic import published, unfinished_in
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.json_files import decoded, encoded
from atlasweave.runtime.locks import LOCK_FILE, discard, exclusive, in_use

_LEARNED = "learned"
_CONDITIONS = "conditions"
_DAMAGED_MANIFEST = "library.damaged.json"


class LearnedArraysError(InputError):
    """What the library has learned cannot be read."""


class _Conditions(Struct):
    """What the learned arrays are valid for. It is stored among them, under their checksums."""

    settings: dict[str, Any]
    label_values: tuple[int, ...]
    mirror: dict[int, int] | None = None


def open_library(folder: Path) -> Library:
    """Read a library of the current format. `workflows.migration` opens those of any format."""
    manifest = read_manifest(folder)
    settings, learned = read_learned(folder, manifest)
    atlases = manifest.stored_atlases(folder)
    for atlas in atlases:
        atlas.verify()
    return Library(
        with_mirror_images(atlases, manifest.mirror), manifest.structures, settings, learned
    )


def read_learned(folder: Path, manifest: Manifest) -> tuple[Settings, Learned]:
    """The settings and what was learned with them, unless the manifest was edited since."""
    learned_folder = folder.absolute() / _LEARNED / manifest.learned
    try:
        arrays = dict(load_arrays(learned_folder))
        conditions = decoded(arrays.pop(_CONDITIONS).tobytes(), _Conditions)
    except PermissionError:
        raise
    except UNREADABLE as error:
        raise LearnedArraysError(
            f"{learned_folder}: the library is damaged, as this part of it cannot be read. "
            "Restore it from a copy, or build it again."
        ) from error
    if edits := _edits(manifest, conditions):
        raise InputError(
            f"{folder / MANIFEST}: {edits[0]}. What the library has learned does not fit such an "
            "edit. Undo it, or run `build` again, which derives the settings from the atlases."
        )
    try:
        return convert(conditions.settings, Settings), Learned(arrays, manifest.atlas_dice)
    except ValidationError as error:
        raise damaged(folder, str(error)) from error


@contextmanager
def reading(folder: Path) -> Iterator[Library]:
    """The library as it is now, whatever writers do meanwhile."""
    read_manifest(folder)
    with in_use(folder):
        yield open_library(folder)


@contextmanager
def writing(folder: Path, *, create: bool = False) -> Iterator[None]:
    """Become the only writer of a library, or of a folder that is to become one.

    If the writer refuses its input, what it has stored so far is cleared away.
    """
    if create:
        _refuse_unless_replaceable(folder)
    else:
        read_manifest(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    try:
        with exclusive(folder), _clearing_after_refusal(folder):
            yield
    except InputError:
        if is_new:
            _remove_if_bare(folder)
        raise


def publish(
    folder: Path,
    library: Library,
    edition: int,
    earlier: Iterable[Atlas] = (),
    *,
    is_chosen: bool = False,
) -> None:
    """Make `library`, whose atlases are stored there, the folder's contents. Needs `writing`.

    Those of the `earlier` atlases that it lacks are deleted. No other atlas ever is.
    """
    settings = decoded(encoded(library.settings), dict[str, Any])
    mirror = exchanged_in(library.atlases)
    conditions = _Conditions(settings, label_values(library.structures), mirror)
    manifest = Manifest(
        FORMAT_VERSION,
        written_by=__version__,
        edition=edition,
        structures=library.structures,
        settings=settings,
        atlases=tuple(map(AtlasEntry.of, unmirrored(library.atlases))),
        learned=_store_learned(folder, library.learned, conditions),
        atlas_dice=library.learned.atlas_dice,
        mirror=mirror,
        is_chosen=is_chosen,
    )
    decoded(text := encoded(manifest), Manifest)  # never write what could not be read again
    mark_as_used(library)
    mark_as_unused({atlas.folder for atlas in earlier} - {a.folder for a in library.atlases})
    _set_aside_damaged_manifest(folder)
    with published(folder / MANIFEST) as draft:
        draft.write_bytes(text)
    stores = folder / ATLASES, folder / _LEARNED
    atlas_folders = [atlas.folder for atlas in library.atlases]
    unfinished = unfinished_in(
        folder, *stores, *atlas_folders, *(f / DERIVED for f in atlas_folders)
    )
    outdated = [p for p in (folder / _LEARNED).glob(FINGERPRINTS) if p.name != manifest.learned]
    discard(folder, [*unfinished, *outdated, *unused_folders(folder)])


def _store_learned(folder: Path, learned: Learned, conditions: _Conditions) -> str:
    stored = Learned({**learned.arrays, _CONDITIONS: np.frombuffer(encoded(conditions), np.uint8)})
    learned_folder = folder / _LEARNED / stored.fingerprint
    try:
        verified(learned_folder)
    except UNREADABLE:
        shutil.rmtree(learned_folder, ignore_errors=True)
        with published(learned_folder) as draft:
            save_arrays(draft, stored.arrays)
    return learned_folder.name


def _set_aside_damaged_manifest(folder: Path) -> None:
    """It may hold names that somebody typed."""
    if (folder / MANIFEST).exists():
        try:
            read_manifest(folder)
        except ManifestError:
            with published(folder / _DAMAGED_MANIFEST) as draft:
                shutil.copyfile(folder / MANIFEST, draft)


def _edits(manifest: Manifest, conditions: _Conditions) -> list[str]:
    def shown(settings: dict[str, Any], name: str) -> str:
        return " ".join(encoded(settings[name]).decode().split()) if name in settings else "absent"

    now, then = manifest.settings, conditions.settings
    edits = [
        f"the setting {name} was {shown(then, name)}, and is now {shown(now, name)}"
        for name in then | now
        if now.get(name) != then.get(name)
    ]
    if label_values(manifest.structures) != conditions.label_values:
        edits.append("the structures' ids or their order were changed")
    if manifest.mirror != conditions.mirror:
        edits.append("the entry `mirror` was changed")
    return edits


def _refuse_unless_replaceable(folder: Path) -> None:
    with suppress(ManifestError):
        if (folder / MANIFEST).exists():
            read_manifest(folder)  # refuses a newer format
            return
    if folder.is_file() or (any(folder.glob("[!.]*")) and not is_library(folder)):
        raise InputError(
            f"{folder}: it exists and is not a library. Name a new or empty folder with -o."
        )


@contextmanager
def _clearing_after_refusal(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        listed: set[str] = set()
        with suppress(ManifestError):
            listed = {entry.fingerprint for entry in read_manifest(folder).atlases}
        discard(folder, [path for path in unused_folders(folder) if path.name not in listed])
        raise


def _remove_if_bare(folder: Path) -> None:
    with suppress(OSError):
        if (folder / ATLASES).exists():
            (folder / ATLASES).rmdir()
        for name in MARKER, LOCK_FILE:
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()
