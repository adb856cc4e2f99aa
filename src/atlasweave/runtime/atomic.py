"""Writes that appear whole or not at all."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STAGING_FOLDER = ".partial"
"""How the names of hidden folders of unfinished work begin."""

# How network and FUSE file systems say that they have no such operation.
_CANNOT_SYNC_FOLDERS = errno.EINVAL, errno.EBADF, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP


@contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """Yield an empty hidden folder inside `parent`, and delete it afterwards."""
    folder = parent / f"{STAGING_FOLDER}-{uuid.uuid4().hex[:12]}"
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def published(destination: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a path of the same name to write a file or folder to, then move it into place.

    A durable write also survives a power cut.
    """
    new_parents = [parent for parent in destination.parents if not parent.exists()]
    with staging(destination.parent) as folder:
        yield folder / destination.name
        if durable:
            flush(folder)
        (folder / destination.name).replace(destination)
        if durable:
            for path in destination, *new_parents:
                sync_folder(path.parent)


def flush(folder: Path) -> None:
    """Wait until all that is under a folder is on the disk."""
    for path in files_under(folder):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    for path in folder.rglob("*/"):
        sync_folder(path)


def sync_folder(folder: Path) -> None:
    """Wait until a folder's list of names is on the disk. Until then a rename can be lost."""
    with suppress(PermissionError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC_FOLDERS:
                raise
        finally:
            os.close(descriptor)


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def unfinished_in(*folders: Path) -> list[Path]:
    """The staging folders of writers that are at work, or that were killed."""
    pattern = f"{STAGING_FOLDER}-{'[0-9a-f]' * 12}"
    return [path for folder in folders for path in folder.glob(pattern)]
