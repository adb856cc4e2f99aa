"""Progress for people: bars on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

lazy from rich import progress
lazy from rich.console import Console

from atlasweave.runtime.progress import UPDATING_LIBRARY, Listener

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress_display() -> Iterator[Listener]:
    """A listener that shows progress on standard error."""
    if not sys.stderr.isatty():
        yield _line_writer()
        return

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
    )
    tasks: dict[str, progress.TaskID] = {}

    def show(title: str, done: int, total: int) -> None:
        if title not in tasks:
            tasks[title] = bars.add_task(title)
        elif done == 0:
            bars.reset(tasks[title])
        bars.update(tasks[title], completed=done, total=total)

    with bars:
        yield show


def _line_writer() -> Listener:
    last = time.monotonic()

    def show(title: str, done: int, total: int) -> None:
        nonlocal last
        if title == UPDATING_LIBRARY or time.monotonic() - last >= _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{title}: {done}/{total}", file=sys.stderr, flush=True)

    return show
