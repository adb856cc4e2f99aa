"""The Dice to expect of a result, and reasons to doubt it, learned from left-out atlases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from atlasweave.library.library import Library
from atlasweave.methods.auto.leave_one_out import LeftOutCase, Training
from atlasweave.methods.auto.state import Labelling
from atlasweave.runtime.threads import thread_map

_LIKELY_SLOPES = np.array([0.1, 0.7, 0.1, 0.6])
_SLOPE_DEVIATIONS = np.array([0.1, 0.5, 0.3, 0.4])
"""A few cases cannot settle the slopes, so they are drawn towards these."""
_LEAST_AGREEMENT = 0.05
"""Scans of another anatomy stay below this share of agreeing forest votes."""
_MOST_MISMATCH = 55.0
"""For a library too small to show what is usual."""
_DOUBTFUL_SHARE = 0.75
"""Of the usual Dice."""
_MIXED_HANDEDNESS = 0.25
"""With so many atlases mirrored, as in crops of both sides, a mirrored scan is normal."""

type QualityFeatures = Mapping[int, np.ndarray]
"""For each structure found: its log volume, then measures that rise with its Dice."""


def quality_features(labelling: Labelling) -> QualityFeatures:
    """How crisp the estimate is, and how well the vote and the uncorrected map bear it out."""
    final, features = labelling.probabilities, {}
    votes = labelling.majority.resampled(final.grid).regions
    steadiness = labelling.uncorrected.resampled(final.grid).dice(final)
    for index, region in final.regions.items():
        chosen = region.values > 0.5
        if size := np.count_nonzero(chosen):
            crispness = 2 * region.values[chosen].sum() / (size + region.values.sum())
            support = 0.0
            if vote := votes.get(index):
                support = 2 * vote.within(region.box)[chosen].sum() / (size + vote.values.sum())
            log_volume = np.log(size * final.grid.voxel_ml)
            features[index] = np.array([log_volume, crispness, support, steadiness[index]])
    return features


@dataclass(frozen=True, eq=False)
class QualityEstimator:
    """Dice as each structure's usual one, plus a linear term in how its features depart."""

    usual_dice: np.ndarray
    usual_features: np.ndarray
    slopes: np.ndarray
    agreements: np.ndarray
    mismatches: np.ndarray
    """Of each atlas, with the others aligned to it."""

    @classmethod
    def fit(
        cls,
        features: Sequence[QualityFeatures],
        dice: Sequence[Mapping[int, float]],
        fits: Sequence[tuple[float, float]],
        structure_count: int,
    ) -> QualityEstimator | None:
        """`fits` holds each case's agreement and mismatch."""
        rows = [
            (index, scores[index], *found[index])
            for found, scores in zip(features, dice, strict=True)
            for index in found.keys() & scores.keys()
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

    def shifted(
        self, before: Sequence[QualityFeatures], after: Sequence[QualityFeatures]
    ) -> QualityEstimator:
        """For results that go through a further stage, which changed these cases' features."""
        usual = self.usual_features.copy()
        for index in range(len(usual)):
            pairs = zip(before, after, strict=True)
            if changes := [
                new[index] - old[index] for old, new in pairs if index in old and index in new
            ]:
                usual[index] += np.median(changes, axis=0)
        return replace(self, usual_features=usual)

    def confidence(self, features: QualityFeatures) -> dict[int, float]:
        """The Dice to expect of each structure that was found."""
        expected = {
            index: self.usual_dice[index] + _changes(row, self.usual_features[index]) @ self.slopes
            for index, row in features.items()
        }
        return {index: float(np.clip(dice, 0, 0.99)) for index, dice in expected.items()}


def learn_quality(library: Library, training: Training) -> QualityEstimator | None:
    def features_of(cases: Sequence[LeftOutCase]) -> dict[str, QualityFeatures]:
        return dict(
            thread_map(lambda case: (case.atlas.name, quality_features(case.labelling)), cases)
        )

    before, after = features_of(training.cases), features_of(training.refined)
    fits = [(case.labelling.agreement, case.labelling.mismatch) for case in training.cases]
    estimator = QualityEstimator.fit(
        list(before.values()), training.scores, fits, len(library.structures)
    )
    return estimator and estimator.shifted([before[name] for name in after], list(after.values()))


def mirror_doubts(library: Library, labelling: Labelling) -> tuple[str, ...]:
    mirrored_share = np.mean([atlas.axis_order.mirrors for atlas in library.atlases])
    if mirrored_share >= _MIXED_HANDEDNESS:
        return ()
    if labelling.order.mirrors:
        return (
            "Its anatomy is a mirror image of the atlases', so its header or theirs has left and "
            "right exchanged, or the slices reversed. The labels follow the anatomy.",
        )
    if labelling.may_be_mirrored:
        return (
            "Its mirror image fits the atlases a little better than it does. The labels follow "
            "the header: check that it does not have left and right exchanged.",
        )
    return ()


def doubts_about(
    agreement: float,
    mismatch: float,
    confidence: Mapping[int, float],
    estimator: QualityEstimator | None,
) -> tuple[str, ...]:
    """Reasons to distrust a whole scan's labels."""
    # Where one small structure is labelled, few votes agree even on the atlases.
    if agreement < min(_LEAST_AGREEMENT, 0.5 * np.median(estimator.agreements) if estimator else 1):
        return (
            "The scan is unlike the library: the atlases do not agree on where they lie in it.",
        )
    limit = _MOST_MISMATCH
    if estimator:
        # An atlas that was itself misplaced must not excuse a misplaced scan.
        usual = np.median(estimator.mismatches)
        limit = float(np.clip(1.08 * estimator.mismatches.max(), 1.15 * usual, 1.25 * usual))
    if mismatch > limit:
        return ("The scan is unlike the library: even aligned, the atlases do not resemble it.",)
    if estimator and confidence:
        expected, usual = (
            np.mean(list(confidence.values())),
            estimator.usual_dice[list(confidence)].mean(),
        )
        if expected < _DOUBTFUL_SHARE * usual:
            return (f"Its expected Dice is {expected:.2f}, against {usual:.2f} for the atlases.",)
    return ()


def _changes(features: np.ndarray, usual: np.ndarray) -> np.ndarray:
    changes = features - usual
    changes[..., 0] = np.clip(changes[..., 0], -2, 0)  # too small is a bad sign; large is not
    return changes
