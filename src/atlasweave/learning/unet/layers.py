"""The U-Net's layers, forwards and backwards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from atlasweave.learning.unet.convolution import Sides, Windows, turned, untiled
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.lanes import LANES, load, repeated, store, where_less

Gradients = dict[str, np.ndarray]
_Backward = Callable[[np.ndarray, Gradients], np.ndarray]
"""Takes the errors of a layer's result, notes its weights' gradients, and gives its input's."""

_WIDTHS = (16, 16, 32, 48)
_THICK_RATIO = 1.5
_TOLERATED_RATIOS = np.array([1.3, 2, np.inf])
"""Of voxel sizes: along the finest axes, along those a level thicker, and across slices."""
_LEAST_BELIEF = np.float32(0.02)


@dataclass(frozen=True, eq=False)
class Patch:
    """The network's input. Each side is a multiple of the network's `stride`."""

    image: np.ndarray
    indices: np.ndarray
    """The background's, 0, and those of the structures that may be here."""
    beliefs: np.ndarray
    """A row of all voxels for each index."""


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

        def drawn(inputs: int, outputs: int, spread: float | None = None) -> np.ndarray:
            return random.normal(0, spread or (3 * inputs) ** -0.5, (inputs, outputs))

        first, rows = _WIDTHS[0], structure_count + 1
        weights = {
            "image": drawn(int(np.prod(2 * pools[0] - 1)), first),
            "beliefs": drawn(rows, first, 0.4),
            "head": drawn(rows, first, 0.015),
            "offsets": np.zeros((rows, 1)),
            "trust": np.full(1, 0.5),
        }
        for level, (width, pool) in enumerate(zip(_WIDTHS, pools, strict=True)):
            for name in (f"in{level}", f"out{level}"):
                weights[f"{name}_kernel"] = drawn(int(np.prod(2 * pool - 1)) * width, width)
                weights[f"{name}_bias"] = np.zeros(width)
            if level + 1 < len(_WIDTHS):
                weights[f"down{level}_kernel"] = drawn(pool.prod() * width, _WIDTHS[level + 1])
                weights[f"up{level}_kernel"] = drawn(_WIDTHS[level + 1], pool.prod() * width)
        as_floats = {name: own.astype(np.float32) for name, own in weights.items()}
        return cls(spacing_mm, np.array(pools), as_floats)

    def arrays(self) -> dict[str, np.ndarray]:
        return self.weights | {"spacing_mm": self.spacing_mm, "pools": self.pools}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> UNet:
        weights = {name: np.array(own) for name, own in arrays.items()}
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
        """Probabilities, shaped like the beliefs, and a function from their logits' errors."""
        weights, indices = self.weights, patch.indices
        windows = Windows.around(patch.image[..., None], self._sides(0))
        first = windows.times(weights["image"])
        first += (patch.beliefs.T @ weights["beliefs"][indices]).reshape(first.shape)
        np.maximum(first, 0, out=first)
        last, through_levels = self._level(0, first)
        last, prior = last.reshape(-1, last.shape[3]), np.log(patch.beliefs + _LEAST_BELIEF)
        odds = weights["head"][indices] @ last.T
        odds += weights["offsets"][indices] + weights["trust"] * prior
        odds = np.exp(np.maximum(odds - odds.max(axis=0), -20))

        def backward(errors: np.ndarray) -> Gradients:
            found = {name: np.zeros_like(weights[name]) for name in ("beliefs", "head", "offsets")}
            found["head"][indices], found["offsets"][indices, 0] = errors @ last, errors.sum(axis=1)
            found["trust"] = np.vdot(errors, prior)[None]
            errors = (errors.T @ weights["head"][indices]).reshape(first.shape)
            errors, _ = _where_active(through_levels(errors, found), first)
            found["image"] = windows.gradient(errors)
            found["beliefs"][indices] = patch.beliefs @ errors.reshape(last.shape)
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

        def backward(errors: np.ndarray, found: Gradients) -> np.ndarray:
            for step in (through_out, *reversed(steps)):
                errors = step(errors, found)
            return errors

        return values, backward

    def _detour(self, level: int, values: np.ndarray) -> tuple[np.ndarray, _Backward]:
        """Add what the deeper levels make of the values."""
        pool = tuple(self.pools[level].tolist())
        down, up = f"down{level}_kernel", f"up{level}_kernel"
        tiles = Windows.tiling(values, pool)
        deep, through_deeper = self._level(level + 1, tiles.times(self.weights[down]))

        def backward(errors: np.ndarray, found: Gradients) -> np.ndarray:
            error_tiles = Windows.tiling(errors, pool)
            found[up] = error_tiles.gradient(deep).T
            deeper = through_deeper(error_tiles.times(self.weights[up].T.copy()), found)
            found[down] = tiles.gradient(deeper)
            return errors + untiled(deeper, self.weights[down].T, pool)

        return values + untiled(deep, self.weights[up], pool), backward

    def _block(self, name: str, level: int, values: np.ndarray) -> tuple[np.ndarray, _Backward]:
        """Add a rectified convolution of the values."""
        sides, weights = self._sides(level), self.weights[f"{name}_kernel"]
        windows = Windows.around(values, sides)
        active = windows.times(weights)

        def backward(errors: np.ndarray, found: Gradients) -> np.ndarray:
            own, found[f"{name}_bias"] = _where_active(errors, active)
            found[f"{name}_kernel"] = windows.gradient(own)
            result = Windows.around(own, sides).times(turned(weights, sides))
            result += errors
            return result

        return _rectify_and_add(active, self.weights[f"{name}_bias"], values), backward


@kernel
def _rectify_and_add(active: np.ndarray, biases: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`active` is biased and rectified in place."""
    result, zero = np.empty_like(values), repeated(np.float32(0))
    for row in range(0, values.size, len(biases)):
        for unit in range(0, len(biases), LANES):
            own = load(active, row + unit) + load(biases, unit)
            own = where_less(zero, own, own, zero)
            store(active, row + unit, own)
            store(result, row + unit, own + load(values, row + unit))
    return result


@kernel
def _where_active(errors: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The errors that pass a rectifier, and their sum in each channel."""
    result, sums = np.empty_like(errors), np.zeros(errors.shape[3], np.float32)
    zero = repeated(np.float32(0))
    for row in range(0, errors.size, len(sums)):
        for unit in range(0, len(sums), LANES):
            own = where_less(zero, load(active, row + unit), load(errors, row + unit), zero)
            store(result, row + unit, own)
            store(sums, unit, load(sums, unit) + own)
    return result, sums
