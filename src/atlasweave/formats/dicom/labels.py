"""RTSTRUCT and DICOM SEG as named masks on a scan's grid."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from pydicom import Dataset
lazy from scipy.ndimage import affine_transform

from atlasweave.formats.dicom.contours import fill
from atlasweave.formats.dicom.files import KIND, Frame, frame_value, frames_of
from atlasweave.formats.dicom.names import Naming, distinct_names, roi_naming, segment_naming
from atlasweave.formats.dicom.pixels import PixelFile
from atlasweave.formats.dicom.planes import (
    OFF_PLANE,
    Slices,
    merged_depths,
    smallest_gap,
    step_of_contours,
    step_of_frames,
)
from atlasweave.formats.dicom.references import (
    closed_contours,
    frames_of_reference,
    label_files,
    series_references,
    series_uids,
)
from atlasweave.formats.dicom.series import Series, regular_grid
from atlasweave.formats.files import Refusal, reading
from atlasweave.formats.labels.placement import Noted
from atlasweave.formats.labels.segments import Segment
from atlasweave.formats.readers.stored import LPS_TO_RAS, check_grid
from atlasweave.formats.scans import LoadedScan
from atlasweave.formats.structures.colours import Colour, as_colour
from atlasweave.formats.structures.names import name_key
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.volumes import Structure


@dataclass(frozen=True)
class _Drawing:
    number: int
    naming: Naming
    colour: Colour | None
    read: Callable[[str], Noted]
    """Takes the name to use in notes."""


def dicom_segments(
    source: Path, files: list[Path], on: LoadedScan | None, same_grid: bool
) -> list[Segment]:
    """The structures of all RTSTRUCT and SEG files among `files`."""
    drawings: list[_Drawing] = []
    for path, header in label_files(files):
        with reading(path, KIND):
            if on and not same_grid:
                _check_frame_of_reference(path, header, on)
            drawings += (_seg_segments if header.Modality == "SEG" else _rois)(path, header, on)
    if not drawings:
        fix = "Give an RTSTRUCT, a DICOM SEG, a label map, or a folder with one mask per structure"
        raise Refusal(source, "holds no structures", fix)
    names = distinct_names([drawing.naming for drawing in drawings])
    uses = Counter(map(name_key, names))

    def read(drawing: _Drawing, name: str) -> Noted:
        mask, notes = drawing.read(name)
        if (count := uses[name_key(name)]) > 1:
            notes += (f"{count} segments are all described as {name}, and form one structure",)
        return mask, notes

    return [
        Segment(Structure(drawing.number, name, drawing.colour), partial(read, drawing, name))
        for drawing, name in zip(drawings, names, strict=True)
    ]


def _check_frame_of_reference(path: Path, header: Dataset, on: LoadedScan) -> None:
    drawn_in = frames_of_reference(header)
    scans = on.header.frame_of_reference if isinstance(on.header, Series) else ""
    if drawn_in and scans and scans not in drawn_in:
        problem = f"was drawn in another frame of reference than {on.name}"
        raise Refusal(path, problem, "Check the pairing or, if positions agree, pass --same-grid")


def _slices(header: Dataset, on: LoadedScan | None, grid: Grid, axis: int) -> Slices:
    sources, drawn_on = np.arange(grid.shape[axis]), False
    if on and isinstance(on.header, Series) and axis == 2:
        sources = on.header.corners[:, 2]
        drawn_on = on.header.uid in series_uids(header)
    # A converted or anonymised scan has lost its UID, but not its number of slices.
    counts = [len(series.get("ContourImageSequence") or ()) for series in series_references(header)]
    return Slices(grid, axis, sources, drawn_on or len(sources) in counts)


def _rois(path: Path, header: Dataset, on: LoadedScan | None) -> Iterator[_Drawing]:
    def outlines_of(roi: Dataset, grid: Grid) -> list[np.ndarray]:
        to_index = np.linalg.inv(grid.affine) @ LPS_TO_RAS
        return [transform_points(to_index, _contour_points(item)) for item in closed_contours(roi)]

    @cache
    def gap_in_file(grid: Grid, axis: int) -> float:
        outlines = (points for roi in drawn for points in outlines_of(roi, grid))
        return smallest_gap(points[0, axis] for points in outlines)

    def read(roi: Dataset, name: str) -> Noted:
        if on is None:
            problem = "is an RTSTRUCT, which has no grid of its own"
            raise Refusal(path, problem, "Give it together with its scan")
        grid = on.scan.grid
        with reading(path, "an RTSTRUCT"):
            outlines = outlines_of(roi, grid)
            axis = _flat_axis(path, outlines, on.name)
            slices = _slices(header, on, grid, axis)
            means = np.array([points[:, axis].mean() for points in outlines])
            depths = merged_depths(means)
            stated = (roi.get("SourcePixelPlanesCharacteristicsSequence") or [Dataset()])[0]
            if not (step := float(stated.get("SpacingBetweenSlices") or 0) / slices.step_mm):
                fallback = 0 if slices.drawn_on else gap_in_file(grid, axis)
                step = step_of_contours(depths, fallback, slices.step_mm)
        planes: list[list[np.ndarray]] = [[] for _ in depths]
        for points, plane in zip(outlines, np.digitize(means, depths) - 1, strict=True):
            planes[plane].append(np.delete(points, axis, axis=1))
        size = np.delete(grid.shape, axis).tolist()
        return slices.stacked(name, depths, (fill(contours, size) for contours in planes), step)

    described = {roi.ROINumber: roi for roi in header.StructureSetROISequence}
    drawn = [roi for roi in header.ROIContourSequence if closed_contours(roi)]
    for roi in drawn:
        number, colour = int(roi.ReferencedROINumber), roi.get("ROIDisplayColor")
        colour = as_colour(map(int, colour)) if colour else None
        yield _Drawing(number, roi_naming(described[number]), colour, partial(read, roi))


def _contour_points(contour: Dataset) -> np.ndarray:
    # pydicom would make an object of each number, and leaves very long contours as bytes.
    text = contour.get_item("ContourData").value
    return np.array(text.strip(b"\0 ").split(b"\\"), float).reshape(-1, 3)


def _seg_segments(path: Path, header: Dataset, on: LoadedScan | None) -> Iterator[_Drawing]:
    kind = header.SegmentationType
    half = (header.get("MaximumFractionalValue") or 1) / 2 if kind == "FRACTIONAL" else 0.5

    @cache
    def opened() -> tuple[PixelFile, list[Frame], list[int | None]]:
        frames = list(frames_of(path, header))
        group = "SegmentIdentificationSequence", "ReferencedSegmentNumber"
        return PixelFile(path), frames, [frame_value(header, f.index, *group) for f in frames]

    def read(number: int, name: str) -> Noted:
        with reading(path, "a DICOM SEG"):
            pixels, frames, numbers = opened()
            grid = on.scan.grid if on else _seg_grid(path, header, frames)
            corners = [[0, 0, 0], [header.Columns, 0, 0], [0, header.Rows, 0]]
            flat = [grid.to_index(transform_points(frames[0].affine, corners))]
            axis = _flat_axis(path, flat, on.name if on else "its first frame")
            depths = grid.to_index([frame.affine[:3, 3] for frame in frames])[:, axis]
            slices = _slices(header, on, grid, axis)
            spacing, thickness = _measures_mm(header) / slices.step_mm
            if slices.drawn_on and len(merged_depths(depths)) == 1:
                thickness = 0  # the scan's own, whose slices may overlap
            held = [index for index, found in enumerate(numbers) if found in (number, None)]

            def mask_of(index: int) -> np.ndarray:
                values = pixels.stored(index)
                mask = values == number if kind == "LABELMAP" else values >= half
                return _on_slice(mask, frames[index], grid, axis, depths[index])

            step = step_of_frames(depths, spacing, thickness)
            return slices.stacked(name, depths[held], map(mask_of, held), step)

    for item in header.SegmentSequence:
        if number := int(item.SegmentNumber):
            yield _Drawing(number, segment_naming(item), None, partial(read, number))


def _measures_mm(header: Dataset) -> np.ndarray:
    """The spacing and the thickness of a SEG's slices, or 0 for what it does not state."""
    keywords = "SpacingBetweenSlices", "SliceThickness"
    values = (frame_value(header, 0, "PixelMeasuresSequence", keyword) for keyword in keywords)
    return np.abs([float(value or 0) for value in values])


