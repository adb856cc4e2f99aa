"""The program and its commands. Importing this loads no numerical library."""

from typing import Annotated

from typer import Exit, Option, Typer

from atlasweave import __version__
from atlasweave.cli import libraries, reviewing, segmenting, studies
from atlasweave.cli.printing import say

app = Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"atlasweave {__version__}")
        raise Exit


@app.callback()
def _program(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Multi-atlas segmentation of 3D CT and MR scans, on a CPU. For research use only."""


for _command in (
    studies.demo,
    libraries.check,
    libraries.build,
    libraries.add,
    libraries.remove,
    libraries.rename,
    libraries.info,
    segmenting.segment,
    segmenting.refine,
    reviewing.review,
    segmenting.match,
    studies.evaluate,
    studies.crossval,
    segmenting.methods,
):
    app.command()(_command)
