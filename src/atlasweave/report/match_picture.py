"""A picture of two scans in which matched supervoxels share a colour."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from atlasweave.localisation.voting import TargetSupervoxels
from atlasweave.matching.pairing import Pairing

_SIDE = 360
_AIR = 4
_PLANES = "axial", "coronal", "sagittal"


def draw_matches(pairing: Pairing) -> Image.Image:
    """Three planes of the source above three of the target, through corresponding points.

    Air, and target supervoxels that have no match, stay grey.
    """
    source, target, matches = pairing.source, pairing.target, pairing.matches
    palette = np.random.default_rng(0).uniform(30, 255, (len(source.voters), 3))
    matched = np.where(matches.shares[:, :1] > 0, palette[matches.sources[:, 0]], np.nan)
    lit = target.informative
    weights = matches.confidence[lit, 0] + 1e-9
    centre_mm = np.average(target.supervoxels.centres_mm[lit], axis=0, weights=weights)
    pixels_per_mm = _SIDE / max(found.scan.grid.extent_mm.max() for found in (source, target))

    picture = Image.new("RGB", (3 * _SIDE, 2 * _SIDE))
    rows = (
        ("source", source, palette, pairing.warp.apply(centre_mm)),
        ("target", target, matched, centre_mm),
    )
    for row, (name, side, colours, point_mm) in enumerate(rows):
        for axis, plane in enumerate(_PLANES):
            panel = _panel(side, colours, axis, point_mm, pixels_per_mm)
            left, top = axis * _SIDE, row * _SIDE
            picture.paste(
                panel, (left + (_SIDE - panel.width) // 2, top + (_SIDE - panel.height) // 2)
            )
            ImageDraw.Draw(picture).text(
                (left + 6, top + 4),
                f"{name}, {plane}",
                "white",
                ImageFont.load_default(15),
                stroke_width=2,
                stroke_fill="black",
            )
    return picture


def _panel(
    side: TargetSupervoxels,
    colours: np.ndarray,
    axis: int,
    point_mm: np.ndarray,
    pixels_per_mm: float,
) -> Image.Image:
    grid = side.scan.grid
    at = round(grid.to_index(point_mm)[axis])
    grey = side.scan.voxels.take(at, axis, mode="clip")[..., None]
    tint = colours[side.supervoxels.indices.take(at, axis, mode="clip")]
    pixels = np.where(np.isnan(tint) | (grey <= _AIR), grey, 0.45 * grey + 0.55 * tint).astype(
        np.uint8
    )
    height, width = (
        np.ceil(np.delete(grid.extent_mm, axis) * pixels_per_mm - 1e-6).astype(int).tolist()
    )
    # Flipped to the radiological convention.
    return Image.fromarray(pixels[::-1, ::-1]).resize((width, height), Image.Resampling.NEAREST)
