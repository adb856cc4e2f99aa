"""Knowing which files in an output folder are ours, and what they were made from.

Each group of files has a list of their hashes. It is written before the files move into place,
and it remembers the hashes that they replace, so every file stays accounted for wherever a run
is killed.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from atlasweave.results.origin import Origin
from atlasweave.runtime.atomic import files_under, flush, published, staging, sync_folder
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import file_hash
from atlasweave.runtime.json_files import read_typed, write_typed
from atlasweave.runtime.locks import exclusive

CHECKSUMS = ".receipts"

_UNKNOWN = Origin()


@dataclass(frozen=True)
class _Checksums:
    files: dict[str, str] = field(default_factory=dict)
    replaced: dict[str, str] = field(default_factory=dict)
    facts: Origin = _UNKNOWN
    contents: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class FileGroup:
    """The files that were last written under one key. Names are relative to the output folder."""

    folder: Path
    key: str
    files: dict[str, str]
    """Each file's hash, as it was written."""
    replaced: dict[str, str]
    """The hashes of our earlier versions, which a killed run may have left in place."""
    origin: Origin
    contents: dict[str, str]
    """A hash of what a file read back as, where its format cannot hold the labels exactly."""

    @classmethod
    def of(cls, folder: Path, key: str) -> FileGroup:
        stored = read_typed(_path(folder, key), _Checksums) or _Checksums()
        return cls(folder, key, stored.files, stored.replaced, stored.facts, stored.contents)

    def intact(self) -> list[str]:
        """The files that are there as they were written."""
        return [name for name in self.files if file_hash(self.folder / name) == self.files[name]]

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

    def locked(self) -> AbstractContextManager[None]:
        """Keep `replacing` from moving files in, so that an edit can be saved. Not re-entrant."""
        return exclusive(self.folder / CHECKSUMS, _path(self.folder, self.key).stem)

    @contextmanager
    def replacing(
        self,
        origin: Origin = _UNKNOWN,
        *,
        overwrite: bool,
        keep: Collection[str] = (),
        read_back: Callable[[Path], str | None] = lambda path: None,
    ) -> Iterator[Path]:
        """Yield a stand-in for the output folder. What is written there replaces the group.

        Of the group's other files, only those in `keep` and those that were changed remain.
        `read_back` gives a new file's entry in `contents`, if it needs one.
        """
        with staging(self.folder) as draft, ExitStack() as stack:
            yield draft
            files = {
                path.relative_to(draft).as_posix(): file_hash(path) or ""
                for path in files_under(draft)
            }
            flush(draft)
            kept = {name: self.files[name] for name in keep if name not in files}
            contents = {name: self.contents[name] for name in kept if name in self.contents}
            contents |= {name: content for name in files if (content := read_back(draft / name))}
            stack.enter_context(self.locked())
            if not overwrite:
                self.refuse_foreign(files)
            others = {*self.files, *self.replaced} - {*files, *kept}
            stale = [name for name in others if _is_inside(name) and not self.is_foreign(name)]
            # A correction that is overwritten must still count as one if it is restored.
            unmoved = kept.keys() & self.replaced.keys()
            ours = [name for name in (*files, *unmoved) if not self.is_foreign(name)]
            found = {name: file_hash(self.folder / name) for name in (*ours, *stale)}
            replaced = {name: checksum for name, checksum in found.items() if checksum}
            with published(_path(self.folder, self.key)) as path:
                write_typed(path, _Checksums(kept | files, replaced, origin, contents))
            for name in stale:
                (self.folder / name).unlink(missing_ok=True)
            # Deepest first: a label map at the top appears only when all else is there.
            for name in sorted(files, key=lambda name: -name.count("/")):
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).replace(self.folder / name)
            for parent in {parent for name in files for parent in Path(name).parents}:
                sync_folder(self.folder / parent)


def _path(folder: Path, key: str) -> Path:
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:20]
    return folder / CHECKSUMS / f"{name}.json"


def _is_inside(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts
