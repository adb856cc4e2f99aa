"""Structures' colours."""

import colorsys
from collections.abc import Iterable

from atlasweave.image.volumes import Structure

Colour = tuple[int, int, int]


def colour_of(structure: Structure) -> Colour:
    """A structure's own colour, or one that depends on its id alone."""
    if structure.colour:
        return structure.colour
    step = structure.id - 1
    hue = step * 0.381966 % 1  # the golden angle keeps neighbouring ids far apart
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.8, 0.55)[step // 5 % 2], (1, 0.8)[step // 8 % 2])
    return round(255 * red), round(255 * green), round(255 * blue)


def as_colour(parts: Iterable[float]) -> Colour:
    red, green, blue = (min(max(round(part), 0), 255) for part in parts)
    return red, green, blue
