"""A time series' volumes, as an SVG plot."""

from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from atlasweave.evaluation.table import cell, volume_cell
from atlasweave.formats.files import one_line
from atlasweave.formats.structures.colours import colour_of
from atlasweave.image.volumes import Structure
from atlasweave.results.records import ScanRecord
from atlasweave.results.time_series import volume_curves

_LEFT, _TOP, _WIDTH, _HEIGHT, _ROW = 56, 34, 480, 240, 18


def write_curves(path: Path, record: ScanRecord, structures: Sequence[Structure]) -> None:
    """A line for each structure that was found, and below them each one's extremes."""
    curves = [curve for curve in volume_curves(record) if curve.max_ml]
    colours = {s.id: "#{:02x}{:02x}{:02x}".format(*colour_of(s)) for s in structures}
    last, ticks = len(record.frames) - 1, _ticks(max((c.max_ml for c in curves), default=1))
    bottom = _TOP + _HEIGHT

    def x(frame: int) -> float:
        return round(_LEFT + _WIDTH * frame / last, 1)

    def y(volume_ml: float) -> float:
        return round(bottom - _HEIGHT * volume_ml / ticks[-1], 1)

    parts = [_text(_LEFT, 20, f"{record.name}: volume in ml, by frame")]
    for tick in ticks:
        parts.append(f'<path d="M{_LEFT} {y(tick)}h{_WIDTH}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 6, y(tick) + 4, f"{tick:g}", "end"))
    for frame in range(0, last + 1, last // 20 + 1):
        parts.append(_text(x(frame), bottom + 16, str(frame), "middle"))
    for row, curve in enumerate(curves):
        points = " ".join(f"{x(n)},{y(volume)}" for n, volume in enumerate(curve.volumes_ml))
        style, level = f'stroke="{colours[curve.id]}" stroke-width="2"', bottom + 42 + row * _ROW
        extremes = f"{volume_cell(curve.max_ml)} to {volume_cell(curve.min_ml)} ml"
        parts.append(f'<polyline points="{points}" fill="none" {style}/>')
        parts.append(f'<path d="M{_LEFT} {level - 4}h20" {style}/>')
        legend = f"{curve.name}: {extremes}, fraction {cell(curve.fraction, '.2f')}"
        parts.append(_text(_LEFT + 28, level, legend))
    width, height = _LEFT + _WIDTH + 24, bottom + 36 + len(curves) * _ROW
    path.parent.mkdir(exist_ok=True)
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" '
        'font-family="sans-serif" font-size="12"><rect width="100%" height="100%" fill="#fff"/>'
        f"{''.join(parts)}</svg>\n",
        encoding="utf-8",
    )


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to above `highest`."""
    steps = np.array([1, 2, 5, 10]) * 10 ** np.floor(np.log10(highest / 6))
    step = steps[steps >= highest / 6][0]
    return (step * np.arange(highest // step + 2)).tolist()


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(one_line(text))}</text>'
