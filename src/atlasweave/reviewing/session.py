"""What all pages on one server share: the list, a few open scans, and the changes to them."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock, Thread
from typing import Any
from weakref import WeakValueDictionary

from atlasweave.api.common import working
from atlasweave.api.libraries import opened_library
from atlasweave.formats.scans import ReadOptions
from atlasweave.methods.registry import DEFAULT_METHOD, choose_method
from atlasweave.results.verdicts import change_verdict, label_hashes
from atlasweave.reviewing.changes import Change, Comment, HistoryStep, Judgement, Stroke, Unseen
from atlasweave.reviewing.cohort import Cohort, Row
from atlasweave.reviewing.tasks import Tasks
from atlasweave.reviewing.upkeep import Upkeep
from atlasweave.reviewing.view import View
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
from atlasweave.workflows.editing import OpenResult
from atlasweave.workflows.job import Job
from atlasweave.workflows.segment import Request

_KEPT_SCANS = 3
"""The one in view, the next, and the one before."""


@dataclass(frozen=True)
class Resources:
    threads: int | None
    scheduler: Scheduler


class Session:
    def __init__(
        self,
        library: Path,
        requests: Sequence[Request],
        folder: Path,
        options: ReadOptions,
        resources: Resources,
    ) -> None:
        self.library, self.folder, self.options = library, folder, options
        self.resources = resources
        self.requests = {request.name: request for request in requests}
        self.cohort, self.tasks = Cohort(folder, self.requests), Tasks()
        self.upkeep = Upkeep(self.cohort, self.job, self.view)
        self._views: WeakValueDictionary[str, View] = WeakValueDictionary()
        self._recent: deque[View] = deque(maxlen=_KEPT_SCANS)
        self._opening: defaultdict[str, Lock] = defaultdict(Lock)
        self._recent_lock, self._preloading = Lock(), Lock()
        self._next: str | None = None
        self._revision_after: dict[str, str | None] = {}
        """By the id of each edit that was saved. None if it went on top of unseen labels."""

    def view(self, name: str) -> View:
        request = self._request(name)
        with self._opening[name]:
            if (view := self._views.get(name)) is None:
                view = self._views[name] = View(OpenResult(self.folder, request, self.job))
        with self._recent_lock:
            if view in self._recent:
                self._recent.remove(view)
            self._recent.append(view)
        return view

    def preload(self, name: str) -> None:
        """Open a scan in the background, unless another is asked for before its turn."""

        def load() -> None:
            # Any problem is reported when the scan is wanted.
            with self._preloading, suppress(InputError, OSError, MemoryError):
                if self._next == name:
                    self.view(name)

        self._next = self._request(name).name
        Thread(target=load, daemon=True).start()

    def describe(self, name: str) -> dict[str, Any]:
        """As it is on the disk or, while its files are being written, as it last was."""
        view = self.view(name)
        if view.result.lock.acquire(blocking=False):
            try:
                self._follow_files(view)
            except InputError:
                self._views.pop(name, None)  # the scan itself may have been replaced
                raise
            finally:
                view.result.lock.release()
        return view.describe()

    def edit(self, change: Stroke | HistoryStep) -> dict[str, Any]:
        """A stroke goes on top of whatever labels there are. Undo and redo need those seen."""
        view = self.view(change.name)
        result = view.result
        with result.lock:
            if change.id not in self._revision_after:
                was_seen = self._is_seen(result, change)
                if isinstance(change, Stroke):
                    view.paint(change)
                elif was_seen:
                    (result.undo if change.direction == "undo" else result.redo)()
                else:
                    raise _unseen(change, change.direction)
                self._revision_after[change.id] = result.revision if was_seen else None
            if not result.is_propagated:
                self.upkeep.note_edit(view)
        if self.cohort.refresh(change.name):
            self.upkeep.stale_overview.set()
        return view.describe()

    def judge(self, change: Judgement) -> Row:
        result = self.view(change.name).result
        with result.lock:
            files = label_hashes(self.folder, change.name)  # first: they must be of seen labels
            if not self._is_seen(result, change):
                raise _unseen(change, "verdict")
            labels = result.fingerprint()
        return self._save_verdict(change.name, decision=change.decision, labels=labels, files=files)

    def comment(self, change: Comment) -> Row:
        text = change.comment.encode(errors="replace").decode()
        return self._save_verdict(self._request(change.name).name, comment=text)

    @contextmanager
    def job(self, method: str = DEFAULT_METHOD) -> Iterator[Job]:
        """The library is opened each time, as `add` may have changed it."""
        threads = self.resources.threads
        with opened_library(self.library, threads, None, False) as library:
            job = Job(library, self.library, choose_method(method), self.folder, self.options)
            with working(threads, None, False):
                yield job

    def _request(self, name: str) -> Request:
        if name not in self.requests:
            raise InputError("This review has no scan of that name.")
        if name not in self.cohort.records:
            self.cohort.refresh(name)
        if name not in self.cohort.records:
            raise InputError(f"{name} has no result here yet. Segment it, and it will appear.")
        return self.requests[name]

    def _follow_files(self, view: View) -> None:
        result, upkeep = view.result, self.upkeep
        revision, record = result.revision, result.record
        has_changed = result.refresh()
        if result.is_propagated:
            upkeep.problems.pop(result.name, None)
        elif has_changed or result.name not in upkeep.problems:
            upkeep.note_edit(view, postpones=False)
        if result.revision != revision and not result.record.corrected:
            view.set_uncertainty(None)
        if result.record != record:
            upkeep.stale_overview.set()

    def _is_seen(self, result: OpenResult, change: Change) -> bool:
        result.refresh()
        return self._revision_after.get(change.seen, change.seen) == result.revision

    def _save_verdict(self, name: str, **fields: Any) -> Row:
        change_verdict(self.folder, name, **fields)
        self.cohort.refresh(name)
        self.upkeep.stale_overview.set()
        return self.cohort.rows[name]


def _unseen(change: Change, kind: str) -> Unseen:
    return Unseen(
        f"The labels of {change.name} have changed meanwhile, so your {kind} does not count. "
        "Look at them again."
    )
