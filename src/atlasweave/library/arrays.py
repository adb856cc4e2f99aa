"""Named arrays as a folder of `.npy` files with checksums."""

import json
import shutil
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from pathlib import Path
from threading import Lock

import numpy as np

from atlasweave.runtime.atomic import published

Arrays = Mapping[str, np.ndarray]

UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError, EOFError)
"""What reading a missing, cut-off or garbled file can raise."""

_CHECKSUMS = "checksums.json"
_BLOCK_BYTES = 2**20


def save_arrays(folder: Path, arrays: Arrays) -> None:
    folder.mkdir()
    checksums = {}
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", np.asarray(array, order="C"), allow_pickle=False)
        checksums[name] = _checksum(folder / f"{name}.npy")
    (folder / _CHECKSUMS).write_text(json.dumps(checksums), encoding="utf-8")


def load_arrays(folder: Path) -> Arrays:
    return {name: stored.load() for name, stored in verified(folder).items()}


@dataclass(frozen=True)
class StoredArray:
    """Where an array lies, so that loading it again needs no parsing."""

    path: Path
    dtype: np.dtype
    shape: tuple[int, ...]
    offset: int

    def load(self) -> np.ndarray:
        # Every map holds a file open, so small arrays are read instead.
        if prod(self.shape) * self.dtype.itemsize < _BLOCK_BYTES:
            return np.fromfile(self.path, self.dtype, offset=self.offset).reshape(self.shape)
        # Mapped copy-on-write: read-only arrays would make Numba compile every kernel twice.
        return np.asarray(np.memmap(self.path, self.dtype, "c", self.offset, self.shape))


def verified(folder: Path) -> dict[str, StoredArray]:
    """The folder's arrays, once their checksums hold: kernels check no bounds."""
    result = {}
    for name, checksum in json.loads((folder / _CHECKSUMS).read_text(encoding="utf-8")).items():
        path = folder / f"{name}.npy"
        if _checksum(path) != checksum:
            raise ValueError(f"{path.name} fails its checksum")
        mapped = np.lib.format.open_memmap(path, "r")
        result[name] = StoredArray(path, mapped.dtype, mapped.shape, mapped.offset)
    return result


def _checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            value = zlib.crc32(block, value)
    return value


class ArrayCache:
    """Arrays that are computed once, saved in a folder, and then mapped from there."""

    def __init__(self) -> None:
        self._stored: dict[Path, dict[str, StoredArray]] = {}
        self._unsaved: dict[Path, Arrays] = {}
        self._locks: dict[Path, Lock] = {}

    def get(self, folder: Path, compute: Callable[[], Arrays]) -> Arrays:
        with self._locks.setdefault(folder, Lock()):
            if folder in self._unsaved:
                return self._unsaved[folder]
            if (arrays := self._load(folder)) is not None:
                return arrays
            arrays = compute()
            # The library may be read-only or full, or another process may have been quicker.
            with suppress(OSError), published(folder, durable=False) as draft:
                save_arrays(draft, arrays)
            if (saved := self._load(folder)) is not None:
                return saved
            return self._unsaved.setdefault(folder, arrays)

    def _load(self, folder: Path) -> Arrays | None:
        """The arrays, if they are whole. Damaged ones make way for new ones."""
        if not folder.is_dir():
            return None
        try:
            if folder not in self._stored:
                self._stored[folder] = verified(folder)
            return {name: stored.load() for name, stored in self._stored[folder].items()}
        except UNREADABLE:
            self._stored.pop(folder, None)
            shutil.rmtree(folder, ignore_errors=True)
            return None
