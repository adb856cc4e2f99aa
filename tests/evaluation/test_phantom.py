import nibabel
import numpy as np
import pytest

from atlasweave.evaluation.phantom import STRUCTURES, phantom_cohort, write_dataset
from atlasweave.image.modality import is_hounsfield


def test_a_seed_fixes_the_cohort():
    first, second = phantom_cohort(2, seed=3, size=24), phantom_cohort(3, seed=3, size=24)
    assert np.array_equal(first[1][0].voxels, second[1][0].voxels)
    assert not np.array_equal(first[0][0].voxels, phantom_cohort(1, size=24)[0][0].voxels)


def test_the_smallest_phantoms_hold_every_structure_and_differ():
    cohort = phantom_cohort(30, size=24)
    for _, labels in cohort:
        assert np.unique(labels.voxels).tolist() == [0, *(each.id for each in STRUCTURES)]
    assert len({scan.grid.shape for scan, _ in cohort}) > 10


@pytest.mark.parametrize("modality", ["ct", "mr"])
def test_the_twins_differ_by_side_alone(modality):
    [(scan, labels)] = phantom_cohort(1, modality=modality)
    left, right = labels.voxels == 2, labels.voxels == 3
    assert np.argwhere(left)[:, 0].max() < np.argwhere(right)[:, 0].min()
    assert scan.voxels[left].mean() == pytest.approx(scan.voxels[right].mean(), rel=0.2)
    assert is_hounsfield(scan) == (modality == "ct")


def test_a_written_data_set_keeps_voxels_and_geometry(tmp_path):
    cohort = phantom_cohort(3, size=24)
    write_dataset(tmp_path / "set", cohort[:2], cohort[2:])
    assert len(list((tmp_path / "set/imagesTr").iterdir())) == 2
    stored = nibabel.load(tmp_path / "set/labelsTs/phantom02.nii.gz")
    assert np.array_equal(stored.dataobj, cohort[2][1].voxels)
    assert np.allclose(stored.affine, cohort[2][1].grid.affine)
