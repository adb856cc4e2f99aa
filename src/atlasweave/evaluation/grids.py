"""Reading a prediction and its truth onto one grid that cuts nothing off either."""

from collections.abc import Sequence
from dataclasses import replace
from math import isclose

import numpy as np

from atlasweave.evaluation.pairing import Pair, path_of
from atlasweave.formats.dicom.references import drawn_points_mm, label_kinds
from atlasweave.formats.files import Refusal
from atlasweave.formats.labels.placement import place_labels
from atlasweave.formats.labels.reading import LoadedLabels, read_labels
from atlasweave.formats.readers.stored import check_grid
from atlasweave.formats.scans import LoadedScan, ReadOptions, blank_scan
from atlasweave.image.grid import Grid, hull
from atlasweave.image.volumes import LabelMap, Structure

# Contours run along the edges of voxels, which must not count as the next voxel.
_EDGE_VOXELS = 0.51


def read_pair(
    pair: Pair, image: LoadedScan | None, options: ReadOptions, known: Sequence[Structure]
) -> tuple[LoadedLabels, LoadedLabels, tuple[str, ...]]:
    """The prediction and the truth, on the grid of `image` if there is one, and notes."""
    frames = (image, image) if image else _frames_for_dicom(pair, options, known)
    predicted, truth = (
        read_labels(source, options, on=frame, known=known)
        for source, frame in zip((pair.predicted, pair.truth), frames, strict=True)
    )
    first, second, notes = _on_one_grid(predicted, truth, options)
    notes = tuple(dict.fromkeys(predicted.notes + truth.notes + notes))
    return replace(predicted, labels=first), replace(truth, labels=second), notes


def _frames_for_dicom(
    pair: Pair, options: ReadOptions, known: Sequence[Structure]
) -> tuple[LoadedScan | None, LoadedScan | None]:
    """Stand-ins for the scan. An RTSTRUCT has no grid, and a SEG only its labelled slices."""
    sources = pair.predicted, pair.truth
    paths = [path_of(source) for source in sources]
    kinds = [label_kinds(path) if path else set() for path in paths]
    if not kinds[1] and "RTSTRUCT" not in kinds[0]:
        return None, None
    with_grid = [side for side in (1, 0) if "RTSTRUCT" not in kinds[side]]
    if not with_grid:
        problem = "is an RTSTRUCT, as is its truth, and neither has voxels to count"
        raise Refusal(pair.predicted, problem, "Give their scans with --images")
    side = min(with_grid, key=lambda side: bool(kinds[side]))
    anchor = read_labels(sources[side], options, known=known)
    grid = anchor.labels.grid
    if kinds[side]:
        grid = _extended(grid, np.concatenate([drawn_points_mm(path) for path in paths if path]))
        check_grid(pair.name, grid)
    frame = LoadedScan(blank_scan(grid), name=anchor.name)
    return frame if kinds[0] else None, frame if kinds[1] else None


def _on_one_grid(
    predicted: LoadedLabels, truth: LoadedLabels, options: ReadOptions
) -> tuple[LabelMap, LabelMap, tuple[str, ...]]:
    """Both on the truth's grid. Where that is a crop it is extended, to keep false positives."""
    first, second = predicted.labels, truth.labels
    same_voxels = isclose(first.grid.voxel_ml, second.grid.voxel_ml, rel_tol=0.01)
    is_crop = same_voxels and second.voxels.size < first.voxels.size
    moved, kept = (truth, predicted) if is_crop else (predicted, truth)
    grid, names = kept.labels.grid, (moved.name, kept.name)
    placed, notes = place_labels(moved.labels, grid, same_grid=options.same_grid, names=names)
    if same_voxels and np.count_nonzero(placed.voxels) < np.count_nonzero(moved.labels.voxels):
        # Each is a crop that reaches beyond the other.
        last = np.array(moved.labels.grid.shape) - 1
        grid = _extended(grid, moved.labels.grid.to_mm([0 * last, last]))
        first, notes = place_labels(first, grid, names=(predicted.name, kept.name), trusted=True)
        second, more = place_labels(second, grid, names=(truth.name, kept.name), trusted=True)
        return first, second, notes + more
    return (first, placed, notes) if is_crop else (placed, second, notes)


def _extended(grid: Grid, points_mm: np.ndarray) -> Grid:
    """The grid with as many more voxels as it takes to hold the points."""
    indices = grid.to_index(points_mm)
    starts = np.floor(indices.min(axis=0) + _EDGE_VOXELS).astype(int).tolist()
    stops = np.ceil(indices.max(axis=0) + 1 - _EDGE_VOXELS).astype(int).tolist()
    return grid.crop(hull([grid.whole, tuple(map(slice, starts, stops, strict=True))]))
