"""What is known of each labelled scan."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from atlasweave.formats.scans import ReadOptions
from atlasweave.image.soft_labels import label_boxes
from atlasweave.image.volumes import Scan, Structure
from atlasweave.runtime.json_files import read_typed, write_typed

RECORDS = "records"


@dataclass(frozen=True)
class Measurement:
    id: int
    name: str
    volume_ml: float
    mean_intensity: float | None
    """In the scan's own units; None for a structure that was not found."""
    confidence: float | None
    """The Dice to expect, where the method can tell."""
    overlap_values: tuple[int, ...] = ()

    @property
    def structure(self) -> Structure:
        return Structure(self.id, self.name, overlap_values=self.overlap_values)


@dataclass(frozen=True)
class ScanRecord:
    name: str
    labels_file: str
    """The label map's name in the output folder."""
    method: str
    atlases_used: tuple[str, ...]
    doubts: tuple[str, ...]
    """Reasons to distrust the result."""
    notes: tuple[str, ...]
    seconds: float
    structures: tuple[Measurement, ...]
    corrected: bool = False
    """A person has changed the labels since, and the measurements are of their version."""
    channel: int | None = None
    series: str | None = None
    """With `channel`, what was picked from the scan's file or folder."""
    same_as_atlas: str | None = None
    """The atlas that has this scan's very voxels, if the library has one."""
    failure: str | None = None
    """Why the latest run failed on this scan. The other fields are then an earlier run's."""
    subject: str | None = None
    session: str | None = None
    """With `subject`, what a BIDS file name states."""
    frames: tuple[tuple[Measurement, ...], ...] = ()
    """A time series' measurements in each frame. Its `structures` are the first frame's."""

    @property
    def weakest(self) -> Measurement | None:
        """The structure with the lowest expected Dice, if the method gives any."""
        rated = [each for each in self.structures if each.confidence is not None]
        return min(rated, key=lambda each: (each.confidence, each.name), default=None)

    @property
    def warnings(self) -> tuple[str, ...]:
        """The doubts, led by the failure if there is one."""
        if self.failure is None:
            return self.doubts
        return f"Out of date, as the latest run failed on this scan: {self.failure}", *self.doubts


def measure(
    scan: Scan,
    indices: np.ndarray,
    structures: Iterable[tuple[Structure, Structure]],
    confidence: Mapping[int, float],
    voxel_ml: float,
) -> tuple[Measurement, ...]:
    """Measure structures, each given with its indices, in labels that lie on the scan's grid."""
    boxes = label_boxes(indices)
    measurements = []
    for structure, indexed in structures:
        parts = {
            index: scan.voxels[boxes[index]][indices[boxes[index]] == index]
            for index in sorted(indexed.values & boxes.keys())
        }
        values = np.concatenate([np.zeros(0, np.float32), *parts.values()])
        # Where structures overlap, a method gives the Dice of each part.
        weights = {index: part.size for index, part in parts.items() if index in confidence}
        dice = confidence.get(indexed.id)
        if weights:
            dice = fmean([confidence[index] for index in weights], list(weights.values()))
        known = values[np.isfinite(values)]
        mean = known.mean(dtype=np.float64) if known.size else None
        figures = _figure(mean, 6), _figure(dice, 3), structure.overlap_values
        volume_ml = _figure(values.size * voxel_ml, 6) or 0.0
        measurements.append(Measurement(structure.id, structure.name, volume_ml, *figures))
    return tuple(sorted(measurements, key=lambda measurement: measurement.id))


def picked(choice: ScanRecord | ReadOptions) -> str:
    """The series and channel in words; nothing if neither was picked."""
    picks = {"series": choice.series, "channel": choice.channel}
    return ", ".join(f"{kind} {pick}" for kind, pick in picks.items() if pick is not None)


def record_name(name: str) -> str:
    return f"{RECORDS}/{name}.json"


def picture_name(name: str) -> str:
    return f"{RECORDS}/{name}.jpg"


def write_record(folder: Path, record: ScanRecord, picture: bytes | None = None) -> None:
    (folder / RECORDS).mkdir(exist_ok=True)
    write_typed(folder / record_name(record.name), record)
    if picture is not None:
        (folder / picture_name(record.name)).write_bytes(picture)


def read_record(folder: Path, name: str) -> ScanRecord | None:
    return read_typed(folder / record_name(name), ScanRecord)


def read_records(folder: Path) -> list[ScanRecord]:
    """The records of all label maps in an output folder, from this run and earlier ones."""
    records = (read_typed(path, ScanRecord) for path in (folder / RECORDS).glob("*.json"))
    present = [record for record in records if record and (folder / record.labels_file).is_file()]
    return sorted(present, key=lambda record: record.name)


def _figure(value: float | None, digits: int) -> float | None:
    return float(f"{value:.{digits}g}") if value is not None and np.isfinite(value) else None
