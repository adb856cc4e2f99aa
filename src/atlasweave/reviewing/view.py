"""An open result as the page shows it: slices, and where to look first.

The page indexes voxels towards inferior, posterior and left, along the scan's nearest axes. So
each slice, read row by row, is in the radiological convention.
"""

import re
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, Literal

import numpy as np
from scipy.ndimage import distance_transform_edt

from atlasweave.formats.labels.reading import label_ids
from atlasweave.formats.oriented import side_letters, states_orientation
from atlasweave.formats.readers.stored import shape_text
from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.grid import Box
from atlasweave.image.intensity import sample_of
from atlasweave.image.modality import is_hounsfield
from atlasweave.image.orientation import Orientation
from atlasweave.image.volumes import Scan, Structure
from atlasweave.report.framing import display_window, slice_axis, survey
from atlasweave.results.records import Measurement
from atlasweave.reviewing.changes import Stroke
from atlasweave.reviewing.colours import colour_at
from atlasweave.runtime.errors import InputError
from atlasweave.workflows.editing import OpenResult, Voxels

type Layer = Literal["image", "labels", "uncertainty"]

_PLANES = "Axial", "Coronal", "Sagittal"
_MARGIN = 0.25
"""Around the labels, as a share of their extent."""


class View:
    def __init__(self, result: OpenResult) -> None:
        self.result, loaded = result, result.inputs.loaded
        canonical = Orientation.of(loaded.scan.grid).order
        self._order = AxisOrder(canonical.axes, tuple(sorted({0, 1, 2} - {*canonical.flipped})))
        self._grid = self._order.reindexed(loaded.scan.grid)
        self._slice_axis = slice_axis(loaded.scan.grid)
        self._is_oriented = states_orientation(loaded, result.inputs.request.source)
        self._found: tuple[str, set[int]] = "", set()
        self._uncertainty: np.ndarray | None = None
        self._uncertainty_count = 0
        self._opening = self._first_look()

    def describe(self) -> dict[str, Any]:
        """All that the page needs besides slices."""
        result = self.result
        structures = [
            asdict(each) | {"values": sorted(each.structure.values), "colour": colour_at(n)}
            for n, each in enumerate(self._measurements())
        ]
        notes = [note for note in result.record.notes if not result.record.corrected]
        if not self._is_oriented:
            notes.append("the header gives no orientation, so the sides have no letters")
        return self._opening | {
            "name": result.name,
            "revision": result.revision,
            "structures": structures,
            "volumes_ml": [{s.id: s.volume_ml for s in frame} for frame in result.record.frames],
            "notes": notes,
            "can_undo": bool(result.done),
            "can_redo": bool(result.undone),
            "uncertainty": None if self._uncertainty is None else self._uncertainty_count,
        }

    def set_uncertainty(self, voxels: np.ndarray | None) -> None:
        """Bytes on the scan's own grid."""
        self._uncertainty, self._uncertainty_count = voxels, self._uncertainty_count + 1

    def slice(self, layer: Layer, axis: int, index: int, channel: int, frame: int) -> np.ndarray:
        """In the smallest type that holds it exactly, of those that a browser has."""
        labels, channels = self._labels(frame), self.result.frames[frame].loaded.scan.channels
        image = channels[channel] if channel < len(channels) else None
        volume = {"image": image, "labels": labels, "uncertainty": self._uncertainty}
        if (voxels := volume[layer]) is None or index >= self._grid.shape[axis]:
            raise InputError("There is no such slice.")
        plane = np.ascontiguousarray(np.moveaxis(self._order.voxels(voxels), axis, 0)[index])
        if layer != "image":
            return plane.astype(np.float64) if plane.itemsize > 4 else plane
        with np.errstate(invalid="ignore"):
            whole = plane.astype(np.int16)
        return whole if np.array_equal(whole, plane) else plane

    def paint(self, stroke: Stroke) -> None:
        if stroke.image != self.result.scan_fingerprint:
            raise InputError("The stroke was drawn on another scan of this name.")
        known = {0}.union(*(each.structure.values for each in self._measurements()))
        if unknown := set(stroke.changes.values()) - known:
            raise InputError(f"There is no label {min(unknown)}.")
        self.result.paint(stroke.frame, self._voxels_of(stroke), stroke.changes)

    def _voxels_of(self, stroke: Stroke) -> Voxels:
        """Its indices on the scan's own grid."""
        shape = self._order.voxels(self._labels(stroke.frame)).shape
        axis, index, runs = stroke.axis, stroke.index, stroke.runs
        rows, columns = shape[:axis] + shape[axis + 1 :]
        if index >= shape[axis] or any(sum(run) > rows * columns for run in runs):
            raise InputError("The stroke lies outside the scan.")
        mask = np.zeros(rows * columns, bool)
        for first, count in runs:
            mask[first : first + count] = True
        where = list(np.nonzero(mask.reshape(rows, columns)))
        where.insert(axis, np.full_like(where[0], index))
        for flipped in self._order.flipped:
            where[flipped] = shape[flipped] - 1 - where[flipped]
        return tuple(where[self._order.axes.index(own)] for own in range(3))

    def middle_of(self, label: int, frame: int = 0) -> list[int] | None:
        """The deepest voxel of a structure, in the scan's own slice that shows most of it."""
        known = {each.id: each.structure for each in self._measurements()}
        structure = known.get(label, Structure(label, ""))
        slices = np.moveaxis(self._order.voxels(self._labels(frame)), self._slice_axis, 0)
        # A plane's area is counted several times as quickly in the direction of its memory.
        forwards = np.flip(slices, tuple(axis for axis in (1, 2) if slices.strides[axis] < 0))
        areas = [np.count_nonzero(structure.mask_in(plane)) for plane in forwards]
        if not max(areas):
            return None
        largest = np.flatnonzero(np.equal(areas, max(areas)))
        index = int(largest[len(largest) // 2])
        depths = distance_transform_edt(np.pad(structure.mask_in(slices[index]), 1))[1:-1, 1:-1]
        voxel = [int(n) for n in np.unravel_index(depths.argmax(), depths.shape)]
        voxel.insert(self._slice_axis, index)
        return voxel

    def _labels(self, frame: int) -> np.ndarray:
        if frame >= len(self.result.frames):
            raise InputError("There is no such frame.")
        return self.result.labels_of(frame)

    def _measurements(self) -> list[Measurement]:
        """The record's, and any labels that an editor has added since."""
        result = self.result
        known = list(result.record.structures)
        if result.is_propagated or result.done or result.undone:
            return known
        if self._found[0] != result.revision:
            frames = map(result.labels_of, range(len(result.frames)))
            self._found = (
                result.revision,
                {label for frame in frames for label in label_ids(frame).tolist()},
            )
        new = self._found[1].difference(*(each.structure.values for each in known))
        return known + [Measurement(n, f"label_{n}", 0, None, None) for n in sorted(new)]

    def _first_look(self) -> dict[str, Any]:
        grid, scan = self._grid, self.result.inputs.loaded.scan
        focus = _most_doubtful(self._measurements(), self.result.record.doubts)
        middle = self.middle_of(focus.id) if focus else None
        box = self._box()
        sizes = "x".join(f"{size:.3g}" for size in scan.grid.spacing_mm)
        planes = _PLANES if self._is_oriented else [f"Axis {'ijk'[n]}" for n in self._order.axes]
        return {
            "image": self.result.scan_fingerprint,
            "geometry": f"{shape_text(scan.grid.shape)} voxels of {sizes} mm",
            "shape": grid.shape,
            "spacing_mm": grid.spacing_mm.tolist(),
            "reversed": [axis in self._order.flipped for axis in range(3)],
            "planes": planes,
            "letters": side_letters(scan.grid) if self._is_oriented else None,
            "slice_axis": self._slice_axis,
            "focus": focus and focus.id,
            "cursor": middle or [size // 2 for size in grid.shape],
            "box": [(span.start, span.stop) for span in box],
            "frames": len(self.result.frames),
            "channels": [self._channel(n, box) for n in range(len(scan.channels))],
        }

    def _box(self) -> Box:
        """Around the labels, with enough of their surroundings to know where they are."""
        grid = self._grid
        box = survey([self._order.voxels(self._labels(0))]).box
        extent_mm = grid.crop(box).extent_mm
        return grid.grow(box, _MARGIN * max(extent_mm.max(), grid.extent_mm.min() / 2))

    def _channel(self, number: int, box: Box) -> dict[str, Any]:
        scan = self.result.inputs.loaded.scan
        voxels = scan.channels[number]
        is_ct = is_hounsfield(Scan(voxels, scan.grid, None if number else scan.modality))
        sparse = tuple(slice(s.start, s.stop, (s.stop - s.start) // 64 + 1) for s in box)
        values, labels = (self._order.voxels(each)[sparse] for each in (voxels, self._labels(0)))
        window = display_window(values, labels != 0, is_ct=is_ct)
        sample = np.append(sample_of(voxels), window)
        names = dict(enumerate(scan.channel_names))
        return {
            "name": names.get(number) or f"Channel {number}",
            "window": window,
            "range": (float(sample.min()), float(sample.max())),
            "is_hounsfield": is_ct,
        }


def _most_doubtful(structures: Sequence[Measurement], doubts: Sequence[str]) -> Measurement | None:
    """Of those that were found: one that a doubt names, the least sure one, or the largest."""

    def order(each: Measurement) -> tuple[bool, bool, float, float]:
        is_named = any(re.search(rf"(?<!\w){re.escape(each.name)}(?!\w)", d) for d in doubts)
        confidence = 1 if each.confidence is None else each.confidence
        return not each.volume_ml, not is_named, confidence, -each.volume_ml

    return min(structures, key=order, default=None)
