"""Where work runs: on this machine's threads, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from atlasweave.runtime.errors import InputError
from atlasweave.runtime.progress import listening, report, tracked_map
from atlasweave.runtime.threads import Item, Result, use_threads

Scheduler = Any
"""The address of a Dask scheduler, or a `distributed.Client`."""

_CONNECT_TIMEOUT_S = 10

_client: ContextVar[Any] = ContextVar("client", default=None)


@contextmanager
def running(*, threads: int | None = None, scheduler: Scheduler = None) -> Iterator[None]:
    """Give the enclosed work its threads and, if there is one, its cluster."""
    with use_threads(threads), ExitStack() as stack:
        if isinstance(scheduler, str):
            scheduler = stack.enter_context(_connect(scheduler))
        if scheduler is not None:
            stack.callback(_client.reset, _client.set(scheduler))
        yield


def cluster_threads() -> int:
    """How many tasks the cluster in force runs at once; 0 without one."""
    client = _client.get()
    return 0 if client is None else sum(client.nthreads().values())


def spread(title: str, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply a picklable function to each item, on the cluster in force or else on threads.

    Results are in the items' order. Work that is spread again inside an item stays where the
    item runs, and reports no progress of its own.
    """
    work = list(items)
    client = _client.get()
    if client is None:
        return tracked_map(title, partial(_quietly, function), work)

    from distributed import as_completed

    # As a task's result, the function and all that it holds travel once to each worker. Unlike
    # scattered data, that can be made again when a worker dies.
    shared = client.submit(partial(_same, function), pure=False)
    futures = [client.submit(partial(_on_worker, item), shared, pure=False) for item in work]
    try:
        report(title, 0, len(work))
        for done, future in enumerate(as_completed(futures, loop=client.loop), 1):
            if future.status != "finished":
                future.result()
            report(title, done, len(work))
        return client.gather(futures)
    finally:
        client.cancel([shared, *futures])


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask: pip install 'atlasweave[dask]'.") from None
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Give the address that `dask scheduler` "
            "prints, or leave --scheduler out to run on this machine."
        ) from error


def _quietly(function: Callable[[Item], Result], item: Item) -> Result:
    with listening(None):
        return function(item)


def _same(value: Result) -> Result:
    return value


def _on_worker(item: Item, function: Callable[[Item], Result]) -> Result:
    def run() -> Result:
        _client.set(None)
        # The worker runs as many tasks at once as it has threads.
        with use_threads(1):
            return _quietly(function, item)

    return copy_context().run(run)
