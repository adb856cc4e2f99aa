"""The geometry of box plots, which a template draws as SVG."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

Samples = Mapping[str, float]
"""Values by scan name."""

Rows = Sequence[tuple[str, Sequence[Samples]]]
"""A label, and one sample for each series."""


@dataclass(frozen=True)
class BoxAndWhiskers:
    """Places along the axis, from 0 to 1. Whiskers reach up to 1.5 interquartile ranges."""

    low: float
    quartiles: Sequence[float]
    high: float
    outliers: Sequence[tuple[str, float]]
    median: float
    """In the plot's own unit."""

    @classmethod
    def of(cls, samples: Samples, place: Callable[[np.ndarray], np.ndarray]) -> BoxAndWhiskers:
        values = np.array(list(samples.values()))
        places = place(values)
        first, _, third = quartiles = np.percentile(places, [25, 50, 75])
        near = np.abs(places - (first + third) / 2) <= 2 * (third - first)
        outliers = [
            (name, at) for name, at, ok in zip(samples, places, near, strict=True) if not ok
        ]
        low, high = places[near].min(initial=first), places[near].max(initial=third)
        return cls(low, quartiles.tolist(), high, outliers, float(np.median(values)))


@dataclass(frozen=True)
class BoxPlot:
    title: str
    series: Sequence[str]
    ticks: Sequence[tuple[str, float]]
    rows: Sequence[tuple[str, Sequence[BoxAndWhiskers | None]]]


def fraction_plot(title: str, rows: Rows, series: Sequence[str] = ("",)) -> BoxPlot:
    """Values up to 1, such as Dice, from the tenth below the lowest."""
    start = min(np.floor(10 * min(_values(rows), default=0)) / 10, 0.8)
    ticks = np.arange(start, 1.01, 0.1 if start < 0.6 else 0.05).round(2)
    return _plot(title, rows, series, ticks, lambda values: (values - start) / (1 - start))


def volume_plot(title: str, rows: Rows, series: Sequence[str] = ("",)) -> BoxPlot:
    """Positive values on a logarithmic axis. Zeros are left out."""
    rows = [(label, [{k: v for k, v in s.items() if v} for s in series]) for label, series in rows]
    powers = np.log10(_values(rows) or [1])
    first, last = np.floor(powers.min()), np.floor(powers.max()) + 1
    steps = [1, 2, 5] if last - first < 4 else [1]
    ticks = np.outer(10 ** np.arange(first, last + 1), steps).ravel()
    ticks = ticks[: len(ticks) - len(steps) + 1]
    return _plot(title, rows, series, ticks, lambda v: (np.log10(v) - first) / (last - first))


def _values(rows: Rows) -> list[float]:
    return [value for _, series in rows for samples in series for value in samples.values()]


def _plot(
    title: str,
    rows: Rows,
    series: Sequence[str],
    ticks: np.ndarray,
    place: Callable[[np.ndarray], np.ndarray],
) -> BoxPlot:
    boxes = [
        (label, [BoxAndWhiskers.of(samples, place) if samples else None for samples in series])
        for label, series in rows
        if any(series)
    ]
    labels = [f"{tick:g}" for tick in ticks]
    return BoxPlot(title, series, list(zip(labels, place(ticks), strict=True)), boxes)
