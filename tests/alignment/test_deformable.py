from itertools import combinations

import numpy as np
import pytest
from scipy import ndimage

from atlasweave.alignment.deformable import Aligner, CellComparer
from atlasweave.alignment.descriptors import dissimilarity, self_similarity
from atlasweave.alignment.smooth_shifts import smooth_shifts
from atlasweave.image.grid import Grid
from atlasweave.image.offsets import cube_offsets
from atlasweave.image.resample import Warp, warp_scan
from atlasweave.image.volumes import ByteImage


def texture(shape, spacing_mm=1, seed=0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    voxels = np.clip(128 + 50 * field / field.std(), 0, 255).astype(np.uint8)
    return ByteImage(voxels, Grid.regular(shape, spacing_mm))


def test_descriptors_match_their_definition():
    scan = texture((7, 8, 9))
    padded = np.pad(scan.voxels.astype(float), 2, mode="edge")

    def patch_difference(first, second):
        one, other = (np.roll(padded, -step, (0, 1, 2)) for step in (first, second))
        return 27 * ndimage.uniform_filter(np.abs(one - other), 3)[2:-2, 2:-2, 2:-2]

    pairs = [
        pair
        for a, b in combinations(np.eye(3, dtype=int), 2)
        for pair in [(a, b), (-b, -a), (a, -b), (b, -a)]
    ]
    differences = np.stack([patch_difference(*pair) for pair in pairs], axis=3)
    differences -= differences.min(axis=3, keepdims=True)
    expected = 255 / (1 + (differences / (differences.mean(axis=3, keepdims=True) + 54)) ** 2)
    found = self_similarity(scan)
    assert found[..., :12] == pytest.approx(expected, abs=2.5)
    assert (found[..., 12:] == scan.voxels[..., None]).all()
    other = self_similarity(texture((7, 8, 9), seed=1))
    assert dissimilarity(found, other) == pytest.approx(
        np.abs(found.astype(int) - other).mean(axis=3)
    )


@pytest.mark.parametrize("thick", range(3))
def test_thick_slices_are_described_alone(thick):
    scan = texture((8, 8, 8), np.insert([1, 1], thick, 8))
    flipped = ByteImage(np.flip(scan.voxels, thick), scan.grid)
    assert np.array_equal(np.flip(self_similarity(flipped), thick), self_similarity(scan))


def test_cell_costs_match_a_loop():
    random = np.random.default_rng(0)
    cell, radius = np.array([2, 4, 4]), np.array([1, 2, 1])
    target = random.integers(0, 256, (4, 4, 8, 16), np.uint8)
    moving = random.integers(0, 256, (6, 8, 10, 16), np.uint8)
    weights = random.random((2, 1, 2), np.float32)
    costs = CellComparer(target, cell, radius).costs(moving, weights)
    rows = np.indices(cell[:2]).sum(axis=0) % 2 == 0
    for index in np.ndindex(costs.shape):
        corner = np.array(index[:3]) * cell
        here = target[tuple(map(slice, corner, corner + cell, strict=False))].astype(int)
        there = moving[
            tuple(map(slice, corner + index[3:], corner + index[3:] + cell, strict=False))
        ]
        expected = np.abs(here - there)[rows].mean() * weights[index[:3]]
        assert costs[index] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("axis", range(3))
def test_a_chain_of_cells_gets_the_exact_optimum(axis):
    random = np.random.default_rng(axis)
    costs = random.uniform(0, 10, (3, 3 * 5 * 3)).astype(np.float32)
    penalties, steps = random.uniform(0.2, 1, (3, 3)), cube_offsets((1, 2, 1))
    jumps = steps[:, None] - steps
    pair = np.where(np.abs(jumps).max(axis=2) > 2, np.inf, jumps**2 @ penalties[axis])
    energy = (costs[0, :, None] + pair + costs[1])[..., None] + pair + costs[2]
    best = steps[list(np.unravel_index(energy.argmin(), energy.shape))]
    shifts = smooth_shifts(costs.reshape(*np.insert([1, 1], axis, 3), 3, 5, 3), penalties)
    assert shifts.reshape(3, 3) == pytest.approx(best, abs=0.5)


def slow_min_marginals(costs, pair):
    """Along the first axis, by dynamic programming over a table of all pairs of shifts."""

    def heard(chain):
        messages = [np.zeros_like(chain[0])]
        for cost in chain[:-1]:
            messages.append(((messages[-1] + cost)[..., None] + pair).min(axis=-2))
        return np.array(messages)

    return costs + heard(costs) + heard(costs[::-1])[::-1]


@pytest.mark.parametrize("cells", [(1, 1, 1), (2, 7, 3), (5, 4, 9)])
@pytest.mark.parametrize("radius", [(1, 1, 1), (3, 1, 2)])
def test_a_block_of_cells_agrees_with_slow_messages_along_each_axis(cells, radius):
    random, steps = np.random.default_rng(0), cube_offsets(radius)
    costs = random.uniform(0, 10, (*cells, len(steps))).astype(np.float32)
    penalties, jumps, totals = random.uniform(0.2, 1, (3, 3)), steps[:, None] - steps, costs
    for axis in (2, 1, 0):
        pair = np.where(np.abs(jumps).max(axis=2) > 2, np.inf, jumps**2 @ penalties[axis])
        chains = np.moveaxis(totals, axis, 0).astype(float)
        totals = np.moveaxis(slow_min_marginals(chains, pair), 0, axis)
    shifts = smooth_shifts(costs.reshape(*cells, *(2 * np.array(radius) + 1)), penalties)
    assert np.array_equal(np.rint(shifts), steps[totals.argmin(axis=3)])


def test_a_smooth_deformation_is_recovered():
    source = texture((40, 44, 48))
    shifts = np.random.default_rng(1).normal(0, 2, (3, 3, 3, 3)).astype(np.float32)
    truth = Warp(np.eye(4), shifts, Grid.regular((3, 3, 3), 22))
    found = Aligner(warp_scan(source, source.grid, truth), 1.4).align(source, Warp())
    points = np.random.default_rng(2).uniform(8, 32, (200, 3))
    assert np.linalg.norm(truth.apply(points) - points, axis=1).mean() > 1.5
    assert np.linalg.norm(truth.apply(points) - found.apply(points), axis=1).mean() < 0.5
