import numpy as np
import pytest
from scipy import ndimage

from atlasweave.alignment.continuous import ContinuousLevel, normal_equations, smooth_step
from atlasweave.alignment.deformable import LEVELS, Aligner
from atlasweave.alignment.symmetric import align_symmetrically
from atlasweave.image.grid import Grid
from atlasweave.image.resample import Warp, warp_scan
from atlasweave.image.volumes import ByteImage, LabelMap

GRID = Grid.regular((30, 36, 40), (1.5, 1, 1))
INNER = GRID.to_mm(np.argwhere(np.pad(np.ones((18, 24, 28)), 6)))
UPPER = np.triu_indices(3)


def smooth_noise(shape, sigma, seed):
    values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return (values / values.std()).astype(np.float32)


def deformed_pair(spread_mm):
    source = ByteImage(
        (128 + 35 * smooth_noise(GRID.shape, 1.5, 0)).clip(0, 255).astype("u1"), GRID
    )
    truth = Warp(np.eye(4), spread_mm * smooth_noise((*GRID.shape, 3), (9, 9, 9, 0), 1), GRID)
    return warp_scan(source, GRID, truth), source, truth


def error_mm(warp, truth):
    return np.linalg.norm(warp.apply(INNER) - truth.apply(INNER), axis=1).mean()


def test_the_normal_equations_equal_plain_sums():
    fixed, moved = (smooth_noise((6, 8, 10), 1, seed) for seed in (0, 1))
    scales, weights = np.array([0.5, 1, 2], "f4"), np.random.default_rng(0).random((2, 2, 8), "f4")
    slopes = (np.stack(np.gradient((fixed + moved) / 2), axis=-1) * scales)[1:-1, 1:-1, 1:-1]
    residuals = (moved - fixed)[1:-1, 1:-1, 1:-1, None]
    terms = np.concatenate([slopes[..., UPPER[0]] * slopes[..., UPPER[1]], slopes * residuals], -1)
    means = (terms / (np.abs(residuals) + 0.4)).reshape(2, 2, 2, 3, 8, 9).mean(axis=(1, 3))
    found = normal_equations(fixed, moved, np.array([2, 3, 1]), scales, weights)
    np.testing.assert_allclose(found, means * weights[..., None], atol=1e-5)


def test_the_step_solves_its_linear_system():
    random, prices = np.random.default_rng(0), np.array([0.5, 1, 2], "f4")
    roots, sides, held = (random.normal(size=(3, 4, 5, *end)) for end in ((3, 3), (3,), (3,)))
    matrices = roots @ roots.mT
    equations = np.concatenate([matrices[..., *UPPER], sides], axis=-1).astype("f4")
    step = smooth_step(equations, held.astype("f4"), prices, 300)
    roughness = sum(
        price * ndimage.correlate1d(held + step, [-1, 2, -1], axis, mode="nearest")
        for axis, price in enumerate(prices)
    )
    damping = 0.01 * 2 * prices.sum()
    slope = (matrices @ step[..., None])[..., 0] + sides + roughness + damping * step
    assert np.abs(slope).max() < 1e-3


@pytest.mark.parametrize("inverted", [False, True])
def test_a_small_deformation_is_found_to_a_fraction_of_a_voxel(inverted):
    target, source, truth = deformed_pair(0.5)
    shaded = target.voxels * np.linspace(0.6, 1, 40)
    target = ByteImage((255 - shaded if inverted else shaded).astype(np.uint8), GRID)
    aligner = Aligner(target, 1, [ContinuousLevel(1, cell=2, steps=8)], same_contrast=not inverted)
    assert error_mm(aligner.align(source, Warp()), truth) < 0.2 < error_mm(Warp(), truth) / 2.5


def test_symmetric_alignment_finds_a_larger_one():
    target, source, truth = deformed_pair(1.5)
    focus = LabelMap(np.full(GRID.shape, 255, np.uint16), GRID)
    warp = align_symmetrically(target, source, np.eye(4), focus, 1, LEVELS[:3])
    assert error_mm(warp, truth) < 0.6 < error_mm(Warp(), truth) / 2.5
