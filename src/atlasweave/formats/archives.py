"""Zip files as folders. DICOM is read straight from them, so no copy of a scan is left behind."""

import os
import re
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Self
from zipfile import BadZipFile, ZipFile, ZipInfo

ZIP = ".zip"

type _Parts = tuple[str, ...]


@dataclass(frozen=True)
class _Archive:
    file: ZipFile
    members: dict[_Parts, ZipInfo]
    folders: dict[_Parts, set[str]]


class ZipPath(Path):
    """A path such as `export.zip/patient/slice.dcm`, to read. Outside a zip it is a plain one."""

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        try:
            return self.is_dir() or self.is_file()
        except BadZipFile:
            return False

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        """That of the zip file."""
        return (self._split()[0] or Path(self)).stat()

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        file, inner = self._split()
        return Path(self).is_dir() if file is None else not inner or inner in _open(file).folders

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        file, inner = self._split()
        return (
            Path(self).is_file() if file is None else bool(inner) and inner in _open(file).members
        )

    def iterdir(self) -> Generator[Self]:
        file, inner = self._split()
        names = os.listdir(self) if file is None else _open(file).folders[inner]  # noqa: PTH208
        return (self / name for name in names)

    def open(self, mode: str = "r", *args: Any, **options: Any) -> IO[Any]:  # type: ignore[override]
        file, inner = self._split()
        if file is None:
            return Path(self).open(mode, *args, **options)
        archive = _open(file)
        if mode != "rb" or inner not in archive.members:
            raise FileNotFoundError(str(self))
        return archive.file.open(archive.members[inner])

    def _split(self) -> tuple[Path | None, _Parts]:
        """The zip file that it leads through, if any, and the rest."""
        for depth, part in enumerate(self.parts, 1):
            if part.lower().endswith(ZIP) and (file := Path(*self.parts[:depth])).is_file():
                return file, self.parts[depth:]
        return None, ()


def located(path: str | os.PathLike) -> Path:
    """A `ZipPath` if it is, or leads through, a zip file."""
    zipped = ZipPath(path)
    return zipped if zipped._split()[0] else Path(path)


def is_zipped(path: Path) -> bool:
    return isinstance(located(path), ZipPath)


def _open(file: Path) -> _Archive:
    status = file.stat()
    # A forked process must not share the position in the file.
    return _opened(file.absolute(), status.st_mtime_ns, status.st_size, os.getpid())


@lru_cache(maxsize=16)
def _opened(file: Path, *version: int) -> _Archive:
    archive = ZipFile(file)
    members, folders = {}, defaultdict(set)
    for member in archive.infolist():
        parts = tuple(p for p in re.split(r"[\\/]", member.filename) if p not in ("", ".", ".."))
        if not member.is_dir():
            members[parts] = member
            for depth, name in enumerate(parts):
                folders[parts[:depth]].add(name)
    return _Archive(archive, members, {(): set(), **folders})
