"""Units of length, as headers spell them."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Self

import numpy as np

from atlasweave.image.grid import Grid

_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "um": 1e-3, "nm": 1e-6, "in": 25.4}
_SPELLINGS = {
    "m": r"m|met(er|re)s?",
    "cm": r"cm|centimet(er|re)s?",
    "mm": r"mm|millimet(er|re)s?",
    # A micro sign in Latin-1 is decoded as U+FFFD, and ImageJ writes it as an escape.
    "um": r"(u|μ|\ufffd|\\u00b5)m|microns?|micromet(er|re)s?",
    "nm": r"nm|nanomet(er|re)s?",
    "in": r"in|inch(es)?",
}


def unit_named(text: str) -> str | None:
    """The short name of a unit of length, if the text is one."""
    word = unicodedata.normalize("NFKC", text).strip().lower()
    return next((unit for unit, pattern in _SPELLINGS.items() if re.fullmatch(pattern, word)), None)


@dataclass(frozen=True)
class SpaceUnits:
    """The unit of each axis of space. As a scan's header, it says that ITK ignores them."""

    names: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """From NRRD's `"um" "um" "um"`, if it has three units of length, or one for all."""
        names = [unit for word in re.findall(r'[^"\s]+', text) if (unit := unit_named(word))]
        names *= 3 if len(names) == 1 else 1
        return cls(tuple(names)) if len(names) == 3 else None

    def __str__(self) -> str:
        return " ".join(f'"{name}"' for name in self.names)

    @property
    def are_mm(self) -> bool:
        return set(self.names) == {"mm"}

    @property
    def mm(self) -> np.ndarray:
        return np.array([_MM_PER_UNIT[name] for name in self.names])

    def to_mm(self, grid: Grid) -> Grid:
        return Grid(grid.shape, np.diag([*self.mm, 1]) @ grid.affine)

    def from_mm(self, grid: Grid) -> Grid:
        return Grid(grid.shape, np.diag([*(1 / self.mm), 1]) @ grid.affine)
