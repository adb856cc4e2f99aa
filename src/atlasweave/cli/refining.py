"""The command that spreads corrections."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit

import atlasweave
from atlasweave.cli import options as o
from atlasweave.cli.segmenting import sum_up


@o.with_shared_options(ignoring=("seed",))
def refine(
    library: o.Library,
    scans: Annotated[list[Path], Argument(metavar="SCAN", help="As given to `segment`.")],
    output: o.Output,
    **shared: Any,
) -> None:
    """Spread the edits in DIR's label maps to the slices around them."""
    try:
        results = atlasweave.refine(library, scans, output, **shared)
    except atlasweave.SomeScansFailed as failure:
        results = failure.results
    sum_up(results, output)
    raise Exit(1 if results.failures else 0)
