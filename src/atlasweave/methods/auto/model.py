"""What `auto` has learned, and how it is stored as plain arrays."""

from dataclasses import dataclass

import numpy as np

from atlasweave.learning.perceptron import Perceptron
from atlasweave.library.arrays import Arrays
from atlasweave.methods.auto.network import Network
from atlasweave.methods.auto.quality import QualityEstimator
from atlasweave.methods.auto.voting import MANY_VOTERS

EDITION = 7
"""Rises when stored settings or parameters stop fitting the code. Libraries then learn again."""


@dataclass(frozen=True, eq=False)
class Model:
    voters: int = MANY_VOTERS
    network: Network | None = None
    corrector: Perceptron | None = None
    in_one_piece: tuple[int, ...] = ()
    """The structures that the atlases draw as one piece."""
    quality: QualityEstimator | None = None

    def arrays(self) -> Arrays:
        parts = {
            "vote": {"voters": np.array([self.voters])},
            "network": self.network.arrays() if self.network else {},
            "corrector": self.corrector.arrays() if self.corrector else {},
            "clean_up": {"in_one_piece": np.array(self.in_one_piece, int)},
            "quality": vars(self.quality) if self.quality else {},
        }
        return {f"{part}-{name}": array for part in parts for name, array in parts[part].items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Model:
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            part, name = key.split("-")
            parts.setdefault(part, {})[name] = array
        if not parts:
            return cls()
        return cls(
            int(parts["vote"]["voters"][0]),
            Network.from_arrays(parts["network"]) if "network" in parts else None,
            Perceptron.from_arrays(parts["corrector"]) if "corrector" in parts else None,
            tuple(parts["clean_up"]["in_one_piece"].tolist()),
            QualityEstimator(**parts["quality"]) if "quality" in parts else None,
        )
