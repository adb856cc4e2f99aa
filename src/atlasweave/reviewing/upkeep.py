"""What follows from edits and verdicts, in the background: other formats, tables and report."""

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from threading import Event, Thread

from atlasweave.results.folder import output_folder
from atlasweave.results.records import record_name
from atlasweave.results.scan_files import LABELS_ENDING, scan_group
from atlasweave.reviewing.cohort import Cohort
from atlasweave.reviewing.tasks import in_words
from atlasweave.reviewing.view import View
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import file_stamps
from atlasweave.workflows.editing import JobOpener, unrecorded_edits
from atlasweave.workflows.overview import write_overview

_PAUSE_S = 1.5
"""Without a stroke for this long, a scan's other formats are written."""
_TICK_S = 0.25
_IDLE_FACTOR = 10
"""Work on the whole folder rests this many times as long as it took, to leave the page quick."""
_WHOLE_FOLDER = ""


class Upkeep:
    def __init__(self, cohort: Cohort, open_job: JobOpener, view: Callable[[str], View]) -> None:
        self.problems: dict[str, str] = {}
        """What could not be written, by scan name or under `_WHOLE_FOLDER`."""
        self.stale_overview = Event()
        self._cohort, self._open_job, self._view = cohort, open_job, view
        self._edited: dict[str, tuple[View, float]] = {}
        self._closing, self._held = Event(), ExitStack()
        self._thread = Thread(target=self._run, daemon=True)
        self._refresh_rows()

    def start(self) -> None:
        # Otherwise another run would clear our unfinished files away, as those of a killed one.
        self._held.enter_context(output_folder(self._cohort.folder))
        self._thread.start()

    def close(self) -> None:
        """Finish all that is left to write."""
        self._closing.set()
        self._thread.join()
        if _WHOLE_FOLDER in self.problems:  # a spreadsheet may have let go of a table by now
            self.stale_overview.set()
        with self._held:
            self.propagate()
            self._write_overview()

    def note_edit(self, view: View, *, postpones: bool = True) -> None:
        """Have a scan's other formats written after a pause. A stroke starts that pause anew."""
        if postpones or view.result.name not in self._edited:
            self._edited[view.result.name] = view, time.monotonic()

    def propagate(self, pause_s: float = 0) -> None:
        """Write the other formats of each scan that has had no stroke for a while."""
        for name, (view, edited) in list(self._edited.items()):
            is_due = time.monotonic() - edited >= pause_s
            if is_due and view.result.lock.acquire(blocking=not pause_s):
                try:
                    self._edited.pop(name, None)
                    self._attempt(name, view.result.propagate)
                    self.stale_overview.set()
                finally:
                    view.result.lock.release()

    def _run(self) -> None:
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
        folder = self._cohort.folder
        for name in list(self._cohort.records):
            if self._closing.is_set():
                return
            labels, record = name + LABELS_ENDING, record_name(name)
            stamps = file_stamps(folder, (labels, record))
            is_newer = len(stamps) == 2 and stamps[labels] > stamps[record]
            with suppress(InputError, OSError):  # reported when the scan is opened
                if is_newer and unrecorded_edits(scan_group(folder, name)):
                    self._edited.setdefault(name, (self._view(name), 0))
                    self.propagate(_PAUSE_S)

    def _refresh_rows(self) -> None:
        with suppress(OSError):
            if self._cohort.refresh_all():
                self.stale_overview.set()

    def _write_overview(self) -> None:
        def write() -> None:
            with self._open_job() as job:
                if notes := write_overview(job, self._cohort.folder):
                    raise InputError(" ".join(notes))

        if self.stale_overview.is_set():
            self.stale_overview.clear()
            self._attempt(_WHOLE_FOLDER, write)

    def _attempt(self, subject: str, work: Callable[[], None]) -> None:
        try:
            work()
            self.problems.pop(subject, None)
        except Exception as error:
            self.problems[subject] = in_words(error)
