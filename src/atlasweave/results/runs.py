"""The record of each run. It may be shared with the results, so it names no folders."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec import Struct

from atlasweave.runtime.atomic import published
from atlasweave.runtime.json_files import read_typed, write_typed

RUNS = "runs"

_FOLDERS = re.compile(r"""(?<![^\s'"(])(?:[A-Za-z]:)?[\\/]+(?:[^\s\\/'"]+[\\/]+)+""")


class ScanEntry(Struct, omit_defaults=True):
    name: str
    status: str
    error: str = ""
    atlases_used: Sequence[str] | None = None
    seconds: float | None = None


class LibraryEntry(Struct):
    path: str
    """The folder's own name. Release 0.2.0 wrote its whole path."""
    fingerprint: str
    atlases: Sequence[str]
    settings: Any


class RunRecord(Struct, kw_only=True):
    version: str
    started: datetime
    seconds: float
    threads: int
    cluster_threads: int
    method: str
    options: Any
    formats: Sequence[str]
    probabilities: bool
    channel: int | None = None
    series: str | None = None
    library: LibraryEntry
    scans: Sequence[ScanEntry]


def write_run(folder: Path, run: RunRecord) -> None:
    name = f"{run.started.astimezone(UTC):%Y%m%dT%H%M%S.%f}Z-{uuid.uuid4().hex[:4]}.json"
    with published(folder / RUNS / name) as draft:
        write_typed(draft, run)


def read_runs(folder: Path) -> Iterator[RunRecord]:
    """Those that can be read, the earliest first."""
    paths = sorted((folder / RUNS).glob("*.json"))
    return filter(None, (read_typed(path, RunRecord) for path in paths))


def without_folders(message: str, sources: Iterable[object]) -> str:
    """A message with each absolute path cut down to its last part.

    Only the known `sources` can be followed through folder names that have spaces.
    """
    parents = {source.parent for source in sources if isinstance(source, Path)}
    for parent in sorted(parents, key=lambda parent: -len(parent.parts)):
        if parent.name:
            message = message.replace(f"{parent}{os.sep}", "")
    return _FOLDERS.sub("", message)
