"""Sending voxels down grown trees, and counting their votes."""

import numpy as np

from atlasweave.correspondence.growing import FEATURE, LEFT, THRESHOLD
from atlasweave.runtime.kernels import kernel

_BATCH = 512
_LEVELS_PER_SWEEP = 4


@kernel
def descend(
    means: np.ndarray, points: np.ndarray, steps: np.ndarray, nodes: np.ndarray, roots: np.ndarray
) -> np.ndarray:
    """The leaf of each point in each tree. Points and steps are addresses in the flat means."""
    leaves = np.empty((len(roots), len(points)), np.uint32)
    active, reached = np.empty(_BATCH, np.uint32), np.empty(_BATCH, np.uint32)
    addresses = np.empty((2, _BATCH), np.uint64)
    # A batch goes down one level at a time, in short loops without branches, so that many
    # look-ups are under way at once.
    for tree in range(len(roots)):
        for first in range(0, len(points), _BATCH):
            count = min(_BATCH, len(points) - first)
            for n in range(count):
                active[n], reached[n] = first + n, roots[tree]
            while count:
                for _ in range(_LEVELS_PER_SWEEP):
                    for n in range(count):
                        feature, at = np.uint32(nodes[reached[n], FEATURE]), points[active[n]]
                        addresses[0, n] = at + steps[feature, 0]
                        addresses[1, n] = at + steps[feature, 1]
                    for n in range(count):
                        node = reached[n]
                        response = np.int32(means[addresses[0, n]]) - means[addresses[1, n]]
                        reached[n] = nodes[node, LEFT] + (response >= nodes[node, THRESHOLD])
                for n in range(count):
                    leaves[tree, active[n]] = reached[n]
                    addresses[0, n] = nodes[reached[n], LEFT] != reached[n]
                kept = np.uint64(0)
                for n in range(count):
                    active[kept], reached[kept] = active[n], reached[n]
                    kept += addresses[0, n]
                count = int(np.int64(kept))
    return leaves


@kernel
def tally_leaves(
    leaves: np.ndarray,
    size: int,
    starts: np.ndarray,
    classes: np.ndarray,
    posteriors: np.ndarray,
    class_count: int,
    winners: np.ndarray,
    shares: np.ndarray,
) -> None:
    """Average the posteriors of each run of `size` points, and fill in its likeliest classes."""
    totals, seen = np.zeros(class_count, np.float32), np.empty(class_count + 1, np.uint32)
    last = winners.shape[1] - 1
    for group in range(len(winners)):
        count = np.uint64(0)
        for tree in range(len(leaves)):
            for point in range(group * size, (group + 1) * size):
                leaf = leaves[tree, np.uint64(point)]
                for entry in range(starts[leaf], starts[leaf + np.uint32(1)]):
                    label = seen[count] = classes[entry]
                    count += np.uint64(totals[label] == 0)
                    totals[label] += posteriors[entry]
        for n in range(count):
            share, totals[seen[n]] = totals[seen[n]] / np.float32(size * len(leaves)), 0
            if share > shares[group, last]:
                rank = last
                while rank and share > shares[group, rank - 1]:
                    shares[group, rank] = shares[group, rank - 1]
                    winners[group, rank] = winners[group, rank - 1]
                    rank -= 1
                shares[group, rank], winners[group, rank] = share, seen[n]
