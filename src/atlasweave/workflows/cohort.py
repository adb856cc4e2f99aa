"""Many scans in one run, where one bad scan does not stop the rest."""

import errno
import json
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from atlasweave import __version__
from atlasweave.formats.structures import write_itksnap_labels
from atlasweave.image.volumes import Structure
from atlasweave.library.atlas import Atlas
from atlasweave.library.library import Library
from atlasweave.results.checksums import CHECKSUMS, FileGroup
from atlasweave.results.folder import output_folder, protect_inputs
from atlasweave.results.records import ScanRecord, picture_name, read_records, write_cohort_table
from atlasweave.runtime.atomic import published
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import cluster_threads, require_shared, spread, spread_here
from atlasweave.runtime.locks import exclusive
from atlasweave.runtime.threads import thread_count
from atlasweave.workflows.delivery import Delivery, Outcome
from atlasweave.workflows.segment import Request

ReportWriter = Callable[[Path, Sequence[ScanRecord], Mapping[str, Path], Sequence[Structure]], None]

REPORT = "report.html"
TABLE = "volumes.csv"
LABEL_NAMES = "labels.txt"

_VOXELS_IN_HAND = 2**25


def segment_cohort(
    delivery: Delivery, requests: Sequence[Request], write_report: ReportWriter
) -> tuple[list[Outcome], tuple[str, ...]]:
    """Publish each scan as it finishes, then the folder's table, report and run record.

    Returns each scan's outcome, and warnings about the run as a whole.
    """
    names = [name for request in requests for name in delivery.files_of(request.name)]
    inputs = [own for r in requests for own in (r.source, r.rough_labels, r.landmarks)]
    protect_inputs(delivery.folder, names, inputs)
    started, clock = datetime.now(UTC), time.perf_counter()
    with output_folder(delivery.folder):
        require_shared(delivery.folder)
        outcomes = over_scans(delivery.library, delivery, requests, failed)
        if all(outcome.status == "failed" for outcome in outcomes):
            return outcomes, ()
        with exclusive(delivery.folder / CHECKSUMS):
            notes = write_overview(delivery, write_report)
        _write_run_record(delivery, outcomes, started, time.perf_counter() - clock)
    return outcomes, notes


def over_scans[Result](
    library: Library,
    function: Callable[[Request], Result],
    requests: Sequence[Request],
    recover: Callable[[Request, Exception], Result],
) -> list[Result]:
    """Spread work over scans or, if they are too few for the cluster, let methods spread theirs."""
    require_shared(library.atlases[0].folder)
    at_once = scans_at_once(library.atlases)
    is_few = len(requests) < cluster_threads() and len(requests) <= 2
    run = spread_here if is_few else spread
    return run("Segmenting", function, requests, at_once=at_once, recover=recover)


def scans_at_once(atlases: Sequence[Atlas]) -> int:
    """How many scans like these one machine should work on at a time."""
    return max(_VOXELS_IN_HAND // max(math.prod(own.orientation.grid.shape) for own in atlases), 2)


def failed(request: Request, error: Exception) -> Outcome:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        raise error  # every further scan would fail too
    source = request.source if isinstance(request.source, Path) else request.name
    if isinstance(error, InputError):
        is_named = request.name in str(error) or str(source) in str(error)
        message = str(error) if is_named else f"{source}: {error}"
    elif isinstance(error, MemoryError):
        message = f"{source}: too large for the free memory. Try --threads 1, or crop it."
    else:
        message = f"{source}: could not be labelled ({type(error).__name__}: {error})"
    return Outcome(request.name, "failed", error=message)


def write_overview(delivery: Delivery, write_report: ReportWriter) -> tuple[str, ...]:
    """Write the files that cover the whole folder. Returns why any of them was left alone."""
    folder, structures = delivery.folder, list(delivery.library.labelled.values())
    records = read_records(folder)
    pictures = {record.name: folder / picture_name(record.name) for record in records}
    writers: dict[str, Callable[[Path], None]] = {
        TABLE: partial(write_cohort_table, records=records),
        LABEL_NAMES: partial(write_itksnap_labels, structures=structures),
        REPORT: lambda path: write_report(path, records, pictures, structures),
    }
    notes = []
    for name, write in writers.items():
        try:
            with FileGroup.of(folder, name).replacing(overwrite=delivery.overwrite) as draft:
                write(draft / name)
        except InputError as error:
            notes.append(str(error))
    return tuple(notes)


def _write_run_record(
    delivery: Delivery, outcomes: Sequence[Outcome], started: datetime, seconds: float
) -> None:
    library = delivery.library
    scans = [
        {"name": own.name, "status": own.status}
        | ({"error": own.error} if own.error else {})
        | (
            {"atlases_used": own.record.atlases_used, "seconds": own.record.seconds}
            if own.record and own.status == "labelled"
            else {}
        )
        for own in outcomes
    ]
    run = {
        "version": __version__,
        "started": started.isoformat(timespec="seconds"),
        "seconds": round(seconds, 3),
        "threads": thread_count(),
        "cluster_threads": cluster_threads(),
        "method": delivery.method.name,
        "options": asdict(delivery.method.options),
        "formats": delivery.formats,
        "probabilities": delivery.probabilities,
        "library": {
            "path": library.atlases[0].folder.parents[1],
            "fingerprint": library.fingerprint,
            "atlases": [atlas.name for atlas in library.atlases],
            "settings": asdict(library.settings),
        },
        "scans": scans,
    }
    name = f"{started:%Y%m%dT%H%M%S.%f}Z-{uuid.uuid4().hex[:4]}.json"
    with published(delivery.folder / "runs" / name) as draft:
        draft.write_text(json.dumps(run, indent=1, default=str), encoding="utf-8")
