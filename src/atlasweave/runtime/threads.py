"""Threads over serial kernels. How work is cut up never depends on the thread count."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from threading import Lock
from typing import Any

lazy from threadpoolctl import OpenBLASController, get_cached_controller

from atlasweave.runtime.errors import InputError

_threads: ContextVar[int | None] = ContextVar("threads", default=None)


class _SerialBlas:
    """Keeps BLAS to one thread: more would compete with ours, and change the order of sums.

    The limit is the whole process's, so it is lifted only when its last user leaves.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._users = 0
        self._originals: dict[str, tuple[Any, int]] = {}

    def __enter__(self) -> None:
        with self._lock:
            for library in get_cached_controller().lib_controllers:
                if (count := library.num_threads) not in (None, 1):
                    self._originals.setdefault(library.filepath, (library, count))
                    self._set(library, 1)
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._originals and not self._users:
                self._set(*self._originals.popitem()[1])

    @staticmethod
    def _set(library: Any, count: int) -> None:
        library.set_num_threads(count)
        # threadpoolctl would ignore all other threads from now on, and the last user may be one.
        OpenBLASController.clear_controlling_thread()


_serial_blas = _SerialBlas()


def thread_count() -> int:
    """The count in force: by default, the cores that this process may use."""
    return _threads.get() or os.process_cpu_count() or 1


@contextmanager
def use_threads(count: int | None) -> Iterator[None]:
    """Limit the enclosed work to `count` threads; None keeps the count in force."""
    if count is not None and count < 1:
        raise InputError(f"The thread count must be at least 1, not {count}.")
    token = _threads.set(count or thread_count())
    try:
        with _serial_blas:
            yield
    finally:
        _threads.reset(token)


def thread_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> list[Result]:
    """Apply `function` to each item, in order. Nested calls share the threads that are left."""
    work = list(items)
    workers = min(thread_count(), len(work))
    if workers <= 1:
        return [function(item) for item in work]
    share = thread_count() // workers

    def run(item: Item) -> Result:
        _threads.set(share)
        return function(item)

    pool = ThreadPoolExecutor(workers)
    try:
        futures = [pool.submit(copy_context().run, run, item) for item in work]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(count: int, size: int) -> list[slice]:
    """Cut `range(count)` into runs of `size`."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
