"""Removing the smooth shading that MR coils multiply a scan by.

Most neighbouring points lie in one tissue, so the ratio of their intensities is the shading's.
A polynomial is fitted robustly to the logarithms of those ratios. The result is therefore the
same whatever strong, smooth field the scan was multiplied by.
"""

from itertools import product

import numpy as np

from atlasweave.image.filters import box_mean
from atlasweave.image.volumes import Scan

_DEGREE = 3
_SAMPLES = 12_000
_ROUNDS = 10
_SAME_TISSUE = 0.05
"""The difference in log intensity at which a pair of points counts half."""
WEAK, STRONG = 0.25, 0.55
"""Standard deviations of the log field. Anatomy alone passes for a weak one, and removing that
costs a little accuracy."""
_RAMP = np.array([-0.05, 0.05])
_RIDGE = 1e-5
"""Settles the terms that no pair says anything about."""


def without_bias(scan: Scan, least: float = WEAK) -> Scan:
    """The scan on no particular scale, or the same scan if its field is weaker than `least`.

    Zero, or the lowest value if that is lower, counts as no signal.
    """
    voxels, grid = scan.voxels, scan.grid
    floor = np.fmin(np.fmin.reduce(voxels, axis=None), 0)
    steps = np.maximum(np.round(np.cbrt(grid.extent_mm.prod() / _SAMPLES) / grid.spacing_mm), 1)
    signal, places = _sampled(voxels, floor, steps.astype(int))
    powers = np.array([p for p in product(range(_DEGREE + 1), repeat=3) if 0 < sum(p) <= _DEGREE])
    bases = [np.vander(np.linspace(-1, 1, size), _DEGREE + 1, True) for size in grid.shape]
    i, j, k = (
        basis[at][:, power] for basis, at, power in zip(bases, places, powers.T, strict=True)
    )
    terms = (i[:, None, None] * j[:, None] * k).astype(np.float32)
    coefficients = _fit(np.log(signal), terms)
    if coefficients is None:
        return scan
    fitted = -(terms @ coefficients)[np.isfinite(signal)]
    share = np.interp(fitted.std(), least + _RAMP, [0, 1])
    if not share:
        return scan
    table = np.zeros((_DEGREE + 1,) * 3, np.float32)
    table[*powers.T] = -coefficients
    i, j, k = (basis.astype(np.float32) for basis in bases)
    gain = (j @ np.tensordot(i, table, 1)) @ k.T
    # Where there is no signal, nothing holds the polynomial down.
    gain.clip(fitted.min(), fitted.max(), out=gain)
    np.exp(np.multiply(gain, np.float32(share), out=gain), out=gain)
    return Scan(np.multiply(gain, voxels - floor, out=gain), grid)


def _sampled(
    voxels: np.ndarray, floor: float, steps: np.ndarray
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Local means on a lattice, NaN where any signal is missing, and the lattice's indices."""
    halves = np.maximum(steps // 3, 1)
    thinned = voxels[:: halves[0], :: halves[1], :: halves[2]] - floor
    thinned = np.where(thinned > 0, thinned, np.nan)
    lattice = [
        np.arange(0, n, step) for n, step in zip(thinned.shape, steps // halves, strict=True)
    ]
    means = box_mean(thinned, steps > 1)[np.ix_(*lattice)]
    return means, [indices * half for indices, half in zip(lattice, halves, strict=True)]


def _fit(logs: np.ndarray, terms: np.ndarray) -> np.ndarray | None:
    """Reweighted least squares on the differences between neighbours, with Cauchy's loss."""
    differences = np.concatenate([np.diff(logs, axis=axis).ravel() for axis in range(3)])
    rows = np.concatenate([np.diff(terms, axis=a).reshape(-1, terms.shape[3]) for a in range(3)])
    known = np.isfinite(differences)
    if known.sum() < 20 * terms.shape[3]:
        return None
    differences, rows = differences[known], rows[known]
    weights = np.ones_like(differences)
    for _ in range(_ROUNDS):
        weighted = rows.T * weights
        normal = (weighted @ rows).astype(float)
        normal += _RIDGE * normal.trace() / len(normal) * np.eye(len(normal))
        coefficients = np.linalg.solve(normal, weighted @ differences).astype(np.float32)
        weights = 1 / (1 + np.square((differences - rows @ coefficients) / _SAME_TISSUE))
    return coefficients
