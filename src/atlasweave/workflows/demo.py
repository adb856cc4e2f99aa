"""The whole product at work on a generated cohort."""

from pathlib import Path

from atlasweave.evaluation.phantom import STRUCTURES, phantom_cohort, write_dataset
from atlasweave.evaluation.results import Evaluation
from atlasweave.formats.datasets.cases import open_dataset
from atlasweave.formats.finding import find_scans
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.methods.registry import DEFAULT_METHOD, choose_method
from atlasweave.report.overlay import draw_overlay, with_legend
from atlasweave.results.folder import publishing
from atlasweave.results.scan_files import LABELS_ENDING
from atlasweave.runtime.errors import InputError
from atlasweave.workflows.build import build_library
from atlasweave.workflows.cohort import segment_cohort
from atlasweave.workflows.evaluate import evaluate
from atlasweave.workflows.job import Job
from atlasweave.workflows.segment import Request

PICTURE = "overlay.png"

_ATLASES = 6
_TESTS = 2
_SIZE = 64


def run_demo(folder: Path, *, overwrite: bool = False) -> Evaluation:
    """Fill a folder with `dataset/`, `library/`, `labels/`, the scores and `overlay.png`."""
    folder = folder.absolute()
    dataset, labels = folder / "dataset", folder / "labels"
    images, truths = dataset / "imagesTs", dataset / "labelsTs"
    with publishing(folder, ["dataset/dataset.json"], overwrite=overwrite) as draft:
        cohort = phantom_cohort(_ATLASES + _TESTS, size=_SIZE)
        write_dataset(draft / "dataset", cohort[:_ATLASES], cohort[_ATLASES:])

    library = build_library(open_dataset(dataset), folder / "library", overwrite=overwrite)
    scans = find_scans([images])
    job = Job(
        library, folder / "library", choose_method(DEFAULT_METHOD), labels, overwrite=overwrite
    )
    outcomes, _ = segment_cohort(job, [Request(scan.name, scan.path) for scan in scans])
    if errors := [outcome.error for outcome in outcomes if outcome.error]:
        raise InputError("\n".join(errors))

    with publishing(folder, [PICTURE], overwrite=overwrite) as draft:
        pictures = []
        for source in scans:
            scan = read_scan(source.path)
            predicted, truth = (
                read_labels(side / (source.name + LABELS_ENDING), on=scan).labels
                for side in (labels, truths)
            )
            pictures.append(draw_overlay(scan.scan, predicted, STRUCTURES, truth=truth, side=300))
        with_legend(pictures, STRUCTURES).save(draft / PICTURE)
    return evaluate(labels, truths, images=images, output=folder, overwrite=overwrite)
