"""The command line: arguments, progress and messages."""

import atexit
import gc
import logging
import os
import signal
import sys
from types import FrameType

from atlasweave.cli.printing import WarningPrinter, error, say_aside
from atlasweave.runtime.errors import InputError
lazy from atlasweave.cli.commands import app
lazy from atlasweave.cli.wildcards import expand_wildcards

_INTERRUPTED = 130
_WARNINGS = WarningPrinter()


def main() -> None:
    # Idle BLAS threads spin at start-up, and our own pool does the threading.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGINT, _interrupt)
    # Numba's many long-lived objects make each collection slow, the last one at exit included.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    sys.exit(run(sys.argv[1:]))


def run(arguments: list[str]) -> int:
    """Run a command line, and return its exit status."""
    logging.getLogger("atlasweave").addHandler(_WARNINGS)
    try:
        app(expand_wildcards(app, arguments), prog_name="atlasweave")
    except SystemExit as ending:
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except InputError as problem:
        error(str(problem))
    except MemoryError:
        error("Out of memory. Try fewer threads with --threads.")
    except OSError as problem:
        place = f"{problem.filename}: " if problem.filename else ""
        error(f"{place}{problem.strerror or problem}. Mend that and run the command again.")
    return 1


def _interrupt(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    say_aside("\nStopping after the work in hand (Ctrl-C stops at once). Run it again to resume.")
    raise KeyboardInterrupt