def _on_slice(mask: np.ndarray, frame: Frame, grid: Grid, axis: int, depth: float) -> np.ndarray:
    """A frame's mask, at the pixels of the grid's slices."""
    to_pixel = (np.linalg.inv(frame.affine) @ grid.affine)[:2]
    linear = np.delete(to_pixel[:, :3], axis, 1)
    offset = to_pixel[:, 3] + depth * to_pixel[:, axis]
    size = tuple(np.delete(grid.shape, axis))
    drift = np.abs(linear - np.eye(2)) @ size + np.abs(offset)
    if size == mask.shape and drift.max() < 0.5:
        return mask
    return affine_transform(mask, linear, offset, size, order=0, mode="grid-constant")


def _seg_grid(path: Path, header: Dataset, frames: list[Frame]) -> Grid:
    normal = frames[0].affine[:3, 2]
    by_depth = {round(float(frame.affine[:3, 3] @ normal), 2): frame for frame in frames}
    step_mm = step_of_frames(by_depth, *_measures_mm(header))
    grid, _ = regular_grid([by_depth[at] for at in sorted(by_depth)], step_mm)
    check_grid(str(path), grid)
    return grid


def _flat_axis(path: Path, outlines: list[np.ndarray], scan: str) -> int:
    """The grid's axis along which no outline extends."""
    depths = np.max([np.ptp(points, axis=0) for points in outlines], axis=0)
    if not (flat := np.flatnonzero(depths < OFF_PLANE)).size:
        problem = f"is drawn at an angle to the slices of {scan}"
        raise Refusal(path, problem, "Pair it with the series that it was drawn on")
    return int(flat[-1])
