"""Arguments and options that several commands share."""

from collections.abc import Callable, Collection
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from atlasweave.methods.registry import METHOD_NAMES

METHODS_HELP = f"One of: {', '.join(METHOD_NAMES)}."

Dataset = Annotated[
    Path,
    Argument(
        metavar="DATASET",
        help="A folder with images/ and labels/, a Decathlon or nnU-Net folder, a BIDS root, "
        "a DICOM export, or a CSV of pairs.",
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
Structures = Annotated[
    list[str] | None,
    Option("--structure", metavar="NAME", help="Keep only this name or id. May be repeated."),
]

Preset = Annotated[
    str, Option("--preset", metavar="NAME", help="Named settings; `methods` lists them.")
]
Changes = Annotated[
    list[str] | None,
    Option("--set", metavar="FIELD=VALUE", help="Change one setting. May be repeated."),
]

_COMMON = {
    "threads": Annotated[
        int | None,
        Option("--threads", min=1, metavar="N", help="Default: the cores the process may use."),
    ],
    "seed": Annotated[
        int | None, Option("--seed", min=0, metavar="N", help="Default: the library's, or 0.")
    ],
    "scheduler": Annotated[
        str | None, Option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler.")
    ],
    "progress": Annotated[
        bool, Option("--progress/--quiet", " /-q", show_default=False, help="Default: progress.")
    ],
}
_READING = {
    "channel": Annotated[
        int | None,
        Option("--channel", min=0, metavar="N", help="The channel or time point to read, from 0."),
    ],
    "series": Annotated[
        str | None,
        Option("--series", metavar="ID", help="A DICOM series' number or UID, or BIDS suffixes."),
    ],
    "same_grid": Annotated[
        bool, Option("--same-grid", help="Labels lie on their scan's grid, whatever they say.")
    ],
}
_DEFAULTS = {"progress": True, "same_grid": False}

Command = Callable[..., None]


def with_shared_options(
    *, reading: bool = True, ignoring: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Add the common options, and those for reading images, to a command's `**shared`.

    It also accepts the ones that it is `ignoring`, so that a script can pass one set to all.
    """
    kinds = (_READING if reading else {}) | _COMMON

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**given: Any) -> None:
            unused = {*ignoring, *(name for name in kinds if given[name] is None)}
            command(**{name: value for name, value in given.items() if name not in unused})

        *declared, _ = signature(command).parameters.values()
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=_DEFAULTS.get(name), annotation=kind)
            for name, kind in kinds.items()
        ]
        vars(run)["__signature__"] = Signature([*declared, *added])
        return run

    return decorate
