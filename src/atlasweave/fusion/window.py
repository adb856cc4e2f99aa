"""Patch fusion within a search window, over atlases that lie on the target's grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from atlasweave.fusion.patches import VECTOR_STEP, Patches
from atlasweave.fusion.votes import Votes, tally
from atlasweave.image.offsets import flat_offsets
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import OUTSIDE, UNANNOTATED, LabelMap
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.simd import squared_distance_32
from atlasweave.runtime.threads import chunks, thread_map

_TILE_SIDE = 28

Describe = Callable[[np.ndarray], np.ndarray]
"""Gives the byte vectors of (n, 3) voxels, as `Patches.at` does."""


@dataclass(frozen=True, eq=False)
class Voter:
    """An aligned atlas."""

    describe: Describe
    labels: np.ndarray
    dissimilarity: np.ndarray | None = None
    """A float32 factor on this atlas's patch distances, by target voxel."""

    @classmethod
    def of(cls, patches: Patches, labels: LabelMap) -> Voter:
        return cls(patches.at, labels.voxels)


def window_fusion(
    target: Describe,
    voters: Sequence[Voter],
    start: LabelMap,
    band: np.ndarray,
    *,
    window: np.ndarray,
    sharpness: float = 1,
) -> SoftLabels:
    """Relabel the `band` of `start` from every atlas patch at the (n, 3) offsets of `window`."""
    radius = np.abs(window).max(axis=0)

    def fuse_tile(tile: tuple[slice, ...]) -> tuple[np.ndarray, Votes]:
        corner = np.array([span.start for span in tile]) - radius
        inside = np.argwhere(band[tile]) + radius
        shape = tuple(inside.max(axis=0) + radius + 1)
        centres, steps = flat_offsets(inside, shape), flat_offsets(window, shape)
        rows = _number_covered(centres, steps, int(np.prod(shape)))
        covered = np.argwhere(rows.reshape(shape) >= 0) + corner
        on_grid = np.clip(covered, 0, np.array(band.shape) - 1)
        flat = flat_offsets(on_grid, band.shape)
        labels = np.stack([voter.labels.ravel()[flat] for voter in voters], axis=1)
        labels[(on_grid != covered).any(axis=1)] = OUTSIDE
        vectors = np.stack([voter.describe(on_grid) for voter in voters], axis=1)
        votes = Votes.empty(len(inside))
        factors = np.ones((len(inside), len(voters)), np.float32)
        for place, voter in enumerate(voters):
            if voter.dissimilarity is not None:
                factors[:, place] = voter.dissimilarity[tile][band[tile]]
        places = (rows, centres, steps)
        queries = target(inside + corner)
        candidates = (vectors, labels, factors)
        _search(queries, candidates, places, float(sharpness), votes.labels, votes.shares)
        return inside + corner, votes

    tiles = [t for t in product(*(chunks(n, _TILE_SIDE) for n in band.shape)) if band[t].any()]
    if not tiles:
        return SoftLabels.of(start)
    voxels, parts = zip(*thread_map(fuse_tile, tiles), strict=True)
    votes = Votes(np.vstack([p.labels for p in parts]), np.vstack([p.shares for p in parts]))
    return votes.onto(start, np.vstack(voxels))


@kernel
def _number_covered(centres: np.ndarray, steps: np.ndarray, size: int) -> np.ndarray:
    """Number, in order, the places that some window covers; the rest get -1."""
    rows = np.full(size, -1, np.int32)
    for centre in centres:
        for step in steps:
            rows[centre + step] = 0
    count = 0
    for place in range(size):
        if rows[place] == 0:
            rows[place] = count
            count += 1
    return rows


@kernel
def _search(
    target: np.ndarray,
    library: tuple[np.ndarray, np.ndarray, np.ndarray],
    places: tuple[np.ndarray, np.ndarray, np.ndarray],
    sharpness: float,
    winners: np.ndarray,
    shares: np.ndarray,
) -> None:
    vectors, labels, factors = library
    rows, centres, steps = places
    _, atlases, width = vectors.shape
    distances = np.empty(len(steps) * atlases, np.float32)
    candidates = np.empty(len(steps) * atlases, np.uint16)
    totals = np.zeros(UNANNOTATED, np.float32)
    for n in range(len(centres)):
        for step in range(len(steps)):
            row = np.uint32(rows[np.uint64(centres[n] + steps[step])])
            for atlas in range(atlases):
                there = (row * atlases + atlas) * width
                distance = 0
                for byte in range(0, width, VECTOR_STEP):
                    distance += squared_distance_32(target, n * width + byte, vectors, there + byte)
                distances[np.uint64(step * atlases + atlas)] = distance * factors[n, atlas]
                candidates[np.uint64(step * atlases + atlas)] = labels[row, atlas]
        tally(distances, candidates, sharpness, totals, winners[n], shares[n])
