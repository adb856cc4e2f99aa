"""A DICOM series as a volume, with every slice at its true position."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
lazy from scipy.ndimage import affine_transform

from atlasweave.formats.dicom.files import KIND, File, Frame, frames_of, image_files, is_localizer
from atlasweave.formats.dicom.pixels import frame_values
from atlasweave.formats.dicom.stacks import sorted_stacks
from atlasweave.formats.files import Refusal, entries, listed, reading
from atlasweave.formats.labels.placement import TOLERANCE_VOXELS
from atlasweave.formats.readers.stored import Stored, check_grid
from atlasweave.image.grid import Grid, affine_of, transform_points


@dataclass(frozen=True, eq=False)
class Series:
    """Where a scan's source slices lie on its grid. It holds nothing about the patient."""

    frames: list[Frame]
    grid: Grid
    resampled: bool
    frame_of_reference: str
    uid: str

    @property
    def corners(self) -> np.ndarray:
        """The grid index of each slice's first pixel."""
        indices = self.grid.to_index([frame.affine[:3, 3] for frame in self.frames])
        return indices.round(3) if self.resampled else indices.round()

    def slices_of(self, labels: np.ndarray) -> Iterator[np.ndarray]:
        """Labels on the grid, sampled at the pixels of each source slice."""
        columns, rows = self.frames[0].shape
        for i, j, k in np.rint(self.corners).astype(int):
            yield labels[i : i + columns, j : j + rows, k]


def open_series(path: Path, choice: str | None, channel: int | None) -> Stored:
    """Open a folder, or one file that holds all frames."""
    found: dict[str, list[File]] = defaultdict(list)
    for file, header in image_files(entries(path) if path.is_dir() else [path]):
        with reading(file, KIND):
            list(frames_of(file, header))  # a damaged file is not another series
            found[str(header.get("SeriesInstanceUID"))].append((file, header))
    with reading(path, "a DICOM series"):
        files = _chosen(path, found, choice)
        stacks = sorted_stacks(path, _without_localizers(files) or files)
        frames = stacks[channel if channel and 0 <= channel < len(stacks) else 0]
        grid, notes = regular_grid(frames)
        check_grid(str(path), grid)
    _, header = files[0]
    space, uid = (
        str(header.get(key) or "") for key in ("FrameOfReferenceUID", "SeriesInstanceUID")
    )
    series = Series(frames, grid, bool(notes), space, uid)
    modality = header.Modality if header.get("Modality") in ("CT", "MR") else None

    def slabs(channel: int) -> Iterator[np.ndarray]:
        slices = frame_values(stacks[channel])
        return (plane[:, :, None] for plane in (_resampled(slices, series) if notes else slices))

    return Stored(
        str(path),
        grid,
        len(stacks),
        slabs,
        series,
        notes=notes,
        modality=modality,
        marks_outside=True,
    )


def regular_grid(frames: list[Frame], step_mm: float = 0) -> tuple[Grid, tuple[str, ...]]:
    """A grid without shear that covers ordered frames, and a note if they are not its slices."""
    first = frames[0]
    places = transform_points(np.linalg.inv(first.affine), [f.affine[:3, 3] for f in frames])
    depth, gaps = places[-1, 2], np.diff(places[:, 2])
    reasons, count = [], len(frames)
    low, high = np.zeros(2), np.zeros(2)
    if np.abs(places[:, :2]).max() > TOLERANCE_VOXELS:
        low, high = np.floor(places[:, :2].min(0) + 1e-3), np.ceil(places[:, :2].max(0) - 1e-3)
        drift_mm = np.linalg.norm(first.affine[:3, :2] @ places[-1, :2])
        reasons.append(f"a gantry tilt of {math.degrees(math.atan2(drift_mm, depth)):.1f} degrees")
    offsets = np.abs(places[:, 2] - np.linspace(0, depth, count))
    if count > 1 and offsets.max() > TOLERANCE_VOXELS * depth / (count - 1):
        # Fine enough for the thinner slices, but not for one stray step.
        count = round(depth / np.quantile(gaps, 0.25, method="lower")) + 1
        reasons.append(
            f"uneven or missing slices (steps of {gaps.min():.3g} to {gaps.max():.3g} mm)"
        )
    if step_mm:
        count = max(count, round(depth / step_mm) + 1)
    step_mm = depth / (count - 1) if count > 1 else step_mm or 1
    affine = first.affine @ affine_of(np.diag([1, 1, step_mm]), [*low, 0])
    grid = Grid((*(first.shape + high - low).astype(int).tolist(), count), affine)
    note = f"has {' and '.join(reasons)}; resampled to a regular grid with {step_mm:.3g} mm steps"
    return grid, (note,) * bool(reasons)


def _without_localizers(files: list[File]) -> list[File]:
    return [(path, header) for path, header in files if not is_localizer(header)]


def _chosen(path: Path, found: dict[str, list[File]], choice: str | None) -> list[File]:
    if not found:
        raise Refusal(path, "holds no DICOM slices", "Give the folder of one CT or MR series")
    numbers = {key: str(files[0][1].get("SeriesNumber") or "") for key, files in found.items()}
    wanted = str(choice).lstrip("0")
    matches = [
        key for key in found if choice is not None and wanted in (key, numbers[key].lstrip("0"))
    ]
    scans = [key for key, files in found.items() if _without_localizers(files)] or list(found)
    if len(candidates := matches or scans) == 1:
        return found[candidates[0]]
    uses = Counter(numbers.values())
    # Descriptions are free text, and may name the patient.
    choices = [
        f"{numbers[key] if numbers[key] and uses[numbers[key]] == 1 else key} "
        f"({files[0][1].get('Modality')}, {len(files)} files)"
        for key, files in found.items()
    ]
    problem = f"holds {len(found)} series: {listed(sorted(choices), 40)}"
    raise Refusal(path, problem, "Pick one with --series")


def _resampled(slices: Iterator[np.ndarray], series: Series) -> Iterator[np.ndarray]:
    """Shift each slice into place, and blend the two on both sides of each plane of the grid."""
    shape, corners = series.grid.shape, series.corners
    shifted = (
        affine_transform(plane, np.eye(2), -corner[:2], shape[:2], np.float64, order=1, cval=np.nan)
        for plane, corner in zip(slices, corners, strict=True)
    )
    before, after, passed = next(shifted), next(shifted), 0
    for k in range(shape[2]):
        while k > corners[passed + 1, 2]:
            before, after, passed = after, next(shifted), passed + 1
        share = (k - corners[passed, 2]) / (corners[passed + 1, 2] - corners[passed, 2])
        yield before if share == 0 else after if share == 1 else before + share * (after - before)
