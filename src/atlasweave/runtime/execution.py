"""Where work runs: on this machine's threads, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from atlasweave.runtime.cluster import Cluster, connect
from atlasweave.runtime.progress import listening, tracked_map
from atlasweave.runtime.threads import thread_count, use_threads

Scheduler = Any
"""The address of a Dask scheduler, or a `distributed.Client`."""

_cluster: ContextVar[Cluster | None] = ContextVar("cluster", default=None)


@contextmanager
def running(*, threads: int | None = None, scheduler: Scheduler = None) -> Iterator[None]:
    """Give the enclosed work its threads and, if there is one, its cluster."""
    with use_threads(threads), ExitStack() as stack:
        if isinstance(scheduler, str):
            scheduler = stack.enter_context(connect(scheduler))
        if scheduler is not None:
            stack.callback(_cluster.reset, _cluster.set(Cluster(scheduler)))
        yield


def on_cluster() -> bool:
    """Whether a cluster is in force, with workers or still without."""
    return _cluster.get() is not None


def cluster_threads() -> int:
    """How many tasks the cluster in force runs at once just now; 0 without one."""
    return cluster.thread_count() if (cluster := _cluster.get()) else 0


def require_shared(folder: Path) -> None:
    """Refuse any worker, present or to come, that cannot see a folder or runs another release."""
    if cluster := _cluster.get():
        cluster.require_shared(folder)


def spread[Item, Result](
    title: str,
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    at_once: int | None = None,
    recover: Callable[[Item, Exception], Result] | None = None,
) -> list[Result]:
    """Apply a picklable function to each item, on the cluster in force or else on threads.

    Results are in the items' order. Work that is spread again inside an item stays where the
    item runs, and only a lone item reports progress of its own. `at_once` bounds this machine's
    memory: with more threads than that, each item gets several. `recover` turns an item's error
    into a result.
    """
    if cluster := _cluster.get():
        return cluster.map(title, partial(_on_worker, function), list(items), recover)
    return spread_here(title, function, items, at_once=at_once, recover=recover)


def spread_here[Item, Result](
    title: str,
    function: Callable[[Item], Result],
    items: Iterable[Item],
    *,
    at_once: int | None = None,
    recover: Callable[[Item, Exception], Result] | None = None,
) -> list[Result]:
    """`spread` on this machine's threads. Work spread inside an item may go to the cluster."""
    work, threads = list(items), thread_count()

    def run(item: Item) -> Result:
        try:
            return function(item) if len(work) == 1 else _quietly(function, item)
        except Exception as error:
            if recover is None:
                raise
            return recover(item, error)

    if at_once is None or min(threads, len(work)) <= at_once:
        return tracked_map(title, run, work)

    def run_on_share(item: Item) -> Result:
        with use_threads(-(-threads // at_once)):
            return run(item)

    with use_threads(at_once):
        return tracked_map(title, run_on_share, work)


def _quietly[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    with listening(None):
        return function(item)


def _on_worker[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    """A worker in the caller's process would otherwise inherit its cluster and its listener."""
    with _cluster.set(None):
        return _quietly(function, item)
