"""Colours for structures that stay apart for readers with any kind of colour blindness."""

from functools import cache
from itertools import product

import numpy as np

from atlasweave.formats.structures.colours import Colour

# Normal vision, and Machado, Oliveira and Fernandes's (2009) protanopia, deuteranopia and
# tritanopia, on linear RGB.
_VISIONS = np.array(
    [
        np.eye(3),
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ]
)
# Ottosson's Oklab, in which distance stands for how different two colours look.
_TO_CONES = np.array([[0.412, 0.536, 0.051], [0.212, 0.681, 0.107], [0.088, 0.282, 0.630]])
_TO_OKLAB = np.array([[0.210, 0.794, -0.004], [1.978, -2.429, 0.451], [0.026, 0.783, -0.809]])

_FIRST = (86, 180, 233), (230, 159, 0)
"""Okabe and Ito's sky blue and orange."""
_LEAST_LIGHTNESS = 0.62
_LEAST_CHROMA = 0.12
"""With `_LEAST_LIGHTNESS`, what stands out from a grey scan."""
_COUNT = 160


def colour_at(position: int) -> Colour:
    """The earlier two positions are, the further apart are their colours."""
    return _palette()[position % _COUNT]


@cache
def _palette() -> list[Colour]:
    """Each colour is the furthest from those before it, for whoever confuses them most."""
    candidates = np.array([*_FIRST, *product(range(0, 256, 17), repeat=3)])
    linear = (candidates / 255) ** 2.2
    seen = np.cbrt((linear @ _VISIONS.mT).clip(0, 1) @ _TO_CONES.T) @ _TO_OKLAB.T
    lightness, chroma = seen[0, :, 0], np.hypot(seen[0, :, 1], seen[0, :, 2])
    gaps = np.where((lightness > _LEAST_LIGHTNESS) & (chroma > _LEAST_CHROMA), np.inf, 0)
    palette = []
    for position in range(_COUNT):
        chosen = position if position < len(_FIRST) else gaps.argmax()
        palette.append(tuple(candidates[chosen].tolist()))
        gaps = np.minimum(gaps, np.linalg.norm(seen - seen[:, [chosen]], axis=2).min(axis=0))
    return palette
