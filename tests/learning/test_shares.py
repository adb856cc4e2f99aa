import numpy as np
import pytest
from scipy import special

from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.resample import Warp, warp_scan
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import Volume
from atlasweave.learning.shares import ShareMap

GRID = Grid.regular((6, 7, 8), (2, 1, 1))


def random_soft(seed, indices):
    random = np.random.default_rng(seed)
    logits = 3 * random.normal(size=(len(indices) + 1, *GRID.shape))
    logits[1, :3] += 50
    chances = special.softmax(logits, axis=0).astype(np.float32)
    regions = (Region(GRID.whole, values) for values in chances[1:])
    return SoftLabels(GRID, dict(zip(indices, regions, strict=True)))


@pytest.mark.parametrize("seed", range(4))
def test_samples_are_those_of_each_structure_by_itself(seed):
    soft, random = random_soft(seed, (2, 5, 900)), np.random.default_rng(seed)
    warp = Warp(affine_of(np.eye(3) + random.normal(0, 0.2, (3, 3)), random.normal(size=3)))
    grid = Grid.regular((9, 9, 9), 1.2)
    found = ShareMap(ShareMap.of(soft, 4).sampled(grid, warp), grid, 901).soft()
    for index, region in soft.regions.items():
        expected = warp_scan(Volume(region.values, GRID), grid, warp).voxels
        assert np.abs(found.regions[index].within(grid.whole) - expected).max() < 0.005


def test_the_likeliest_labels_are_kept_in_order():
    soft = random_soft(0, range(1, 9))
    chances = np.stack([1 - soft.total(), *(r.values for r in soft.regions.values())], axis=3)
    labels, amounts = ShareMap.of(soft, 2).shares
    assert np.abs(amounts / 255 - np.sort(chances)[..., :-3:-1]).max() < 0.003
    assert np.abs(amounts / 255 - np.take_along_axis(chances, labels, 3))[amounts > 0].max() < 0.003
