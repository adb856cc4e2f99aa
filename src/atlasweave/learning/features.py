"""What the corrector knows about a voxel near the boundary of one structure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from atlasweave.fusion.geodesic import euclidean_distance, geodesic_distance
from atlasweave.image.filters import convolve, gaussian
from atlasweave.image.offsets import cube_offsets
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import ByteImage
from atlasweave.runtime.kernels import inlined, kernel

_CUBE = cube_offsets(1)
_LENGTHS = np.abs(_CUBE).sum(axis=1)
_FACES = _CUBE[_LENGTHS == 1]
_STAR = np.vstack([_FACES, _CUBE[_LENGTHS == 3] / np.sqrt(3)])

# Far probes and positions would let the network learn the few atlases by heart.
_RAW, _SMOOTH, _PROBABILITY, _NEAR, _FAR, _RIVALS = range(6)
_PROBES = [
    (_RAW, _CUBE[_LENGTHS > 0]),
    (_SMOOTH, 3 * _STAR),
    (_PROBABILITY, _FACES),
    (_NEAR, 3.5 * _FACES),
]
"""Offsets in units, by channel."""
_PROFILE = [
    *((_RAW, step) for step in (-3, -2, -1.3, -0.6, 0.6, 1.3, 2, 3)),
    *((_SMOOTH, step) for step in (-7, -4.5, 4.5, 7)),
    *((channel, step) for channel in (_NEAR, _RIVALS) for step in (-2.5, 2.5)),
]
"""Steps along the boundary's normal, in units, with their channels."""
_CHANNELS, _CHANNELS_PER_FURTHER_IMAGE = 26, 6
_RADIUS = 4
"""How far a boundary may move, in units."""
_GREY = 32
"""Grey levels per unit of a feature."""


