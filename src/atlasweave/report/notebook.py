"""Results as HTML fragments, for Jupyter."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape

from atlasweave.evaluation.table import volume_cell
from atlasweave.report.pages import measurement_table
from atlasweave.results.records import ScanRecord

_MOST_SCANS = 20


def scan_html(record: ScanRecord, jpeg: bytes) -> str:
    """The scan's name, picture, doubts and measurements."""
    title = f"<p><b>{escape(record.name)}</b></p>"
    source = f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"
    picture = f'<img src="{source}" alt="Slices with the labels">' * bool(jpeg)
    doubts = "".join(f"<p>{escape(doubt)}</p>" for doubt in record.warnings)
    table = measurement_table(record)
    return title + picture + doubts + _table(table.header, table.rows)


def cohort_html(records: Sequence[ScanRecord]) -> str:
    """The first scans' volumes and doubts."""
    shown = records[:_MOST_SCANS]
    names = list(dict.fromkeys(each.name for record in shown for each in record.structures))
    rows = []
    for record in shown:
        volumes = {each.name: each.volume_ml for each in record.structures}
        cells = (volume_cell(volumes.get(name)) for name in names)
        rows.append((record.name, *cells, " ".join(record.warnings)))
    more = f"<p>{len(shown)} of {len(records)} scans</p>" * (len(shown) < len(records))
    return _table(("Scan", *(f"{name} ml" for name in names), "Doubts"), rows) + more


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in cells)}</tr>"

    body = "".join(row("td", cells) for cells in rows)
    return f"<table><thead>{row('th', header)}</thead><tbody>{body}</tbody></table>"
