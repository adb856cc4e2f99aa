"""The commands that check data sets and keep libraries."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import atlasweave
from atlasweave.cli import options as o
from atlasweave.cli.printing import counted, error, say, table, warn
lazy from atlasweave.evaluation.table import cell
lazy from atlasweave.formats.files import listed
lazy from atlasweave.library.summary import LibraryInfo


@o.with_shared_options(ignoring=("seed", "scheduler"))
def check(
    dataset: o.Dataset,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Draft a dataset.json, to edit."),
    ] = None,
    structures: o.Structures = None,
    **shared: Any,
) -> None:
    """List every problem in a data set, with its fix."""
    problems = atlasweave.check(dataset, output, structures=structures or (), **shared)
    errors = [str(problem) for problem in problems if problem.severity == "error"]
    error("\n".join(errors))
    warn(str(problem) for problem in problems if problem.severity != "error")
    counts = counted(len(errors), "error"), counted(len(problems) - len(errors), "warning")
    say(f"{dataset}: {', '.join(counts)}.")
    raise Exit(1 if errors else 0)


@o.with_shared_options()
def build(
    dataset: o.Dataset,
    output: Annotated[Path, Option("--output", "-o", metavar="LIBRARY", help="The new folder.")],
    unlabelled: Annotated[
        list[Path] | None,
        Option("--unlabelled", metavar="SCANS", help="Also learn from these. May be repeated."),
    ] = None,
    mirror: Annotated[
        bool, Option("--mirror", help="Also use each atlas with left and right exchanged.")
    ] = False,
    structures: o.Structures = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Learn again, and drop all that DATASET lacks.")
    ] = False,
    **shared: Any,
) -> None:
    """Turn labelled scans into a library."""
    _describe(
        atlasweave.build(
            dataset,
            output,
            unlabelled=unlabelled or None,
            mirror=mirror,
            structures=structures or (),
            overwrite=overwrite,
            **shared,
        )
    )


@o.with_shared_options(ignoring=("seed",))
def add(
    library: o.Library,
    image: Annotated[Path, Argument(metavar="IMAGES", help="A scan, or a folder of scans.")],
    labels: Annotated[Path, Argument(metavar="LABELS", help="Its labels, or a folder of theirs.")],
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Default: the image's name.")
    ] = None,
    subject: Annotated[
        str | None,
        Option("--subject", metavar="ID", help="Whose scan it is, as in a CSV of pairs."),
    ] = None,
    structures: o.Structures = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an atlas of that name.")
    ] = False,
    **shared: Any,
) -> None:
    """Add labelled scans to a library."""
    _describe(
        atlasweave.add(
            library,
            image,
            labels,
            name=name,
            subject=subject,
            structures=structures or (),
            overwrite=overwrite,
            **shared,
        )
    )


@o.with_shared_options(reading=False, ignoring=("seed",))
def remove(
    library: o.Library,
    name: Annotated[str, Argument(metavar="NAME", help="An atlas, as `info` lists it.")],
    **shared: Any,
) -> None:
    """Remove an atlas from a library."""
    _describe(atlasweave.remove(library, name, **shared))


@o.with_shared_options(reading=False, ignoring=("seed",))
def rename(
    library: o.Library,
    structure: Annotated[str, Argument(metavar="STRUCTURE", help="Its present name, or its id.")],
    name: Annotated[str, Argument(metavar="NAME", help="Its new name.")],
    **shared: Any,
) -> None:
    """Rename one of a library's structures."""
    _describe(atlasweave.rename(library, structure, name, **shared))


@o.with_shared_options(reading=False, ignoring=("seed",))
def info(library: o.Library, **shared: Any) -> None:
    """Describe a library, and check it for damage."""
    _describe(atlasweave.info(library, **shared))


def _describe(library: LibraryInfo) -> None:
    count, settings = len(library.atlases), library.settings
    say(f"{library.path}: {counted(count, 'atlas', 'atlases')}: {', '.join(library.atlases)}")
    if library.mirror:
        say("Each is also used mirrored, with left and right exchanged.")
    if library.channels != ("",):
        say(f"Channels: {', '.join(filter(None, library.channels)) or len(library.channels)}")
    window = settings.hounsfield_window
    say(
        f"Working grids of {settings.coarse_mm:g}, {settings.medium_mm:g} and "
        f"{settings.fine_mm:g} mm; "
        + ("CT, {:g} to {:g} HU".format(*window) if window else "each scan in its own window")
        + f"; seed {settings.seed}.\n"
    )
    rows = [
        (
            str(structure.id),
            structure.name,
            str(count - len(structure.missing_from)),
            *map(cell, (structure.expected_dice, *(structure.dice_range or (None, None)))),
            listed(list(structure.missing_from), 4),
        )
        for structure in library.structures
    ]
    header = "Id", "Structure", "Atlases", "Expected Dice", "Worst", "Best", "Missing from"
    columns = len(header) - (not any(row[-1] for row in rows))
    title = "Dice to expect, from labelling each atlas with the others"
    table(title, header[:columns], [row[:columns] for row in rows])
    warn(library.notes)
