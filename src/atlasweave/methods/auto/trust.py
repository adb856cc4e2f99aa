"""How far to believe a result, judged by the atlases' own out-of-fold results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasweave.image.soft_labels import SoftLabels

_LIKELY_SLOPES = np.array([0.1, 0.7, 0.1, 0.6])
_SLOPE_DEVIATIONS = np.array([0.1, 0.5, 0.3, 0.4])
"""A few trials cannot settle the slopes, so they are drawn towards these."""
_LEAST_AGREEMENT = 0.05
"""Scans of another anatomy stay below this share of agreeing forest votes."""
_MOST_MISMATCH = 55.0
"""For a library too small to show what is usual."""
_DOUBTFUL_SHARE = 0.75
"""Of the usual Dice."""

Signs = Mapping[int, np.ndarray]
"""For each structure found: its log volume, then measures that rise with its Dice."""


def signs_of(beliefs: Sequence[SoftLabels]) -> Signs:
    """How crisp the last belief is, and how well the first and the one before bear it out."""
    final, signs = beliefs[-1], {}
    votes = beliefs[0].resampled(final.grid).regions
    steadiness = beliefs[-2].resampled(final.grid).dice(final)
    for index, region in final.regions.items():
        chosen = region.values > 0.5
        if size := np.count_nonzero(chosen):
            crispness = 2 * region.values[chosen].sum() / (size + region.values.sum())
            support = 0.0
            if vote := votes.get(index):
                support = 2 * vote.within(region.box)[chosen].sum() / (size + vote.values.sum())
            log_volume = np.log(size * final.grid.voxel_ml)
            signs[index] = np.array([log_volume, crispness, support, steadiness[index]])
    return signs


@dataclass(frozen=True, eq=False)
class Trust:
    """Dice as each structure's usual one, plus a linear term in how its signs differ from usual."""

    usual_dice: np.ndarray
    usual_signs: np.ndarray
    slopes: np.ndarray
    agreements: np.ndarray
    mismatches: np.ndarray
    """Of each atlas, with the others aligned to it."""

    @classmethod
    def fit(
        cls,
        signs: Sequence[Signs],
        dice: Sequence[Mapping[int, float]],
        fits: Sequence[tuple[float, float]],
        structure_count: int,
    ) -> Trust | None:
        """`fits` holds each trial's agreement and mismatch."""
        rows = [
            (index, scores[index], *own[index])
            for own, scores in zip(signs, dice, strict=True)
            for index in own.keys() & scores.keys()
        ]
        if not rows:
            return None
        table = np.array(rows)
        indices, values = table[:, 0].astype(int), table[:, 1:]
        usual = np.tile(np.median(values, axis=0), (structure_count + 1, 1))
        for index in np.unique(indices):
            usual[index] = np.median(values[indices == index], axis=0)
        changes = _changes(values[:, 1:], usual[indices, 1:])
        gains = values[:, 0] - usual[indices, 0]
        pull = np.diag((np.mean(gains**2) + 1e-4) / _SLOPE_DEVIATIONS**2)
        slopes = np.linalg.solve(
            changes.T @ changes + pull, changes.T @ gains + pull @ _LIKELY_SLOPES
        )
        return cls(usual[:, 0], usual[:, 1:], np.maximum(slopes, 0), *np.array(fits).T)

    def shifted(self, before: Sequence[Signs], after: Sequence[Signs]) -> Trust:
        """For results that go through a further stage, which changed these trials' signs."""
        usual = self.usual_signs.copy()
        for index in range(len(usual)):
            pairs = zip(before, after, strict=True)
            if changes := [
                new[index] - old[index] for old, new in pairs if index in old and index in new
            ]:
                usual[index] += np.median(changes, axis=0)
        return replace(self, usual_signs=usual)

    def confidence(self, signs: Signs) -> dict[int, float]:
        """The Dice to expect of each structure that was found."""
        expected = {
            index: self.usual_dice[index] + _changes(own, self.usual_signs[index]) @ self.slopes
            for index, own in signs.items()
        }
        return {index: float(np.clip(dice, 0, 0.99)) for index, dice in expected.items()}


def doubts_about(
    agreement: float, mismatch: float, confidence: Mapping[int, float], trust: Trust | None
) -> tuple[str, ...]:
    """Reasons to distrust a whole scan's labels."""
    # Where one small structure is labelled, few votes agree even on the atlases.
    if agreement < min(_LEAST_AGREEMENT, 0.5 * np.median(trust.agreements) if trust else 1):
        return (
            "The scan is unlike the library: the atlases do not agree on where they lie in it.",
        )
    limit = _MOST_MISMATCH
    if trust:
        # An atlas that was itself misplaced must not excuse a misplaced scan.
        usual = np.median(trust.mismatches)
        limit = float(np.clip(1.08 * trust.mismatches.max(), 1.15 * usual, 1.25 * usual))
    if mismatch > limit:
        return ("The scan is unlike the library: even aligned, the atlases do not resemble it.",)
    if trust and confidence:
        expected, usual = (
            np.mean(list(confidence.values())),
            trust.usual_dice[list(confidence)].mean(),
        )
        if expected < _DOUBTFUL_SHARE * usual:
            return (f"Its expected Dice is {expected:.2f}, against {usual:.2f} for the atlases.",)
    return ()


def _changes(signs: np.ndarray, usual: np.ndarray) -> np.ndarray:
    changes = signs - usual
    changes[..., 0] = np.clip(changes[..., 0], -2, 0)  # too small is a bad sign; large is not
    return changes
