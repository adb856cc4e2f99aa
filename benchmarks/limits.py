"""How far the hot kernels are from what this core can do, on one thread.

A kernel's floor is the time that its one unavoidable kind of work takes at the rate of a bare loop
on cached data. The inputs are random, and of the sizes that an abdominal scan gives.
"""

import timeit
from functools import partial

import numpy as np
from common import parser_for, print_table

from atlasweave.alignment.deformable import CellComparer
from atlasweave.alignment.descriptors import self_similarity
from atlasweave.alignment.smooth_shifts import smooth_shifts
from atlasweave.fusion.geodesic import geodesic_distance
from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.resample import Warp, warp_scan
from atlasweave.image.volumes import ByteImage
from atlasweave.learning.convolution import convolved, filters_of
from atlasweave.runtime.kernels import kernel
from atlasweave.runtime.lanes import LANES, load, root, store
from atlasweave.runtime.threads import use_threads

RANDOM = np.random.default_rng(0)
SIDE, ROUNDS = 64, 2000


def seconds(work):
    return min(timeit.repeat(work, number=1, repeat=30))


@kernel
def bare_loop(kind, values, places, result):
    """Repeat one kind of work over arrays that fit the first-level cache."""
    for _ in range(ROUNDS):
        if kind == 0:
            for n in range(0, len(values), 4 * LANES):
                first = load(values, n) + load(values, n + LANES)
                store(result, n, first + load(values, n + 2 * LANES) + load(values, n + 3 * LANES))
        elif kind == 1:
            for n in range(len(values)):
                result[n] = np.float32(1) / values[n]
        elif kind == 2:
            for n in range(0, len(values), LANES):
                store(result, n, root(load(values, n)))
        else:
            for n in range(len(values)):
                result[n] = values[places[n]]


def unit_costs():
    """Seconds for one piece of each kind of work."""
    values, result = RANDOM.random((2, 2048), np.float32) + 1
    square, places = RANDOM.random((512, 512), np.float32), RANDOM.permutation(2048).astype("u2")
    costs = {
        name: seconds(partial(bare_loop, kind, values, places, result)) / ROUNDS / len(values)
        for kind, name in enumerate(["bytes read", "divisions", "square roots", "look-ups"])
    }
    costs["bytes read"] /= values.itemsize
    return costs | {"multiply-adds": seconds(lambda: square @ square) / 512**3}


def kernels():
    """Each with its work: how much, and of which kind."""
    scan = ByteImage(RANDOM.integers(0, 256, [SIDE] * 3, np.uint8), Grid.regular([SIDE] * 3, 1))
    voxels, cells = SIDE**3, [SIDE // 2] * 3
    comparer = CellComparer(self_similarity(scan), np.full(3, 2), np.ones(3, int))
    moving = RANDOM.integers(0, 256, [SIDE + 2] * 3 + [16], np.uint8)
    weights, penalties = np.ones(cells, np.float32), np.ones((3, 3))
    yield "Block matching", lambda: comparer.costs(moving, weights), voxels * 27 * 16, "bytes read"
    costs = comparer.costs(moving, weights)
    # Six messages a cell, each of three sweeps with six operations a shift.
    work = costs.size * 6 * 3 * 6
    yield "Passing messages", lambda: smooth_shifts(costs.copy(), penalties), work, "multiply-adds"
    warp = Warp(affine_of(np.eye(3) + RANDOM.normal(0, 0.05, (3, 3)), 0))
    yield "Warping", lambda: warp_scan(scan, scan.grid, warp), voxels * 8, "look-ups"
    yield "Descriptors", lambda: self_similarity(scan), voxels * 13, "divisions"
    smooth = gaussian(scan.voxels, 2)
    yield "Gaussian filter", lambda: gaussian(smooth, 2), smooth.nbytes * 3 * 11, "bytes read"
    values = RANDOM.random((24, 32, 32, 16), np.float32)
    filters, biases = filters_of(RANDOM.random((9, 3, 16, 16), np.float32)), values[0, 0, 0]
    convolve = partial(convolved, values, filters, biases, 0.0, values)
    # One product with each filter for each tile of 4x4 voxels.
    yield "Convolution", convolve, values[..., 0].size / 16 * filters.size, "multiply-adds"
    seeds = scan.voxels == 0
    yield (
        "Geodesic transform",
        lambda: geodesic_distance(smooth, seeds, spacing_mm=1, gamma=1, sweeps=1),
        voxels * 26,
        "square roots",
    )


if __name__ == "__main__":
    parser_for(__doc__, parts=["kernels"]).parse_args()
    with use_threads(1):
        cost = unit_costs()
        rows = [
            [name, kind, f"{seconds(work) / (amount * cost[kind]):.1f}"]
            for name, work, amount, kind in kernels()
        ]
    print_table("Hot kernels", ["Kernel", "Floor", "Times the floor"], rows)
