"""The U-Net's layers, forwards and backwards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from atlasweave.learning.unet.convolution import Sides, Windows, turned, untiled
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.lanes import LANES, load, repeated, store, where_less

Gradients = dict[str, np.ndarray]
_Backward = Callable[[np.ndarray, Gradients], np.ndarray]
"""From the gradient by a layer's result, notes those by its weights. Gives that by its input."""

_WIDTHS = (16, 16, 32, 48)
_THICK_RATIO = 1.5
_TOLERATED_RATIOS = np.array([1.3, 2, np.inf])
"""Of voxel sizes: along the finest axes, along those a level thicker, and across slices."""
_LEAST_PRIOR = np.float32(0.02)


@dataclass(frozen=True, eq=False)
class Patch:
    """The network's input. Each side is a multiple of the network's `stride`."""

    image: np.ndarray
    indices: np.ndarray
    """The background's, 0, and those of the structures that may be here."""
    priors: np.ndarray
    """The atlases' vote: a row of all voxels for each index."""


@dataclass(frozen=True, eq=False)
class UNet:
    """One residual convolution a level each way. A structure costs nothing outside its patches."""

    spacing_mm: np.ndarray
    """The voxel size that it is made for."""
    pools: np.ndarray
    """For each level, 2 along the axes that it convolves and then halves, and 1 across slices."""
    weights: dict[str, np.ndarray]

    @classmethod
    def untrained(cls, spacing_mm: np.ndarray, structure_count: int, seed: int) -> UNet:
        random, pools, voxel_mm = np.random.default_rng(seed), [], spacing_mm
        for _ in _WIDTHS:
            pools.append(np.where(voxel_mm < _THICK_RATIO * voxel_mm.min(), 2, 1))
            voxel_mm = voxel_mm * pools[-1]

        def normal(inputs: int, outputs: int, spread: float | None = None) -> np.ndarray:
            return random.normal(0, spread or (3 * inputs) ** -0.5, (inputs, outputs))

        first, rows = _WIDTHS[0], structure_count + 1
        weights = {
            "image": normal(int(np.prod(2 * pools[0] - 1)), first),
            "beliefs": normal(rows, first, 0.4),
            "head": normal(rows, first, 0.015),
            "offsets": np.zeros((rows, 1)),
            "trust": np.full(1, 0.5),
        }
        for level, (width, pool) in enumerate(zip(_WIDTHS, pools, strict=True)):
            for name in (f"in{level}", f"out{level}"):
                weights[f"{name}_kernel"] = normal(int(np.prod(2 * pool - 1)) * width, width)
                weights[f"{name}_bias"] = np.zeros(width)
            if level + 1 < len(_WIDTHS):
                weights[f"down{level}_kernel"] = normal(pool.prod() * width, _WIDTHS[level + 1])
                weights[f"up{level}_kernel"] = normal(_WIDTHS[level + 1], pool.prod() * width)
        as_floats = {name: array.astype(np.float32) for name, array in weights.items()}
        return cls(spacing_mm, np.array(pools), as_floats)

    def arrays(self) -> dict[str, np.ndarray]:
        return self.weights | {"spacing_mm": self.spacing_mm, "pools": self.pools}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> UNet:
        weights = {name: np.array(array) for name, array in arrays.items()}
        return cls(weights.pop("spacing_mm"), weights.pop("pools"), weights)

    @property
    def stride(self) -> np.ndarray:
        """The side of the deepest level's voxels."""
        return self.pools[:-1].prod(axis=0)

    @property
    def across_slices(self) -> np.ndarray:
        """The axes along which voxels are too thick to be interpolated."""
        return self.pools[1] == 1

    def spacing_for(self, spacing_mm: np.ndarray) -> np.ndarray:
        """A scan's own voxel size, along each axis where the network can cope with it."""
        tolerated = _TOLERATED_RATIOS[(self.pools[:2] == 1).sum(axis=0)]
        ratios = np.maximum(spacing_mm / self.spacing_mm, self.spacing_mm / spacing_mm)
        return np.where(ratios < tolerated, spacing_mm, self.spacing_mm)

    def run(self, patch: Patch) -> tuple[np.ndarray, Callable[[np.ndarray], Gradients]]:
        """Probabilities, shaped like the priors, and the backward pass from their logits."""
        weights, indices = self.weights, patch.indices
        windows = Windows.around(patch.image[..., None], self._sides(0))
        first = windows.times(weights["image"])
        first += (patch.priors.T @ weights["beliefs"][indices]).reshape(first.shape)
        np.maximum(first, 0, out=first)
        last, through_levels = self._level(0, first)
        last, log_priors = last.reshape(-1, last.shape[3]), np.log(patch.priors + _LEAST_PRIOR)
        odds = weights["head"][indices] @ last.T
        odds += weights["offsets"][indices] + weights["trust"] * log_priors
        odds = np.exp(np.maximum(odds - odds.max(axis=0), -20))

        def backward(upstream: np.ndarray) -> Gradients:
            found = {name: np.zeros_like(weights[name]) for name in ("beliefs", "head", "offsets")}
            found["head"][indices], found["offsets"][indices, 0] = (
                upstream @ last,
                upstream.sum(axis=1),
            )
            found["trust"] = np.vdot(upstream, log_priors)[None]
            upstream = (upstream.T @ weights["head"][indices]).reshape(first.shape)
            upstream, _ = _where_active(through_levels(upstream, found), first)
            found["image"] = windows.gradient(upstream)
            found["beliefs"][indices] = patch.priors @ upstream.reshape(last.shape)
            return found

        return odds / odds.sum(axis=0), backward

    def _sides(self, level: int) -> Sides:
        return tuple((2 * self.pools[level] - 1).tolist())

    def _level(self, level: int, values: np.ndarray) -> tuple[np.ndarray, _Backward]:
        values, through_in = self._block(f"in{level}", level, values)
        steps = [through_in]
        if level + 1 < len(self.pools):
            values, through_deeper = self._detour(level, values)
            steps.append(through_deeper)
        values, through_out = self._block(f"out{level}", level, values)

        def backward(upstream: np.ndarray, found: Gradients) -> np.ndarray:
            for step in (through_out, *reversed(steps)):
                upstream = step(upstream, found)
            return upstream

        return values, backward

    def _detour(self, level: int, values: np.ndarray) -> tuple[np.ndarray, _Backward]:
        """Add what the deeper levels make of the values."""
        pool = tuple(self.pools[level].tolist())
        down, up = f"down{level}_kernel", f"up{level}_kernel"
        tiles = Windows.tiling(values, pool)
        deep, through_deeper = self._level(level + 1, tiles.times(self.weights[down]))

        def backward(upstream: np.ndarray, found: Gradients) -> np.ndarray:
            upstream_tiles = Windows.tiling(upstream, pool)
            found[up] = upstream_tiles.gradient(deep).T
            deeper = through_deeper(upstream_tiles.times(self.weights[up].T.copy()), found)
            found[down] = tiles.gradient(deeper)
            return upstream + untiled(deeper, self.weights[down].T, pool)

        return values + untiled(deep, self.weights[up], pool), backward

    def _block(self, name: str, level: int, values: np.ndarray) -> tuple[np.ndarray, _Backward]:
        """Add a rectified convolution of the values."""
        sides, weights = self._sides(level), self.weights[f"{name}_kernel"]
        windows = Windows.around(values, sides)
        active = windows.times(weights)

        def backward(upstream: np.ndarray, found: Gradients) -> np.ndarray:
            passed, found[f"{name}_bias"] = _where_active(upstream, active)
            found[f"{name}_kernel"] = windows.gradient(passed)
            result = Windows.around(passed, sides).times(turned(weights, sides))
            result += upstream
            return result

        return _rectify_and_add(active, self.weights[f"{name}_bias"], values), backward


@kernel
def _rectify_and_add(active: np.ndarray, biases: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`active` is biased and rectified in place."""
    result, zero = np.empty_like(values), repeated(np.float32(0))
    for row in range(0, values.size, len(biases)):
        for unit in range(0, len(biases), LANES):
            value = load(active, row + unit) + load(biases, unit)
            value = where_less(zero, value, value, zero)
            store(active, row + unit, value)
            store(result, row + unit, value + load(values, row + unit))
    return result


@kernel
def _where_active(upstream: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient that passes a rectifier, and its sum in each channel."""
    result, sums = np.empty_like(upstream), np.zeros(upstream.shape[3], np.float32)
    zero = repeated(np.float32(0))
    for row in range(0, upstream.size, len(sums)):
        for unit in range(0, len(sums), LANES):
            passed = where_less(zero, load(active, row + unit), load(upstream, row + unit), zero)
            store(result, row + unit, passed)
            store(sums, unit, load(sums, unit) + passed)
    return result, sums
