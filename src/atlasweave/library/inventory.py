"""The atlas folders of a library, and what each says about itself.

A folder is deleted only if it is marked as unused: from when it is stored until a manifest lists
it, and once the user has dropped it. So no damage to the manifest can cost an atlas.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from msgspec import Struct

from atlasweave.image.annotation import Annotation
from atlasweave.image.volumes import Scan, Structure
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.library.manifest import ATLASES, FINGERPRINTS, AtlasEntry
from atlasweave.library.mirrors import unmirrored
from atlasweave.runtime.atomic import published
from atlasweave.runtime.hashes import fingerprint
from atlasweave.runtime.json_files import decoded, encoded

_UNUSED = ".unused"
_IDENTITY = "identity.json"


class Identity(Struct, frozen=True):
    """An atlas folder's part of the manifest."""

    atlases: tuple[AtlasEntry, ...]
    """Equal atlases of different names share a folder."""
    structures: tuple[Structure, ...]


def store_atlas(library: Path, scan: Scan, annotation: Annotation) -> Path:
    """Store an atlas under a library's folder, unless it is there already. Return its folder."""
    folder = library.absolute() / ATLASES / _fingerprint(scan, annotation)
    if is_repair := folder.exists():
        if Atlas("", folder, ()).is_whole():
            return folder
        shutil.rmtree(folder)
    try:
        with published(folder) as draft:
            Atlas.write(draft, scan, annotation)
            if not is_repair:
                (draft / _UNUSED).touch()
    except OSError:
        if not folder.exists():  # else the same scan, under another name, was stored meanwhile
            raise
    return folder


def mark_as_used(library: Library) -> None:
    """Keep the atlases' folders from deletion, and write into each who it is."""
    sharing = defaultdict(list)
    for atlas in unmirrored(library.atlases):
        sharing[atlas.folder].append(atlas)
    for folder, atlases in sharing.items():
        values = {*atlases[0].ids, *atlases[0].absent_ids}
        structures = tuple(s for s in library.structures if s.values & values)
        identity = Identity(tuple(map(AtlasEntry.of, atlases)), structures)
        (folder / _UNUSED).unlink(missing_ok=True)
        if identity != _identity(folder):
            with published(folder / _IDENTITY) as draft:
                draft.write_bytes(encoded(identity))


def mark_as_unused(folders: Iterable[Path]) -> None:
    for folder in filter(Path.is_dir, folders):
        (folder / _UNUSED).touch()


def unused_folders(library: Path) -> list[Path]:
    return [marker.parent for marker in library.glob(f"{ATLASES}/{FINGERPRINTS}/{_UNUSED}")]


def identities(library: Path) -> dict[Path, Identity | None]:
    """Every atlas folder that is in use, with what it says about itself: in format 1, nothing."""
    folders = sorted(library.absolute().glob(f"{ATLASES}/{FINGERPRINTS}/"))
    return {folder: _identity(folder) for folder in folders if not (folder / _UNUSED).exists()}


def _identity(folder: Path) -> Identity | None:
    try:
        identity = decoded((folder / _IDENTITY).read_bytes(), Identity)
    except FileNotFoundError, ValueError:
        return None
    return identity if {entry.fingerprint for entry in identity.atlases} == {folder.name} else None


def _fingerprint(scan: Scan, annotation: Annotation) -> str:
    """An atlas with nothing that format 1 lacked has the fingerprint that it had there."""
    volumes = [scan.voxels, annotation.labels.voxels, *scan.further_channels]
    if annotation.annotated is not None:
        volumes.append(annotation.annotated)
    if scan.modality or annotation.absent_ids:
        volumes.append(np.frombuffer(encoded((scan.modality, annotation.absent_ids)), np.uint8))
    # Files are mostly in Fortran order, in which this copies nothing.
    return fingerprint(scan.grid.affine, *(volume.T for volume in volumes))
