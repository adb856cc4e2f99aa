"""Opening a library of any earlier release, by learning again from its stored atlases."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

lazy from numba.misc.appdirs import user_cache_dir

from atlasweave.library.atlas import DERIVED
from atlasweave.library.library import Library
from atlasweave.library.manifest import ATLASES, MANIFEST, Manifest, read_manifest
from atlasweave.library.store import open_library, reading, writing
from atlasweave.runtime.atomic import published
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import digest
from atlasweave.runtime.json_files import encoded
from atlasweave.runtime.locks import discard
from atlasweave.runtime.progress import UPDATING_LIBRARY, report
from atlasweave.workflows.build import assemble, is_current, save

_READ_ONLY = errno.EACCES, errno.EPERM, errno.EROFS


@contextmanager
def current_library(folder: Path) -> Iterator[Library]:
    """A library that fits this release, and stays as it is whatever writers do meanwhile.

    One that does not fit is updated in place or, if it is read-only, as a copy in the user's cache
    folder. Where nothing is writable, it learns for this run alone.
    """
    manifest = read_manifest(folder)
    if is_current(manifest) or _update_in_place(folder):
        with reading(folder) as library:
            yield library
    elif copy := _updated_copy(folder, manifest):
        with reading(copy) as library:
            yield library
    else:
        yield _learned_again(folder, manifest)


def update(folder: Path) -> None:
    """Make a library fit this release, unless it does. Needs `writing`.

    Its atlases are only read, and its manifest is replaced last, so a kill loses nothing.
    """
    manifest = read_manifest(folder)
    if not is_current(manifest):
        discard(folder, [atlas.folder / DERIVED for atlas in manifest.stored_atlases(folder)])
        save(folder, _learned_again(folder, manifest), is_chosen=manifest.is_chosen)


def _learned_again(folder: Path, manifest: Manifest) -> Library:
    atlases = manifest.stored_atlases(folder)
    for atlas in atlases:
        atlas.verify()
    report(UPDATING_LIBRARY, 0, 1)
    mirror = manifest.mirror is not None
    library = assemble(atlases, manifest.structures, mirror=mirror, seed=manifest.seed(folder))
    report(UPDATING_LIBRARY, 1, 1)
    return library


def _update_in_place(folder: Path) -> bool:
    try:
        with writing(folder):
            update(folder)
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise
        return False
    return True


def _updated_copy(folder: Path, manifest: Manifest) -> Path | None:
    copies = Path(user_cache_dir("atlasweave", appauthor=False)) / "libraries"
    copy = copies / digest(manifest)
    try:
        copies.mkdir(mode=0o700, parents=True, exist_ok=True)  # they hold patient images
        with writing(copy, create=True):
            try:
                open_library(copy)
            except InputError:  # new, unfinished, or partly cleaned away
                _copy_library(folder, manifest, copy)
            update(copy)
    except OSError:
        return None
    return copy


def _copy_library(folder: Path, manifest: Manifest, copy: Path) -> None:
    for atlas in manifest.stored_atlases(folder):
        copied = replace(atlas, folder=copy / ATLASES / atlas.fingerprint)
        if not copied.is_whole():
            atlas.verify(thorough=True)
            shutil.rmtree(copied.folder, ignore_errors=True)
            with published(copied.folder) as draft:
                atlas.copy_to(draft)
    with published(copy / MANIFEST) as draft:
        draft.write_bytes(encoded(manifest))
