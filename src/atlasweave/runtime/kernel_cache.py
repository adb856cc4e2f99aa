"""A disk cache of kernels that is keyed on everything they are compiled from.

Numba's own key is the kernel's file. But the machine code also holds the kernels, inlined
functions, intrinsics and constants of other files, so their old versions would outlive an upgrade.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache

from atlasweave.runtime.hashes import digest, file_hash, fingerprint


class KernelCache(FunctionCache):
    """Raises RuntimeError, as Numba's does, if no cache folder is writable."""

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher.py_func)
        self._dispatcher = dispatcher

    @cached_property
    def sources(self) -> str:
        """Taken at the first call, as a kernel may use names that are defined below it."""
        packages = {"atlasweave", _package(self._dispatcher.py_func.__module__)}
        described = _describe(self._dispatcher, packages, seen=set())
        return digest(np.__version__, vars(numba.config)["BOUNDSCHECK"], *described)

    def _index_key(self, sig: Any, codegen: Any) -> tuple[Any, ...]:
        return (*super()._index_key(sig, codegen), self.sources)

    def _guard_against_spurious_io_errors(self) -> Any:
        # A full disk, or another user's files, cost a compilation and not the run.
        return suppress(OSError)


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


@cache
def _source_hash(path: str) -> str | None:
    return file_hash(Path(path))


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def _describe(value: Any, packages: set[str], seen: set[object]) -> Iterator[object]:
    """What a value adds to compiled code, in terms that are the same in every process.

    Functions of `packages` are followed into all that they use. Others are only named.
    """
    parts: list[Any] = []
    if hasattr(value, "targetoptions"):  # a kernel or an inlined function
        parts = [value.targetoptions, value.py_func]
    elif isinstance(value, FunctionType) and _package(value.__module__) in packages:
        if value not in seen:
            seen.add(value)
            # The file counts too, as it may register operators for the types that it defines.
            parts = [_source_hash(value.__code__.co_filename), *_used_by(value, packages)]
        yield value.__qualname__
    elif isinstance(value, CodeType):
        # The code in memory is older than its file if an upgrade came during this run.
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, np.ndarray):
        yield fingerprint(value)
    elif isinstance(value, tuple | list):
        yield type(value).__name__, len(value), getattr(value, "_fields", ())
        parts = list(value)
    elif isinstance(value, dict):
        parts = list(value.items())
    elif isinstance(value, set | frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        yield value.__qualname__
        if _package(value.__module__) in packages:
            yield _source_hash(inspect.getfile(value))
    elif hasattr(value, "__wrapped__"):  # an intrinsic
        parts = [value.__wrapped__]
    elif inspect.isroutine(value):
        yield value.__module__, value.__qualname__
    else:
        yield value
    for part in parts:
        yield from _describe(part, packages, seen)


def _used_by(function: FunctionType, packages: set[str]) -> Iterator[Any]:
    """A function's code, defaults and closure, and the globals that it names."""
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield from (cell.cell_contents for cell in function.__closure__ or ())
    names = sorted({name for code in _code_within(function.__code__) for name in code.co_names})
    namespaces = [function.__globals__]
    for namespace in namespaces:  # grows, to follow `module.name`
        for value in (namespace[name] for name in names if name in namespace):
            yield value
            is_followed = isinstance(value, ModuleType) and _package(value.__name__) in packages
            if is_followed and not any(vars(value) is known for known in namespaces):
                namespaces.append(vars(value))
