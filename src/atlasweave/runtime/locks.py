"""Sharing a folder between processes.

A lock has two parts. The operating system's lock ends with its process, and lasts while that is
suspended, but some network file systems lack it, at times on only some machines. A lease works
everywhere: it is a file that its holder keeps touching, and that lapses when the holder dies.
"""

import errno
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from atlasweave.runtime.progress import report

LOCK_FILE = ".lock"
_USER_PREFIX = ".in-use-"
_LEASE_SUFFIX = ".lease"

_NO_FLOCK = errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP
_LEASE_S = 30
"""How long a waiter watches a lease of another machine go untouched before it takes over."""
_ABANDONED_S = 3600
"""The same for those who do not wait. They go by the clock, on which machines may differ."""
_ATTEMPT_S = 0.1


@contextmanager
def exclusive(folder: Path, part: str = "") -> Iterator[None]:
    """Wait until no other writer holds the folder, or a named part of it, and hold that."""
    with _locked(folder / f"{part}{LOCK_FILE}", _wait_for):
        yield


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Keep `discard` from deleting anything in the folder meanwhile. Any number may use it."""
    path = folder / f"{_USER_PREFIX}{uuid.uuid4().hex[:12]}"
    with ExitStack() as stack:
        stack.callback(_remove, path)
        with suppress(OSError):  # read-only
            stack.enter_context(_locked(path, lambda lock: lock.acquire(timeout=5)))
        yield


def discard(folder: Path, garbage: Iterable[Path]) -> bool:
    """Delete some folders, unless `folder` is in use. Return whether it was free."""
    # Listed first: whoever starts using the folder after the test below needs none of them.
    doomed = list(garbage)
    for path in {file.with_suffix("") for file in folder.glob(f"{_USER_PREFIX}*")}:
        try:
            with _locked(path, _try_once):
                pass
        except OSError:
            return False
        _remove(path)
    for path in doomed:
        shutil.rmtree(path, ignore_errors=True)
    return True


@contextmanager
def _locked(path: Path, acquire: Callable[[BaseFileLock], object]) -> Iterator[None]:
    system_lock = FileLock(path, fallback_to_soft=False)
    lease = SoftFileLease(f"{path}{_LEASE_SUFFIX}", lease_duration=_LEASE_S)
    with ExitStack() as stack:
        for lock in system_lock, lease:
            stack.callback(lock.release)
            try:
                acquire(lock)
            except OSError as error:
                if lock is lease or error.errno not in _NO_FLOCK:
                    raise
        yield


def _wait_for(lock: BaseFileLock) -> None:
    has_waited = False
    while not lock.is_locked:
        # filelock never takes over an empty lease, which a kill or a power cut can leave.
        _remove_lease(lock, older_than_s=_LEASE_S, only_empty=True)
        try:
            lock.acquire(timeout=_ATTEMPT_S)
        except Timeout:
            if not has_waited:
                report("Waiting for another writer", 0, 1)
            has_waited = True
    if has_waited:
        report("Waiting for another writer", 1, 1)


def _try_once(lock: BaseFileLock) -> None:
    _remove_lease(lock, older_than_s=_ABANDONED_S, only_empty=False)
    lock.acquire(timeout=_ATTEMPT_S)


def _remove_lease(lock: BaseFileLock, *, older_than_s: float, only_empty: bool) -> None:
    if isinstance(lock, SoftFileLease):
        with suppress(OSError):
            status = Path(lock.lock_file).stat()
            if time.time() - status.st_mtime > older_than_s and not (only_empty and status.st_size):
                Path(lock.lock_file).unlink()


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
