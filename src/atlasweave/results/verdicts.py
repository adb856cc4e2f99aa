"""What a person has said of a scan's labels. It holds only for the labels that they saw."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from atlasweave.results.checksums import CHECKSUMS
from atlasweave.results.corrections import content_of
from atlasweave.results.records import ScanRecord
from atlasweave.results.scan_files import label_maps_in, scan_group
from atlasweave.runtime.atomic import published
from atlasweave.runtime.hashes import file_hash
from atlasweave.runtime.json_files import read_typed, write_typed
from atlasweave.runtime.locks import exclusive

VERDICTS = "verdicts"

type Decision = Literal["accepted", "rejected", ""]
type Standing = Decision | Literal["lapsed"]


@dataclass(frozen=True)
class Verdict:
    decision: Decision
    comment: str
    labels: str
    """The `labels_fingerprint` of the labels that were judged."""
    files: dict[str, str]
    """The hashes of the label maps that held them."""


@dataclass(frozen=True)
class Reviewed:
    """A verdict as it stands today. A comment never lapses."""

    standing: Standing = ""
    comment: str = ""


def verdict_name(name: str) -> str:
    return f"{VERDICTS}/{name}.json"


def read_verdict(folder: Path, name: str) -> Verdict | None:
    return read_typed(folder / verdict_name(name), Verdict)


def change_verdict(folder: Path, name: str, **fields: Any) -> None:
    """The other fields stay, whichever server has written them."""
    with exclusive(folder / CHECKSUMS, VERDICTS), published(folder / verdict_name(name)) as draft:
        write_typed(draft, replace(read_verdict(folder, name) or Verdict("", "", "", {}), **fields))


def label_hashes(folder: Path, name: str) -> dict[str, str]:
    files = label_maps_in(scan_group(folder, name))
    return {file: file_hash(folder / file) or "" for file in files}


def review_of(folder: Path, record: ScanRecord) -> Reviewed:
    if (verdict := read_verdict(folder, record.name)) is None:
        return Reviewed()
    has_lapsed = verdict.decision and not _has_same_labels(folder, record, verdict)
    return Reviewed("lapsed" if has_lapsed else verdict.decision, verdict.comment)


def reviews_of(folder: Path, records: Iterable[ScanRecord]) -> Mapping[str, Reviewed]:
    """By scan name, for every record."""
    return {record.name: review_of(folder, record) for record in records}


def _has_same_labels(folder: Path, record: ScanRecord, verdict: Verdict) -> bool:
    """Saving the same labels again, or writing them in a further format, changes nothing."""
    group = scan_group(folder, record.name)
    for file, checksum in label_hashes(folder, record.name).items():
        if checksum == verdict.files.get(file):
            continue
        # A corrected file that is put back as the model wrote it is not what the origin describes.
        is_correction = record.corrected and file == record.labels_file
        if checksum == group.files[file] and not is_correction:
            content: str | None = group.origin.labels
        else:
            grid, known = group.origin.grid, [each.structure for each in record.structures]
            content = content_of(folder / file, grid, known, len(record.frames)) if grid else None
        if content != verdict.labels:
            return False
    return True
