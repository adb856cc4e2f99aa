"""Progress of long work. It is silent until a caller listens."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count

from atlasweave.runtime.threads import thread_map

Listener = Callable[[str, int, int], None]
"""Receives a task's title, the steps done, and the steps in all."""

UPDATING_LIBRARY = "Updating the library to this release"
"""The title of a task that nobody asked for, and that every display therefore shows."""

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(title: str, done: int, total: int) -> None:
    if listener := _listener.get():
        listener(title, done, total)


def tracked_map[Item, Result](
    title: str, function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """`thread_map` that reports each finished item."""
    work = list(items)
    done = count(1)
    report(title, 0, len(work))

    def run(item: Item) -> Result:
        result = function(item)
        report(title, next(done), len(work))
        return result

    return thread_map(run, work)
