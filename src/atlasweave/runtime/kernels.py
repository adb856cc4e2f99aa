"""How hot loops are compiled."""

from collections.abc import Callable
from typing import Any

import numba

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_FAST_MATH = {"reassoc", "contract", "nsz", "arcp"}


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a serial loop that is cached on disk and releases the GIL."""
    compiler = numba.njit(cache=True, nogil=True, fastmath=_FAST_MATH, error_model="numpy")
    return compiler(function)


def inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a small function into each kernel that calls it."""
    return numba.njit(inline="always", fastmath=_FAST_MATH, error_model="numpy")(function)
