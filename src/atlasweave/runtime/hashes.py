"""Names for values, arrays and files, by their contents."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from atlasweave.runtime.threads import chunks

_SLAB_BYTES = 2**24


def digest(*values: object) -> str:
    """A short name for values whose `repr` says all about them."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:12]


def fingerprint(*arrays: np.ndarray) -> str:
    """A name for the arrays' shapes, types and values, however they lie in memory."""
    digest = hashlib.sha256()
    for array in map(np.atleast_1d, arrays):
        digest.update(repr((array.shape, array.dtype.str)).encode())
        rows = max(_SLAB_BYTES // max(array[:1].nbytes, 1), 1)
        for slab in chunks(len(array), rows):
            digest.update(np.ascontiguousarray(array[slab]).data)
    return digest.hexdigest()[:20]


def file_hash(path: Path) -> str | None:
    """A hash of a file's bytes; None if nothing is there."""
    if path.is_dir():
        return "folder"
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:32]
    except FileNotFoundError, NotADirectoryError:
        return None


def file_stamps(folder: Path, names: Iterable[str]) -> dict[str, tuple[int, ...]]:
    """Something for each file that exists, which changes when it is written. Nothing is read."""
    stamps: dict[str, tuple[int, ...]] = {}
    for name in names:
        with suppress(OSError):
            status = (folder / name).stat()
            stamps[name] = status.st_mtime_ns, status.st_size, status.st_ino
    return stamps
