"""One self-contained HTML page: no links out, every text escaped, and a script to sort tables."""

from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from atlasweave.evaluation.table import Table
from atlasweave.formats.structures.colours import colour_of
from atlasweave.image.volumes import Structure
from atlasweave.report.plots import BoxPlot
from atlasweave.runtime.atomic import published

MOST_PICTURES = 500
"""At about 50 kB each, more would make a page too large to open."""


@dataclass(frozen=True)
class Card:
    """What the page shows of one scan."""

    name: str
    summary: str
    table: Table
    jpeg: bytes | None
    cells: Sequence[str]
    """Its row in the table of scans."""
    doubts: Sequence[str] = ()
    notes: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    headline: str
    structures: Sequence[Structure]
    plots: Sequence[BoxPlot]
    cards: Sequence[Card]
    """The most doubtful first."""
    columns: Sequence[str]
    """The headings of the cards' `cells`."""
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    key: str = ""
    """What the pictures show."""
    suggested: Sequence[int] = ()
    """The positions of the cards to propose for correction."""


def write_page(path: Path, page: Page) -> None:
    legend = [(each.name, colour_of(each)) for each in page.structures]
    script = (Path(__file__).parent / "templates/sorting.js").read_text("utf-8")
    values = {"script": script, "script_hash": sha256(script.encode()).digest()}
    _render(path, "report.html", page=page, legend=legend, most_pictures=MOST_PICTURES, **values)


def write_plot(path: Path, plot: BoxPlot) -> None:
    _render(path, "plot.svg", plot=plot)


def _render(path: Path, template: str, **values: object) -> None:
    with published(path) as draft:
        _templates().get_template(template).stream(values).dump(str(draft), "utf-8", "replace")


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        trim_blocks=True,
        undefined=StrictUndefined,
    )
    templates.filters["base64"] = lambda content: b64encode(content).decode()
    return templates
