from dataclasses import replace

import numpy as np
import pytest
from scipy import special

from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.volumes import ByteImage, LabelMap
from atlasweave.learning import inference
from atlasweave.learning.inputs import NetworkInput, histogram_of
from atlasweave.learning.optimisers import orthogonalised
from atlasweave.learning.samples import Sample, TrainingCase
from atlasweave.learning.shares import ShareMap, Shares
from atlasweave.learning.training import Phase, gradients, train_unet
from atlasweave.learning.unet import Patch, UNet

SPACINGS = [(1, 1, 1), (2, 1, 1), (9, 1, 1), (7, 7, 1)]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def misplaced_ball(seed, spacing=(1, 1, 1), index=1):
    """A ball that shows in the second channel alone, with a vote 3 mm off; and its truth."""
    grid = Grid.regular(np.ceil(np.divide(28, spacing)), spacing)
    points, off = grid.to_mm(np.moveaxis(np.indices(grid.shape), 0, 3)) - 14, noise(3, seed=seed)
    truth, guess = (
        np.linalg.norm(points - centre, axis=3) < 8 for centre in (0, 3 * off / np.linalg.norm(off))
    )
    levels = 80 + 8 * noise(2, *grid.shape, seed=seed) + [0 * truth, 60 * truth]
    channels = [ByteImage(voxels.astype(np.uint8), grid) for voxels in levels]
    vote = SoftLabels(grid, {index: Region(grid.whole, gaussian(guess, 1 / grid.spacing_mm))})
    source = NetworkInput.of(channels, [histogram_of(c, vote) for c in channels], vote)
    return source, SoftLabels.of(LabelMap(index * truth.astype(np.uint16), grid))


def dense(shares, count):
    return np.einsum("...r,...rs->...s", shares.amounts / 255, np.eye(count)[shares.labels])


