from itertools import product

import numpy as np
import pytest

from atlasweave.fusion.graph_cut import face_contrast, graph_cut
from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import ByteImage


def soft(chances, grid):
    regions = {n: Region(grid.whole, chances[n].astype(np.float32)) for n in range(1, len(chances))}
    return SoftLabels(grid, regions)


def energies(labellings, chances, scan, smoothness):
    total = -np.log(chances[(labellings, *np.indices(scan.grid.shape))]).sum(axis=(1, 2, 3))
    contrast = face_contrast(chances.argmax(axis=0), scan.voxels)
    for axis, step in enumerate(scan.grid.spacing_mm):
        edges = np.exp(-(np.diff(scan.voxels.astype(float), axis=axis) ** 2) / (2 * contrast))
        faces = (np.diff(labellings, axis=axis + 1) != 0) * edges
        total += smoothness * scan.grid.spacing_mm.min() / step * faces.sum(axis=(1, 2, 3))
    return total


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("count", [2, 4])
def test_no_expansion_lowers_the_energy_and_two_labels_reach_the_optimum(seed, count):
    rng = np.random.default_rng(seed)
    grid = Grid.regular(rng.permutation([2, 2, 3]), rng.uniform(1, 3, 3))
    chances = np.moveaxis(rng.dirichlet(np.ones(count), grid.shape), 3, 0)
    scan = ByteImage(rng.integers(0, 256, grid.shape, np.uint8), grid)
    smoothness = rng.uniform(0.2, 1.5)
    found = graph_cut(soft(chances, grid), scan, smoothness=smoothness).voxels.astype(int)
    subsets = np.array(list(product((0, 1), repeat=12))).reshape(-1, *grid.shape)
    rivals = subsets if count == 2 else np.vstack([np.where(subsets, n, found) for n in range(4)])
    best = energies(rivals, chances, scan, smoothness).min()
    assert energies(found[None], chances, scan, smoothness)[0] <= best + 2e-3


def test_a_vague_boundary_moves_to_the_visible_edge_and_a_speck_goes():
    grid = Grid.regular((5, 5, 20), 1)
    along = np.indices(grid.shape)[2]
    inside = np.interp(along, [4, 5, 13, 14], [0, 0.45, 0.55, 1])
    inside[2, 2, 1] = 0.7
    scan = ByteImage(np.where(along >= 12, 200, 0).astype(np.uint8), grid)
    found = graph_cut(soft([1 - inside, inside], grid), scan, smoothness=1)
    np.testing.assert_array_equal(found.voxels, along >= 12)


@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_certain_labels_are_kept(fill):
    grid = Grid.regular((3, 3, 3), 1)
    inside = np.full(grid.shape, fill)
    inside[1, 1, 1] = 1
    scan = ByteImage(np.zeros(grid.shape, np.uint8), grid)
    found = graph_cut(soft([1 - inside, inside], grid), scan, smoothness=50)
    np.testing.assert_array_equal(found.voxels, inside)
