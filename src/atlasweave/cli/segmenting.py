"""The commands that label, refine and match scans, and that list the methods."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import atlasweave
from atlasweave.cli import options as o
from atlasweave.cli.printing import counted, error, say, table, warn
from atlasweave.methods.registry import (
    DEFAULT_METHOD,
    DEFAULT_PRESET,
    METHOD_NAMES,
    parse_changes,
    presets_of,
)
lazy from atlasweave.api.results import Segmentations
lazy from atlasweave.matching.options import PRESETS as MATCH_PRESETS

_PER_SCAN = "For several scans, a folder of files named after them."


@o.with_shared_options()
def segment(
    library: o.Library,
    scans: Annotated[
        list[Path],
        Argument(metavar="SCAN", help="Files, DICOM series folders, or folders of scans."),
    ],
    output: o.Output,
    method: Annotated[str, Option("--method", metavar="M", help=o.METHODS_HELP)] = DEFAULT_METHOD,
    preset: o.Preset = DEFAULT_PRESET,
    changes: o.Changes = None,
    start: Annotated[
        Path | None,
        Option("--start", metavar="LABELS", help=f"Rough labels to start from. {_PER_SCAN}"),
    ] = None,
    landmarks: Annotated[
        Path | None, Option("--landmarks", metavar="FILE", help=f"Points to align by. {_PER_SCAN}")
    ] = None,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            metavar="F",
            help="Besides NIfTI: nrrd, seg.nrrd, dicom-seg, rtstruct or masks. May be repeated.",
        ),
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write each structure's probability map.")
    ] = False,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Label every scan again, replacing even corrected files.")
    ] = False,
    **shared: Any,
) -> None:
    """Label scans, as DIR/<name>.nii.gz. Run it again to resume."""
    _run_cohort(
        lambda: atlasweave.segment(
            library,
            scans,
            output,
            method=method,
            preset=preset,
            options=parse_changes(changes or ()),
            start=start,
            landmarks=landmarks,
            formats=formats or (),
            probabilities=probabilities,
            overwrite=overwrite,
            **shared,
        ),
        output,
    )


@o.with_shared_options(ignoring=("seed",))
def refine(
    library: o.Library,
    scans: Annotated[list[Path], Argument(metavar="SCAN", help="As given to `segment`.")],
    output: o.Output,
    **shared: Any,
) -> None:
    """Spread the edits in DIR's label maps to the slices around them."""
    _run_cohort(lambda: atlasweave.refine(library, scans, output, **shared), output)


@o.with_shared_options(ignoring=("scheduler",))
def match(
    source: Annotated[Path, Argument(metavar="SOURCE", help="The scan that moves.")],
    target: Annotated[Path, Argument(metavar="TARGET", help="The scan that stays.")],
    output: o.Output,
    labels: Annotated[
        Path | None,
        Option("--labels", metavar="FILE", help="The source's labels, to carry across."),
    ] = None,
    landmarks: Annotated[
        Path | None,
        Option("--landmarks", metavar="FILE", help="Points in the source, to carry across."),
    ] = None,
    preset: o.Preset = DEFAULT_PRESET,
    changes: o.Changes = None,
    overwrite: o.Overwrite = False,
    **shared: Any,
) -> None:
    """Find correspondences between two unlabelled scans."""
    found = atlasweave.match(
        source,
        target,
        output,
        labels=labels,
        landmarks=landmarks,
        preset=preset,
        options=parse_changes(changes or ()),
        overwrite=overwrite,
        **shared,
    )
    warn((*found.notes, *found.doubts))
    say(f"Agreement {found.agreement:.2f}. See {output / 'matches.png'}")


def methods(
    names: Annotated[list[str] | None, Argument(metavar="M", help="Methods, or match.")] = None,
) -> None:
    """List the methods' settings and presets."""
    for name in names or (*METHOD_NAMES, "match"):
        known = MATCH_PRESETS if name == "match" else presets_of(name)
        presets = {preset: asdict(options) for preset, options in known.items()}
        rows = [
            (field, *(str(values[field]) for values in presets.values()))
            for field in presets[DEFAULT_PRESET]
        ]
        table(name, ("Setting", *presets), rows)


def _run_cohort(verb: Callable[[], Segmentations], output: Path) -> None:
    """Sum up the run, also if some scans failed."""
    try:
        results = verb()
    except atlasweave.SomeScansFailed as failure:
        results = failure.results
    for result in results:
        warn(f"{result.name}: {note}" for note in result.record.notes)
        warn(f"{result.name} is doubtful: {doubt}" for doubt in result.record.doubts)
    warn(results.notes)
    if len(results):
        statuses = Counter(result.status for result in results)
        statuses["failed"] = len(results.failures.keys() - {result.name for result in results})
        counts = ", ".join(f"{count} {status}" for status, count in statuses.items() if count)
        say(f"{counted(statuses.total(), 'scan')}: {counts}. See {output / 'report.html'}")
    error("\n".join(results.failures.values()))
    raise Exit(1 if results.failures else 0)
