"""What the verbs have in common."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from atlasweave.formats.files import one_line, portable
from atlasweave.formats.scans import ReadOptions
from atlasweave.image.volumes import Structure
from atlasweave.runtime.bars import progress_display
from atlasweave.runtime.errors import InputError
from atlasweave.runtime.execution import Scheduler, running
from atlasweave.runtime.progress import Listener, listening

PathLike = str | os.PathLike[str]

Progress = bool | Listener
"""True shows bars; a function is called with a task's title, its steps done, and its steps."""

Structures = str | int | Iterable[str | int]
"""Names, aliases or ids."""

_SEEDS = range(2**31)


@contextmanager
def working(threads: int | None, scheduler: Scheduler, progress: Progress) -> Iterator[None]:
    with running(threads=threads, scheduler=scheduler), ExitStack() as stack:
        if progress:
            listener = progress if callable(progress) else stack.enter_context(progress_display())
            stack.enter_context(listening(listener))
        yield


def is_path(value: Any) -> TypeGuard[PathLike]:
    return isinstance(value, str | os.PathLike)


def as_path(path: PathLike) -> Path:
    if not is_path(path):
        raise InputError(f"A path is needed, not {type(path).__name__}.")
    return Path(path).expanduser()


def as_source(source: Any) -> Any:
    return as_path(source) if is_path(source) else source


def as_list(given: Any) -> list[Any]:
    """A pair that starts with an array is one image, with its affine."""
    if isinstance(given, list | tuple) and not (given and isinstance(given[0], np.ndarray)):
        return list(given)
    return [given]


def read_options(
    channel: int | None, series: str | None, same_grid: bool = False, structures: Structures = ()
) -> ReadOptions:
    """Records hold these, and a script may pass a NumPy integer or a series number."""
    if not isinstance(channel, Integral | None):
        raise InputError(f"A channel is picked by its number, from 0, not as {channel!r}.")
    channel = channel if channel is None else int(channel)
    return ReadOptions(channel, series and str(series), same_grid, chosen_names(structures))


def structures_named(names: Mapping[int, str]) -> tuple[Structure, ...]:
    if not (isinstance(names, Mapping) and all(str(label).isdecimal() for label in names)):
        raise InputError('Give names by label id, as in names={1: "liver"}.')
    return tuple(Structure(int(n), one_line(str(name))) for n, name in names.items() if int(n))


def chosen_names(structures: Structures | None) -> tuple[str, ...]:
    if structures is None:
        return ()
    given = structures if isinstance(structures, Iterable) else [structures]
    return (structures,) if isinstance(structures, str) else tuple(map(str, given))


def checked_seed(seed: int) -> int:
    if seed not in _SEEDS:
        raise InputError(f"The seed must be a whole number from 0 to {_SEEDS[-1]}, not {seed}.")
    return int(seed)


def checked_name(name: str) -> str:
    """A name that is valid for a file on every system. One that looks like a path is refused."""
    name = str(name)
    if not name.strip() or name.startswith(".") or any(char in name for char in "/\\\0"):
        raise InputError(f"{name!r} cannot name a scan. Use no slash and no leading dot.")
    return portable(name)
