"""Making an output folder, and writing to it without harm to what is there."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from atlasweave.formats.files import ending_of
from atlasweave.results.checksums import CHECKSUMS, FileGroup
from atlasweave.runtime.atomic import unfinished_in
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.locks import discard, in_use


@contextmanager
def output_folder(folder: Path) -> Iterator[None]:
    """Make or reuse a folder for results, and clear away what killed runs have left in it."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: it is a file. Name a folder for the results with -o.")
    is_new = not folder.exists()
    if is_new and ending_of(folder):
        raise InputError(f"{folder}: -o takes a folder, not a file's name. Leave the ending out.")
    folder.mkdir(parents=True, exist_ok=True)
    discard(folder, unfinished_in(folder, folder / CHECKSUMS))
    try:
        with in_use(folder):
            yield
        discard(folder, unfinished_in(folder, folder / CHECKSUMS))  # of workers that died meanwhile
    finally:
        if is_new:
            with suppress(OSError):  # unless it holds results
                folder.rmdir()


@contextmanager
def publishing(
    folder: Path, names: Sequence[str], *, overwrite: bool, inputs: Iterable[object] = ()
) -> Iterator[Path]:
    """Yield a stand-in for an output folder. Others' files among `names` are refused at once.

    The files replace the last group that had the same first name.
    """
    protect_inputs(folder, names, inputs)
    with output_folder(folder):
        group = FileGroup.of(folder, names[0])
        if not overwrite:
            group.refuse_foreign(names)
        with group.replacing(overwrite=overwrite) as draft:
            yield draft


def protect_inputs(folder: Path, names: Iterable[str], inputs: Iterable[object]) -> None:
    """Refuse to write any of `names` over an input, under whatever spelling or link."""
    taken = {_identity(source) for source in inputs if isinstance(source, Path)} - {None}
    for name in names:
        if _identity(folder / name) in taken:
            raise InputError(
                f"{folder / name}: it is an input, and a result would replace it. "
                "Name another folder with -o."
            )


def _identity(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
