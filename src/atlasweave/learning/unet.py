"""The U-Net, forwards and backwards. Volumes are float32 by slice, row, column and channel."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from atlasweave.learning.convolution import convolved, filters_of, turned, weight_gradient
from atlasweave.learning.head import embed, embedding_gradient, softmax, trust_gradient
from atlasweave.learning.products import Windows
from atlasweave.learning.shares import Shares
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.lanes import LANES, load, repeated, store, where_less

Gradients = dict[str, np.ndarray]
_Backward = Callable[[np.ndarray, Gradients], np.ndarray]
"""From the gradient by a layer's result, notes those by its weights. Gives that by its input."""

FEW_LABELS = 2 * LANES - 1
"""With more, a patch considers only those that are near."""

_WIDTHS = (LANES, 32, 48)
_THICK_RATIO = 1.5
_CONVOLVED_RATIO = 4
"""Below the first level, thicker slices than this are convolved each by itself."""
_TOLERATED_RATIOS = 1.3, 2, np.inf
"""Of voxel sizes: along the finest axes, across slices a level thicker, and across thicker ones."""
_UNUSED = -1e4


@dataclass(frozen=True, eq=False)
class Patch:
    """The network's input. Each side is a multiple of the network's `stride`."""

    image: np.ndarray
    vote: Shares
    """It has no shares outside the scan, and the label `UNet.no_vote` where it is withheld."""


