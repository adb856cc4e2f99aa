"""Labelling scans from a library."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from atlasweave.api.common import PathLike, Progress, as_path, checked_seed, working
from atlasweave.api.requests import Scans, requests_for
from atlasweave.api.results import Segmentation, Segmentations, SomeScansFailed
from atlasweave.formats.labels import read_labels
from atlasweave.formats.scans import ReadOptions, Source, open_volume, read_scan
from atlasweave.image.volumes import LabelMap
from atlasweave.library.library import Library
from atlasweave.library.store import reading
from atlasweave.methods.registry import (
    DEFAULT_METHOD,
    DEFAULT_PRESET,
    PATCH_METHOD_NAMES,
    Method,
    choose_method,
)
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
from atlasweave.workflows.cohort import failed, over_scans, segment_cohort
from atlasweave.workflows.delivery import EXTRA_FORMATS, Delivery, Outcome, probability_name
from atlasweave.workflows.segment import Request, label_scan, read_inputs
lazy from atlasweave.report.overlay import overlay_jpeg
lazy from atlasweave.report.pages import write_segment_report

_ALWAYS_WRITTEN = ("nifti", "nii.gz")


def segment(
    library: PathLike,
    scans: Scans,
    output: PathLike | None = None,
    *,
    method: str = DEFAULT_METHOD,
    preset: str = DEFAULT_PRESET,
    options: Mapping[str, object] | None = None,
    start: Source | None = None,
    landmarks: Source | None = None,
    formats: str | Iterable[str] = (),
    probabilities: bool = False,
    overwrite: bool = False,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    seed: int | None = None,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> Segmentations:
    """Label scans. Called again with the same `output`, it resumes.

    Parameters
    ----------
    scans
        A file, a DICOM series folder, a folder of scans, a nibabel or SimpleITK image or
        (array, affine); or a list of those; or a mapping from names to scans.
    output
        The folder for label maps, the cohort table and the report. Without one, nothing is
        written and the results stay in memory.
    method, preset, options
        The method, its named settings, and changes to single fields of those.
    start, landmarks
        A rough segmentation to start from, and points to align by, for the patch methods. For
        several scans, each is a folder of files that are named after the scans.
    formats
        Further formats to write: "nrrd", "seg.nrrd", "dicom-seg", "rtstruct".
    overwrite
        Label every scan again, and replace files that were corrected or written by others.
    seed
        By default the library's. Another seed trains the atlases' forests again.

    Raises
    ------
    SomeScansFailed
        After all other scans are done, if any could not be labelled.
    """
    read = ReadOptions(channel, series, same_grid)
    folder = None if output is None else as_path(output).absolute()
    extras = _extra_formats(formats, folder)
    with reading(as_path(library)) as opened:
        requests = requests_for(scans, folder, read, rough=start, landmarks=landmarks)
        chosen = choose_method(method, preset=preset, options=options)
        if not (chosen.takes_help or (start is None and landmarks is None)):
            raise InputError(
                f"{method} uses neither --start nor --landmarks. Leave them out, or choose a "
                f"--method from: {', '.join(PATCH_METHOD_NAMES)}."
            )
        if seed is not None:
            opened = replace(opened, settings=replace(opened.settings, seed=checked_seed(seed)))
        with working(threads, scheduler, progress):
            if folder is None:
                label = partial(_in_memory, opened, chosen, read, probabilities)
                results = _gathered(over_scans(opened, label, requests, failed))
            else:
                delivery = Delivery(
                    opened, chosen, folder, overlay_jpeg, read, extras, probabilities, overwrite
                )
                outcomes, notes = segment_cohort(delivery, requests, write_segment_report)
                results = _gathered(
                    list(map(partial(_on_disk, delivery), requests, outcomes, strict=False)), notes
                )
    if results.failures:
        raise SomeScansFailed(results)
    return results


def _extra_formats(formats: str | Iterable[str], folder: Path | None) -> tuple[str, ...]:
    given = [formats] if isinstance(formats, str) else formats
    names = {name.strip().lower().lstrip(".") for text in given for name in text.split(",")}
    if unknown := sorted(names - {*EXTRA_FORMATS, *_ALWAYS_WRITTEN}):
        choices = ", ".join(("nifti", *EXTRA_FORMATS))
        raise InputError(f"There is no format '{unknown[0]}'. Choose from: {choices}.")
    if names and folder is None:
        raise InputError("Formats are for files. Give an output folder too.")
    return tuple(name for name in EXTRA_FORMATS if name in names)


def _gathered(outcomes: list[Segmentation | Outcome], notes: tuple[str, ...] = ()) -> Segmentations:
    results = tuple(own for own in outcomes if isinstance(own, Segmentation))
    failures = {own.name: own.error for own in outcomes if isinstance(own, Outcome)}
    return Segmentations(results, failures, notes)


def _in_memory(
    library: Library, method: Method, options: ReadOptions, probabilities: bool, request: Request
) -> Segmentation | Outcome:
    labelled = label_scan(read_inputs(request, library, options), library, method)
    indices = {structure.id: index for index, structure in library.labelled.items()}
    labels = labelled.labels  # the scan's voxels are held on to only for probabilities

    def probability(label: int) -> np.ndarray:
        return labelled.probability(indices[label])

    kept = probability if probabilities else None
    return Segmentation(labelled.record, "labelled", None, lambda: labels, kept)


def _on_disk(delivery: Delivery, request: Request, outcome: Outcome) -> Segmentation | Outcome:
    if outcome.record is None:
        return outcome
    folder, structures = delivery.folder, delivery.library.structures
    path = folder / outcome.record.labels_file

    def labels() -> LabelMap:
        # A corrected file may be cropped, or be contours.
        on = read_scan(request.source, delivery.options) if outcome.status == "corrected" else None
        return read_labels(path, on=on, known=structures).labels

    def probability(label: int) -> np.ndarray:
        stored = open_volume(folder / probability_name(outcome.name, label))
        return np.concatenate(list(stored.slabs(0)), axis=2, dtype=np.float32)

    kept = probability if delivery.probabilities else None
    return Segmentation(outcome.record, outcome.status, path, labels, kept)
