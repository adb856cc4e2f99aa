"""Each structure's volume through a time series."""

from dataclasses import dataclass

from atlasweave.results.records import ScanRecord


@dataclass(frozen=True)
class VolumeCurve:
    id: int
    name: str
    volumes_ml: tuple[float, ...]
    """By frame."""

    @property
    def max_ml(self) -> float:
        return max(self.volumes_ml)

    @property
    def min_ml(self) -> float:
        return min(self.volumes_ml)

    @property
    def fraction(self) -> float | None:
        """(max - min) / max: a ventricle's ejection fraction. None if a frame lacks it."""
        return round(1 - self.min_ml / self.max_ml, 4) if self.min_ml else None


def volume_curves(record: ScanRecord) -> list[VolumeCurve]:
    """Empty for a scan that is not a time series."""
    return [
        VolumeCurve(frames[0].id, frames[0].name, tuple(each.volume_ml for each in frames))
        for frames in zip(*record.frames, strict=True)
    ]


def curves_name(name: str) -> str:
    return f"curves/{name}.svg"
