"""What all pages on one server share: the list, a few open scans, and the folder's upkeep."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event, Lock, Thread
from typing import Any
from weakref import WeakValueDictionary

from atlasweave.api.common import working
from atlasweave.api.libraries import opened_library
from atlasweave.formats.scans import ReadOptions
from atlasweave.methods.registry import DEFAULT_METHOD, choose_method
from atlasweave.results.folder import output_folder
from atlasweave.results.records import record_name
from atlasweave.results.scan_files import LABELS_ENDING, scan_group
from atlasweave.results.verdicts import (
    Decision,
    Verdict,
    label_hashes,
    read_verdict,
    write_verdict,
)
from atlasweave.reviewing.cohort import Cohort, Row
from atlasweave.reviewing.tasks import Tasks, in_words
from atlasweave.reviewing.view import Stroke, View
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
from atlasweave.runtime.hashes import file_stamps
from atlasweave.workflows.editing import OpenResult, unrecorded_edits
from atlasweave.workflows.job import Job
from atlasweave.workflows.overview import write_overview
from atlasweave.workflows.segment import Request

_KEPT_SCANS = 3
"""The one in view, the next, and the one before."""
_PAUSE_S = 1.5
"""Without a stroke for this long, a scan's other formats are written."""
_TICK_S = 0.25
_IDLE_FACTOR = 10
"""Work on the whole folder rests this many times as long as it took, to leave the page quick."""
_NO_VERDICT = Verdict("", "", "", {})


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
        self.problems: dict[str, str] = {}
        """What the upkeep could not do, by scan name, or under "" for the whole folder."""
        self._views: WeakValueDictionary[str, View] = WeakValueDictionary()
        self._recent: deque[View] = deque(maxlen=_KEPT_SCANS)
        self._edited: dict[str, tuple[View, float]] = {}
        self._strokes: set[str] = set()
        self._opening: defaultdict[str, Lock] = defaultdict(Lock)
        self._recent_lock, self._verdict_lock = Lock(), Lock()
        self._next: str | None = None
        self._preloading = Lock()
        self._closing, self._held = Event(), ExitStack()
        self._upkeep = Thread(target=self._keep_up, daemon=True)
        self._stale_overview = Event()
        self._refresh_rows()

    def start(self) -> None:
        # Otherwise another run would clear our unfinished files away, as those of a killed one.
        self._held.enter_context(output_folder(self.folder))
        self._upkeep.start()

    def close(self) -> None:
        """Finish writing whatever follows from the edits and verdicts."""
        self._closing.set()
        self.tasks.stop()
        self._upkeep.join()
        if "" in self.problems:  # a spreadsheet may have let go of a table by now
            self._stale_overview.set()
        with self._held:
            self.propagate()
            self._write_overview()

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
        result = view.result
        if result.lock.acquire(blocking=False):
            try:
                revision, record = result.revision, result.record
                is_worth_trying = result.refresh() or name not in self.problems
                if result.is_propagated:
                    self.problems.pop(name, None)
                if result.revision != revision and not result.record.corrected:
                    view.set_uncertainty(None)
                if is_worth_trying and not result.is_propagated:
                    self._edited.setdefault(name, (view, time.monotonic()))
                if result.record != record:
                    self._stale_overview.set()
            except InputError:
                self._views.pop(name, None)  # the scan itself may have been replaced
                raise
            finally:
                result.lock.release()
        return view.describe()

    def paint(self, stroke: Stroke) -> dict[str, Any]:
        with self._editing(stroke.name) as view:
            if stroke.id not in self._strokes:
                view.paint(stroke)
                self._strokes.add(stroke.id)
        return view.describe()

    def undo(self, name: str, revision: str, *, again: bool = False) -> dict[str, Any]:
        with self._editing(name) as view:
            _require_seen(view.result, revision)
            (view.result.redo if again else view.result.undo)()
        return view.describe()

    def judge(self, name: str, revision: str, decision: Decision) -> Row:
        result = self.view(name).result
        with result.lock:
            files = label_hashes(self.folder, name)  # first: they must be of labels that were seen
            _require_seen(result, revision)
            labels = result.fingerprint()
        return self._change_verdict(name, decision=decision, labels=labels, files=files)

    def comment(self, name: str, comment: str) -> Row:
        self._request(name)
        return self._change_verdict(name, comment=comment.encode(errors="replace").decode())

    def propagate(self, pause_s: float = 0) -> None:
        """Write the other formats of each scan that has had no stroke for a while."""
        for name, (view, edited) in list(self._edited.items()):
            if time.monotonic() - edited < pause_s:
                continue
            if view.result.lock.acquire(blocking=not pause_s):
                try:
                    self._edited.pop(name, None)
                    self._attempt(name, view.result.propagate)
                    self._stale_overview.set()
                finally:
                    view.result.lock.release()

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

    @contextmanager
    def _editing(self, name: str) -> Iterator[View]:
        view = self.view(name)
        with view.result.lock:
            yield view
            if not view.result.is_propagated:
                self._edited[name] = view, time.monotonic()
        if self.cohort.refresh(name):
            self._stale_overview.set()

    def _change_verdict(self, name: str, **changes: Any) -> Row:
        with self._verdict_lock:
            verdict = replace(read_verdict(self.folder, name) or _NO_VERDICT, **changes)
            write_verdict(self.folder, name, verdict)
        self.cohort.refresh(name)
        self._stale_overview.set()
        return self.cohort.rows[name]

    def _keep_up(self) -> None:
        self._catch_up()
        due = dict.fromkeys((self._refresh_rows, self._write_overview), 0.0)
        while not self._closing.wait(_TICK_S):
            self.propagate(_PAUSE_S)
            for chore in due:
                if (started := time.monotonic()) >= due[chore]:
                    chore()
                    due[chore] = started + _IDLE_FACTOR * (time.monotonic() - started)

    def _catch_up(self) -> None:
        """A server that was killed may have saved strokes to the NIfTI file alone."""
        for name in list(self.cohort.records):
            files = name + LABELS_ENDING, record_name(name)
            stamps = file_stamps(self.folder, files)
            is_newer = len(stamps) == 2 and stamps[files[0]] > stamps[files[1]]
            if self._closing.is_set():
                return
            with suppress(InputError, OSError):  # reported when the scan is opened
                if is_newer and unrecorded_edits(scan_group(self.folder, name)):
                    self._edited.setdefault(name, (self.view(name), 0))
                    self.propagate(_PAUSE_S)

    def _refresh_rows(self) -> None:
        with suppress(OSError):
            if self.cohort.refresh_all():
                self._stale_overview.set()

    def _write_overview(self) -> None:
        def write() -> None:
            with self.job() as job:
                if notes := write_overview(job, self.folder):
                    raise InputError(" ".join(notes))

        if self._stale_overview.is_set():
            self._stale_overview.clear()
            self._attempt("", write)

    def _attempt(self, subject: str, work: Callable[[], None]) -> None:
        try:
            work()
            self.problems.pop(subject, None)
        except Exception as error:
            self.problems[subject] = in_words(error)


def _require_seen(result: OpenResult, revision: str) -> None:
    result.refresh()
    if revision != result.revision:
        raise InputError("The labels have just been changed elsewhere. Look at them again.")
