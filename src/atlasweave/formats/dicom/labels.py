"""RTSTRUCT and DICOM SEG as named masks on a scan's grid."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
from pydicom import Dataset
lazy from scipy.ndimage import affine_transform

from atlasweave.formats.dicom.contours import fill
from atlasweave.formats.dicom.files import (
    KIND,
    Frame,
    frame_value,
    frames_of,
    read_header,
    stored_pixels,
)
from atlasweave.formats.dicom.series import Series, regular_grid
from atlasweave.formats.files import Refusal, reading
from atlasweave.formats.scans import LoadedScan
from atlasweave.formats.segments import Segment
from atlasweave.formats.stored import LPS_TO_RAS, check_grid
from atlasweave.formats.structures import as_colour
from atlasweave.image.grid import Grid, transform_points
from atlasweave.image.volumes import LabelMap, Structure

_OFF_PLANE = 0.25
_Mask = tuple[LabelMap, tuple[str, ...]]


def dicom_segments(
    source: Path, files: list[Path], on: LoadedScan | None, same_grid: bool
) -> list[Segment]:
    """The structures of all RTSTRUCT and SEG files among `files`."""
    segments: list[Segment] = []
    for path in files:
        header = read_header(path)
        with reading(path, KIND):
            if reader := {"RTSTRUCT": _contoured, "SEG": _painted}.get(header.get("Modality")):
                if on and not same_grid:
                    _check_frame_of_reference(path, header, on)
                segments += reader(path, header, on)
    if not segments:
        fix = "Give an RTSTRUCT, a DICOM SEG, a label map, or a folder with one mask per structure"
        raise Refusal(source, "holds no structures", fix)
    return segments


def _check_frame_of_reference(path: Path, header: Dataset, on: LoadedScan) -> None:
    holders = (header, *header.get("ReferencedFrameOfReferenceSequence", ()))
    own = {holder.FrameOfReferenceUID for holder in holders if holder.get("FrameOfReferenceUID")}
    scans = on.header.frame_of_reference if isinstance(on.header, Series) else ""
    if own and scans and scans not in own:
        problem = f"was drawn in another frame of reference than {on.name}"
        raise Refusal(path, problem, "Check the pairing or, if positions agree, pass --same-grid")


def _contoured(path: Path, header: Dataset, on: LoadedScan | None) -> Iterator[Segment]:
    def read(name: str, contours: list[Dataset]) -> _Mask:
        if on is None:
            problem = "is an RTSTRUCT, which has no grid of its own"
            raise Refusal(path, problem, "Give it together with its scan")
        grid = on.scan.grid
        with reading(path, "an RTSTRUCT"):
            to_index = np.linalg.inv(grid.affine) @ LPS_TO_RAS
            outlines = [transform_points(to_index, _contour_points(item)) for item in contours]
            axis = _flat_axis(path, outlines, on.name)
        planes = defaultdict(list)
        for points in outlines:
            planes[round(float(points[:, axis].mean()), 1)].append(np.delete(points, axis, axis=1))
        size = np.delete(grid.shape, axis).tolist()
        return _stacked(name, ((at, fill(own, size)) for at, own in planes.items()), axis, grid, on)

    names = {roi.ROINumber: str(roi.get("ROIName") or "") for roi in header.StructureSetROISequence}
    for roi in header.ROIContourSequence:
        closed = [c for c in roi.get("ContourSequence", ()) if "CLOSED" in c.ContourGeometricType]
        if closed:  # not a marker or an empty structure
            number, colour = int(roi.ReferencedROINumber), roi.get("ROIDisplayColor")
            name = names[number].strip() or f"label_{number}"
            structure = Structure(number, name, as_colour(map(int, colour)) if colour else None)
            yield Segment(structure, partial(read, name, closed))


def _contour_points(contour: Dataset) -> np.ndarray:
    # pydicom would make an object of each number, and leaves very long contours as bytes.
    text = contour.get_item("ContourData").value
    return np.array(text.strip(b"\0 ").split(b"\\"), float).reshape(-1, 3)


def _painted(path: Path, header: Dataset, on: LoadedScan | None) -> Iterator[Segment]:
    kind = header.SegmentationType
    opened: Callable[[], tuple[Dataset, list[Frame]]] = cache(
        lambda: (read_header(path, with_pixels=True), list(frames_of(path, header)))
    )

    def plane_of(frame: Frame, number: int, axis: int, grid: Grid) -> tuple[float, np.ndarray]:
        pixels = stored_pixels(opened()[0], frame.index)
        half = (header.get("MaximumFractionalValue") or 1) / 2 if kind == "FRACTIONAL" else 0.5
        mask = pixels == number if kind == "LABELMAP" else pixels >= half
        at = grid.to_index(frame.affine[:3, 3])[axis]
        to_pixel = (np.linalg.inv(frame.affine) @ grid.affine)[:2]
        linear, offset = (
            np.delete(to_pixel[:, :3], axis, 1),
            to_pixel[:, 3] + at * to_pixel[:, axis],
        )
        size = tuple(np.delete(grid.shape, axis))
        drift = np.abs(linear - np.eye(2)) @ size + np.abs(offset)
        if size == mask.shape and drift.max() < 0.5:
            return at, mask
        return at, affine_transform(mask, linear, offset, size, order=0, mode="grid-constant")

    def read(name: str, number: int) -> _Mask:
        with reading(path, "a DICOM SEG"):
            frames = opened()[1]
            grid = on.scan.grid if on else _own_grid(path, header, frames)
            corners = [[0, 0, 0], [header.Columns, 0, 0], [0, header.Rows, 0]]
            flat = [grid.to_index(transform_points(frames[0].affine, corners))]
            axis = _flat_axis(path, flat, on.name if on else "its first frame")
            group = "SegmentIdentificationSequence", "ReferencedSegmentNumber"
            own = [f for f in frames if frame_value(header, f.index, *group) in (number, None)]
            return _stacked(name, (plane_of(f, number, axis, grid) for f in own), axis, grid, on)

    for item in header.SegmentSequence:
        if number := int(item.SegmentNumber):
            name = str(item.get("SegmentLabel") or "").strip() or f"label_{number}"
            yield Segment(Structure(number, name), partial(read, name, number))


def _own_grid(path: Path, header: Dataset, frames: list[Frame]) -> Grid:
    normal = frames[0].affine[:3, 2]
    by_depth = {round(float(frame.affine[:3, 3] @ normal), 2): frame for frame in frames}
    step = frame_value(header, 0, "PixelMeasuresSequence", "SpacingBetweenSlices")
    grid, _ = regular_grid([by_depth[at] for at in sorted(by_depth)], abs(float(step or 0)))
    check_grid(str(path), grid)
    return grid


def _flat_axis(path: Path, outlines: list[np.ndarray], scan: str) -> int:
    """The grid's axis along which no outline extends."""
    depths = np.max([np.ptp(points, axis=0) for points in outlines], axis=0)
    if not (flat := np.flatnonzero(depths < _OFF_PLANE)).size:
        problem = f"is drawn at an angle to the slices of {scan}"
        raise Refusal(path, problem, "Pair it with the series that it was drawn on")
    return int(flat[-1])


def _stacked(
    name: str,
    planes: Iterable[tuple[float, np.ndarray]],
    axis: int,
    grid: Grid,
    on: LoadedScan | None,
) -> _Mask:
    """Each slice of the grid takes the mask that was drawn on the source slice nearest to it."""
    voxels = np.zeros(grid.shape, np.uint8, "F")
    stack = np.moveaxis(voxels, axis, 0)
    sources = slices = np.arange(len(stack))
    if on and isinstance(on.header, Series) and axis == 2:
        sources = on.header.corners[:, 2]
    nearest = np.abs(slices[:, None] - sources).argmin(axis=1)
    notes = set()
    for at, mask in planes:
        source = np.abs(sources - at).argmin()
        if not -0.5 <= at <= len(stack) - 0.5:
            if mask.any():
                notes.add(f"{name} reaches beyond the scan")
            continue
        if abs(sources[source] - at) > _OFF_PLANE:
            notes.add("the labels were drawn between the scan's slices; each went to the nearest")
        for k in np.flatnonzero(nearest == source):
            stack[k] |= mask
    return LabelMap(voxels, grid), tuple(sorted(notes))