@dataclass(frozen=True, eq=False)
class UNet:
    """Residual convolutions on three levels. A structure costs nothing outside its patches."""

    spacing_mm: np.ndarray
    """The voxel size that it is made for. The first axis is the thickest."""
    weights: dict[str, np.ndarray]
    _filters: dict[str, list[np.ndarray]] = field(default_factory=dict, init=False)

    @classmethod
    def untrained(
        cls, spacing_mm: np.ndarray, channels: int, structure_count: int, seed: int
    ) -> UNet:
        unet, random = cls(spacing_mm, {}), np.random.default_rng(seed)

        def normal(*shape: int, spread: float | None = None) -> np.ndarray:
            return random.normal(0, spread or (3 * np.prod(shape[:-1])) ** -0.5, shape)

        rows = structure_count + 2
        weights = {
            "image": normal(9 * unet._slices(0) * channels, LANES),
            "embedding": normal(rows, LANES, spread=0.4),
            "head": normal(rows, LANES, spread=0.015),
            "offsets": np.zeros(rows),
        }
        for level, width in enumerate(_WIDTHS):
            for name in f"in{level}", f"out{level}":
                weights[f"{name}_kernel"] = normal(9, unet._slices(level), width, width)
                weights[f"{name}_bias"] = np.zeros(width)
            if level + 1 < len(_WIDTHS):
                tile = int(np.prod(unet._pool(level))) * width
                weights[f"down{level}_kernel"] = normal(tile, _WIDTHS[level + 1])
                weights[f"up{level}_kernel"] = normal(_WIDTHS[level + 1], tile)
        return cls(spacing_mm, {name: array.astype(np.float32) for name, array in weights.items()})

    def arrays(self) -> dict[str, np.ndarray]:
        return self.weights | {"spacing_mm": self.spacing_mm}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> UNet:
        weights = {name: np.array(array) for name, array in arrays.items()}
        return cls(weights.pop("spacing_mm"), weights)

    @property
    def no_vote(self) -> int:
        """One past the last structure's index. That row of the head gives the trust in the vote."""
        return len(self.weights["head"]) - 1

    @property
    def stride(self) -> np.ndarray:
        """The side of the deepest level's voxels."""
        return np.prod([self._pool(level) for level in range(len(_WIDTHS) - 1)], axis=0)

    @property
    def has_thick_slices(self) -> bool:
        """Too thick to be interpolated."""
        return self._is_thick(1)

    def spacing_for(self, spacing_mm: np.ndarray) -> np.ndarray:
        """A scan's own voxel size, along each axis where the network can cope with it."""
        across = _TOLERATED_RATIOS[self._is_thick(0) + self._is_thick(1)]
        ratios = np.maximum(spacing_mm / self.spacing_mm, self.spacing_mm / spacing_mm)
        is_tolerated = ratios < [across, _TOLERATED_RATIOS[0], _TOLERATED_RATIOS[0]]
        return np.where(is_tolerated, spacing_mm, self.spacing_mm)

    def features(self, patch: Patch) -> tuple[np.ndarray, Callable[[np.ndarray, Gradients], None]]:
        """Sixteen for each voxel, and the backward pass from them."""
        weights, vote = self.weights, patch.vote.flat()
        windows = Windows.around(patch.image, (self._slices(0), 3, 3))
        first = windows.times(weights["image"])
        embed(first.reshape(-1, LANES), *vote, weights["embedding"])
        last, through_levels = self._level(0, first)

        def backward(upstream: np.ndarray, found: Gradients) -> None:
            passed, _ = _where_raised(through_levels(upstream, found), np.zeros_like(first), first)
            found["image"] = windows.gradient(passed)
            found["embedding"] = np.zeros_like(weights["embedding"])
            embedding_gradient(passed.reshape(-1, LANES), *vote, found["embedding"])

        return last, backward

    def columns_of(self, indices: np.ndarray) -> np.ndarray:
        """Each label's column among probabilities of these `indices`, or else the last one."""
        columns = np.full(self.no_vote + 1, len(indices) // LANES * LANES + LANES - 1, np.uint16)
        columns[indices] = np.arange(len(indices))
        return columns

    def probabilities(
        self, features: np.ndarray, vote: Shares, indices: np.ndarray
    ) -> tuple[np.ndarray, _Backward]:
        """By voxel and column, among `indices`, which start with 0; and the backward pass."""
        columns, vote, count = self.columns_of(indices), vote.flat(), len(indices)
        rows = np.full(columns[-1] + 1, self.no_vote)
        rows[:count] = indices
        head, offsets = self.weights["head"][rows], self.weights["offsets"][rows]
        offsets[count:] = _UNUSED
        voxels = Windows.tiling(features)
        result = voxels.times(head.T).reshape(-1, len(rows))
        softmax(result, offsets, *vote, columns)

        def backward(upstream: np.ndarray, found: Gradients) -> np.ndarray:
            found |= {name: np.zeros_like(self.weights[name]) for name in ("head", "offsets")}
            found["offsets"][indices] = trust_gradient(upstream, *vote, columns)[:count]
            by_column = voxels.gradient(upstream).T
            found["head"][indices], found["head"][-1] = by_column[:count], by_column[-1]
            return Windows.tiling(upstream.reshape(*voxels.shape, -1)).times(head)

        return result, backward

    def refresh(self, name: str) -> None:
        """Call it once those weights have changed."""
        if (weights := self.weights[name]).ndim == 4:
            self._filters[name] = [filters_of(weights), filters_of(turned(weights))]

    def _ratio(self, level: int) -> float:
        """Of the slices' thickness to the voxels' greater width."""
        ratio = self.spacing_mm[0] / self.spacing_mm[1:].max()
        for _ in range(level):
            ratio /= 2 if ratio >= _THICK_RATIO else 1
        return float(ratio)

    def _is_thick(self, level: int) -> bool:
        return self._ratio(level) >= _THICK_RATIO

    def _slices(self, level: int) -> int:
        return 1 if self._ratio(level) >= (_CONVOLVED_RATIO if level else _THICK_RATIO) else 3

    def _pool(self, level: int) -> tuple[int, ...]:
        return 1 if self._is_thick(level) else 2, 2, 2

    def _level(self, level: int, values: np.ndarray) -> tuple[np.ndarray, _Backward]:
        values, through_in = self._block(f"in{level}", values)
        steps = [through_in]
        if level + 1 < len(_WIDTHS):
            values, through_deeper = self._detour(level, values)
            steps.append(through_deeper)
        values, through_out = self._block(f"out{level}", values)

        def backward(upstream: np.ndarray, found: Gradients) -> np.ndarray:
            for step in (through_out, *reversed(steps)):
                upstream = step(upstream, found)
            return upstream

        return values, backward

    def _detour(self, level: int, values: np.ndarray) -> tuple[np.ndarray, _Backward]:
        """Add what the deeper levels make of the values."""
        pool, down, up = self._pool(level), f"down{level}_kernel", f"up{level}_kernel"
        tiles, result = Windows.tiling(values, pool), values.copy()
        deep, through_deeper = self._level(level + 1, tiles.times(self.weights[down]))
        Windows.tiling(result, pool).add(deep, self.weights[up])

        def backward(upstream: np.ndarray, found: Gradients) -> np.ndarray:
            upstream_tiles = Windows.tiling(upstream, pool)
            found[up] = upstream_tiles.gradient(deep).T
            deeper = through_deeper(upstream_tiles.times(self.weights[up].T), found)
            found[down] = tiles.gradient(deeper)
            upstream_tiles.add(deeper, self.weights[down].T)
            return upstream

        return result, backward

    def _block(self, name: str, values: np.ndarray) -> tuple[np.ndarray, _Backward]:
        """Add a rectified convolution of the values."""
        key, biases = f"{name}_kernel", self.weights[f"{name}_bias"]
        if key not in self._filters:
            self.refresh(key)
        forwards, backwards = self._filters[key]
        result = convolved(values, forwards, biases, 0.0, values)

        def backward(upstream: np.ndarray, found: Gradients) -> np.ndarray:
            passed, found[f"{name}_bias"] = _where_raised(upstream, values, result)
            found[key] = weight_gradient(values, passed, self.weights[key].shape[1])
            return convolved(passed, backwards, np.zeros_like(biases), -np.inf, upstream)

        return result, backward


@kernel
def _where_raised(
    upstream: np.ndarray, before: np.ndarray, after: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradient that passes a rectifier, and its sum in each channel."""
    result, sums = np.empty_like(upstream), np.zeros(upstream.shape[3], np.float32)
    zero = repeated(np.float32(0))
    for row in range(0, upstream.size, len(sums)):
        for unit in range(0, len(sums), LANES):
            at = row + unit
            passed = where_less(load(before, at), load(after, at), load(upstream, at), zero)
            store(result, at, passed)
            store(sums, unit, load(sums, unit) + passed)
    return result, sums
