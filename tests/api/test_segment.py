import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

import atlasweave
from atlasweave import InputError
from atlasweave.methods import auto
from atlasweave.methods.patches import methods as patch_methods

CUBE = np.arange(64).reshape(4, 4, 4)


def test_every_kind_of_image_gives_the_same_labels_silently(quick_library, phantom_scans, capfd):
    path = phantom_scans[0]
    image = nibabel.load(path)
    voxels = image.get_fdata(dtype=np.float32)
    voxels.flags.writeable = False
    expected = atlasweave.segment(quick_library, str(path))["phantom04"]
    assert expected.labels.shape == image.shape and expected.path is None
    for source in (image, sitk.ReadImage(path), (voxels, image.affine)):
        (result,) = atlasweave.segment(quick_library, source)
        assert np.array_equal(result.labels, expected.labels)
        assert np.allclose(result.affine, image.affine)
    assert capfd.readouterr() == ("", "")


def test_results_convert_to_nibabel_and_simpleitk(quick_library, phantom_scans, tmp_path):
    (result,) = atlasweave.segment(quick_library, phantom_scans[0], tmp_path / "out")
    written, converted = sitk.ReadImage(result.path), result.to_simpleitk()
    assert np.array_equal(sitk.GetArrayFromImage(written), sitk.GetArrayFromImage(converted))
    assert np.allclose(written.GetOrigin(), converted.GetOrigin())
    assert np.allclose(written.GetDirection(), converted.GetDirection())
    assert np.array_equal(result.to_nibabel().dataobj, nibabel.load(result.path).dataobj)


def test_probabilities_are_the_same_in_memory_and_on_disk(quick_library, phantom_scans, tmp_path):
    near, far = (
        atlasweave.segment(quick_library, phantom_scans[0], output, probabilities=True)[0]
        for output in (None, tmp_path / "out")
    )
    assert np.array_equal(near.probability(8), far.probability(8)) and near.probability(8).any()
    with pytest.raises(InputError, match="no label 4"):
        near.probability(4)
    with pytest.raises(InputError, match="probabilities=True"):
        atlasweave.segment(quick_library, phantom_scans[0])[0].probability(8)


def test_a_start_and_landmarks_reach_the_method_in_canonical_orientation(
    quick_library, phantom_dataset, phantom_scans, tmp_path, monkeypatch
):
    targets, label = [], auto.METHODS["auto"]
    monkeypatch.setitem(
        patch_methods.METHODS, "window", lambda *task: targets.append(task[1]) or label(*task)
    )
    truth = nibabel.load(phantom_dataset / "labelsTs/phantom04.nii.gz")
    point = nibabel.affines.apply_affine(truth.affine, np.argwhere(truth.get_fdata() == 8)[0])
    (tmp_path / "phantom04.csv").write_text("name,x,y,z\ntip,{},{},{}".format(*point))
    start = phantom_dataset / "labelsTs"
    atlasweave.segment(
        quick_library, phantom_scans[0], method="window", start=start, landmarks=tmp_path
    )
    rough = targets[0].rough_labels
    index = rough.grid.to_index(targets[0].landmarks_mm["tip"]).round().astype(int)
    assert rough.voxels[tuple(index)] == 5
    with pytest.raises(InputError, match="no landmark file named after the scan phantom05"):
        atlasweave.segment(quick_library, phantom_scans, landmarks=tmp_path)
    with pytest.raises(InputError, match="cannot serve 3 scans"):
        atlasweave.segment(quick_library, phantom_scans, start=start / "phantom04.nii.gz")


@pytest.mark.parametrize(
    ("scans", "options", "message"),
    [
        (np.ones((4, 4, 4)), {}, r"no geometry.*\(array, affine\)"),
        ([], {}, "no scans"),
        ((CUBE, np.diag([1e-3, 1e-3, 1e-3, 1])), {}, "0.004 mm across, it is too small.*units"),
        ((CUBE, np.diag([2e3, 2e3, 2e3, 1])), {}, "8000 mm across, it is too large.*units"),
        ((CUBE, np.eye(4)), {"start": (CUBE, np.eye(4))}, "auto uses neither.*geodesic"),
        ((CUBE, np.eye(4)), {"landmarks": {"tip": (0, 0, 0)}, "method": "svf"}, "uses neither"),
        ({"../up": "x.nii"}, {}, "cannot name a scan"),
        ({"a": "x.nii", "A": "y.nii"}, {}, "2 scans are named"),
        ("x.nii", {"formats": "stl"}, "no format 'stl'"),
        ("x.nii", {"formats": "nrrd"}, "output folder"),
        ("x.nii", {"seed": -1}, "seed"),
        ("x.nii", {"threads": 0}, "at least 1"),
    ],
)
def test_misuse_is_refused_in_words(quick_library, scans, options, message):
    with pytest.raises(InputError, match=message):
        atlasweave.segment(quick_library, scans, **options)


def test_labels_do_not_depend_on_the_thread_count(phantom_library, phantom_scans):
    one, three = (atlasweave.segment(phantom_library, phantom_scans[0], threads=n) for n in (1, 3))
    assert np.array_equal(one[0].labels, three[0].labels)
