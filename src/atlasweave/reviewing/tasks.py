"""Long work in the background, one piece at a time, with progress for the page."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from threading import Lock, Thread

from atlasweave.runtime.errors import InputError
from atlasweave.runtime.progress import Listener


@dataclass(frozen=True)
class Task:
    number: int
    title: str
    reorders: bool
    """The list is to be sorted anew afterwards."""
    done: int = 0
    total: int = 0
    is_running: bool = True
    has_failed: bool = False
    message: str = ""


class _Stopped(BaseException):
    """Not an `Exception`, which would count as one scan's failure."""


class Tasks:
    def __init__(self) -> None:
        self.latest: Task | None = None
        self._lock = Lock()
        self._thread: Thread | None = None
        self._is_stopping = False

    def start(self, title: str, work: Callable[[Listener], str], *, reorders: bool = False) -> Task:
        """`work` returns what to tell the user."""
        with self._lock:
            if self.latest and self.latest.is_running:
                raise InputError(f"Wait until this is done: {self.latest.title}.")
            self.latest = task = Task(self.latest.number + 1 if self.latest else 1, title, reorders)
            self._thread = Thread(target=self._run, args=(task, work), daemon=True)
            self._thread.start()
        return task

    def stop(self) -> None:
        """End the task at its next step. Like any interrupted command, it can be run again."""
        self._is_stopping = True
        if self._thread:
            self._thread.join()

    def _run(self, task: Task, work: Callable[[Listener], str]) -> None:
        def listen(title: str, done: int, total: int) -> None:
            if self._is_stopping:
                raise _Stopped
            self.latest = replace(task, title=title, done=done, total=total)

        try:
            self.latest = replace(task, is_running=False, message=work(listen))
        except (Exception, _Stopped) as error:
            self.latest = replace(task, is_running=False, has_failed=True, message=in_words(error))


def in_words(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}: {error.filename}." if error.filename else f"{error.strerror}."
    return f"{type(error).__name__}: {error}"
