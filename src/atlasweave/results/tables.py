"""The cohort's measurements, as a long table and as a wide one."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from atlasweave.formats.tables import write_csv
from atlasweave.results.records import Measurement, ScanRecord
from atlasweave.results.time_series import volume_curves
from atlasweave.results.verdicts import Reviewed

type Row = dict[str, object]
type Layout = Callable[[Sequence[ScanRecord]], list[Row]]

_FIGURES = "volume_ml", "mean_intensity", "confidence"
_EXTREMES = "max_ml", "min_ml", "fraction"


def long_table(records: Sequence[ScanRecord]) -> list[Row]:
    """A row for each scan, frame and structure."""
    has_subjects = _has_subjects(records)
    return [
        {"scan": record.name, "id": each.id, "structure": each.name}
        | {figure: getattr(each, figure) for figure in _FIGURES}
        | _status(record)
        | {"frame": frame}
        | (_visit(record) if has_subjects else {})
        for record in records
        for frame, measurements in _by_frame(record)
        for each in measurements
    ]


def wide_table(records: Sequence[ScanRecord]) -> list[Row]:
    """A row for each scan, under headings that statistics packages take as variable names."""
    stems = _stems((each.id, each.name) for record in records for each in record.structures)
    has_subjects, rows = _has_subjects(records), []
    kinds = {bool(record.frames) for record in records}
    columns = _FIGURES * (False in kinds) + _EXTREMES * (True in kinds)
    for record in records:
        found = {(each.id, each.name): each for each in volume_curves(record) or record.structures}
        figures = {
            f"{stem}_{figure}": getattr(found.get(key), figure, None)
            for figure in columns
            for key, stem in stems.items()
        }
        visit = _visit(record) if has_subjects else {}
        rows.append({"scan": record.name} | visit | _status(record) | figures)
    return rows


TABLES: dict[str, Layout] = {"volumes.csv": long_table, "volumes-wide.csv": wide_table}


def write_table(path: Path, records: Sequence[ScanRecord], reviews: Mapping[str, Reviewed]) -> None:
    """Write the one of `TABLES` that the path names. Each row ends with its scan's review."""
    rows = TABLES[path.name](records)
    for row in rows:
        review = reviews[str(row["scan"])]
        row |= {"verdict": review.standing, "comment": review.comment}
    write_csv(path, list(rows[0]) if rows else ["scan"], [list(row.values()) for row in rows])


def _by_frame(record: ScanRecord) -> Iterable[tuple[int | None, Sequence[Measurement]]]:
    return enumerate(record.frames) if record.frames else [(None, record.structures)]


def _status(record: ScanRecord) -> Row:
    method = "corrected" if record.corrected else record.method
    return {"method": method, "doubts": " ".join(record.warnings)}


def _has_subjects(records: Sequence[ScanRecord]) -> bool:
    return any(record.subject for record in records)


def _visit(record: ScanRecord) -> Row:
    return {"subject": record.subject, "session": record.session}


def _stems(structures: Iterable[tuple[int, str]]) -> dict[tuple[int, str], str]:
    """Letters, digits and `_`, starting with a letter. Names that become equal get their ids."""
    stems = {}
    for label, name in sorted(set(structures)):
        stem = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFKC", name)).strip("_")
        stems[label, name] = stem if stem[:1].isalpha() else f"label_{stem or label}"
    while repeated := Counter(map(str.casefold, stems.values())) - Counter(
        {stem.casefold() for stem in stems.values()}
    ):
        # One id has two names if the library was renamed between runs.
        uses: Counter[int] = Counter()
        for key in [key for key, stem in stems.items() if stem.casefold() in repeated]:
            uses[key[0]] += 1
            stems[key] += f"_{key[0]}" * uses[key[0]]
    return stems
