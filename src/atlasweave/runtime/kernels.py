"""How hot loops are compiled."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

from atlasweave.runtime.kernel_cache import KernelCache

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a serial loop that is cached on disk and releases the GIL."""
    dispatcher: Any = numba.njit(nogil=True, fastmath=_FAST_MATH, error_model="numpy")(function)
    with suppress(RuntimeError):  # with no writable cache folder, each run compiles for itself
        dispatcher._cache = KernelCache(dispatcher)
    return dispatcher


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a small function into each kernel that calls it."""
    return numba.njit(inline="always", fastmath=_FAST_MATH, error_model="numpy")(function)
