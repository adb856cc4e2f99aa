"""Turning unlabelled scans into model-labelled atlases."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from atlasweave.formats.files import listed
from atlasweave.formats.scans import ReadOptions
from atlasweave.image.annotation import Annotation, label_values
from atlasweave.library.atlas import Atlas
from atlasweave.library.inventory import store_atlas
from atlasweave.library.library import Library
from atlasweave.library.model_labelled import MARK
from atlasweave.methods.registry import DEFAULT_METHOD, choose_method
from atlasweave.report.triage import triage
from atlasweave.results.records import ScanRecord
from atlasweave.runtime.execution import spread
from atlasweave.workflows.cohort import scans_at_once
from atlasweave.workflows.job import failure_message
from atlasweave.workflows.segment import Request, label_scan, read_inputs

MOST_SCANS = 40
"""Of a larger cohort only so many are read, which bounds the cost."""
_MOST_DOUBTED = 0.3
"""Of the structures. A scan with no more doubts than that teaches the others."""
_ODD_DEVIATIONS = 2
"""A scan whose volumes lie further from the cohort's, on average, is likely labelled wrongly."""

type _Candidate = tuple[ScanRecord, Path | None]


def model_labelled_atlases(
    library: Library,
    folder: Path,
    requests: Sequence[Request],
    options: ReadOptions,
    warn: Callable[[Iterable[str]], object],
) -> list[Atlas]:
    """Label some scans, and store what raises no doubt under a library's folder."""
    places = np.linspace(0, len(requests) - 1, min(len(requests), MOST_SCANS)).round()
    found: list[_Candidate | str] = spread(
        "Labelling the unlabelled scans",
        partial(_label_and_store, library, folder.absolute(), options),
        [requests[int(place)] for place in places],
        at_once=scans_at_once(library.atlases),
        recover=lambda request, error: f"{failure_message(request, error)} It was left out.",
    )
    warn(each for each in found if isinstance(each, str))
    candidates = [each for each in found if not isinstance(each, str)]
    stored = {record.name: path for record, path in candidates if path}
    scans = triage([record for record, _ in candidates if not record.same_as_atlas])
    doubtful = [s.record.name for s in scans if s.doubts or s.oddness > _ODD_DEVIATIONS]
    if doubtful:
        warn([f"Did not learn from {listed(doubtful)}, as the model's labels are doubtful."])
    names = {path: name for name, path in stored.items() if name not in doubtful}
    if not names:
        warn(["None of the unlabelled scans could be learned from."])
    return [Atlas(name + MARK, path, (), labelled_by="model") for path, name in names.items()]


def _label_and_store(
    library: Library, folder: Path, options: ReadOptions, request: Request
) -> _Candidate | str:
    inputs, values = read_inputs(request, library, options), label_values(library.structures)
    labelled = label_scan(inputs, library, choose_method(DEFAULT_METHOD))
    record, doubted = labelled.record, labelled.estimate.doubted
    are_few = 0 < len(doubted) <= _MOST_DOUBTED * len(values)
    if are_few and record.doubts == labelled.estimate.doubts:
        record = replace(record, doubts=())
    if record.doubts or record.same_as_atlas:
        return record, None
    # An atlas abstains on the structures that it lacks.
    voxels = labelled.labels.voxels
    voxels = np.where(np.isin(voxels, [values[index - 1] for index in doubted]), 0, voxels)
    annotation = Annotation(replace(labelled.labels, voxels=voxels))
    return record, store_atlas(folder, inputs.loaded.scan, annotation)
