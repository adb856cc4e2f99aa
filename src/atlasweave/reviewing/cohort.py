"""The list of scans, kept in step with the output folder."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Lock

from atlasweave.report.triage import Triaged, triage
from atlasweave.results.records import ScanRecord, read_record, record_name
from atlasweave.results.scan_files import NIFTI, label_files
from atlasweave.results.verdicts import Standing, review_of, verdict_name
from atlasweave.runtime.hashes import file_stamps


@dataclass(frozen=True)
class Row:
    name: str
    rank: int
    """Its place among the scans, the most doubtful first."""
    labelled: bool = False
    corrected: bool = False
    confidence: float | None = None
    weakest: str = ""
    """The structure with the lowest expected Dice."""
    doubts: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    standing: Standing = ""
    comment: str = ""


class Cohort:
    """Each change has a number, so that a page asks only for the rows that are new to it."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder = folder
        self.rows = {name: Row(name, rank) for rank, name in enumerate(names)}
        self.records: dict[str, ScanRecord] = {}
        self._version = 0
        self._versions = dict.fromkeys(self.rows, 0)
        self._stamps: dict[str, object] = {}
        self._lock = Lock()
        self._is_ranked = False

    def since(self, version: int) -> tuple[int, list[Row]]:
        """The present version, and the rows that have changed after an earlier one."""
        with self._lock:
            names = [name for name, changed in self._versions.items() if changed > version]
            return self._version, [self.rows[name] for name in names]

    def refresh_all(self) -> bool:
        """Returns whether any verdict or comment has changed."""
        changes = [self.refresh(name) for name in self.rows]
        if not self._is_ranked:
            with self._lock:
                self._is_ranked, records = True, list(self.records.values())
            ranked = triage(records)
            with self._lock:
                for rank, scan in enumerate(ranked, -len(ranked)):
                    self._put(_with_triage(self.rows[scan.record.name], rank, scan))
        return any(changes)

    def refresh(self, name: str) -> bool:
        """The same for one scan, short of its rank."""
        with self._lock:
            row, files = self.rows[name], label_files(name)
            watched = files.values() if row.standing else [files[NIFTI]]
            stamps = file_stamps(self.folder, (record_name(name), verdict_name(name), *watched))
            if stamps == self._stamps.get(name):
                return False
            self._stamps[name] = stamps
            record = read_record(self.folder, name) if files[NIFTI] in stamps else None
            self._is_ranked &= record == self.records.get(name)
            if record is None:
                self.records.pop(name, None)
                self._put(Row(name, abs(row.rank)))
                return False
            self.records[name] = record
            review = review_of(self.folder, record)
            self._put(replace(row, labelled=True, standing=review.standing, comment=review.comment))
            return (row.standing, row.comment) != (review.standing, review.comment)

    def _put(self, row: Row) -> None:
        if row != self.rows[row.name]:
            self._version += 1
            self.rows[row.name], self._versions[row.name] = row, self._version


def _with_triage(row: Row, rank: int, scan: Triaged) -> Row:
    return replace(
        row,
        rank=rank,
        corrected=scan.record.corrected,
        confidence=scan.confidence,
        weakest=scan.record.weakest.name if scan.record.weakest else "",
        doubts=scan.doubts,
        remarks=scan.remarks,
    )
