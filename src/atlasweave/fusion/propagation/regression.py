"""Gaussian process regression over voxels' positions and appearance."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve

from atlasweave.runtime.threads import chunks

_ROWS_AT_ONCE = 128
_ACTIVE_SET_STEPS = 4


@dataclass(frozen=True, eq=False)
class Regression:
    """A weighted sum of exponential kernels, `exp(-|scales * (features - sample)|)`.

    `scales` has a row for each kernel, and a column for each feature.
    """

    scales: np.ndarray
    samples: np.ndarray
    weights: np.ndarray

    @classmethod
    def fit(
        cls, scales: np.ndarray, samples: np.ndarray, targets: np.ndarray, *, noise: float
    ) -> Regression:
        """The posterior mean, for targets whose error has the variance `noise`."""
        return cls(scales, samples, _solved(covariance(scales, samples, samples), targets, noise))

    @classmethod
    def fit_bounds(
        cls,
        scales: np.ndarray,
        samples: np.ndarray,
        bounds: np.ndarray,
        is_lower: np.ndarray,
        *,
        noise: float,
    ) -> Regression:
        """Likewise, but only a value on the wrong side of its bound is an error (squared hinge)."""
        matrix, signs = covariance(scales, samples, samples), np.where(is_lower, 1, -1)
        fitted = np.zeros_like(bounds)
        for _ in range(_ACTIVE_SET_STEPS):
            active = np.flatnonzero(signs * (bounds - fitted) > 0)
            weights = _solved(matrix[np.ix_(active, active)], bounds[active], noise)
            fitted = weights @ matrix[active]
        return cls(scales, samples[active], weights)

    def __call__(self, features: np.ndarray) -> np.ndarray:
        values = np.zeros(len(features), np.float32)
        for rows in chunks(len(features), _ROWS_AT_ONCE):
            values[rows] = covariance(self.scales, features[rows], self.samples) @ self.weights
        return values


def covariance(scales: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between each row of `a` and each row of `b`, as float32."""
    total = np.zeros((len(a), len(b)), np.float32)
    for scale in scales:
        left, right = (a * scale).astype(np.float32), (b * scale).astype(np.float32)
        squares = left @ (-2 * right.T)
        squares += np.square(left).sum(axis=1, keepdims=True)
        squares += np.square(right).sum(axis=1)
        distances = np.sqrt(np.abs(squares, out=squares), out=squares)
        total += np.exp(np.negative(distances, out=distances), out=distances)
    return total


def _solved(matrix: np.ndarray, targets: np.ndarray, noise: float) -> np.ndarray:
    regularised = matrix + np.float32(noise) * np.eye(len(matrix), dtype=np.float32)
    return solve(regularised, targets.astype(np.float32), assume_a="pos", check_finite=False)
