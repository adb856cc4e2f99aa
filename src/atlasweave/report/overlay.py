"""Planes through a scan, with its labels on top. Quick enough to draw for every scan."""

from collections.abc import Sequence
from functools import cache
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from atlasweave.formats.oriented import side_letters
from atlasweave.formats.structures.colours import colour_of
from atlasweave.image.grid import Box, Grid
from atlasweave.image.intensity import Window
from atlasweave.image.modality import is_hounsfield
from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.report.framing import display_window, slice_axis, survey

type Cut = tuple[int, int]
"""A canonical axis, and a slice along it."""

_OWN_SLICES = 6
_REPORT_SIDE = 180
_MARGIN = 0.2
_FILL = 0.22
_LEGEND_ROW = 22


def overlay_jpeg(
    scan: Scan | None,
    labels: LabelMap,
    structures: Sequence[Structure],
    *,
    truth: LabelMap | None = None,
    oriented: bool = False,
) -> bytes:
    """The report's picture: six of the scan's own slices, and a plane across them each way.

    Sides get letters only if the scan's file says how it is `oriented`.
    """
    overlay = _Overlay(scan, labels, structures, truth)
    own = slice_axis(labels.grid)
    first, second = ((axis, overlay.richest[axis]) for axis in range(3) if axis != own)
    slices = [(own, index) for index in overlay.spread_along(own, _OWN_SLICES)]
    half = _OWN_SLICES // 2
    rows = [*slices[:half], first], [*slices[half:], second]
    stream = BytesIO()
    overlay.draw(rows, _REPORT_SIDE, oriented).save(stream, "JPEG", quality=75, subsampling=0)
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
    overlay = _Overlay(scan, labels, structures, truth)
    return overlay.draw([list(enumerate(overlay.richest))], side, oriented=True)


class _Overlay:
    """The part of a scan around its labels, in canonical orientation."""

    def __init__(
        self,
        scan: Scan | None,
        labels: LabelMap,
        structures: Sequence[Structure],
        truth: LabelMap | None,
    ) -> None:
        orientation = Orientation.of(labels.grid)
        maps = [orientation.turn(each.voxels) for each in (labels, truth) if each is not None]
        self._labelled, self.richest = survey(maps)
        box = _square_around(self._labelled, orientation.grid)
        self._box, self._extent_mm = box, orientation.grid.crop(box).extent_mm
        self._maps = maps
        self._scan = orientation.turn(scan.voxels) if scan else None
        self._is_ct = scan is not None and is_hounsfield(scan)
        self._letters = side_letters(labels.grid)
        self._known = {structure.id: structure for structure in structures}

    def spread_along(self, axis: int, count: int) -> list[int]:
        """Slices at even steps through the labels, from the end that is shown on top or left."""
        span = self._labelled[axis]
        shares = (np.arange(count)[::-1] + 0.5) / count
        return list(dict.fromkeys((span.start + shares * (span.stop - span.start)).astype(int)))

    def draw(self, rows: Sequence[Sequence[Cut]], side: int, oriented: bool) -> Image.Image:
        scale = side / self._extent_mm.max()
        pixels = np.maximum(np.round(self._extent_mm * scale), 1).astype(int).tolist()
        window = self._window([cut for row in rows for cut in row])
        columns = max(map(len, rows))
        picture = Image.new("RGB", (columns * side, len(rows) * side))
        for row, cuts in enumerate(rows):
            # The last of a short row stays in the last column.
            for column, cut in zip([*range(len(cuts) - 1), columns - 1], cuts, strict=True):
                height, width = pixels[: cut[0]] + pixels[cut[0] + 1 :]
                square = Image.new("RGB", (side, side))
                corner = (side - width) // 2, (side - height) // 2
                square.paste(self._panel(cut, window, height, width), corner)
                marks = _marks(side, *(self._letters[cut[0]] if oriented else ()))
                square.paste(marks, mask=marks)
                picture.paste(square, (column * side, row * side))
        return picture

    def _plane(self, voxels: np.ndarray, cut: Cut) -> np.ndarray:
        axis, index = cut
        return np.flip(np.moveaxis(voxels[self._box], axis, 0)[index - self._box[axis].start])

    def _window(self, cuts: Sequence[Cut]) -> Window:
        if self._scan is None:
            return 0, 1
        values, labels = (
            np.concatenate([self._plane(voxels, cut).ravel() for cut in cuts])
            for voxels in (self._scan, self._maps[-1])
        )
        return display_window(values, labels != 0, is_ct=self._is_ct)

    def _panel(self, cut: Cut, window: Window, height: int, width: int) -> Image.Image:
        ground, (low, high) = Image.new("L", (1, 1)), window
        if self._scan is not None:
            shares = (self._plane(self._scan, cut) - low) / (high - low)
            ground = Image.fromarray((255 * np.nan_to_num(shares).clip(0, 1)).astype(np.uint8))
        panel = np.array(ground.resize((width, height), Image.Resampling.BILINEAR).convert("RGB"))
        labels, *truths = (self._plane(voxels, cut) for voxels in self._maps)
        _paint(panel, labels, self._known)
        for truth in truths:
            panel[_outline(_stretched(truth, height, width))] = 255
        return Image.fromarray(panel)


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


def _square_around(box: Box, grid: Grid) -> Box:
    extent_mm = grid.crop(box).extent_mm
    field_mm = max((1 + 2 * _MARGIN) * extent_mm.max(), _MARGIN * grid.extent_mm.max())
    return grid.grow(box, (field_mm - extent_mm) / 2)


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
def _marks(side: int, *letters: str) -> Image.Image:
    """A square's frame, and any letters for its left, right, top and bottom."""
    marks = Image.new("RGBA", (side, side))
    draw, font = ImageDraw.Draw(marks), ImageFont.load_default(max(side // 17, 1))
    draw.rectangle([0, 0, side - 1, side - 1], outline="black")
    places = (4, side / 2), (side - 4, side / 2), (side / 2, 4), (side / 2, side - 4)
    for text, at, anchor in zip(letters, places, ("lm", "rm", "mt", "mb"), strict=False):
        draw.text(at, text, "white", font, anchor, stroke_width=2, stroke_fill="black")
    return marks
