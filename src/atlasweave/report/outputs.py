"""The files that `evaluate` and `crossval` write."""

import json
from collections.abc import Mapping
from dataclasses import asdict, astuple, fields
from itertools import combinations
from pathlib import Path

from atlasweave import __version__
from atlasweave.evaluation.comparison import Comparison
from atlasweave.evaluation.results import Evaluation
from atlasweave.evaluation.scores import Score
from atlasweave.formats.tables import write_csv
from atlasweave.report.page import write_page, write_plot
from atlasweave.report.pages import comparison_page, evaluation_page

EVALUATION = "scores.csv", "scores.json", "scores.html"
COMPARISON = "crossval.csv", "crossval.json", "crossval.html", "crossval.svg"

_HEADER = "scan", "structure", *(field.name for field in fields(Score))


def write_evaluation(folder: Path, evaluation: Evaluation, jpegs: Mapping[str, bytes]) -> None:
    table, facts, page = (folder / name for name in EVALUATION)
    write_csv(table, _HEADER, _rows(evaluation))
    _write_json(facts, _facts(evaluation) | {"notes": evaluation.notes})
    write_page(page, evaluation_page(evaluation, jpegs))


def write_comparison(
    folder: Path, comparison: Comparison, jpegs: Mapping[str, bytes], run: Mapping[str, object]
) -> None:
    """`jpegs` show the first method. `run` is whatever else it takes to repeat the comparison."""
    table, facts, page, plot = (folder / name for name in COMPARISON)
    methods = comparison.methods
    rows = [(name, *row) for name, own in methods.items() for row in _rows(own)]
    write_csv(table, ("method", *_HEADER), rows)
    tests = [test for a, b in combinations(methods, 2) for test in comparison.paired_tests(b, a)]
    found = {
        "folds": comparison.folds,
        "methods": {name: _facts(own) for name, own in methods.items()},
        "paired_tests": [asdict(test) for test in tests],
        "notes": comparison.notes,
    }
    _write_json(facts, {**run, **found})
    shown = comparison_page(comparison, jpegs)
    write_page(page, shown)
    write_plot(plot, shown.plots[0])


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


def _write_json(path: Path, facts: Mapping[str, object]) -> None:
    text = json.dumps({"version": __version__, **facts}, indent=1, default=str)
    path.write_text(text, encoding="utf-8")
