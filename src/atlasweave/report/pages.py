"""What the reports of `segment`, `evaluate` and `crossval` say."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from atlasweave.evaluation.comparison import Comparison
from atlasweave.evaluation.results import SIZE_HEADER, Evaluation, ScanScores, size_cells
from atlasweave.evaluation.table import Table, cell, volume_cell
from atlasweave.image.volumes import Structure
from atlasweave.report.page import MOST_PICTURES, Card, Page, write_page
from atlasweave.report.plots import BoxPlot, Rows, fraction_plot, volume_plot
from atlasweave.report.suggestions import suggested
from atlasweave.report.triage import Triaged, triage
from atlasweave.results.records import ScanRecord, picked
from atlasweave.results.verdicts import Reviewed

_SCORE_COLUMNS = "Mean Dice", "Lowest", "Lowest for"


def write_segment_report(
    path: Path,
    records: Sequence[ScanRecord],
    pictures: Mapping[str, Path],
    structures: Sequence[Structure],
    reviews: Mapping[str, Reviewed] = frozendict(),
) -> None:
    """Report on stored records. `pictures` are the JPEG files by scan name; any may be missing."""
    scans = triage(records)
    flagged = sum(bool(scan.doubts) for scan in scans)
    accepted = {name for name, review in reviews.items() if review.standing == "accepted"}
    unsettled = [scan for scan in scans if scan.record.name not in accepted]
    page = Page(
        title="Segmentation report",
        headline=f"{_scans(len(scans))}, {flagged or 'none'} flagged as doubtful.",
        structures=structures,
        plots=[
            fraction_plot("Expected Dice", _measured(records, "confidence")),
            volume_plot("Volume in ml", _measured(records, "volume_ml")),
        ],
        cards=[
            _segment_card(
                scan,
                pictures.get(scan.record.name) if n < MOST_PICTURES else None,
                reviews.get(scan.record.name, Reviewed()),
            )
            for n, scan in enumerate(scans)
        ],
        columns=("Expected Dice", "Lowest", "Lowest for", "Method", "Doubts", "Verdict"),
        suggested=[scans.index(scan) for scan in suggested(unsettled)],
    )
    write_page(path, page)


def evaluation_page(evaluation: Evaluation, jpegs: Mapping[str, bytes]) -> Page:
    names = {structure.id: structure.name for structure in evaluation.structures}

    def card(scan: ScanScores) -> Card:
        rows = [(names[score.id], cell(score.dice), *size_cells(score)) for score in scan.scores]
        table = Table("", ("Structure", "Dice", *SIZE_HEADER), rows)
        return _scored_card(scan, names, table, jpegs)

    sides = [(evaluation, "predicted_ml"), (evaluation, "true_ml")]
    return Page(
        title="Evaluation report",
        headline=f"{_scans(len(evaluation.scans))}, mean Dice {evaluation.mean_dice:.3f}.",
        notes=evaluation.notes,
        structures=evaluation.structures,
        plots=[
            _dice_plot({"": evaluation}),
            volume_plot("Volume in ml", _scored(sides), ("predicted", "true")),
        ],
        tables=evaluation.tables(),
        cards=[card(scan) for scan in _worst_first(evaluation)],
        columns=_SCORE_COLUMNS,
        key="Colours show the prediction, and white lines the truth.",
    )


def comparison_page(comparison: Comparison, jpegs: Mapping[str, bytes]) -> Page:
    methods = comparison.methods
    leader, first = next(iter(methods.items()))
    names = {structure.id: structure.name for structure in first.structures}

    def dice_of(structure: Structure, scan: str) -> list[float]:
        return [evaluation.by_structure[structure][scan].dice for evaluation in methods.values()]

    def card(scan: ScanScores) -> Card:
        rows = [
            (structure.name, *map(cell, dice_of(structure, scan.name)))
            for structure, scores in first.by_structure.items()
            if scan.name in scores
        ]
        table = Table("Dice", ("Structure", *methods), rows)
        return replace(_scored_card(scan, names, table, jpegs), doubts=scan.doubts)

    means = "; ".join(f"{name} {evaluation.mean_dice:.3f}" for name, evaluation in methods.items())
    sides = [*((evaluation, "predicted_ml") for evaluation in methods.values()), (first, "true_ml")]
    return Page(
        title="Cross-validation report",
        headline=f"{_scans(len(first.scans))}, {len(comparison.folds)} folds. Mean Dice: {means}.",
        notes=comparison.notes,
        structures=first.structures,
        plots=[
            _dice_plot(methods),
            volume_plot("Volume in ml", _scored(sides), (*methods, "true")),
        ],
        tables=comparison.tables(),
        cards=[card(scan) for scan in _worst_first(first)],
        columns=_SCORE_COLUMNS,
        key=f"Colours and the order are those of {leader}. White lines show the truth.",
    )


def measurement_table(record: ScanRecord) -> Table:
    rows = [
        (s.name, volume_cell(s.volume_ml), cell(s.mean_intensity, ".4g"), cell(s.confidence, ".2f"))
        for s in record.structures
    ]
    return Table("", ("Structure", "Volume ml", "Mean intensity", "Expected Dice"), rows)


def _segment_card(scan: Triaged, picture: Path | None, review: Reviewed) -> Card:
    record, jpeg = scan.record, None
    if picture:
        with suppress(OSError):
            jpeg = picture.read_bytes()
    summary = "Corrected since" if record.corrected else f"Labelled by {record.method}"
    figures = "-", "-", "-"
    if scan.confidence is not None and (weakest := record.weakest):
        figures = cell(scan.confidence, ".2f"), cell(weakest.confidence, ".2f"), weakest.name
        summary = "Expected Dice {0}; lowest for {2} ({1})".format(*figures)
    table = measurement_table(record)
    picks = [f"Read from {picked(record)}."] if picked(record) else []
    said = ": ".join(filter(None, (review.standing, review.comment)))
    notes = *([f"Review: {said}"] if said else []), *picks, *scan.remarks, *record.notes
    method = "corrected" if record.corrected else record.method
    cells = *figures, method, str(len(scan.doubts)), review.standing or "-"
    return Card(record.name, f"{summary}.", table, jpeg, cells, scan.doubts, notes)


def _measured(records: Sequence[ScanRecord], figure: str) -> Rows:
    samples: dict[tuple[int, str], dict[str, float]] = defaultdict(dict)
    for record in records:
        for measurement in record.structures:
            if (value := getattr(measurement, figure)) is not None:
                samples[measurement.id, measurement.name][record.name] = value
    return [(name, [samples[label, name]]) for label, name in sorted(samples)]


def _scored(series: Sequence[tuple[Evaluation, str]]) -> Rows:
    def samples(structure: Structure, evaluation: Evaluation, figure: str) -> dict[str, float]:
        return {name: getattr(s, figure) for name, s in evaluation.by_structure[structure].items()}

    return [
        (structure.name, [samples(structure, *side) for side in series])
        for structure in series[0][0].by_structure
    ]


def _dice_plot(methods: Mapping[str, Evaluation]) -> BoxPlot:
    return fraction_plot(
        "Dice", _scored([(evaluation, "dice") for evaluation in methods.values()]), [*methods]
    )


def _worst_first(evaluation: Evaluation) -> list[ScanScores]:
    return sorted(
        evaluation.scans, key=lambda scan: 1 if scan.mean_dice is None else scan.mean_dice
    )


def _scored_card(
    scan: ScanScores, names: Mapping[int, str], table: Table, jpegs: Mapping[str, bytes]
) -> Card:
    summary, cells = "Both sides are empty.", ("-", "-", "-")
    if scan.scores:
        worst = min(scan.scores, key=lambda score: score.dice)
        cells = mean, least, structure = cell(scan.mean_dice), cell(worst.dice), names[worst.id]
        summary = f"Mean Dice {mean}; lowest for {structure} ({least})."
    return Card(scan.name, summary, table, jpegs.get(scan.name), cells)


def _scans(count: int) -> str:
    return f"{count} scan" + "s" * (count != 1)
