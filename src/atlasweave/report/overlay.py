"""Three planes through a scan, with its labels on top. Quick enough to draw for every scan."""

from collections.abc import Sequence
from functools import cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from atlasweave.formats.structures import colour_of
from atlasweave.image.grid import Box, Grid, bounding_box
from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import LabelMap, Scan, Structure

# By the canonical axis that a plane cuts: its left, right, top and bottom. Radiological convention.
_MARKS = "RLAP", "RLSI", "APSI"
_SURVEY_VOXELS = 64
_MARGIN = 0.2
_FILL = 0.22
_LEGEND_ROW = 22


def overlay_jpeg(
    scan: Scan | None,
    labels: LabelMap,
    structures: Sequence[Structure],
    *,
    truth: LabelMap | None = None,
) -> bytes:
    """`draw_overlay` at the report's size."""
    stream = BytesIO()
    draw_overlay(scan, labels, structures, truth=truth).save(
        stream, "JPEG", quality=75, subsampling=0
    )
    return stream.getvalue()


def draw_overlay(
    scan: Scan | None,
    labels: LabelMap,
    structures: Sequence[Structure],
    *,
    truth: LabelMap | None = None,
    side: int = 224,
) -> Image.Image:
    """Axial, coronal and sagittal squares of `side` pixels, at one scale, around the labels.

    Labels are coloured, and the truth is outlined in white. All volumes lie on one grid, in any
    axis order, and hold the ids of `structures`. Without a scan, the ground is black.
    """
    orientation = Orientation.of(labels.grid)
    maps = [orientation.turn(each.voxels) for each in (labels, truth) if each is not None]
    box, slices = _view(maps, orientation.grid)
    extent_mm = orientation.grid.crop(box).extent_mm
    pixels = np.maximum(np.round(extent_mm / extent_mm.max() * side), 1).astype(int).tolist()

    i, j, k = (at - span.start for at, span in zip(slices, box, strict=True))
    cuts = np.s_[i], np.s_[:, j], np.s_[:, :, k]

    def planes(voxels: np.ndarray) -> list[np.ndarray]:
        return [np.flip(voxels[box][cut]) for cut in cuts]

    ids = [planes(each) for each in maps]
    greys = _greys(planes(orientation.turn(scan.voxels)), ids[-1]) if scan else None
    known = {structure.id: structure for structure in structures}
    picture = Image.new("RGB", (3 * side, side))
    for axis in range(3):
        height, width = pixels[:axis] + pixels[axis + 1 :]
        ground = Image.fromarray(greys[axis]) if greys else Image.new("L", (1, 1))
        panel = np.array(ground.resize((width, height), Image.Resampling.BILINEAR).convert("RGB"))
        _paint(panel, ids[0][axis], known)
        if truth:
            panel[_outline(_stretched(ids[1][axis], height, width))] = 255
        corner = axis * side + (side - width) // 2, (side - height) // 2
        picture.paste(Image.fromarray(panel), corner)
    picture.paste(_marks(side), mask=_marks(side))
    return picture


def with_legend(pictures: Sequence[Image.Image], structures: Sequence[Structure]) -> Image.Image:
    """Overlays one above another, with a line that names a few structures in their colours."""
    width, height = pictures[0].size
    figure = Image.new("RGB", (width, len(pictures) * height + 2 * _LEGEND_ROW))
    for row, picture in enumerate(pictures):
        figure.paste(picture, (0, row * height))
    entries = [(each.name, colour_of(each)) for each in structures] + [("truth", (255, 255, 255))]
    font = ImageFont.load_default(0.7 * _LEGEND_ROW)
    for n, (name, colour) in enumerate(entries):
        position = (n + 0.5) * width / len(entries), figure.height - _LEGEND_ROW
        ImageDraw.Draw(figure).text(position, name, colour, font, anchor="mm")
    return figure


