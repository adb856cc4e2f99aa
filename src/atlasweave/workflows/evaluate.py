"""Scores of predicted labels against the truth, from files, folders or memory."""

from contextlib import nullcontext
from functools import partial
from math import isclose
from pathlib import Path

import numpy as np

from atlasweave.evaluation.pairing import Pair, find_pairs, find_structures
from atlasweave.evaluation.results import Evaluation, ScanScores
from atlasweave.evaluation.scores import score_labels
from atlasweave.formats.files import entries, is_dicom
from atlasweave.formats.labels import LoadedLabels, read_labels
from atlasweave.formats.placement import place_labels
from atlasweave.formats.scans import DEFAULTS, LoadedScan, ReadOptions, Source, read_scan
from atlasweave.formats.structures import ignore_id, structures_for
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.report.outputs import EVALUATION, write_evaluation
from atlasweave.report.overlay import overlay_jpeg
from atlasweave.results.folder import publishing
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.progress import tracked_map


def evaluate(
    predicted: Source,
    truth: Source,
    *,
    images: Source = None,
    names: Path | None = None,
    options: ReadOptions = DEFAULTS,
    output: Path | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score two label maps, or the label maps of the same name in two folders.

    `images` are the scans to draw the report's pictures on. `names` is a `dataset.json` or an
    ITK-SNAP label file. The folder `output` gets `scores.csv`, `scores.json` and `scores.html`.
    """
    pairs, notes = find_pairs(predicted, truth, images, options)
    known = find_structures(pairs, names)
    with publishing(output, EVALUATION, overwrite=overwrite) if output else nullcontext() as draft:
        scored = tracked_map("Scoring", partial(_scored, known, options, bool(draft)), pairs)
        scans = tuple(scan for scan, _, _ in scored)
        ids = sorted({score.id for scan in scans for score in scan.scores})
        if not ids:
            raise InputError(
                f"{pairs[0].name}: both label maps are empty, so there is nothing to score. "
                "Check that they are the right files."
            )
        notes += [f"{scan.name}: {note}." for scan, own, _ in scored for note in own]
        evaluation = Evaluation(structures_for(ids, known), scans, tuple(notes))
        if draft:
            write_evaluation(draft, evaluation, {scan.name: jpeg for scan, _, jpeg in scored})
    return evaluation


def _scored(
    known: tuple[Structure, ...], options: ReadOptions, drawn: bool, pair: Pair
) -> tuple[ScanScores, tuple[str, ...], bytes]:
    """One pair's scores, notes and picture."""
    image = None if pair.image is None else read_scan(pair.image, options)
    guess = read_labels(pair.predicted, options, on=image, known=known)
    frame = image
    if not image and _is_dicom(pair.truth):  # contours have no grid of their own
        frame = LoadedScan(Scan(guess.labels.voxels, guess.labels.grid), name=guess.name)
    answer = read_labels(pair.truth, options, on=frame, known=known)
    predicted, truth, notes = _on_one_grid(guess, answer, options)
    if unlabelled := ignore_id(known):
        counts = truth.voxels != unlabelled
        predicted, truth = (
            LabelMap(np.where(counts, own.voxels, 0), own.grid) for own in (predicted, truth)
        )
    scan = image.scan if image else None
    return (
        ScanScores(pair.name, score_labels(predicted, truth)),
        tuple(dict.fromkeys(guess.notes + answer.notes + notes)),
        overlay_jpeg(scan, predicted, known, truth=truth) if drawn else b"",
    )


def _is_dicom(source: Source) -> bool:
    if not isinstance(source, Path):
        return False
    return any(map(is_dicom, entries(source) if source.is_dir() else [source]))


def _on_one_grid(
    predicted: LoadedLabels, truth: LoadedLabels, options: ReadOptions
) -> tuple[LabelMap, LabelMap, tuple[str, ...]]:
    """Both on the truth's grid, unless that is a crop, which would hide false positives."""
    first, second = predicted.labels, truth.labels
    is_crop = second.voxels.size < first.voxels.size and isclose(
        first.grid.voxel_ml, second.grid.voxel_ml, rel_tol=0.01
    )
    moved, kept = (truth, predicted) if is_crop else (predicted, truth)
    placed, notes = place_labels(
        moved.labels, kept.labels.grid, same_grid=options.same_grid, names=(moved.name, kept.name)
    )
    return (first, placed, notes) if is_crop else (placed, second, notes)
