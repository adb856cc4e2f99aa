"""Scores of predicted labels against the truth, from files, folders or memory."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from atlasweave.evaluation.grids import read_pair
from atlasweave.evaluation.names import Naming, find_structures
from atlasweave.evaluation.pairing import Pair, find_pairs, path_of
from atlasweave.evaluation.results import Evaluation, ScanScores
from atlasweave.evaluation.scores import score_labels
from atlasweave.formats.files import Refusal, listed, name_of
from atlasweave.formats.labels.sparse import drawn_part, where_annotated
from atlasweave.formats.oriented import states_orientation
from atlasweave.formats.scans import DEFAULTS, ReadOptions, Source, open_volume, read_scan
from atlasweave.formats.structures.lists import by_value, structures_for
from atlasweave.image.volumes import Structure
from atlasweave.report.outputs import EVALUATION, write_evaluation
from atlasweave.report.overlay import overlay_jpeg
from atlasweave.results.folder import publishing
from atlasweave.results.provenance import provenance_of
from atlasweave.results.records import read_record
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.progress import tracked_map

_UNFAIR = {
    "corrected": "a person corrected their labels",
    "atlas": "their scans are atlases of the library that labelled them",
}


def evaluate(
    predicted: Source,
    truth: Source,
    *,
    images: Source = None,
    names: Path | Sequence[Structure] | None = None,
    options: ReadOptions = DEFAULTS,
    output: Path | None = None,
    overwrite: bool = False,
) -> Evaluation:
    """Score two label maps, or the label maps of the same name in two folders.

    `images` are the scans to draw the report's pictures on. `names` is a `dataset.json` or an
    ITK-SNAP label file. The folder `output` gets `scores.csv`, `scores.json` and `scores.html`.
    Results of `segment` that a person corrected, or whose scans are atlases, are left out.
    """
    found, notes = find_pairs(predicted, truth, images, options)
    pairs, reasons = _fair_pairs(found)
    notes += reasons
    left_out = tuple(sorted(pair.name for pair in {*found} - {*pairs}))
    pairs = [frame for pair in pairs for frame in _frames_of(pair, options)]
    naming, pairs, remarks = find_structures(pairs, names, truth, options.structures)
    notes += remarks
    known, options = naming.known, replace(options, structures=())
    if naming.left_out:
        unlisted = listed([structure.name for structure in naming.left_out], 40)
        notes.append(f"Not scored, as dataset.json does not list them: {unlisted}.")
    with publishing(output, EVALUATION, overwrite=overwrite) if output else nullcontext() as draft:
        scored = tracked_map("Scoring", partial(_scored, naming, options, bool(draft)), pairs)
        scans = tuple(scan for scan, _, _ in scored)
        ids = sorted({score.id for scan in scans for score in scan.scores})
        if not ids:
            raise InputError(
                f"{pairs[0].name}: both label maps are empty, so there is nothing to score. "
                "Check that they are the right files."
            )
        notes += [f"{scan.name}: {note}." for scan, remarks, _ in scored for note in remarks]
        evaluation = Evaluation(structures_for(ids, known), scans, tuple(notes), left_out)
        if draft:
            jpegs = {scan.name: jpeg for scan, _, jpeg in scored}
            inputs = [path for side in (predicted, truth, images) if (path := path_of(side))]
            write_evaluation(draft, evaluation, jpegs, inputs=inputs)
    return evaluation


def _fair_pairs(pairs: list[Pair]) -> tuple[list[Pair], list[str]]:
    """The pairs whose prediction shows what the model can do, and notes that name the others."""
    provenances = {pair: provenance_of(path) for pair in pairs if (path := path_of(pair.predicted))}
    notes = []
    for provenance, reason in _UNFAIR.items():
        if names := [pair.name for pair in pairs if provenances.get(pair) == provenance]:
            notes.append(f"Not scored, because {reason}: {', '.join(names)}.")
    fair = [pair for pair in pairs if provenances.get(pair) not in _UNFAIR]
    if not fair:
        raise InputError(
            f"Nothing is left to score. {' '.join(notes)}\n"
            "Use `crossval` to test on atlases. To score such a file anyway, copy it out of the "
            "result folder."
        )
    return fair, notes


def _frames_of(pair: Pair, options: ReadOptions) -> list[Pair]:
    """The pair or, for a time series that `segment` labelled, one for each frame."""
    path = path_of(pair.predicted)
    record = read_record(path.parent, name_of(path)) if path and options.channel is None else None
    if not (record and (count := len(record.frames))):
        return [pair]
    if (found := open_volume(pair.truth).channels) != count:
        problem = f"has {count} frames, and its truth {found}"
        raise Refusal(path, problem, "Pick the frame that the truth shows with --channel")
    return [replace(pair, name=f"{pair.name} frame {n}", frame=n) for n in range(count)]


def _scored(
    naming: Naming, options: ReadOptions, drawn: bool, pair: Pair
) -> tuple[ScanScores, tuple[str, ...], bytes]:
    """One pair's scores, notes and picture."""
    options = options if pair.frame is None else replace(options, channel=pair.frame)
    shown = replace(options, channel=options.channel or 0)
    image = None if pair.image is None else read_scan(pair.image, shown)
    first, second, notes = read_pair(pair, image, options, known := naming.known)
    predicted, truth = first.labels, second.labels
    structures = first.structures or naming.predicted, second.structures or known
    part = drawn_part(truth, known)
    predicted, truth = where_annotated(predicted, part.annotated), part.labels
    notes = *notes, *(f"the truth {note}" for note in part.notes)
    scan = image.scan if image else None
    scores = [s for s in score_labels(predicted, truth, *structures) if naming.counts(s.id)]
    picture = b""
    if drawn:
        oriented = image is not None and states_orientation(image, pair.image)
        palette = by_value(structures[0])
        picture = overlay_jpeg(scan, predicted, palette, truth=truth, oriented=oriented)
    return ScanScores(pair.name, tuple(scores)), notes, picture
