import numpy as np
import pytest
from scipy.ndimage import binary_dilation, binary_erosion

from atlasweave.fusion.global_search import (
    LabelledPatches,
    PatchSamples,
    QueryVoxels,
    global_fusion,
)
from atlasweave.image.grid import Grid
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import LabelMap


def random_samples(rng, count, present):
    patches, context = (rng.integers(0, 256, (count, n), np.uint8) for n in (9, 3))
    return PatchSamples(patches, context, np.array(present, bool), 0.5)


def by_the_equations(target, row, atlases, labels, alpha, k):
    distances = {label: [] for label in labels}
    for atlas in atlases:
        samples, shared = atlas.samples, atlas.samples.present & target.present
        patch = ((samples.patches.astype(float) - target.patches[row]) ** 2).sum(axis=1)
        offsets_mm = (samples.context.astype(float) - target.context[row])[
            :, shared
        ] * samples.context_mm
        for label in labels:
            distances[label] += [*(patch + alpha * (offsets_mm**2).sum(1))[atlas.labels == label]]
    least = min(min(found, default=np.inf) for found in distances.values())
    weights = {
        label: np.exp(-np.sort(found)[:k] / least).sum() for label, found in distances.items()
    }
    return {label: weight / sum(weights.values()) for label, weight in weights.items()}


@pytest.mark.parametrize("alpha", [0, 1.3, 8, 2000])
def test_fusion_follows_equations_2_to_4_and_drops_lacking_context(alpha):
    rng = np.random.default_rng(0)
    atlases = [
        LabelledPatches(random_samples(rng, 40, present), rng.choice(3, 40, p=[0.6, 0.37, 0.03]))
        for present in ([1, 1, 1], [1, 0, 1], [1, 1, 0], [0, 0, 1])[: 4 if alpha < 100 else 1]
    ]
    target = random_samples(rng, 12, [1, 1, 0])
    rows = {0: np.arange(12), 1: np.arange(0, 12, 2), 2: np.arange(5, 12), 7: np.arange(3)}
    query_voxels = QueryVoxels(np.zeros((12, 3), int), rows)
    votes = global_fusion(query_voxels, target, atlases, alpha=alpha, k=6, recall=1)
    for row in range(12):
        labels = [label for label, allowed in rows.items() if row in allowed]
        for label, share in by_the_equations(target, row, atlases, labels, alpha, 6).items():
            found = votes.shares[row][votes.labels[row] == label].sum()
            assert found == pytest.approx(share, abs=0.01)


def test_query_voxels_are_the_dilation_less_the_erosion():
    mask = np.zeros((12, 14, 16), bool)
    mask[3:9, 3:11, 4:12] = True
    labels = LabelMap(5 * mask.astype(np.uint16), Grid.regular(mask.shape, (3, 1, 1)))
    query_voxels = QueryVoxels.of(SoftLabels.of(labels), radii=np.array([1, 2, 2]))
    box = np.ones((3, 5, 5))
    band = binary_dilation(mask, box) & ~binary_erosion(mask, box)
    np.testing.assert_array_equal(query_voxels.voxels, np.argwhere(band))
    assert {label: len(rows) for label, rows in query_voxels.rows.items()} == dict.fromkeys(
        (0, 5), band.sum()
    )
    fewer = query_voxels.thinned(50)
    assert 40 < len(fewer.voxels) <= 50
    np.testing.assert_array_equal(fewer.rows[5], np.arange(len(fewer.voxels)))
