"""Figures made ready to read, for the terminal and the report alike."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    """Cells are plain text, and may hold users' names: escape them for whatever shows them."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def cell(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)


def volume_cell(volume_ml: float | None) -> str:
    """Enough digits for a nucleus, and no more than a liver needs."""
    return cell(volume_ml, ".1f" if (volume_ml or 0) >= 10 else ".3g")
