"""Knowing which files in an output folder are ours, and whether they are up to date.

A receipt lists a group of files with their hashes. It is written before the files move into
place, and it remembers the hashes that they replace, so every file stays accounted for wherever
a run is killed.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from atlasweave.formats.files import ending_of
from atlasweave.library.arrays import UNREADABLE
from atlasweave.runtime.atomic import files_under, flush, published, staging, unfinished_in
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import file_hash
from atlasweave.runtime.locks import discard, in_use

RECEIPTS = ".receipts"


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """Make or reuse a folder for results, and clear away what killed runs have left in it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: it is a file. Name a folder for the results with -o.")
    is_new = not folder.exists()
    if is_new and ending_of(folder):
        raise InputError(f"{folder}: -o takes a folder, not a file's name. Leave the ending out.")
    folder.mkdir(parents=True, exist_ok=True)
    discard(folder, unfinished_in(folder, folder / RECEIPTS))
    try:
        with in_use(folder):
            yield
        discard(folder, unfinished_in(folder, folder / RECEIPTS))  # of workers that died meanwhile
    finally:
        if is_new:
            with suppress(OSError):  # unless it holds results
                folder.rmdir()


@contextmanager
def publishing(
    folder: Path, names: Sequence[str], *, overwrite: bool, inputs: Iterable[object] = ()
) -> Iterator[Path]:
    """Yield a stand-in for an output folder. Others' files among `names` are refused at once.

    The files replace the last group that had the same first name.
    """
    protect_inputs(folder, names, inputs)
    with output_folder(folder):
        receipt = Receipt.of(folder, names[0])
        if not overwrite:
            receipt.refuse_foreign(names)
        with receipt.renewed({}, overwrite=overwrite) as draft:
            yield draft


def protect_inputs(folder: Path, names: Iterable[str], inputs: Iterable[object]) -> None:
    """Refuse to write any of `names` over an input, under whatever spelling or link."""
    taken = {_identity(source) for source in inputs if isinstance(source, Path)} - {None}
    for name in names:
        if _identity(folder / name) in taken:
            raise InputError(
                f"{folder / name}: it is an input, and a result would replace it. "
                "Name another folder with -o."
            )


@dataclass(frozen=True)
class Receipt:
    """What was last written under one key. Names are relative to the output folder."""

    folder: Path
    key: str
    files: Mapping[str, str]
    replaced: Mapping[str, str]
    facts: Mapping[str, Any]

    @classmethod
    def of(cls, folder: Path, key: str) -> Receipt:
        try:
            stored = json.loads(_path(folder, key).read_text(encoding="utf-8"))
            parts = dict(stored["files"]), dict(stored["replaced"]), dict(stored["facts"])
        except UNREADABLE:
            return cls(folder, key, {}, {}, {})
        return cls(folder, key, *parts)

    def intact(self) -> list[str]:
        """The files that are there as they were written."""
        return [name for name, own in self.files.items() if file_hash(self.folder / name) == own]

    def is_foreign(self, name: str) -> bool:
        """Whether there is a file of this name that somebody else wrote or changed."""
        found = file_hash(self.folder / name)
        return found not in (None, self.files.get(name), self.replaced.get(name))

    def refuse_foreign(self, names: Collection[str]) -> None:
        for name in filter(self.is_foreign, names):
            cause = "was changed after atlasweave wrote it"
            if name not in self.files:
                cause = "exists, and was not written by atlasweave for this purpose"
            raise InputError(
                f"{self.folder / name}: it {cause}, so it was left alone. "
                "Move it, choose another folder, or pass --overwrite."
            )

    @contextmanager
    def renewed(
        self, facts: Mapping[str, Any], *, overwrite: bool, keep: Collection[str] = ()
    ) -> Iterator[Path]:
        """Yield a stand-in for the output folder. What is written there replaces the group.

        Of the group's other files, only those in `keep` and those that were changed remain.
        """
        with staging(self.folder) as draft:
            yield draft
            files = {
                path.relative_to(draft).as_posix(): file_hash(path) for path in files_under(draft)
            }
            if not overwrite:
                self.refuse_foreign(files)
            flush(draft)
            kept = {name: self.files[name] for name in keep if name not in files}
            others = {*self.files, *self.replaced} - {*files, *kept}
            stale = [name for name in others if _is_inside(name) and not self.is_foreign(name)]
            # A correction that is overwritten must still count as one if it is restored.
            ours = [name for name in files if not self.is_foreign(name)]
            found = {name: file_hash(self.folder / name) for name in (*ours, *stale)}
            stored = {
                "files": kept | files,
                "replaced": {name: own for name, own in found.items() if own},
                "facts": facts,
            }
            with published(_path(self.folder, self.key)) as path:
                path.write_text(json.dumps(stored, indent=1), encoding="utf-8")
            for name in stale:
                (self.folder / name).unlink(missing_ok=True)
            # Deepest first: a label map at the top appears only when all else is there.
            for name in sorted(files, key=lambda name: -name.count("/")):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(self.folder / name)


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _path(folder: Path, key: str) -> Path:
    return folder / RECEIPTS / f"{hashlib.sha256(key.encode()).hexdigest()[:20]}.json"


def _is_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts
