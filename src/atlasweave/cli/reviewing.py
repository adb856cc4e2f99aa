"""The command that serves the review page."""

import signal
import sys
from pathlib import Path
from types import FrameType
from typing import Annotated, Any

from typer import Argument, Option

import atlasweave
from atlasweave.cli import options as o
from atlasweave.cli.printing import say, say_aside, warn


@o.with_shared_options(ignoring=("seed", "same_grid"))
def review(
    library: o.Library,
    scans: Annotated[
        list[Path], Argument(metavar="SCAN", help="The scans, as they were given to `segment`.")
    ],
    output: o.Output,
    port: Annotated[
        int | None,
        Option("--port", min=0, max=65535, metavar="N", help="Default: 8642, or any free one."),
    ] = None,
    no_browser: Annotated[
        bool, Option("--no-browser", help="Only print the page's address.")
    ] = False,
    **shared: Any,
) -> None:
    """Judge and correct the results in DIR, in a browser."""
    with atlasweave.review(
        library, scans, output, port=port, browser=not no_browser, **shared
    ) as server:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, _stop)
        say(server.url)
        sys.stdout.flush()
        tunnel = f"ssh -L {server.port}:127.0.0.1:{server.port} HOST"
        say_aside(f"Open that address; from another machine, after `{tunnel}`. Ctrl-C stops.")
        server.wait()
    warn(server.problems)


def _stop(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    say_aside("\nFinishing the tables and the report (Ctrl-C stops at once; all edits are saved).")
    raise KeyboardInterrupt
