import numpy as np
import pytest
from scipy import ndimage

from atlasweave.fusion.patches import Patches, Stencil, boundary_band
from atlasweave.fusion.votes import abstaining, majority_vote, weighted_votes
from atlasweave.fusion.window import Voter, window_fusion
from atlasweave.image.grid import Grid
from atlasweave.image.offsets import cube_offsets, nearest_offsets
from atlasweave.image.volumes import OUTSIDE, UNANNOTATED, LabelMap


def paper_shares(distances, labels, count=4):
    """Equations 2 to 4."""
    distances, labels = distances[labels < count], labels[labels < count]
    weights = np.bincount(labels, np.exp(-distances / distances.min()), count)
    return weights / weights.sum()


def row(*labels):
    return LabelMap(np.array([[labels]], np.uint16), Grid.regular((1, 1, len(labels)), 1))


def test_votes_follow_the_papers_equations():
    random = np.random.default_rng(0)
    distances = random.uniform(100, 900, (20, 30))
    labels = random.choice([0, 1, 2, 3, OUTSIDE, UNANNOTATED], distances.shape)
    votes = weighted_votes(distances, labels)
    for n in range(20):
        found = np.bincount(votes.labels[n], votes.shares[n], 4)
        assert found == pytest.approx(paper_shares(distances[n], labels[n]), abs=2e-3)


def test_an_atlas_votes_only_where_it_is_in_view():
    soft = majority_vote(
        [row(OUTSIDE, 1, 2, OUTSIDE), row(1, 0, 2, OUTSIDE), row(OUTSIDE, 0, 2, OUTSIDE)]
    )
    assert soft.total().ravel() == pytest.approx([1, 1 / 3, 1, 0])
    assert soft.labels().voxels.ravel().tolist() == [1, 0, 2, 0]


def test_an_atlas_abstains_on_a_structure_that_it_never_labelled():
    maps = abstaining([row(2, 2, 1, 0), row(0, 1, 0, 1), row(0, 1, 0, 1)], [{1, 2}, {1}, {1}])
    assert maps[1].voxels.ravel().tolist() == [UNANNOTATED, 1, 0, 1]
    assert majority_vote(maps).labels().voxels.ravel().tolist() == [2, 1, 0, 1]


def test_a_voxel_on_which_all_abstain_is_background():
    soft = majority_vote([row(UNANNOTATED, UNANNOTATED, UNANNOTATED), row(UNANNOTATED, OUTSIDE, 1)])
    assert soft.labels().voxels.ravel().tolist() == [0, 0, 1]


def test_patch_vectors():
    voxels = np.random.default_rng(0).integers(60, 160, (5, 6, 7), np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(voxels, 1, "edge"), (3, 3, 3))
    expected = windows.reshape(-1, 27).astype(float)
    stencils = [Stencil.cube(3), Stencil(cube_offsets(1), mean_removed=1)]
    vectors = Patches(voxels, stencils).at(np.argwhere(voxels), np.full((voxels.size, 2), 9))
    assert np.array_equal(vectors[:, :27], expected)
    assert vectors[:, 27:54] == pytest.approx(expected - expected.mean(1)[:, None] + 128, abs=0.5)
    assert (vectors[:, 54:] == [9, 9] + [0] * 8).all()


def test_nearest_offsets_stay_in_a_thick_slice():
    assert not nearest_offsets(np.array([1.4, 10, 1.4]), 32)[:, 1].any()
    assert not nearest_offsets(np.ones(3), 19).sum(axis=0).any()


def test_the_band_is_dilation_less_erosion():
    labels = (
        np.random.default_rng(0).integers(0, 3, (3, 3, 3)).repeat(4, 0).repeat(3, 1).repeat(5, 2)
    )
    cross = ndimage.generate_binary_structure(3, 1)
    high, low = (
        f(labels, footprint=cross) for f in (ndimage.maximum_filter, ndimage.minimum_filter)
    )
    assert np.array_equal(boundary_band(labels), high != low)


def test_window_search_matches_a_loop_across_tiles():
    random = np.random.default_rng(0)
    grid, window = Grid.regular((3, 4, 40), 1), cube_offsets(1)
    target, *atlases = (
        Patches(random.integers(0, 256, grid.shape, np.uint8), [Stencil.cube(3)]) for _ in range(3)
    )
    labels = random.integers(0, 4, (2, *grid.shape), np.uint16)
    factors = random.uniform(1, 2, labels.shape).astype(np.float32)
    voters = [Voter(atlases[n].at, labels[n], factors[n]) for n in range(2)]
    band, start = random.random(grid.shape) < 0.3, LabelMap(labels[0], grid)
    fused = window_fusion(target.at, voters, start, band, window=window)
    assert np.array_equal(fused.labels().voxels[~band], labels[0][~band])
    shares = np.stack([fused.regions[n].within(grid.whole) for n in (1, 2, 3)], axis=3)
    for voxel in np.argwhere(band):
        near = np.array([v for v in voxel + window if (v >= 0).all() and (v < grid.shape).all()])
        distances = [
            ((atlas.at(near).astype(int) - target.at(voxel[None])) ** 2).sum(1)
            * factor[tuple(voxel)]
            for atlas, factor in zip(atlases, factors, strict=True)
        ]
        expected = paper_shares(np.ravel(distances), labels[:, *near.T].ravel())
        assert shares[tuple(voxel)] == pytest.approx(expected[1:], abs=2e-3)
