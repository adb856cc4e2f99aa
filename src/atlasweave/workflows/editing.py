"""One result, held open while a person corrects it.

Each edit is saved to the NIfTI file at once, as any other editor would save it. `propagate` then
does what `segment` does with a correction.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from threading import RLock

import numpy as np

from atlasweave.formats.files import Refusal
from atlasweave.formats.frames import read_label_frames
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.writing import write_labels
from atlasweave.image.volumes import LabelMap
from atlasweave.results.checksums import FileGroup
from atlasweave.results.corrections import EditedLabels, edited_files, unedited_name
from atlasweave.results.origin import labels_fingerprint
from atlasweave.results.records import ScanRecord, read_record, record_name
from atlasweave.results.scan_files import NIFTI, label_files, scan_group
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.hashes import file_hash, file_stamps
from atlasweave.workflows.job import Job
from atlasweave.workflows.saving import ScanOutput
from atlasweave.workflows.segment import Request
from atlasweave.workflows.time_series import fingerprint_of, output_for, read_scan_or_series

type JobOpener = Callable[..., AbstractContextManager[Job]]
"""Opens the library as it is now, for the default method or the one that is named."""
type Voxels = tuple[np.ndarray, ...]
"""Indices, as `np.nonzero` gives them."""

_ATTEMPTS = 5


@dataclass(frozen=True, eq=False)
class _Edit:
    where: Voxels
    before: np.ndarray
    after: np.ndarray


class OpenResult:
    """Other programs may write its files meanwhile. Its methods may be called from any thread."""

    record: ScanRecord
    labels: np.ndarray
    """Label values on the scan's own grid. A time series has a fourth axis."""

    def __init__(self, folder: Path, request: Request, open_job: JobOpener) -> None:
        self.folder, self.name = folder, request.name
        self.lock = RLock()
        self.revision = ""
        """The hash of the file that holds `labels`."""
        self.is_propagated = True
        self.undone: list[_Edit] = []
        self.done: list[_Edit] = []
        self._open_job, self._file = open_job, label_files(self.name)[NIFTI]
        self._stamps: object = None
        self._unedited: tuple[FileGroup, dict[str, bytes]] | None = None
        with open_job() as job:
            self.frames = read_scan_or_series(job, request)
        self.inputs, self.is_series = self.frames[0], len(self.frames) > 1
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._follow_labels)  # if that fails, `refresh` finds out why
            self.scan_fingerprint = fingerprint_of(self.frames)
        self.refresh()

    def refresh(self) -> bool:
        """Follow the files, and return whether any has changed. Others' edits cannot be undone."""
        with self.lock:
            if (stamps := self._current_stamps()) == self._stamps:
                return False
            group, self.record = self._checked()
            if edited := unrecorded_edits(group):
                self.is_propagated = False
                if edited != [self._file]:  # only then does the NIfTI show them
                    self.propagate()
                    stamps, (_, self.record) = self._current_stamps(), self._checked()
            self._follow_labels()
            self._stamps = stamps
            return True

    def labels_of(self, frame: int) -> np.ndarray:
        return self.labels[..., frame] if self.is_series else self.labels

    def paint(self, frame: int, where: Voxels, changes: dict[int, int]) -> None:
        """Among some voxels of a frame, turn each of the values in `changes` into another."""
        if self.is_series:
            where = *where, np.full_like(where[0], frame)
        with self._saving():
            before = self.labels[where]
            after = np.array([changes.get(value, value) for value in before.tolist()], np.uint64)
            if (changed := after != before).any():
                where = tuple(indices[changed] for indices in where)
                self._save(where, after[changed])
                self.done.append(_Edit(where, before[changed], after[changed]))
                self.undone.clear()

    def undo(self) -> None:
        with self._saving():
            if self.done:
                self._save(self.done[-1].where, self.done[-1].before)
                self.undone.append(self.done.pop())

    def redo(self) -> None:
        with self._saving():
            if self.undone:
                self._save(self.undone[-1].where, self.undone[-1].after)
                self.done.append(self.undone.pop())

    @contextmanager
    def as_one_edit(self) -> Iterator[None]:
        """Let what the enclosed work does to the files be undone. Strokes wait until it is over."""
        with self.lock:
            self.refresh()
            before, revision, done = self.labels, self.revision, self.done
            yield
            self.refresh()
            if self.revision != revision:
                where = np.nonzero(before != self.labels)
                self.done = [*done, _Edit(where, before[where], self.labels[where])]

    def propagate(self) -> None:
        """Bring the scan's other formats, its record and its picture up to date."""
        with self.lock, self._open_job(self.record.method) as job:
            for attempts_left in reversed(range(_ATTEMPTS)):
                stamps = self._current_stamps()
                try:
                    self._propagate(job)
                    break
                except InputError:  # perhaps only because another run wrote the files meanwhile
                    if not attempts_left or self._current_stamps() == stamps:
                        raise
            self.is_propagated = True

    def fingerprint(self) -> str:
        return labels_fingerprint(self.labels)

    def _follow_labels(self) -> None:
        if (revision := file_hash(self.folder / self._file) or "") != self.revision:
            self.labels = np.require(self._read().voxels, requirements=["F", "W"])
            self.revision, self.done, self.undone, self._unedited = revision, [], [], None

    def _propagate(self, job: Job) -> None:
        if self._restore_unedited():
            return
        output = output_for(job, self.folder, self.frames)
        correction = output.correction() or self._reverted(output)
        if correction and (error := output.keep(correction).error):
            raise InputError(error)

    def _reverted(self, output: ScanOutput) -> EditedLabels | None:
        """The labels, if they were painted back into the very file that `segment` last wrote."""
        if not (group := output.group).origin.correction:
            return None
        # That file may have been made from a correction. Only the model's own counts as unedited.
        models = {self._file: group.files.get(unedited_name(self.name), "")}
        output.group = replace(group, files=group.files | models, replaced={})
        return EditedLabels.of(self.folder, self._file, self._read)

    def _read(self) -> LabelMap:
        path, scan = self.folder / self._file, self.inputs.loaded
        if self.is_series:
            return read_label_frames(path, scan.scan.grid, len(self.frames))
        return read_labels(path, on=scan).labels

    @contextmanager
    def _saving(self) -> Iterator[None]:
        """Hold the files, with `labels` as they are on the disk."""
        with self.lock:
            while True:
                self.refresh()
                with scan_group(self.folder, self.name).locked():
                    if self._current_stamps() == self._stamps:
                        yield
                        return

    def _save(self, where: Voxels, values: np.ndarray) -> None:
        self._remember_unedited()
        kind = np.promote_types(self.labels.dtype, np.min_scalar_type(int(values.max(initial=0))))
        self.labels = self.labels.astype(kind, copy=False)
        before, scan, path = self.labels[where], self.inputs.loaded, self.folder / self._file
        self.labels[where] = values
        try:
            write_labels(path, LabelMap(self.labels, scan.scan.grid), scan)
        except BaseException:
            self.labels[where] = before
            raise
        self.revision, self.is_propagated = file_hash(path) or "", False

    def _remember_unedited(self) -> None:
        """A correction's record has no doubts or confidences. Undoing it must bring them back."""
        if self._unedited is None and not (self.done or self.record.corrected):
            group = scan_group(self.folder, self.name)
            small = [file for file in group.files if not file.startswith("probabilities/")]
            with suppress(FileNotFoundError):
                if not any(map(group.is_foreign, small)):
                    files = {file: (self.folder / file).read_bytes() for file in small}
                    self._unedited = group, files

    def _restore_unedited(self) -> bool:
        if self._unedited is None:
            return False
        earlier, files = self._unedited
        if file_hash(self.folder / self._file) != earlier.files[self._file]:
            return False
        group = scan_group(self.folder, self.name)

        def read_back(path: Path) -> str | None:
            return earlier.contents.get(path.relative_to(draft).as_posix())

        keep = earlier.files.keys() & group.files.keys()
        with group.replacing(
            earlier.origin, overwrite=False, keep=keep, read_back=read_back
        ) as draft:
            for file, content in files.items():
                (draft / file).parent.mkdir(parents=True, exist_ok=True)
                (draft / file).write_bytes(content)
        return True

    def _current_stamps(self) -> object:
        return file_stamps(self.folder, (*label_files(self.name).values(), record_name(self.name)))

    def _checked(self) -> tuple[FileGroup, ScanRecord]:
        group, record = scan_group(self.folder, self.name), read_record(self.folder, self.name)
        if record is None or not (self.folder / record.labels_file).is_file():
            raise Refusal(self.folder / self._file, "there is no such result", "Run `segment`")
        # Release 0.2.0, which names no library, read some scans otherwise.
        if group.origin.library and group.origin.scan != self.scan_fingerprint:
            problem = "was made from another scan, or the scan has changed since"
            fix = "Give the scans, --channel and --series that `segment` had, or run it again"
            raise Refusal(self.folder / self._file, problem, fix)
        return group, record


def unrecorded_edits(group: FileGroup) -> list[str]:
    """The edited label maps, unless the record already describes the only one."""
    hashes = {file: file_hash(group.folder / file) for file in edited_files(group)}
    return [file for file, checksum in hashes.items() if checksum != group.origin.correction]
