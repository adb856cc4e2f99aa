"""Task sizes of `segment`, and from them the time of a large cohort on a cluster.

python benchmarks/cluster.py LIBRARY SCAN...
"""

import pickle
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from common import print_table, timed
from distributed import Client, LocalCluster

from atlasweave.library.store import open_library
from atlasweave.methods.registry import choose_method
from atlasweave.results.records import picture_name, write_record
from atlasweave.runtime.atomic import files_under
from atlasweave.runtime.execution import running, spread
from atlasweave.workflows.cohort import segment_scan
from atlasweave.workflows.job import Job
from atlasweave.workflows.overview import write_overview
from atlasweave.workflows.segment import Request

SCANS, WORKERS = 10_000, 100
SAMPLE = 1_000
"""How many tasks and records are timed, in place of all."""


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
        return timed(spread, "", repr, [request] * SAMPLE)[0] / SAMPLE


def overview_seconds(job, record):
    """The CPU time that a scan adds to the cohort table and the report."""
    picture = (job.folder / picture_name(record.name)).read_bytes()
    for n in range(SAMPLE):
        write_record(job.folder, replace(record, name=f"copy{n}"), picture)
    return timed(write_overview, job, job.folder)[0] / SAMPLE


def estimate(library, scans):
    requests = [Request(f"scan{n}", scan.absolute()) for n, scan in enumerate(scans)]
    with TemporaryDirectory() as folder, running(threads=1):
        method = choose_method("auto")
        job = Job(open_library(library), library, method, Path(folder), overwrite=True)
        segment_scan(job, requests[0])  # loads the kernels
        runs = [timed(segment_scan, job, request) for request in requests]
        written_mb, outcome = megabytes(files_under(job.folder)) / len(scans), runs[0][1]
        scheduling_s = scheduling_seconds(requests[0])
        report_s = overview_seconds(job, outcome.result.record)

    scan_s, read_mb = mean(seconds for seconds, _ in runs), megabytes(scans) / len(scans)
    labelling_s, cohort = scan_s * SCANS / WORKERS, f"{SCANS:,} scans on {WORKERS} workers"
    sizes_kb = [len(pickle.dumps(part)) / 1e3 for part in (job, requests[0], outcome)]
    rows = {
        "CPU s a scan": f"{scan_s:.2f}",
        "kB once a worker / a task / a result": "{:.0f} / {:.1f} / {:.1f}".format(*sizes_kb),
        "MB of library": f"{megabytes(files_under(library)):.0f}",
        "MB a scan, read / written": f"{read_mb:.2f} / {written_mb:.2f}",
        "Serial ms a scan, scheduling / report": f"{1e3 * scheduling_s:.1f} / {1e3 * report_s:.1f}",
        f"{cohort}: s of labelling / of report": f"{labelling_s:.0f} / {report_s * SCANS:.0f}",
        f"{cohort}: MB/s": f"{(read_mb + written_mb) * SCANS / labelling_s:.0f}",
        "Workers that scheduling keeps up with": f"{scan_s / scheduling_s:.0f}",
    }
    print_table(f"{len(scans)} scans of {scans[0].parent}", ["Quantity", "Value"], rows.items())


if __name__ == "__main__":
    estimate(Path(sys.argv[1]), [Path(scan) for scan in sys.argv[2:]])
