"""The files that `evaluate` and `crossval` write."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, astuple, fields, replace
from itertools import combinations
from pathlib import Path

from atlasweave import __version__
from atlasweave.evaluation.comparison import Comparison
from atlasweave.evaluation.results import Evaluation
from atlasweave.evaluation.scores import Score
from atlasweave.formats.tables import write_csv
from atlasweave.methods.registry import Method
from atlasweave.report.page import write_page, write_plot
from atlasweave.report.pages import comparison_page, evaluation_page

EVALUATION = "scores.csv", "scores.json", "scores.html"
COMPARISON = "crossval.csv", "crossval.json", "crossval.html", "crossval.svg"

_HEADER = "scan", "structure", *(field.name for field in fields(Score))


def write_evaluation(
    folder: Path, evaluation: Evaluation, jpegs: Mapping[str, bytes], *, inputs: Iterable[Path]
) -> None:
    """The files are for sharing, so they do not say where the `inputs` lie."""
    table, facts, page = (folder / name for name in EVALUATION)
    shortened = _shortener(path.absolute().parent for path in inputs)
    evaluation = replace(evaluation, notes=tuple(map(shortened, evaluation.notes)))
    write_csv(table, _HEADER, _rows(evaluation))
    _write_json(
        facts, _facts(evaluation) | {"left_out": evaluation.left_out, "notes": evaluation.notes}
    )
    write_page(page, evaluation_page(evaluation, jpegs))


def write_comparison(
    folder: Path,
    comparison: Comparison,
    jpegs: Mapping[str, bytes],
    *,
    settings: Mapping[str, Method],
    seed: int,
    inputs: Iterable[Path],
) -> None:
    """`jpegs` show the first method. The files do not say where the inputs lie."""
    table, facts, page, plot = (folder / name for name in COMPARISON)
    # Options' paths keep what tells them apart, as they are part of the methods' titles.
    parents = defaultdict(list)
    for path in (path for method in settings.values() for path in method.paths):
        parents[path.anchor].append(path.parent)
    shortened = _shortener(map(os.path.commonpath, parents.values()))
    without_inputs = _shortener(path.absolute().parent for path in inputs)
    methods = {shortened(title): scores for title, scores in comparison.methods.items()}
    notes = tuple(without_inputs(shortened(note)) for note in comparison.notes)
    comparison = replace(comparison, methods=methods, notes=notes)

    rows = [(title, *row) for title, scores in methods.items() for row in _rows(scores)]
    write_csv(table, ("method", *_HEADER), rows)
    tests = [test for a, b in combinations(methods, 2) for test in comparison.paired_tests(b, a)]
    found = {
        "seed": seed,
        "settings": {shortened(title): asdict(method) for title, method in settings.items()},
        "folds": comparison.folds,
        "methods": {title: _facts(scores) for title, scores in methods.items()},
        "paired_tests": [asdict(test) for test in tests],
        "notes": comparison.notes,
    }
    _write_json(facts, found, as_text=lambda value: shortened(str(value)))
    shown = comparison_page(comparison, jpegs)
    write_page(page, shown)
    write_plot(plot, shown.plots[0])


def _shortener(folders: Iterable[str | Path]) -> Callable[[str], str]:
    """A function that makes the paths in a text relative to the nearest of some folders."""
    starts = sorted({str(folder).rstrip(os.sep) for folder in folders}, key=len, reverse=True)
    either = "|".join(map(re.escape, starts))
    pattern = re.compile(rf"(?<![^\s=('\"])(?:{either})[/\\](?=\S)")
    return lambda text: pattern.sub("", text) if starts else text


def _rows(evaluation: Evaluation) -> list[tuple[object, ...]]:
    names = {structure.id: structure.name for structure in evaluation.structures}
    return [
        (scan.name, names[score.id], *(_figure(value) for value in astuple(score)))
        for scan in evaluation.scans
        for score in scan.scores
    ]


def _figure(value: object) -> object:
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _facts(evaluation: Evaluation) -> dict[str, object]:
    return {
        "mean_dice": evaluation.mean_dice,
        "structures": [asdict(summary) for summary in evaluation.summaries],
        "scans": [asdict(scan) for scan in evaluation.scans],
    }


def _write_json(
    path: Path, facts: Mapping[str, object], as_text: Callable[[object], str] = str
) -> None:
    text = json.dumps({"version": __version__, **facts}, indent=1, default=as_text)
    path.write_text(text, encoding="utf-8")
