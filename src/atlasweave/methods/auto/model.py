"""What `auto` has learned, and how it is stored as plain arrays."""

from dataclasses import dataclass

import numpy as np

from atlasweave.learning.network import Network
from atlasweave.library.atlas import Arrays
from atlasweave.methods.auto.redraw import Redrawer
from atlasweave.methods.auto.trust import Trust
from atlasweave.runtime.errors import InputError

_EDITION = 2
"""Edition 1 had no U-Net. Every earlier edition must stay usable."""


@dataclass(frozen=True, eq=False)
class Model:
    networks: tuple[Network, ...] = ()
    """One for each round of the corrector that proved to help."""
    revisited: tuple[int, ...] = ()
    """The structures that get a second alignment."""
    in_one_piece: tuple[int, ...] = ()
    """The structures that gain from keeping only their largest piece."""
    trust: Trust | None = None
    redrawer: Redrawer | None = None

    def arrays(self) -> Arrays:
        parts = {f"round{n}": network.arrays() for n, network in enumerate(self.networks)}
        parts["trust"] = vars(self.trust) if self.trust else {}
        parts["unet"] = self.redrawer.arrays() if self.redrawer else {}
        parts["structures"] = {
            "revisited": np.array(self.revisited, int),
            "in_one_piece": np.array(self.in_one_piece, int),
        }
        parts["model"] = {"edition": np.array([_EDITION])}
        return {f"{part}-{name}": own for part in parts for name, own in parts[part].items()}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Model:
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            part, name = key.split("-")
            parts.setdefault(part, {})[name] = array
        if parts and parts.pop("model")["edition"] > _EDITION:
            raise InputError(
                "The library's corrector was trained by a newer release. Upgrade atlasweave, "
                "or run `atlasweave build` with --overwrite to train it again."
            )
        chosen = {name: tuple(own.tolist()) for name, own in parts.pop("structures", {}).items()}
        trust = Trust(**parts.pop("trust")) if "trust" in parts else None
        redrawer = Redrawer.from_arrays(parts.pop("unet")) if "unet" in parts else None
        networks = tuple(Network.from_arrays(parts[name]) for name in sorted(parts))
        return cls(networks, trust=trust, redrawer=redrawer, **chosen)
