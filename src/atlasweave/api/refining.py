"""Spreading corrections."""

from atlasweave.api.common import PathLike, Progress, as_path, read_options, working
from atlasweave.api.libraries import opened_library
from atlasweave.api.requests import Scans, requests_for
from atlasweave.api.results import Segmentations
from atlasweave.api.segmenting import gathered_results
from atlasweave.methods.registry import DEFAULT_METHOD, choose_method
from atlasweave.runtime.execution import Scheduler
from atlasweave.workflows.job import Job
from atlasweave.workflows.refine import refine_cohort
from atlasweave.workflows.segment import for_channels_of


def refine(
    library: PathLike,
    scans: Scans,
    output: PathLike,
    *,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> Segmentations:
    """Keep the edits in each label map that somebody changed, and redraw the rest to agree.

    `library`, `scans` and `output` are those that `segment` was given. A result's status is
    `refined` if it had a new edit. The edited file is first copied to `output/before-refine/`.

    Raises
    ------
    SomeScansFailed
        After all other scans are done, if any could not be refined.
    """
    read, folder = read_options(channel, series, same_grid), as_path(output).absolute()
    with opened_library(library, threads, scheduler, progress) as opened:
        read = for_channels_of(opened.atlases, read)
        requests = requests_for(scans, folder, read)
        job = Job(opened, as_path(library).absolute(), choose_method(DEFAULT_METHOD), folder, read)
        with working(threads, scheduler, progress):
            return gathered_results(*refine_cohort(job, folder, requests))