@dataclass(frozen=True, eq=False)
class FeatureImages:
    """A scan's channels and its probabilities, on one grid."""

    channels: Sequence[ByteImage]
    current: SoftLabels
    unit_mm: float
    """The length by which all sizes here are scaled."""

    @cached_property
    def intensities(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each channel, raw and smoothed."""
        sigmas = 0.8 * self.unit_mm / self.current.grid.spacing_mm
        raws = [channel.voxels * np.float32(1 / _GREY) for channel in self.channels]
        return [(raw, gaussian(raw, sigmas)) for raw in raws]

    @cached_property
    def filtered(self) -> list[np.ndarray]:
        """The first channel at three scales, its texture, any structure's odds, and its slopes."""
        unit, (raw, smooth) = self.unit_mm / self.current.grid.spacing_mm, self.intensities[0]
        texture = gaussian(np.abs(raw - smooth), 1.2 * unit)
        broad, anything = gaussian(smooth, 2 * unit), self.current.total()
        return [raw, smooth, broad, texture, anything, *_slopes(smooth, unit)]


class BoundaryFeatures:
    """The voxels that may change sides for one structure, and their features."""

    def __init__(self, images: FeatureImages, index: int) -> None:
        region, whole = images.current.regions[index], images.current.grid
        region = region.trimmed(0.05 * region.values.max()) or region
        self.box = whole.grow(region.box, (_RADIUS + 2) * images.unit_mm)
        self.probability = images.current.regions[index].within(self.box)
        self._scene, self._index, self._grid = images, index, whole.crop(self.box)
        self._unit = images.unit_mm / whole.spacing_mm
        self._peak = float(self.probability.max())
        self._inside = self.probability >= 0.5 * self._peak
        self._depth = self._signed_depth()
        near = np.abs(self._depth) <= np.where(self._inside, 0.7, 1) * np.float32(_RADIUS)
        doubtful = (self.probability > 0.03) & (self.probability < 0.95)
        self.voxels = np.argwhere(near | doubtful)
        count = _CHANNELS + _CHANNELS_PER_FURTHER_IMAGE * (len(images.channels) - 1)
        self._channels = np.empty((count, *near.shape), np.float32)
        for channel, values in zip(self._channels, self._make_channels(), strict=True):
            channel[:] = values

    def at(self, rows: slice | np.ndarray) -> np.ndarray:
        """One float32 row for each of `voxels[rows]`."""
        channels = self._channels
        voxels = self.voxels[rows]
        # A probe that leaves a thick slice at all lands in the next one.
        offsets = np.vstack([steps * self._unit for _, steps in _PROBES])
        offsets = np.sign(offsets) * np.maximum(np.rint(np.abs(offsets)), 1)
        owners = np.concatenate([np.full(len(steps), channel) for channel, steps in _PROBES])
        probes = np.column_stack([owners, offsets]).astype(np.int64)
        sampled = len(channels) + len(probes) + 4 + len(_PROFILE)
        result = np.empty((len(voxels), sampled + 6), np.float32)
        profile = np.array(_PROFILE, np.float32)
        _sample(channels, voxels, probes, profile, self._unit.astype(np.float32), result)
        corner = np.array([span.start for span in self.box])
        beyond = np.array(self._scene.current.grid.shape) - 1 - corner
        # Labels often stop short of the first and last slices.
        result[:, sampled : sampled + 3] = np.minimum(voxels + corner, 3)
        result[:, sampled + 3 :] = np.minimum(beyond - voxels, 3)
        return result

    def _signed_depth(self) -> np.ndarray:
        radius = _RADIUS + 3
        sides = [
            euclidean_distance(seeds, spacing_mm=1 / self._unit, reach_mm=radius)
            for seeds in (~self._inside, self._inside)
        ]
        return sides[0] - sides[1]

    def _make_channels(self) -> Iterator[np.ndarray]:
        """The volumes that features are read from. Intensities are relative to the core's."""
        images, box, probability = self._scene, self.box, self.probability
        raw, smooth, broad, texture, anything, *slopes = (image[box] for image in images.filtered)
        core = self._inside & (self._depth >= min(2.0, 0.5 * self._depth.max()))
        core &= probability >= 0.9 * probability[core].max()
        level = np.median(_thinned(smooth[core]))
        relative, rivals = smooth - level, anything - probability
        near, far = self._blurred(probability, 1.2), self._blurred(probability, 3)
        yield from (raw - level, relative, probability, near, far, rivals)
        yield from (broad - level, smooth, texture, np.sqrt(probability), self._depth)
        yield from (self._blurred(rivals, 1.5), self._local_mean(1 - probability, probability, 4))
        yield from self._surroundings(relative, rivals, 1 - anything)
        yield from self._likeness(smooth)
        yield from self._edges(slopes, far)
        yield from self._paths(smooth, core)
        for further in images.intensities[1:]:
            raw, smooth = (image[box] for image in further)
            level = np.median(_thinned(smooth[core]))
            yield from (raw - level, smooth - level, *self._likeness(smooth))

    def _surroundings(
        self, relative: np.ndarray, rivals: np.ndarray, background: np.ndarray
    ) -> list[np.ndarray]:
        """The intensity of each side nearby, which sees through a bias field."""
        local = self._local_mean(relative, self.probability, 3)
        others = self._local_mean(relative, rivals, 3), self._local_mean(relative, background, 2)
        return [local, np.abs(relative - local), *others]

    def _likeness(self, smooth: np.ndarray) -> list[np.ndarray]:
        """How typical of the structure an intensity is, and whether such voxels nearby belong."""
        grey, probability = (smooth * (_GREY / 4)).astype(np.uint8), self.probability
        ring = ~self._inside & (self._depth > -_RADIUS)
        likeness = _odds(grey[self._inside], probability[self._inside], grey[ring]).take(grey)
        belonging = [self._local_mean(probability, likeness, sigma) for sigma in (1.5, 4)]
        return [likeness, self._blurred(likeness, 1.5), *belonging]

    def _edges(self, slopes: Sequence[np.ndarray], far: np.ndarray) -> list[np.ndarray]:
        """The image's gradient: its strength, and how it runs along the structure's own."""
        strength = np.sqrt(np.sum(np.square(slopes), axis=0))
        along = np.einsum("a...,a...->...", slopes, _slopes(far, self._unit))
        return [strength, self._blurred(strength, 1.5), self._blurred(along, 1.5)]

    def _paths(self, smooth: np.ndarray, core: np.ndarray) -> list[np.ndarray]:
        """Geodesic distances from the core, and from what is surely outside."""
        outside = (self._depth < -1.5) & (self.probability < 0.1)
        steps = 0.25 / self._unit
        return [
            np.sqrt(
                geodesic_distance(smooth, seeds, spacing_mm=steps, gamma=3, sweeps=1, reach_mm=8)
            )
            for seeds in (core, outside)
        ]

    def _blurred(self, values: np.ndarray, sigma: float) -> np.ndarray:
        return gaussian(values, sigma * self._unit)

    def _local_mean(self, values: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
        total = self._blurred(weights, sigma) + np.float32(0.02)
        return self._blurred(values * weights, sigma) / total


def _slopes(values: np.ndarray, unit: np.ndarray) -> list[np.ndarray]:
    """The change per unit along each axis."""
    difference = np.array([-0.5, 0, 0.5])
    return [convolve(values, [np.ones(1)] * axis + [difference * unit[axis]]) for axis in range(3)]


def _thinned(values: np.ndarray) -> np.ndarray:
    return values[:: len(values) // 5000 + 1]


def _odds(inside: np.ndarray, weights: np.ndarray, outside: np.ndarray) -> np.ndarray:
    """For each grey level, how much commoner it is inside the structure than just outside."""
    counts = np.stack([np.bincount(inside, weights, 64), np.bincount(outside, minlength=64)])
    shares = gaussian(counts[None] / (counts.sum(axis=1, keepdims=True) + 1), (0, 0, 0.8))[0]
    return shares[0] / (shares.sum(axis=0) + np.float32(2e-3))


@inlined
def _clamp(index: int, size: int) -> np.uint64:
    return np.uint64(min(max(index, 0), size - 1))


@kernel
def _sample(
    channels: np.ndarray,
    voxels: np.ndarray,
    probes: np.ndarray,
    profile: np.ndarray,
    unit: np.ndarray,
    result: np.ndarray,
) -> None:
    count, ni, nj, nk = channels.shape
    flat = channels.ravel()
    jumps = ((probes[:, 0] * ni + probes[:, 1]) * nj + probes[:, 2]) * nk + probes[:, 3]
    ri, rj, rk = probes[:, 1].max(), probes[:, 2].max(), probes[:, 3].max()
    for n in range(len(voxels)):
        i, j, k = voxels[n, 0], voxels[n, 1], voxels[n, 2]
        row, at = result[n], (i * nj + j) * nk + k
        for channel in range(count):
            row[channel] = flat[np.uint64(at + channel * ni * nj * nk)]
        if ri <= i < ni - ri and rj <= j < nj - rj and rk <= k < nk - rk:
            for probe in range(len(probes)):
                row[np.uint64(count + probe)] = flat[np.uint64(at + jumps[probe])]
        else:
            for probe in range(len(probes)):
                row[np.uint64(count + probe)] = channels[
                    np.uint64(probes[probe, 0]),
                    _clamp(i + probes[probe, 1], ni),
                    _clamp(j + probes[probe, 2], nj),
                    _clamp(k + probes[probe, 3], nk),
                ]
        i0, j0, k0 = _clamp(i - 1, ni), _clamp(j - 1, nj), _clamp(k - 1, nk)
        i1, j1, k1 = _clamp(i + 1, ni), _clamp(j + 1, nj), _clamp(k + 1, nk)
        di = dj = dk = np.float32(0)
        for channel in (_NEAR, _FAR):
            di += channels[channel, i1, j, k] - channels[channel, i0, j, k]
            dj += channels[channel, i, j1, k] - channels[channel, i, j0, k]
            dk += channels[channel, i, j, k1] - channels[channel, i, j, k0]
        di, dj, dk = di * unit[0], dj * unit[1], dk * unit[2]
        length = np.sqrt(di * di + dj * dj + dk * dk) + np.float32(1e-4)
        di, dj, dk = di / length, dj / length, dk / length
        column = count + len(probes)
        row[column], row[column + 1], row[column + 2], row[column + 3] = di, dj, dk, length
        for step in range(len(profile)):
            far = profile[step, 1]
            row[np.uint64(column + 4 + step)] = channels[
                np.uint32(profile[step, 0]),
                _clamp(np.int32(i + 0.5 + far * di * unit[0]), ni),
                _clamp(np.int32(j + 0.5 + far * dj * unit[1]), nj),
                _clamp(np.int32(k + 0.5 + far * dk * unit[2]), nk),
            ]