def _view(maps: Sequence[np.ndarray], grid: Grid) -> tuple[Box, list[int]]:
    """A box around the labels, and along each axis the slice that shows the most of them."""
    strides = np.maximum(np.array(grid.shape) // _SURVEY_VOXELS, 1)
    for steps in strides, np.ones(3, int):  # tiny labels may fall between the surveyed voxels
        samples = np.stack([each[:: steps[0], :: steps[1], :: steps[2]] for each in maps])
        if found := bounding_box(samples.max(axis=0)):
            break
    else:
        return grid.whole, [n // 2 for n in grid.shape]
    _, *positions = where = np.nonzero(samples)
    ids, which = np.unique(samples[where], return_inverse=True)
    slices = []
    for along, step in zip(positions, steps, strict=True):
        areas = np.bincount(along * len(ids) + which, minlength=(along.max() + 1) * len(ids))
        # The root favours many structures over one large one.
        slices.append(int(np.sqrt(areas).reshape(-1, len(ids)).sum(axis=1).argmax() * step))
    box = tuple(
        slice(span.start * step, min(span.stop * step, n))
        for span, step, n in zip(found, steps.tolist(), grid.shape, strict=True)
    )
    extent_mm = grid.crop(box).extent_mm
    field_mm = max((1 + 2 * _MARGIN) * extent_mm.max(), _MARGIN * grid.extent_mm.max())
    return grid.grow(box, (field_mm - extent_mm) / 2), slices


def _greys(planes: list[np.ndarray], labels: list[np.ndarray]) -> list[np.ndarray] | None:
    """Bytes, windowed around the labelled tissue so that air and bone do not flatten it."""
    values = np.concatenate([plane.ravel() for plane in planes]).astype(np.float32)
    labelled = np.concatenate([plane.ravel() for plane in labels]) != 0
    measured = np.isfinite(values)
    if not measured.any():
        return None
    low, high = np.percentile(values[measured], [1, 99.5])
    if (labelled & measured).any():
        darkest, brightest = np.percentile(values[labelled & measured], [5, 95])
        spread = max(brightest - darkest, 0.1 * (high - low))
        low, high = max(low, darkest - 1.5 * spread), min(high, brightest + 0.7 * spread)
    scale = 255 / (high - low) if high > low else 0
    clean = (np.nan_to_num(plane, nan=low, posinf=low, neginf=low) for plane in planes)
    return [np.clip((plane - low) * scale, 0, 255).astype(np.uint8) for plane in clean]


def _paint(panel: np.ndarray, plane: np.ndarray, known: dict[int, Structure]) -> None:
    ids, which = np.unique(plane, return_inverse=True)
    palette = np.array([colour_of(known.get(n) or Structure(n, "")) for n in ids.tolist()])
    inside, which = (_stretched(each, *panel.shape[:2]) for each in (plane != 0, which))
    panel[inside] = (1 - _FILL) * panel[inside] + _FILL * palette[which[inside]]
    outline = _outline((which + 1) * inside)
    panel[outline] = palette[which[outline]]


def _stretched(plane: np.ndarray, height: int, width: int) -> np.ndarray:
    rows = ((np.arange(height) + 0.5) * plane.shape[0] / height).astype(int)
    columns = ((np.arange(width) + 0.5) * plane.shape[1] / width).astype(int)
    return plane[rows][:, columns]


def _outline(plane: np.ndarray) -> np.ndarray:
    """The labelled pixels beside another label."""
    padded = np.pad(plane, 1, mode="edge")
    neighbours = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    return (plane != 0) & np.any([plane != each for each in neighbours], axis=0)


@cache
def _marks(side: int) -> Image.Image:
    marks = Image.new("RGBA", (3 * side, side))
    draw, font, inset = ImageDraw.Draw(marks), ImageFont.load_default(side // 17), side // 24
    places = (
        (inset, side / 2),
        (side - inset, side / 2),
        (side / 2, inset),
        (side / 2, side - inset),
    )
    for axis, letters in enumerate(_MARKS):
        for letter, (x, y) in zip(letters, places, strict=True):
            at = axis * side + x, y
            draw.text(at, letter, "white", font, anchor="mm", stroke_width=2, stroke_fill="black")
        if axis:
            draw.line([axis * side, 0, axis * side, side], "black", 3)
    return marks
