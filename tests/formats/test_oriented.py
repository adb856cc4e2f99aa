import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from atlasweave.formats.oriented import side_letters, states_orientation
from atlasweave.formats.scans import read_scan
from atlasweave.image.grid import Grid, affine_of

VOXELS = np.arange(60, dtype=np.int16).reshape(3, 4, 5)


def is_stated(path):
    return states_orientation(read_scan(path), path)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.hdr", "a.nrrd", "a.mha", "a.tif"])
def test_only_tiff_loses_the_orientation_that_itk_writes(tmp_path, name):
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), tmp_path / name)
    assert is_stated(tmp_path / name) == (name != "a.tif")


def test_headers_without_an_orientation(tmp_path):
    nibabel.Nifti1Image(VOXELS, None).to_filename(tmp_path / "unset.nii")
    nibabel.AnalyzeImage(VOXELS, np.eye(4)).to_filename(tmp_path / "analyze.hdr")
    nrrd.write(str(tmp_path / "plain.nrrd"), VOXELS, {"spacings": [1, 1, 2]})
    placeholder = nibabel.Nifti1Image(VOXELS, np.eye(4))
    placeholder.header["pixdim"][3] = 10
    placeholder.to_filename(tmp_path / "placeholder.nii")
    for name in "unset.nii", "analyze.hdr", "plain.nrrd", "placeholder.nii":
        assert not is_stated(tmp_path / name), name


@pytest.mark.parametrize(("degrees", "letters"), [(10, "R L A P"), (35, "RA LP AL PR")])
def test_oblique_sides_get_two_letters(degrees, letters):
    turn = Rotation.from_euler("z", degrees, degrees=True).as_matrix()
    assert side_letters(Grid((2, 2, 2), affine_of(turn, 0)))[0] == letters.split()
