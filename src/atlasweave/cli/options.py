"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from atlasweave.pipeline.methods import METHOD_NAMES

METHODS_HELP = f"One of: {', '.join(METHOD_NAMES)}."

Dataset = Annotated[
    Path,
    Argument(
        metavar="DATASET",
        help="A folder with images/ and labels/, a Decathlon or nnU-Net folder, or a CSV of pairs.",
    ),
]
Library = Annotated[Path, Argument(metavar="LIBRARY", help="A folder made by `build`.")]

Output = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder for results.")]
OptionalOutput = Annotated[
    Path | None, Option("--output", "-o", metavar="DIR", help="A folder for tables and a report.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Also replace files that others wrote or changed.")
]

Preset = Annotated[
    str, Option("--preset", metavar="NAME", help="Named settings; `methods` lists them.")
]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="FIELD=VALUE", help="Change one setting. May be repeated."),
]

Channel = Annotated[
    int | None,
    Option("--channel", min=0, metavar="N", help="The channel or time point to read, from 0."),
]
Series = Annotated[
    str | None,
    Option("--series", metavar="ID", help="The DICOM series to read: its number or UID."),
]
SameGrid = Annotated[
    bool, Option("--same-grid", help="Labels lie on their scan's grid, whatever their header says.")
]

Threads = Annotated[
    int | None,
    Option("--threads", min=1, metavar="N", help="Default: the cores that the process may use."),
]
Seed = Annotated[int, Option("--seed", min=0, metavar="N", help="Seeds all random choices.")]
Scheduler = Annotated[
    str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler.")
]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]

# Every command takes the common options, so that a script can pass one set to all of them.
UnusedSeed = Annotated[int, Option("--seed", hidden=True)]
UnusedScheduler = Annotated[str | None, Option("--scheduler", hidden=True)]
UnusedQuiet = Annotated[bool, Option("--quiet", "-q", hidden=True)]
