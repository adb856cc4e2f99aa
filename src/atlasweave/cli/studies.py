"""The commands that score results."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import atlasweave
from atlasweave.cli import options as o
from atlasweave.cli.printing import say, table, warn
from atlasweave.methods.registry import DEFAULT_METHOD, DEFAULT_PRESET, parse_changes
lazy from atlasweave.evaluation.comparison import Comparison
lazy from atlasweave.evaluation.results import Evaluation


@o.with_shared_options(reading=False, ignoring=("seed",))
def demo(
    output: o.Output = Path("atlasweave-demo"),
    overwrite: o.Overwrite = False,
    **shared: Any,
) -> None:
    """Build, segment and score a generated phantom cohort."""
    scores = atlasweave.demo(output, overwrite=overwrite, **shared)
    _show(scores, output, "overlay.png")
    say(f"Review the results with: {_review_command(output)}")


@o.with_shared_options(ignoring=("seed", "scheduler"))
def evaluate(
    predicted: Annotated[Path, Argument(metavar="PREDICTED", help="A label map, or a folder.")],
    truth: Annotated[
        Path, Argument(metavar="TRUTH", help="The true labels, under the same names.")
    ],
    output: o.OptionalOutput = None,
    images: Annotated[
        Path | None, Option("--images", metavar="SCANS", help="Scans to draw the pictures on.")
    ] = None,
    names: Annotated[
        Path | None,
        Option("--names", metavar="FILE", help="A dataset.json or an ITK-SNAP label file."),
    ] = None,
    structures: o.Structures = None,
    overwrite: o.Overwrite = False,
    **shared: Any,
) -> None:
    """Score label maps: Dice, surface distances and volumes."""
    scores = atlasweave.evaluate(
        predicted,
        truth,
        output,
        images=images,
        names=names,
        structures=structures or (),
        overwrite=overwrite,
        **shared,
    )
    _show(scores, output, "scores.html")


@o.with_shared_options()
def crossval(
    dataset: o.Dataset,
    output: o.OptionalOutput = None,
    methods: Annotated[
        list[str] | None,
        Option(
            "--method",
            metavar="M[,PRESET][,FIELD=VALUE]",
            help=f"{o.METHODS_HELP} May be repeated.",
        ),
    ] = None,
    preset: o.Preset = DEFAULT_PRESET,
    changes: o.Changes = None,
    folds: Annotated[
        int | None,
        Option("--folds", metavar="K", help="0 is leave-one-out. Default: 5 with auto, else 0."),
    ] = None,
    only: Annotated[
        list[str] | None,
        Option("--only", metavar="NAME", help="Test this case only. May be repeated."),
    ] = None,
    structures: o.Structures = None,
    overwrite: o.Overwrite = False,
    **shared: Any,
) -> None:
    """Compare methods by cross-validation. With -o, it resumes."""
    comparison = atlasweave.crossval(
        dataset,
        output,
        methods=methods or DEFAULT_METHOD,
        preset=preset,
        options=parse_changes(changes or ()),
        folds=folds,
        only=only or (),
        structures=structures or (),
        overwrite=overwrite,
        **shared,
    )
    _show(comparison, output, "crossval.html")


def _review_command(demo: Path) -> str:
    places = demo / "library", demo / "dataset/imagesTs", "-o", demo / "labels"
    quoted = subprocess.list2cmdline if os.name == "nt" else shlex.join
    is_off_path = Path(sys.argv[0]).stem == "atlasweave" and not shutil.which("atlasweave")
    return quoted([sys.argv[0] if is_off_path else "atlasweave", "review", *map(str, places)])


def _show(scores: Evaluation | Comparison, output: Path | None, main_file: str) -> None:
    for figures in scores.tables():
        table(figures.title, figures.header, figures.rows)
    warn(scores.notes)
    if output:
        say(f"See {output / main_file}")
