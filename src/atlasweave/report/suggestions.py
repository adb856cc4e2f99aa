"""What to label next: scans that the library handles badly, each in another way."""

import re
from collections.abc import Sequence

import numpy as np

from atlasweave.report.triage import Triaged

_MOST_SUGGESTED = 5
_MOST_CANDIDATES = 500
_DOUBT_NEED = 0.3
"""A flagged scan counts like one whose expected Dice is this much lower."""
_LEAST_DEVIATIONS = 0.1, 0.1, 0.02
"""Of log volume, relative intensity and expected Dice. Smaller differences make no other kind."""
_KIND_DISTANCE = 1.0
"""Scans that are this many standard deviations apart, on average, are mostly unlike."""


def suggested(scans: Sequence[Triaged]) -> list[Triaged]:
    """A few of the worse half of some triaged scans, with the most urgent one first.

    Each further one is the worst after a discount for its likeness to those before it.
    """
    unsure = [
        scan
        for scan in scans
        if (scan.doubts or scan.confidence is not None)
        and not (scan.record.corrected or scan.record.same_as_atlas)
    ]
    flagged = sum(bool(scan.doubts) for scan in unsure)
    candidates = unsure[: min(max((len(scans) + 1) // 2, flagged), _MOST_CANDIDATES)]
    if not candidates:
        return []
    profiles = _profiles(candidates)
    needs = np.array(
        [1 - (scan.confidence or 0) + _DOUBT_NEED * bool(scan.doubts) for scan in candidates]
    )
    chosen, novelty = [0], np.ones(len(candidates))
    while len(chosen) < min(_MOST_SUGGESTED, len(candidates), (len(scans) + 1) // 2):
        squares = np.square(profiles - profiles[chosen[-1]]).sum(axis=1)
        novelty = np.minimum(novelty, 1 - np.exp(-squares / _KIND_DISTANCE**2))
        merits = needs * novelty
        merits[chosen] = -1
        chosen.append(int(merits.argmax()))
    return [candidates[place] for place in chosen]


def _profiles(scans: Sequence[Triaged]) -> np.ndarray:
    """A row for each scan: its structures' sizes, intensities and expected Dice, and its doubts."""
    ids = sorted({each.id for scan in scans for each in scan.record.structures})
    columns = {label: column for column, label in enumerate(ids)}
    figures = np.ma.masked_all((3, len(scans), len(ids)))
    for row, scan in enumerate(scans):
        for each in scan.record.structures:
            values = np.array([each.volume_ml, each.mean_intensity, each.confidence], float)
            figures[:, row, columns[each.id]] = np.ma.masked_invalid(values)
    volumes, intensities, confidences = figures
    # MR has no unit, so only the structures' intensities relative to each other tell anything.
    kinds = (
        np.ma.log(volumes + volumes.mean(axis=0) / 10),
        intensities / abs(intensities).max(axis=1, keepdims=True),
        confidences,
    )
    parts = [
        ((kind - kind.mean(axis=0)) / np.ma.maximum(kind.std(axis=0), least)).filled(0)
        for kind, least in zip(kinds, _LEAST_DEVIATIONS, strict=True)
    ]
    doubts = [{re.sub(r"[\d.]+", "", doubt) for doubt in scan.doubts} for scan in scans]
    flags = [[doubt in each for doubt in sorted(set().union(*doubts))] for each in doubts]
    return np.hstack([np.hstack(parts) / np.sqrt(len(parts) * len(ids)), np.array(flags, float)])
