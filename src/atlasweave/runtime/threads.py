"""Threads over serial kernels. How work is cut up never depends on the thread count."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context

lazy from threadpoolctl import threadpool_limits

from atlasweave.runtime.errors import InputError

_threads: ContextVar[int | None] = ContextVar("threads", default=None)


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
        # BLAS's own threads would compete with ours, and change the order of sums.
        with threadpool_limits(1):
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
