"""The way that every scan takes through `segment`. One bad scan does not stop the rest."""

import math
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from atlasweave import __version__
from atlasweave.formats.channels import TimeSeries
from atlasweave.library.atlas import Atlas
from atlasweave.results.corrections import stray_label_maps
from atlasweave.results.folder import output_folder, protect_inputs
from atlasweave.results.records import read_records
from atlasweave.results.runs import LibraryEntry, RunRecord, ScanEntry, without_folders, write_run
from atlasweave.results.scan_files import LABELS_ENDING, scan_group
from atlasweave.runtime.execution import cluster_threads, require_shared, spread, spread_here
from atlasweave.runtime.threads import thread_count
from atlasweave.workflows.job import Job, Outcome, Result, failure_message
from atlasweave.workflows.overview import refuse_other_structures, write_overview
from atlasweave.workflows.saving import NameTaken, ScanOutput, mark_failed
from atlasweave.workflows.segment import Request, label_scan, read_inputs
lazy from atlasweave.workflows.time_series import segment_series

_VOXELS_IN_HAND = 2**25


def segment_scan(job: Job, request: Request) -> Outcome:
    try:
        inputs = read_inputs(request, job.library, job.options)
    except TimeSeries:
        return segment_series(job, request)
    output = ScanOutput(job, job.folder, inputs) if job.folder else None
    if output and (earlier := output.reuse()):
        return earlier
    labelled = label_scan(inputs, job.library, job.method)
    if output:
        return output.reuse_again() or output.save(labelled)
    labels = labelled.labels  # the scan's voxels are held on to only for probabilities
    probability = labelled.probability if job.probabilities else None
    picture = inputs.picture(labels, job.library.structures)
    result = Result(labelled.record, "labelled", None, lambda: labels, probability, picture)
    return Outcome(request.name, result)


def segment_cohort(job: Job, requests: Sequence[Request]) -> tuple[list[Outcome], list[str]]:
    """Each scan's outcome, and warnings about the run as a whole.

    In an output folder, each scan is saved as it finishes. The table, the report and the run's
    record come last.
    """
    if (folder := job.folder) is None:
        return _segment_each(job, requests), []
    names = [name for request in requests for name in job.files_of(request.name)]
    protect_inputs(folder, names, [source for request in requests for source in request.sources])
    refuse_other_structures(job, folder, requests)
    started, clock = datetime.now(UTC), time.perf_counter()
    with output_folder(folder):
        require_shared(folder)
        outcomes = _segment_each(job, requests)
        if not read_records(folder):
            return outcomes, []
        notes = write_overview(job, folder)
        scans = list(map(partial(_scan_entry, job), requests, outcomes, strict=True))
        write_run(folder, _run_record(job, scans, started, time.perf_counter() - clock))
    return outcomes, notes + unused_edits(folder, requests, outcomes)


def scans_at_once(atlases: Sequence[Atlas]) -> int:
    """How many scans like these one machine should work on at a time."""
    largest = max(math.prod(atlas.orientation.grid.shape) for atlas in atlases)
    return max(_VOXELS_IN_HAND // largest, 2)


def _segment_each(job: Job, requests: Sequence[Request]) -> list[Outcome]:
    """Spread work over scans or, if they are too few for the cluster, let methods spread theirs."""
    require_shared(job.library.atlases[0].folder)
    is_few = len(requests) < cluster_threads() and len(requests) <= 2
    return (spread_here if is_few else spread)(
        "Segmenting",
        partial(segment_scan, job),
        requests,
        at_once=scans_at_once(job.library.atlases),
        recover=partial(_failed, job),
    )


def _failed(job: Job, request: Request, error: Exception) -> Outcome:
    message = failure_message(request, error)
    if job.folder and not isinstance(error, NameTaken):
        mark_failed(job, job.folder, request.name, _shareable(job, request, message))
    return Outcome(request.name, error=message)


def _shareable(job: Job, request: Request, message: str) -> str:
    return without_folders(message, (*request.sources, job.folder, job.library_folder))


def unused_edits(
    folder: Path, requests: Sequence[Request], outcomes: Sequence[Outcome]
) -> list[str]:
    return [
        f"{path}: it is not one of the results, so it was not used. "
        f"If it is a correction, save it as {request.name}{LABELS_ENDING}."
        for request, outcome in zip(requests, outcomes, strict=True)
        if outcome.result
        for path in stray_label_maps(scan_group(folder, request.name), request.name)
        if not any(isinstance(given, Path) and path.samefile(given) for given in request.sources)
    ]


def _scan_entry(job: Job, request: Request, outcome: Outcome) -> ScanEntry:
    result, error = outcome.result, _shareable(job, request, outcome.error)
    if result and result.status == "labelled":
        record = result.record
        return ScanEntry(outcome.name, result.status, error, record.atlases_used, record.seconds)
    return ScanEntry(outcome.name, result.status if result else "failed", error)


def _run_record(job: Job, scans: list[ScanEntry], started: datetime, seconds: float) -> RunRecord:
    library, atlases = job.library, [atlas.name for atlas in job.library.atlases]
    folder_name = job.library_folder.resolve().name
    return RunRecord(
        version=__version__,
        started=started,
        seconds=round(seconds, 3),
        threads=thread_count(),
        cluster_threads=cluster_threads(),
        method=job.method.name,
        options=job.method.options,
        formats=job.formats,
        probabilities=job.probabilities,
        channel=job.options.channel,
        series=job.options.series,
        library=LibraryEntry(folder_name, library.fingerprint, atlases, library.settings),
        scans=scans,
    )
