"""What `auto` has learned, and how it is stored as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from atlasweave.library.arrays import Arrays
from atlasweave.methods.auto.quality import QualityEstimator

EDITION = 6
"""Rises when stored settings or parameters stop fitting the code. Libraries then learn again."""


@dataclass(frozen=True, eq=False)
class Model:
    stages: Mapping[str, Arrays]
    """The parameters of each stage that proved to help, by its name."""
    quality: QualityEstimator | None

    def arrays(self) -> Arrays:
        parts = {**self.stages, "quality": vars(self.quality) if self.quality else {}}
        return {f"{part}-{name}": array for part in parts for name, array in parts[part].items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Model:
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            part, name = key.split("-")
            parts.setdefault(part, {})[name] = array
        quality = QualityEstimator(**parts.pop("quality")) if "quality" in parts else None
        return cls(parts, quality)
