"""Where work runs: on this machine's threads, or on a Dask cluster."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

lazy from distributed import as_completed

from atlasweave import __version__
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.progress import listening, report, tracked_map
from atlasweave.runtime.threads import thread_count, use_threads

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


def require_shared(folder: Path) -> None:
    """Refuse a cluster whose workers cannot see a folder, or run another release."""
    if (client := _client.get()) is None:
        return

    def look(path: Path) -> tuple[str | None, bool]:  # travels as code: it needs no atlasweave
        try:
            return import_module("atlasweave").__version__, path.is_dir()
        except ImportError:
            return None, False

    for worker, (version, sees) in client.run(look, folder.absolute(), on_error="ignore").items():
        if version != __version__:
            raise InputError(
                f"The Dask worker {worker} has {version or 'no version'} of atlasweave. "
                f"Install version {__version__} wherever workers run."
            )
        if not sees:
            raise InputError(
                f"{folder.absolute()}: the Dask worker {worker} cannot see it. "
                "Use a file system that all workers share, under one path."
            )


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
    if _client.get() is None:
        return spread_here(title, function, items, at_once=at_once, recover=recover)
    return _spread_on(_client.get(), title, function, list(items), recover)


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


def _spread_on[Item, Result](
    client: Any,
    title: str,
    function: Callable[[Item], Result],
    work: list[Item],
    recover: Callable[[Item, Exception], Result] | None,
) -> list[Result]:
    # As a task's result, the function and all that it holds travel once to each worker. Unlike
    # scattered data, that can be made again when a worker dies.
    shared = client.submit(partial(_same, function), pure=False)
    places = {
        client.submit(partial(_on_worker, item), shared, pure=False): place
        for place, item in enumerate(work)
    }
    results = {}
    try:
        report(title, 0, len(work))
        for future in as_completed(places, loop=client.loop):
            try:
                results[places[future]] = future.result()
            except Exception as error:
                if recover is None:
                    raise
                results[places[future]] = recover(work[places[future]], error)
            report(title, len(results), len(work))
    finally:
        client.cancel([shared, *places])
    return [results[place] for place in range(len(work))]


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("A scheduler needs Dask: install atlasweave's `dask` extra.") from None
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Give the address that `dask scheduler` "
            "prints, or leave --scheduler out to run on this machine."
        ) from error


def _quietly[Item, Result](function: Callable[[Item], Result], item: Item) -> Result:
    with listening(None):
        return function(item)


def _same[Result](value: Result) -> Result:
    return value


def _on_worker[Item, Result](item: Item, function: Callable[[Item], Result]) -> Result:
    def run() -> Result:
        _client.set(None)
        # The worker runs as many tasks at once as it has threads.
        with use_threads(1):
            return _quietly(function, item)

    return copy_context().run(run)
