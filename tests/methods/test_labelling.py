import numpy as np
import pytest

from atlasweave.image.filters import gaussian
from atlasweave.image.grid import Grid, affine_of
from atlasweave.image.soft_labels import Region, SoftLabels
from atlasweave.image.target import Target
from atlasweave.image.volumes import Scan, Structure
from atlasweave.methods import labelling
from atlasweave.methods.estimate import Estimate


@pytest.mark.parametrize("seed", range(3))
def test_slabs_give_the_labels_of_one_resampling_in_the_users_ids(seed, monkeypatch):
    random = np.random.default_rng(seed)
    axes = np.eye(3)[random.permutation(3)] * random.choice([-1, 1], 3) * (1, 1.5, 2)
    grid = Grid((20, 18, 16), affine_of(axes, random.normal(0, 99, 3)))
    voxels = np.ones(grid.shape, np.float32)
    voxels[:, 9] = np.nan
    target = Target.of(Scan(voxels, grid))
    coarse = target.scan.grid.with_spacing(3)
    fields = np.exp(9 * np.array([gaussian(random.normal(size=coarse.shape), 1) for _ in range(3)]))
    regions = {n: Region(coarse.whole, fields[n] / fields.sum(axis=0)) for n in (1, 2)}
    estimate = Estimate(SoftLabels(coarse, regions), ())

    monkeypatch.setattr(labelling, "_SLAB_VOXELS", 900)
    indices = labelling.canonical_labels(estimate, target)
    structures = Structure(614454277, "huge"), Structure(17, "small")
    labels = labelling.user_labels(indices, target, grid, structures)

    whole = target.orientation.turn_back(
        estimate.probabilities.resampled(indices.grid).labels().voxels
    )
    expected = np.where(np.isnan(voxels), 0, np.array([0, 614454277, 17])[whole])
    assert np.array_equal(labels.voxels, expected) and len(np.unique(expected)) == 3
    probability = target.orientation.turn_back(labelling.canonical_probability(estimate, target, 2))
    assert (labels.voxels[probability > 0.5] == 17).all() and not probability[:, 9].any()
