"""CSV, as spreadsheets save and open it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from atlasweave.formats.files import Refusal, reading
from atlasweave.runtime.atomic import published

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_SUMMARY = re.compile(r"(grand|sub)?totals?|sum|mean|average")


@dataclass(frozen=True)
class Row:
    path: Path
    line: int
    cells: dict[str, str]
    """Trimmed text for each column that the table has, under the name that was asked for."""
    delimiter: str
    is_summary: bool
    """Its first filled cell, or its name, is `Total` or the like, as spreadsheets add it."""

    def number(self, column: str) -> float:
        """A cell's number, which may have a decimal comma unless that could mark thousands."""
        cell = self.cells[column]
        text = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
        if self.delimiter == ";" or not re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", text):
            text = text.replace(",", ".")
        if not _NUMBER.fullmatch(text):
            problem = f"line {self.line} has {cell!r} for {column}"
            raise Refusal(self.path, problem, "Write a plain number, such as -1234.5")
        return float(text)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table whole or not at all. Text that would run as a formula gets a leading `'`.

    None and NaN give empty cells.
    """
    with published(Path(path)) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([_cell(value) for value in row] for row in (header, *rows))


def _cell(value: object) -> object:
    if isinstance(value, str | Path):
        text = str(value).encode(errors="replace").decode()
        return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
    return value if value == value else None


def read_csv(
    path: Path, columns: Mapping[str, Sequence[str]], *, required: Sequence[str] = ()
) -> list[Row]:
    """The rows below the first line that has the required headings (by default, all).

    `columns` gives the other headings that each column may have. Case, spaces, punctuation and
    the choice of comma, semicolon or tab do not matter.
    """
    required = required or list(columns)
    with reading(path, "UTF-8 text", "Save it as CSV UTF-8"):
        text = Path(path).read_text(encoding="utf-8-sig")
        for delimiter in ",;\t|":
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            for heading in reader:
                places = _places(path, heading, columns)
                if all(name in places for name in required):
                    rows = [(reader.line_num, cells) for cells in reader if cells != heading]
                    return _picked(path, rows, places, len(heading), delimiter)
    problem = f"has no heading row with the columns {', '.join(required)}"
    raise Refusal(path, problem, f"Start it with the line: {','.join(required)}")


def heading_key(heading: str) -> str:
    return re.sub(r"[\W_]+", "", heading.casefold())


def _places(path: Path, heading: list[str], columns: Mapping[str, Sequence[str]]) -> dict[str, int]:
    keys = [heading_key(cell) for cell in heading]
    places = {}
    for name, others in columns.items():
        if key := next((k for k in map(heading_key, (name, *others)) if k in keys), None):
            if keys.count(key) > 1:
                raise Refusal(path, f"has two columns named {key}", "Rename or remove one")
            places[name] = keys.index(key)
    return places


def _picked(
    path: Path,
    rows: list[tuple[int, list[str]]],
    places: dict[str, int],
    width: int,
    delimiter: str,
) -> list[Row]:
    picked = []
    for line, cells in rows:
        texts = [cell.strip().strip("\0") for cell in cells] + [""] * width
        named = {name: _unescaped(texts[place]) for name, place in places.items()}
        if any(named.values()) and not (texts[0].startswith("#") and not any(texts[1:])):
            if any(texts[width:]):
                fix = "Put quotes around values that contain the separator"
                raise Refusal(path, f"line {line} has more cells than the heading", fix)
            titles = next(filter(None, texts)), named.get("name", "")
            is_summary = any(_SUMMARY.fullmatch(heading_key(title)) for title in titles)
            picked.append(Row(path, line, named, delimiter, is_summary))
    return picked


def _unescaped(text: str) -> str:
    return text[1:] if text.startswith("'") and _FORMULA.match(text[1:]) else text
