"""Affine, similarity and rigid transforms from weighted point pairs, most of which may be wrong."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from atlasweave.image.filters import gaussian
from atlasweave.image.grid import affine_of
from atlasweave.runtime.kernels import kernel

Model = Literal["affine", "similarity", "rigid"]

_MOST_BINS_ALONG_AXIS = 96
_PEAK_BINS = 3


@dataclass(frozen=True, eq=False)
class Pairs:
    """Points, where each is thought to go, and how much that is trusted."""

    points_mm: np.ndarray
    matches_mm: np.ndarray
    weights: np.ndarray

    @classmethod
    def pooled(cls, parts: Sequence[Pairs]) -> Pairs:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def support(self, affine: np.ndarray, radius_mm: float) -> float:
        """The weight of the pairs that agree with a transform. It fades out towards the radius."""
        return float(_moments(self, affine, radius_mm)[6, 6])


def fit_affine(
    pairs: Pairs,
    *,
    model: Model = "affine",
    prior: np.ndarray | None = None,
    regularisation_mm: ArrayLike = 0.0,
) -> np.ndarray:
    """The 4x4 transform that takes points to their matches, by weighted least squares.

    Its linear part is pulled towards that of `prior` (by default the identity) as if by as many
    points again, spread `regularisation_mm` along each axis. The prior also settles whatever the
    points leave open, as when they lie in a plane. For an affine, it may be given per entry.
    """
    prior = np.eye(4) if prior is None else prior
    return _solve(_moments(pairs, prior, np.inf), model, prior, regularisation_mm)


def fit_robustly(
    pairs: Pairs,
    start: np.ndarray,
    radii_mm: Iterable[float],
    *,
    model: Model = "affine",
    regularisation_mm: ArrayLike = 0.0,
) -> np.ndarray:
    """Refit once for each radius, to the pairs that the last fit brought within it.

    Weights follow Tukey's biweight. `start` is also the prior, as in `fit_affine`.
    """
    affine = start
    for radius_mm in radii_mm:
        moments = _moments(pairs, affine, radius_mm)
        if moments[6, 6] > 0:
            affine = _solve(moments, model, start, regularisation_mm)
    return affine


def likeliest_shifts(
    pairs: Pairs, linear: np.ndarray, bin_mm: float, count: int
) -> list[np.ndarray]:
    """Transforms with the given linear part that many pairs agree on: well apart, best first."""
    if not len(pairs.weights):
        return [affine_of(linear, 0)]
    shifts = np.ascontiguousarray(pairs.matches_mm.T - linear @ pairs.points_mm.T)
    low, high = shifts.min(axis=1), shifts.max(axis=1)
    step = np.maximum(bin_mm, (high - low) / _MOST_BINS_ALONG_AXIS)
    bins = ((shifts - low[:, None]) / step[:, None]).astype(int) + 1
    shape = bins.max(axis=1) + 2
    counts = np.bincount(np.ravel_multi_index(tuple(bins), shape), pairs.weights, shape.prod())
    density, found = gaussian(counts.reshape(shape), 1), list[np.ndarray]()
    while len(found) < count and (density.any() or not found):
        peak = np.array(np.unravel_index(density.argmax(), shape))
        found.append(affine_of(linear, low + (peak - 0.5) * step))
        density[
            tuple(map(slice, np.maximum(peak - _PEAK_BINS, 0), peak + _PEAK_BINS + 1, strict=False))
        ] = 0
    return found


def nearest_rotation(linear: np.ndarray, *, mirrored: bool = False) -> np.ndarray:
    left, _, right = np.linalg.svd(linear)
    return left * [1, 1, 1 if is_mirrored(left @ right) == mirrored else -1] @ right


def is_mirrored(transform: np.ndarray) -> bool:
    return bool(np.linalg.det(transform[:3, :3]) < 0)


def rotation_about(axis: int, degrees: float) -> np.ndarray:
    cross = np.cross(np.eye(3), np.eye(3)[axis])
    angle = np.radians(degrees)
    return np.eye(3) + np.sin(angle) * cross + (1 - np.cos(angle)) * cross @ cross


def plausibility(pose: np.ndarray) -> float:
    """What a fit's score is multiplied by: 1 as the header says, down to 0.75 when upside down."""
    return (13 + float(pose.trace())) / 16


def _solve(
    moments: np.ndarray, model: Model, prior: np.ndarray, regularisation_mm: ArrayLike
) -> np.ndarray:
    means = moments[6, :6] / moments[6, 6]
    covariance = moments[:6, :6] / moments[6, 6] - means[:, None] * means
    spread = covariance[:3, :3]
    pull = np.square(regularisation_mm) + np.full((3, 3), 1e-9 * spread.trace() + 1e-6)
    cross = covariance[3:, :3] + pull * prior[:3, :3]
    if model == "affine":
        linear = np.linalg.solve(spread + pull[:, None] * np.eye(3), cross[..., None])[..., 0]
    else:
        linear = nearest_rotation(cross, mirrored=is_mirrored(prior))
        if model == "similarity":
            linear *= (linear * cross).sum() / (spread.trace() + pull.trace())
    return affine_of(linear, means[3:] - linear @ means[:3])


def _moments(pairs: Pairs, affine: np.ndarray, radius_mm: float) -> np.ndarray:
    arrays = pairs.points_mm, pairs.matches_mm, pairs.weights, affine
    return _sum_products(*(np.ascontiguousarray(array, float) for array in arrays), 1 / radius_mm)


@kernel
def _sum_products(
    points: np.ndarray, matches: np.ndarray, weights: np.ndarray, affine: np.ndarray, scale: float
) -> np.ndarray:
    """Weighted sums of the products of (point, match, 1) with itself."""
    sums, row = np.zeros((7, 7)), np.ones(7)
    for n in range(len(weights)):
        miss = 0.0
        for axis in range(3):
            moved = affine[axis, 3] - matches[n, axis]
            for other in range(3):
                moved += affine[axis, other] * points[n, other]
            miss += (moved * scale) ** 2
        if miss < 1:
            weight = weights[n] * (1 - miss) ** 2
            for axis in range(3):
                row[axis], row[3 + axis] = points[n, axis], matches[n, axis]
            for a in range(7):
                for b in range(7):
                    sums[a, b] += weight * row[a] * row[b]
    return sums
