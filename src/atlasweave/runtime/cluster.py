"""Tasks on a Dask cluster, whose workers may come and go."""

import pickle
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

lazy import cloudpickle
lazy from distributed import Client, as_completed

from atlasweave import __version__
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.progress import report
from atlasweave.runtime.threads import use_threads

_CONNECT_TIMEOUT_S = 10
_WAITING = "Waiting for Dask workers"

_functions: WeakKeyDictionary[BytesIO, Callable[[Any], Any]] = WeakKeyDictionary()
"""On a worker: each run's function, unpacked once and kept for as long as Dask keeps its bytes."""


def connect(address: str) -> Any:
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except ImportError:
        raise InputError("A scheduler needs Dask: install atlasweave's `dask` extra.") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address}. Give the address that `dask scheduler` "
            "prints, or leave --scheduler out to run on this machine."
        ) from error


@dataclass(frozen=True, eq=False)
class Cluster:
    """A `distributed.Client`, and the folders that each of its workers must see."""

    client: Any
    shared_folders: set[Path] = field(default_factory=set)

    def thread_count(self) -> int:
        return sum(self.client.nthreads().values())

    def require_shared(self, folder: Path) -> None:
        """Check the workers that are there now. Those that join are checked by each task."""
        self.shared_folders.add(folder.absolute())
        check = _worker_check([folder.absolute()])
        for problem in self.client.run(check, on_error="ignore").values():
            if problem:
                raise InputError(problem)

    def map[Item, Result](
        self,
        title: str,
        function: Callable[[Item], Result],
        items: Sequence[Item],
        recover: Callable[[Item, Exception], Result] | None,
    ) -> list[Result]:
        """Run one task for each item. An unfit worker ends the run, whatever `recover` does."""
        client = self.client
        task = _checked_task(_worker_check(filter(Path.is_dir, [*self.shared_folders])))
        # As a task's result, the function and all that it holds travel once to each worker.
        # Unlike scattered data, that can be made again when a worker dies.
        shared = client.submit(BytesIO, cloudpickle.dumps(function), pure=False)
        indices = {
            client.submit(partial(task, cloudpickle.dumps(item)), shared, pure=False): index
            for index, item in enumerate(items)
        }
        results: dict[int, Result] = {}
        try:
            # The tasks are submitted first, as an adaptive cluster starts workers only for tasks.
            if is_waiting := bool(items) and not self.thread_count():
                report(_WAITING, 0, 1)
            report(title, 0, len(items))
            for future in as_completed(indices, loop=client.loop):
                if is_waiting and not results:
                    report(_WAITING, 1, 1)
                index = indices[future]
                try:
                    problem, results[index] = future.result()
                except Exception as error:
                    if recover is None:
                        raise
                    problem, results[index] = None, recover(items[index], error)
                if problem:
                    raise InputError(problem)
                report(title, len(results), len(items))
        finally:
            client.cancel([shared, *indices])
        return [results[index] for index in range(len(items))]


def _worker_check(folders: Iterable[Path]) -> Callable[[Any], str | None]:
    """A function that says why the worker that runs it is unfit, if it is.

    Being a closure, it travels as code, so it also runs where atlasweave is absent.
    """
    release, paths = __version__, sorted(map(str, folders))

    def check(dask_worker: Any) -> str | None:
        try:
            installed = import_module("atlasweave").__version__
        except ImportError:
            installed = "no version"
        if installed != release:
            return (
                f"The Dask worker {dask_worker.address} has {installed} of atlasweave. "
                f"Install version {release} wherever workers run."
            )
        for path in paths:
            if not Path(path).is_dir():
                return (
                    f"{path}: the Dask worker {dask_worker.address} cannot see it. "
                    "Use a file system that all workers share, under one path."
                )
        return None

    return check


def _checked_task(check: Callable[[Any], str | None]) -> Callable[..., tuple[str | None, Any]]:
    """A closure too. Its work comes as bytes, which only a fit worker unpacks."""
    module = __name__

    def task(item: bytes, function: BytesIO) -> tuple[str | None, Any]:
        if problem := check(import_module("distributed").get_worker()):
            return problem, None
        return None, import_module(module).run_on_worker(item, function)

    return task


def run_on_worker(item: bytes, function: BytesIO) -> Any:
    if function not in _functions:
        _functions.setdefault(function, pickle.loads(function.getvalue()))
    # The worker runs as many tasks at once as it has threads.
    with use_threads(1):
        return _functions[function](pickle.loads(item))
