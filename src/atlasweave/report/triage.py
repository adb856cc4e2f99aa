"""Which of a cohort's results deserve a look first, when there is no truth to score them by."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np

from atlasweave.evaluation.results import mean_of
from atlasweave.formats.files import listed
from atlasweave.results.records import ScanRecord

_FEWEST_SCANS = 5
_UNUSUAL_DEVIATIONS = 4
_SMALLEST_DEVIATION = 0.1
"""Of log volume. Where all volumes are alike, a few percent are nothing unusual."""


@dataclass(frozen=True)
class Triaged:
    record: ScanRecord
    doubts: tuple[str, ...]
    confidence: float | None
    """The mean Dice to expect."""
    oddness: float
    """How far its volumes lie from the cohort's, in robust standard deviations, on average."""
    remarks: tuple[str, ...]


def triage(records: Sequence[ScanRecord]) -> list[Triaged]:
    """Flagged scans first, then by confidence, then by odd volumes. Corrected ones come last."""
    volumes = defaultdict(list)
    for record in records:
        for each in record.structures:
            volumes[each.id, each.name].append(each.volume_ml)
    norms = {key: norm for key in volumes if (norm := _norm(np.array(volumes[key])))}
    return sorted((_triaged(record, norms) for record in records), key=_urgency)


def _norm(volumes_ml: np.ndarray) -> tuple[float, float] | None:
    """The median and spread of log volume, for a structure that most scans have."""
    logs = np.log(volumes_ml[volumes_ml > 0])
    if len(volumes_ml) < _FEWEST_SCANS or 2 * len(logs) <= len(volumes_ml):
        return None
    middle = float(np.median(logs))
    return middle, max(1.4826 * float(np.median(np.abs(logs - middle))), _SMALLEST_DEVIATION)


def _triaged(record: ScanRecord, norms: dict[tuple[int, str], tuple[float, float]]) -> Triaged:
    deviations, unusual = [], []
    for each in record.structures:
        if norm := norms.get((each.id, each.name)):
            deviation = abs(np.log(each.volume_ml) - norm[0]) / norm[1] if each.volume_ml else inf
            deviations.append(min(deviation, 2 * _UNUSUAL_DEVIATIONS))
            if deviation > _UNUSUAL_DEVIATIONS:
                share = each.volume_ml / np.exp(norm[0])
                size = f"{share:.2g} times the median" if share else "not found"
                unusual.append(f"{each.name} ({size})")
    return Triaged(
        record,
        record.warnings,
        None if record.corrected else mean_of(each.confidence for each in record.structures),
        mean_of(deviations) or 0,
        (f"Unusual volume for this cohort: {listed(unusual)}.",) * bool(unusual),
    )


def _urgency(scan: Triaged) -> tuple[bool, bool, float, float]:
    confidence = inf if scan.confidence is None else scan.confidence
    is_settled = scan.record.corrected and scan.record.failure is None
    return is_settled, not scan.doubts, confidence, -scan.oddness