def slow_logits(weights, patch, indices):
    def convolved(values, kernel, slices):
        padded = np.pad(values, [(slices // 2,) * 2, (1, 1), (1, 1), (0, 0)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, (slices, 3, 3), axis=(0, 1, 2))
        return np.moveaxis(windows, 3, -1).reshape(*values.shape[:3], -1) @ kernel

    def block(name, values):
        kernel = np.moveaxis(weights[f"{name}_kernel"], 1, 0)
        linear = convolved(values, kernel.reshape(-1, values.shape[3]), len(kernel))
        return values + np.maximum(linear + weights[f"{name}_bias"], 0)

    def through(level, values):
        values = block(f"in{level}", values)
        if (down := weights.get(f"down{level}_kernel")) is not None:
            pool = len(down) // values.shape[3] // 4, 2, 2
            taps = [np.s_[i :: pool[0], j::2, k::2] for i, j, k in np.ndindex(*pool)]
            deep = through(level + 1, np.concatenate([values[tap] for tap in taps], axis=3) @ down)
            parts = np.split(deep @ weights[f"up{level}_kernel"], len(taps), axis=3)
            for tap, part in zip(taps, parts, strict=True):
                values[tap] += part
        return block(f"out{level}", values)

    vote, slices = dense(patch.vote, len(weights["head"])), weights["in0_kernel"].shape[1]
    first = convolved(patch.image, weights["image"], slices) + vote @ weights["embedding"]
    logits = through(0, np.maximum(first, 0)) @ weights["head"].T
    logits = logits + weights["offsets"] + (1 + logits[..., -1:]) * np.log1p(vote / 0.02) / 2
    return logits[..., indices].reshape(-1, len(indices))


def random_shares(shape, labels, seed):
    """Two of the labels in each voxel, and none in some."""
    random = np.random.default_rng(seed)
    chosen = random.permuted(np.broadcast_to(labels, (*shape, len(labels))), axis=3)[..., :2]
    first = random.integers(128, 256, shape)
    amounts = np.stack([first, 255 - first], axis=3) * (random.random((*shape, 1)) < 0.8)
    return Shares(np.ascontiguousarray(chosen, np.uint16), amounts.astype(np.uint8))


@pytest.mark.parametrize(("spacing", "count"), [*zip(SPACINGS, (3, 15, 16, 20), strict=True)])
def test_the_network_and_every_gradient_match_a_slow_twin(spacing, count):
    unet = UNet.untrained(np.array(spacing, float), 2, 30, seed=0)
    shape, indices = tuple(unet.stride * [2, 1, 2]), np.arange(count) + (np.arange(count) > 1)
    patch = Patch(noise(*shape, 2), random_shares(shape, [*indices, unet.no_vote], 1))
    truth, unlabelled = random_shares(shape, indices[:-1], 2), np.isin(indices, indices[[0, -1]])
    targets = dense(truth, 31)[..., indices].reshape(-1, count)

    def loss(weights):
        given = special.softmax(slow_logits(weights, patch, indices), axis=1)
        entropy = targets[:, 0] @ np.log(given[:, unlabelled].sum(axis=1))
        entropy += np.sum(targets[:, 1:] * np.log(given[:, 1:]))
        sizes = targets.sum(axis=1) @ given + targets.sum(axis=0) + 100
        dice = 2 * np.sum(given * targets, axis=0) / sizes
        return -entropy / len(given) - 0.35 * dice[~unlabelled].sum()

    weights = {name: array.astype(float) for name, array in unet.weights.items()}
    probabilities, _ = unet.probabilities(unet.features(patch)[0], patch.vote, indices)
    expected = special.softmax(slow_logits(weights, patch, indices), axis=1)
    assert np.abs(probabilities[:, :count] - expected).max() < 1e-3
    found, before = gradients(unet, Sample(patch, truth, indices, unlabelled)), loss(weights)
    for name, array in weights.items():
        step = noise(*array.shape).astype(float)
        slope = (loss(weights | {name: array + 1e-8 * step}) - before) / 1e-8
        assert np.vdot(found[name], step) == pytest.approx(slope, rel=0.01, abs=1e-4)


@pytest.mark.parametrize("shape", [(90, 16), (16, 90)])
def test_an_orthogonalised_matrix_is_the_polar_factor(shape):
    left, _, right = np.linalg.svd(noise(*shape), full_matrices=False)
    assert orthogonalised(noise(*shape)) == pytest.approx(left @ right, abs=1e-3)
    assert not orthogonalised(np.zeros(shape, np.float32)).any()


@pytest.mark.parametrize("spacing", SPACINGS)
def test_a_samples_truth_lies_on_its_image(spacing):
    case = TrainingCase.of(*misplaced_ball(0, spacing), known={1})
    unet = UNet.untrained(np.array(spacing, float), 2, 1, seed=0)
    for seed in range(5):
        sample = case.sample(unet, tuple(4 * unet.stride), np.random.default_rng(seed))
        inside = sample.truth.amounts[..., 0] > 0
        pair = sample.patch.image[inside, 1], dense(sample.truth, 2)[inside, 1]
        assert np.corrcoef(pair)[0, 1] > 0.85


def test_voxels_that_nobody_annotated_teach_nothing():
    source, truth = misplaced_ball(0)
    nowhere = LabelMap(np.zeros(source.grid.shape, np.uint8), source.grid)
    unet = UNet.untrained(np.ones(3), 2, 1, seed=0)
    case = TrainingCase.of(source, truth, {1}, nowhere)
    found = gradients(unet, case.sample(unet, (8, 8, 8), np.random.default_rng(0)))
    assert not any(part.any() for part in found.values())


@pytest.fixture(scope="module")
def trained():
    """For the last of 300 structures."""
    cases = [TrainingCase.of(*misplaced_ball(seed, index=300), {300}) for seed in range(1, 4)]
    return train_unet(
        UNet.untrained(np.ones(3), 2, 300, seed=0), cases, Phase("", 1.5e6, (1, 0), 0)
    )


@pytest.mark.parametrize("spacing", [(1, 1, 1), (0.5, 0.6, 1.2), (2, 1, 1)])
def test_it_learns_to_move_a_boundary_onto_the_edge_at_any_voxel_size(trained, spacing):
    source, truth = misplaced_ball(0, spacing, 300)
    assert source.vote.soft().dice(truth)[300] < 0.8
    found = inference.predict(source, trained)
    assert found.resampled(truth.grid).dice(truth)[300] > 0.93
    assert list(found.regions) == [300]


def test_tiles_leave_no_seams(trained, monkeypatch):
    source, _ = misplaced_ball(0, index=300)
    whole = inference.predict(source, trained)
    monkeypatch.setattr(inference, "_TILE_VOXELS", 1000)
    assert inference.predict(source, trained).dice(whole)[300] > 0.98


def test_an_empty_vote_gives_an_empty_prediction(trained):
    source, _ = misplaced_ball(0)
    empty = ShareMap.of(SoftLabels(source.grid, {}), 2)
    assert not inference.predict(replace(source, vote=empty), trained).regions
