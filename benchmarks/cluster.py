"""Task sizes of `segment`, and from them the time of a large cohort on a cluster.

python benchmarks/cluster.py LIBRARY SCAN...
"""

import pickle
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from distributed import Client, LocalCluster

from atlasweave.library.store import open_library
from atlasweave.methods.registry import choose_method
from atlasweave.report.overlay import overlay_jpeg
from atlasweave.report.pages import write_segment_report
from atlasweave.results.records import picture_name, write_record
from atlasweave.runtime.atomic import files_under
from atlasweave.runtime.execution import running, spread
from atlasweave.workflows.cohort import write_overview
from atlasweave.workflows.delivery import Delivery
from atlasweave.workflows.segment import Request

SCANS, WORKERS = 10_000, 100
SAMPLE = 1_000
"""How many tasks and records are timed, in place of all."""


def timed(function):
    start = time.process_time()
    return function(), time.process_time() - start


def megabytes(files):
    return sum(file.stat().st_size for file in files) / 1e6


def scheduling_seconds(request):
    """The CPU time that the client and the scheduler, both in this process, spend on a task."""
    here = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **here) as cluster,
        Client(cluster) as client,
        running(scheduler=client),
    ):
        spread("", repr, [request] * 4)
        return timed(partial(spread, "", repr, [request] * SAMPLE))[1] / SAMPLE


def overview_seconds(delivery, record):
    """The CPU time that a scan adds to the cohort table and the report."""
    picture = (delivery.folder / picture_name(record.name)).read_bytes()
    for n in range(SAMPLE):
        write_record(delivery.folder, replace(record, name=f"copy{n}"), picture)
    return timed(partial(write_overview, delivery, write_segment_report))[1] / SAMPLE


def main(library, scans):
    requests = [Request(f"scan{n}", scan.absolute()) for n, scan in enumerate(scans)]
    with TemporaryDirectory() as folder, running(threads=1):
        method = choose_method("auto")
        delivery = Delivery(
            open_library(library), method, Path(folder), overlay_jpeg, overwrite=True
        )
        delivery(requests[0])  # loads the kernels
        outcomes, seconds = zip(*(timed(partial(delivery, own)) for own in requests), strict=True)
        written = megabytes(files_under(delivery.folder)) / len(scans)
        serial = scheduling_seconds(requests[0]), overview_seconds(delivery, outcomes[0].record)

    read, wall = megabytes(scans) / len(scans), mean(seconds) * SCANS / WORKERS
    sizes = [len(pickle.dumps(part)) / 1e3 for part in (delivery, requests[0], outcomes[0])]
    print(f"CPU seconds a scan: {mean(seconds):.2f}")
    print("kB once a worker: {:.0f}; a task: {:.1f}; a result: {:.1f}".format(*sizes))
    print(f"MB of library: {megabytes(files_under(library)):.0f}")
    print(f"MB a scan: {read:.2f} read, {written:.2f} written")
    print("Serial ms a scan: {:.1f} scheduling, {:.1f} report".format(*(1e3 * s for s in serial)))
    print(f"{SCANS} scans on {WORKERS} workers: {wall:.0f} s of labelling,", end=" ")
    print(f"{(read + written) * SCANS / wall:.0f} MB/s, then {serial[1] * SCANS:.0f} s of report")
    print(f"Scheduling keeps up with {mean(seconds) / serial[0]:.0f} workers")


if __name__ == "__main__":
    main(Path(sys.argv[1]), [Path(scan) for scan in sys.argv[2:]])
