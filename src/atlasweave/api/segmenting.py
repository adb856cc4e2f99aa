"""Labelling scans from a library."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from atlasweave.api.common import PathLike, Progress, as_path, checked_seed, read_options, working
from atlasweave.api.libraries import opened_library
from atlasweave.api.requests import Scans, requests_for
from atlasweave.api.results import Segmentation, Segmentations, SomeScansFailed
from atlasweave.formats.scans import Source
from atlasweave.methods.registry import (
    DEFAULT_METHOD,
    DEFAULT_PRESET,
    PATCH_METHOD_NAMES,
    choose_method,
)
from atlasweave.results.scan_files import FORMATS
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
from atlasweave.workflows.cohort import segment_cohort
from atlasweave.workflows.job import Job, Outcome
from atlasweave.workflows.segment import for_channels_of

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
        Further formats to write: "nrrd", "seg.nrrd", "dicom-seg", "rtstruct", "masks".
    overwrite
        Label every scan again, and replace files that were corrected or written by others.
    seed
        By default the library's. Another seed trains the atlases' forests again.

    Raises
    ------
    SomeScansFailed
        After all other scans are done, if any could not be labelled, or written in every format.
    """
    read = read_options(channel, series, same_grid)
    folder = None if output is None else as_path(output).absolute()
    extras = _extra_formats(formats, folder)
    with opened_library(library, threads, scheduler, progress) as opened:
        read = for_channels_of(opened.atlases, read)
        requests = requests_for(scans, folder, read, rough=start, landmarks=landmarks)
        chosen = choose_method(method, preset=preset, options=options)
        if not (chosen.takes_help or (start is None and landmarks is None)):
            raise InputError(
                f"{method} uses neither --start nor --landmarks. Leave them out, or choose a "
                f"--method from: {', '.join(PATCH_METHOD_NAMES)}."
            )
        if seed is not None:
            opened = replace(opened, settings=replace(opened.settings, seed=checked_seed(seed)))
        job = Job(
            opened,
            as_path(library).absolute(),
            chosen,
            folder,
            read,
            extras,
            probabilities,
            overwrite,
        )
        with working(threads, scheduler, progress):
            return gathered_results(*segment_cohort(job, requests))


def gathered_results(outcomes: list[Outcome], notes: list[str]) -> Segmentations:
    results = Segmentations(
        tuple(Segmentation(outcome.result) for outcome in outcomes if outcome.result),
        {outcome.name: outcome.error for outcome in outcomes if outcome.error},
        tuple(notes),
    )
    if results.failures:
        raise SomeScansFailed(results)
    return results


def _extra_formats(formats: str | Iterable[str], folder: Path | None) -> tuple[str, ...]:
    given = [formats] if isinstance(formats, str) else formats or ()
    names = {name.strip().lower().lstrip(".") for text in given for name in text.split(",")}
    if unknown := sorted(names - {*FORMATS, *_ALWAYS_WRITTEN}):
        choices = ", ".join(("nifti", *FORMATS))
        raise InputError(f"There is no format '{unknown[0]}'. Choose from: {choices}.")
    if names and folder is None:
        raise InputError("Formats are for files. Give an output folder too.")
    return tuple(name for name in FORMATS if name in names)
