"""Scores, cross-validation and the demo."""

from collections.abc import Collection, Iterable, Mapping

from atlasweave.api.common import (
    PathLike,
    Progress,
    Structures,
    as_path,
    as_source,
    checked_seed,
    read_options,
    structures_named,
    working,
)
from atlasweave.api.results import Segmentation, Segmentations
from atlasweave.formats.labels.reading import NamedLabels
from atlasweave.formats.scans import Source
from atlasweave.methods.registry import DEFAULT_METHOD, DEFAULT_PRESET, parse_changes
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler
lazy from atlasweave.evaluation.comparison import Comparison
lazy from atlasweave.evaluation.results import Evaluation
lazy from atlasweave.workflows.crossval import Variant
lazy from atlasweave.workflows.crossval import crossval as compare
lazy from atlasweave.workflows.demo import run_demo
lazy from atlasweave.workflows.evaluate import evaluate as score


def evaluate(
    predicted: Source | Segmentation,
    truth: Source,
    output: PathLike | None = None,
    *,
    images: Source | None = None,
    names: PathLike | Mapping[int, str] | None = None,
    structures: Structures = (),
    overwrite: bool = False,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    threads: int | None = None,
    progress: Progress = False,
) -> Evaluation:
    """Score two label maps, or the label maps of the same name in two folders.

    Parameters
    ----------
    predicted
        It may also be one result of `segment`.
    output
        A folder for the scores as CSV, JSON and HTML.
    images
        The scan, or the folder of scans, to draw the report's pictures on.
    names
        A `dataset.json` or an ITK-SNAP label file that names the structures, or names by id.
    structures
        The only ones to score.
    """
    if isinstance(predicted, Segmentations):
        raise InputError("Give one of the results, or the folder that they were written to.")
    if isinstance(predicted, Segmentation):
        own = tuple(measurement.structure for measurement in predicted.record.structures)
        predicted = predicted.path or NamedLabels((predicted.labels, predicted.affine), own)
    with working(threads, None, progress):
        return score(
            as_source(predicted),
            as_source(truth),
            images=as_source(images),
            names=structures_named(names) if isinstance(names, Mapping) else as_source(names),
            options=read_options(channel, series, same_grid, structures),
            output=as_source(output),
            overwrite=overwrite,
        )


def crossval(
    dataset: PathLike,
    output: PathLike | None = None,
    *,
    methods: str | Iterable[str | Variant] = DEFAULT_METHOD,
    preset: str = DEFAULT_PRESET,
    options: Mapping[str, object] | None = None,
    folds: int | None = None,
    only: Collection[str] = (),
    structures: Structures = (),
    overwrite: bool = False,
    channel: int | None = None,
    series: str | None = None,
    same_grid: bool = False,
    seed: int = 0,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> Comparison:
    """Compare methods on a data set. Called again with the same `output`, it resumes.

    Parameters
    ----------
    methods
        Each is "NAME[,PRESET][,field=value]...". `preset` and `options` apply to all of them.
    folds
        0 is leave-one-out. The default is 5 if `auto` takes part, and otherwise 0.
    only
        The cases to test. The rest still serve as atlases.
    """

    def variant(text: str) -> Variant:
        name, *details = (part.strip() for part in text.split(","))
        chosen_preset = details.pop(0) if details and "=" not in details[0] else preset
        return Variant(name, chosen_preset, {**(options or {}), **parse_changes(details)})

    given = [methods] if isinstance(methods, str) else methods
    with working(threads, scheduler, progress):
        return compare(
            as_path(dataset),
            [variant(method) if isinstance(method, str) else method for method in given],
            folds=folds,
            only=[only] if isinstance(only, str) else only,
            seed=checked_seed(seed),
            options=read_options(channel, series, same_grid, structures),
            output=as_source(output),
            overwrite=overwrite,
        )


def demo(
    output: PathLike = "atlasweave-demo",
    *,
    overwrite: bool = False,
    threads: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress = False,
) -> Evaluation:
    """Generate a phantom cohort, build a library, segment, score, and draw `overlay.png`."""
    with working(threads, scheduler, progress):
        return run_demo(as_path(output), overwrite=overwrite)
