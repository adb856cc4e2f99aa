"""What `auto` has learned, and how it is stored as plain arrays."""

from dataclasses import dataclass, field

import numpy as np

from atlasweave.learning.perceptron import Perceptron
from atlasweave.library.arrays import Arrays
from atlasweave.methods.auto.network import Network
from atlasweave.methods.auto.quality import QualityEstimator
from atlasweave.methods.auto.voting import MANY_VOTERS

EDITION = 8
"""Rises when stored settings or parameters stop fitting the code. Libraries then learn again."""


@dataclass(frozen=True, eq=False)
class Model:
    voters: int = MANY_VOTERS
    network: Network | None = None
    corrector: Perceptron | None = None
    in_one_piece: tuple[int, ...] = ()
    """The structures that the atlases draw as one piece."""
    quality: QualityEstimator = field(default_factory=lambda: QualityEstimator.fit([]))
    atlas_count: int = 0
    """How many there were when it was learned from the start."""

    def arrays(self) -> Arrays:
        parts = {
            "vote": {"counts": np.array([self.voters, self.atlas_count])},
            "network": self.network.arrays() if self.network else {},
            "corrector": self.corrector.arrays() if self.corrector else {},
            "clean_up": {"in_one_piece": np.array(self.in_one_piece, int)},
            "quality": self.quality.arrays(),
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
        voters, atlas_count = parts["vote"]["counts"].tolist()
        return cls(
            voters,
            Network.from_arrays(parts["network"]) if "network" in parts else None,
            Perceptron.from_arrays(parts["corrector"]) if "corrector" in parts else None,
            tuple(parts["clean_up"]["in_one_piece"].tolist()),
            QualityEstimator(**parts["quality"]),
            atlas_count,
        )
