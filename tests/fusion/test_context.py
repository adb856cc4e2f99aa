import numpy as np
import pytest
from scipy.ndimage import distance_transform_edt

from atlasweave.fusion.context import eroded, nearness, spatial_context
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import OUTSIDE, ByteImage, LabelMap

GRID = Grid.regular((10, 24, 40), (2, 1, 1))
FLAT = ByteImage(np.zeros(GRID.shape, np.uint8), GRID)


def blocks(*indices):
    voxels = np.zeros(GRID.shape, np.uint16)
    for place, index in enumerate(indices):
        voxels[2:8, 6:18, 2 + 13 * place : 12 + 13 * place] = index
    return LabelMap(voxels, GRID)


def test_euclidean_context_is_the_distance_from_the_eroded_structure():
    labels = blocks(1, 3, OUTSIDE)
    context = spatial_context(FLAT, labels, reach_mm=9, erosion_mm=2, gamma=None)
    core = distance_transform_edt(labels.voxels == 3, GRID.spacing_mm) > 2
    expected = np.minimum(distance_transform_edt(~core, GRID.spacing_mm) / 9, 1) * 255
    np.testing.assert_allclose(context.distances[..., 2], expected, atol=0.52)
    assert np.flatnonzero(context.present).tolist() == [0, 2]
    assert np.all(context.distances[..., ~context.present] == 255)


def test_an_edge_lengthens_geodesic_distances_behind_it():
    stepped = ByteImage(np.where(np.indices(GRID.shape)[2] > 13, 100, 0).astype(np.uint8), GRID)
    flat, edged = (
        spatial_context(scan, blocks(1), reach_mm=20, erosion_mm=1, gamma=0.2).distances[5, 12]
        for scan in (FLAT, stepped)
    )
    assert flat[13, 0] == edged[13, 0]
    assert flat[14, 0] < 60 and edged[14, 0] == 255


@pytest.mark.parametrize("seed", range(8))
def test_erosion_never_empties_a_structure(seed):
    rng = np.random.default_rng(seed)
    mask = rng.random((5, 6, 7)) < rng.choice([0.01, 0.5, 1.0])
    mask[2, 2, 2] = True
    core = eroded(mask, rng.uniform(0.5, 8, 3), rng.choice([0.1, 3, 100]))
    assert core.any() and not (core & ~mask).any()


def test_structures_beyond_sixteen_share_channels_and_lacking_ones_drop_out():
    many, few = (
        spatial_context(FLAT, labels, reach_mm=5, erosion_mm=1, gamma=0.2)
        for labels in (blocks(1, 2, 97), blocks(1, 18, 3))
    )
    assert many.distances[5, 12, [7, 20, 33], 0].tolist() == [0, 255, 0]
    assert np.flatnonzero(many.present & few.present).tolist() == [0, 1]


def test_a_coarser_grid_gets_the_same_distances():
    near = nearness(FLAT, blocks(1), reach_mm=30, erosion_mm=1, gamma=None)
    fine, coarse = near.on(GRID), near.on(GRID.with_spacing(2))
    expected = fine.distances.reshape(10, 12, 2, 20, 2, 16).mean(axis=(2, 4))
    np.testing.assert_allclose(coarse.distances, expected, atol=4)
