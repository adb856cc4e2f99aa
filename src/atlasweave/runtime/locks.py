"""Sharing a folder between processes.

These are the operating system's locks. They end with their process, so a kill leaves none behind.
"""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from atlasweave.runtime.progress import report

LOCK_FILE = ".lock"
_LEASE = ".in-use-"


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Wait until no other writer holds the folder, and hold it."""
    lock = FileLock(folder / LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        report("Waiting for another writer", 0, 1)
        lock.acquire()
        report("Waiting for another writer", 1, 1)
    try:
        yield
    finally:
        lock.release()


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Keep `discard` from deleting anything in the folder meanwhile. Any number may use it."""
    lease = folder / f"{_LEASE}{uuid.uuid4().hex[:12]}"
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # read-only, or a file system without locks
            stack.callback(_drop, lease)
            stack.enter_context(FileLock(lease, timeout=5))
        yield


def discard(folder: Path, garbage: Iterable[Path]) -> bool:
    """Delete some folders, unless `folder` is in use. Return whether it was free."""
    # Listed first: whoever starts using the folder after the test below needs none of them.
    doomed = list(garbage)
    for lease in folder.glob(f"{_LEASE}*"):
        try:
            with FileLock(lease, blocking=False):
                pass
        except OSError, NotImplementedError:
            return False
        _drop(lease)
    for path in doomed:
        shutil.rmtree(path, ignore_errors=True)
    return True


def _drop(lease: Path) -> None:
    with suppress(OSError):
        lease.unlink()
