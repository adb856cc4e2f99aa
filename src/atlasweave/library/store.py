"""A library as a folder. Replacing `library.json` is the one step that changes it.

Atlases and learned arrays lie in folders that are named after their contents, so a change only
adds folders, switches the manifest, and deletes what no reader needs any more.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from atlasweave import __version__
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.library.arrays import UNREADABLE, load_arrays, save_arrays, verified
from atlasweave.library.atlas import DERIVED, Atlas
from atlasweave.library.library import Learned, Library
from atlasweave.library.settings import Settings
from atlasweave.runtime.atomic import published, unfinished_in
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import fingerprint
from atlasweave.runtime.locks import discard, exclusive, in_use

FORMAT_VERSION = 1
MANIFEST = "library.json"

_ATLASES = "atlases"
_LEARNED = "learned"
_FINGERPRINTS = "[0-9a-f]" * 20
_MARKER = ".atlasweave"
"""Written first, so that an unfinished library can be told from somebody else's folder."""


class NewerLibraryError(InputError):
    """The library is whole, but this release must neither read nor replace it."""


def open_library(folder: Path, *, verify: bool = True) -> Library:
    """Read a library. Without `verify`, its atlases may be damaged and nothing learned is read."""
    manifest = _read_manifest(folder)
    with _parsing(folder / MANIFEST):
        structures = tuple(Structure(**_with_tuples(own)) for own in manifest["structures"])
        ids = tuple(structure.id for structure in structures)
        atlases = tuple(
            Atlas(own["name"], _part(folder, _ATLASES, own["fingerprint"]), ids)
            for own in manifest["atlases"]
        )
        settings = Settings(**_with_tuples(manifest["settings"]))
        dice = {
            name: {int(label): float(value) for label, value in scores.items()}
            for name, scores in manifest["atlas_dice"].items()
        }
        learned_folder = _part(folder, _LEARNED, manifest["learned"])
        if not atlases:
            raise ValueError
    if not verify:
        return Library(atlases, structures, settings)
    for atlas in atlases:
        atlas.verify()
    with _parsing(learned_folder):
        return Library(atlases, structures, settings, Learned(load_arrays(learned_folder), dice))


@contextmanager
def reading(folder: Path) -> Iterator[Library]:
    """The library as it is now, whatever writers do meanwhile."""
    _read_manifest(folder)
    with in_use(folder):
        yield open_library(folder)


@contextmanager
def writing(folder: Path, *, create: bool = False) -> Iterator[None]:
    """Become the only writer of a library, or of a folder that is to become one."""
    if create:
        _refuse_unless_replaceable(folder)
    else:
        _read_manifest(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _MARKER).touch()
    with exclusive(folder):
        yield


def store_atlas(folder: Path, scan: Scan, labels: LabelMap) -> Path:
    """Store an atlas under a library's folder, unless it is there already. Return its folder."""
    voxels = (scan.voxels, labels.voxels)
    # Files are mostly in Fortran order, in which this copies nothing.
    own = _part(folder, _ATLASES, fingerprint(scan.grid.affine, *(array.T for array in voxels)))
    if own.exists():
        try:
            Atlas("", own, ()).verify(thorough=True)
            return own
        except InputError:
            shutil.rmtree(own)
    try:
        Atlas.write(own, scan, labels)
    except OSError:
        if not own.exists():  # else the same scan, under another name, was stored meanwhile
            raise
    return own


def publish(folder: Path, library: Library) -> None:
    """Make `library`, whose atlases are stored there, the folder's contents. Needs `writing`."""
    learned = _part(folder, _LEARNED, library.learned.fingerprint)
    try:
        verified(learned)
    except UNREADABLE:
        shutil.rmtree(learned, ignore_errors=True)
        with published(learned) as draft:
            save_arrays(draft, library.learned.arrays)
    manifest = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "structures": [asdict(structure) for structure in library.structures],
        "settings": asdict(library.settings),
        "atlases": [{"name": own.name, "fingerprint": own.fingerprint} for own in library.atlases],
        "learned": learned.name,
        "atlas_dice": {
            name: {str(label): float(value) for label, value in scores.items()}
            for name, scores in library.learned.atlas_dice.items()
        },
    }
    with published(folder / MANIFEST) as draft:
        draft.write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    needed = {learned.name, *(atlas.fingerprint for atlas in library.atlases)}
    stores = folder / _ATLASES, folder / _LEARNED
    parts = [part for store in stores for part in store.glob(_FINGERPRINTS)]
    unfinished = unfinished_in(folder, *stores, *(own.folder / DERIVED for own in library.atlases))
    discard(folder, [*unfinished, *(part for part in parts if part.name not in needed)])


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).exists():
        if (folder / _MARKER).exists():
            raise InputError(f"{folder}: this library is unfinished. Run its `build` again.")
        if folder.is_file():
            raise InputError(
                f"{folder}: not a library, but a file. Give the library's folder first."
            )
        cause = f"it has no {MANIFEST}" if folder.exists() else "there is no such folder"
        raise InputError(f"{folder}: not a library, as {cause}. Make one with `atlasweave build`.")
    with _parsing(folder / MANIFEST):
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        is_newer = manifest["format_version"] > FORMAT_VERSION
    if is_newer:
        raise NewerLibraryError(
            f"{folder}: this library is from a newer release of atlasweave (format version "
            f"{manifest['format_version']}; this release reads up to {FORMAT_VERSION}). "
            "Upgrade atlasweave, or build the library again in another folder."
        )
    return manifest


def _refuse_unless_replaceable(folder: Path) -> None:
    try:
        _read_manifest(folder)
    except NewerLibraryError:
        raise
    except InputError:
        is_empty = not folder.is_file() and not any(folder.glob("[!.]*"))
        if not (is_empty or (folder / _MARKER).exists()):
            raise InputError(
                f"{folder}: it exists and is not a library. Name a new or empty folder with -o."
            ) from None


@contextmanager
def _parsing(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except UNREADABLE as error:
        raise InputError(
            f"{path}: the library is damaged, as this part of it cannot be read. "
            "Restore it from a copy, or build it again."
        ) from error


def _part(folder: Path, kind: str, name: str) -> Path:
    # A manifest must not lead outside its library.
    if not name.isalnum():
        raise ValueError(name)
    return folder.absolute() / kind / name


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(own) if isinstance(own, list) else own for name, own in fields.items()}
