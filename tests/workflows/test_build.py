import shutil

import nibabel
import numpy as np
import pytest

import atlasweave
from atlasweave import InputError
from atlasweave.library.store import open_library
from atlasweave.library.summary import outliers


def arrays_of(dataset, name, part="Tr"):
    images = (
        nibabel.load(dataset / f"{kind}{part}/{name}.nii.gz") for kind in ("images", "labels")
    )
    return tuple((np.asarray(image.dataobj).copy(), image.affine) for image in images)


def test_build_reads_only_the_training_part_and_expects_a_dice(phantom_library):
    info = atlasweave.info(phantom_library)
    assert info.atlases == ("phantom00", "phantom01", "phantom02", "phantom03")
    assert [structure.id for structure in info.structures] == [1, 2, 3, 5, 8]
    assert info.structures[0].name == "large organ"
    assert 0.8 < info.structures[0].expected_dice <= 1


def test_building_again_does_no_work_unless_told_to(quick, quick_library, phantom_dataset):
    atlasweave.build(phantom_dataset, quick_library)
    assert quick == []
    atlasweave.build(phantom_dataset, quick_library, overwrite=True)
    assert quick == [("learn", 4)]


def test_building_again_notices_changed_labels(quick, quick_library, phantom_dataset, tmp_path):
    dataset = shutil.copytree(phantom_dataset, tmp_path / "dataset")
    _, (labels, affine) = arrays_of(dataset, "phantom02")
    labels[labels == 5] = 0
    nibabel.Nifti1Image(labels, affine).to_filename(dataset / "labelsTr/phantom02.nii.gz")
    info = atlasweave.build(dataset, quick_library)
    assert quick == [("prepare", "phantom02"), ("learn", 4)]
    assert info.structures[3].missing_from == ("phantom02",)
    assert any("small nodule" in note for note in info.notes)
    assert len(list((quick_library / "atlases").iterdir())) == 4


def test_bad_data_is_refused_before_anything_is_written(quick, phantom_dataset, tmp_path):
    dataset = shutil.copytree(phantom_dataset, tmp_path / "dataset")
    (dataset / "labelsTr/phantom00.nii.gz").unlink()
    (dataset / "imagesTr/phantom01.nii.gz").write_bytes(b"")
    with pytest.raises(InputError, match=r"(?s)phantom00.*phantom01"):
        atlasweave.build(dataset, tmp_path / "library")
    assert not (tmp_path / "library").exists()


def test_a_case_that_cannot_be_read_leaves_nothing_behind(quick_library, phantom_dataset, tmp_path):
    dataset = shutil.copytree(phantom_dataset, tmp_path / "dataset")
    _, (labels, affine) = arrays_of(dataset, "phantom00")
    nibabel.Nifti1Image(labels % 8, affine).to_filename(dataset / "labelsTr/phantom00.nii.gz")
    for path in ("imagesTr/phantom01.nii.gz", "labelsTr/phantom03.nii.gz"):
        (dataset / path).write_bytes(b"")
    before = sorted(quick_library.rglob("*"))
    for folder in (tmp_path / "new", quick_library):
        with pytest.raises(InputError, match=r"(?s)phantom01.*phantom03"):
            atlasweave.build(dataset, folder)
    assert not (tmp_path / "new").exists()
    assert sorted(quick_library.rglob("*")) == before


def test_build_reads_each_file_once(quick, phantom_dataset, tmp_path, opened):
    atlasweave.build(phantom_dataset, tmp_path / "library")
    headers = phantom_dataset.glob("labelsTr/*")  # which say whether masks may overlap
    assert sorted(opened) == sorted([*phantom_dataset.glob("*Tr/*"), *headers])


def test_atlases_keep_the_modality_that_the_data_set_states(
    quick_library, phantom_dataset, tmp_path
):
    dataset = shutil.copytree(phantom_dataset, tmp_path / "dataset")
    (dataset / "dataset.json").write_text('{"modality": {"0": "CT"}}')
    atlasweave.build(dataset, quick_library)
    assert {atlas.scan().modality for atlas in open_library(quick_library).atlases} == {"CT"}


def test_build_leaves_other_folders_alone(quick, phantom_dataset, tmp_path):
    (tmp_path / "atlases").mkdir()
    (tmp_path / "file").touch()
    for folder in (tmp_path, tmp_path / "file"):
        with pytest.raises(InputError, match="not a library"):
            atlasweave.build(phantom_dataset, folder, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["atlases", "file"]


def test_build_keeps_added_atlases_unless_told_otherwise(quick_library, phantom_dataset):
    atlasweave.add(quick_library, *arrays_of(phantom_dataset, "phantom04", "Ts"), name="extra")
    with pytest.raises(InputError, match=r"lacks \(extra\).*--overwrite"):
        atlasweave.build(phantom_dataset, quick_library)
    assert "extra" not in atlasweave.build(phantom_dataset, quick_library, overwrite=True).atlases


def test_images_in_memory_give_the_same_atlases(quick_library, phantom_dataset, tmp_path):
    pairs = {f"phantom0{n}": arrays_of(phantom_dataset, f"phantom0{n}") for n in range(4)}
    info = atlasweave.build(pairs, tmp_path / "memory", names={2: "=left"})
    assert [structure.name for structure in info.structures[:2]] == ["label_1", "=left"]
    folders = [open_library(path).atlases for path in (quick_library, info.path)]
    assert [a.fingerprint for a in folders[0]] == [a.fingerprint for a in folders[1]]


def test_add_and_remove_keep_the_other_atlases_work(quick, quick_library, phantom_dataset):
    before = open_library(quick_library)
    image, (labels, affine) = arrays_of(phantom_dataset, "phantom04", "Ts")
    labels[labels == 5] = 4  # a new id among the old ones
    info = atlasweave.add(quick_library, image, (labels, affine), name="new")
    assert quick == [("prepare", "new"), ("learn", 5)]
    assert "label_4" in info.notes[0]
    assert len(info.structures[-1].missing_from) == 4
    assert open_library(quick_library).settings == before.settings

    info = atlasweave.remove(quick_library, "new")
    assert quick[2:] == [("learn", 4)]
    assert [structure.id for structure in info.structures] == [1, 2, 3, 5, 8]
    assert len(list((quick_library / "atlases").iterdir())) == 4


def test_add_replaces_an_atlas_only_when_told_to(quick_library, phantom_dataset):
    before = open_library(quick_library).fingerprint
    other = arrays_of(phantom_dataset, "phantom04", "Ts")
    with pytest.raises(InputError, match="another atlas named 'phantom00'"):
        atlasweave.add(quick_library, *other, name="phantom00")
    assert open_library(quick_library).fingerprint == before
    assert len(list((quick_library / "atlases").iterdir())) == 4
    assert len(atlasweave.add(quick_library, *other, name="phantom00", overwrite=True).atlases) == 4
    assert open_library(quick_library).fingerprint != before


def test_twins_share_a_folder_that_outlives_one_of_them(quick_library, phantom_dataset):
    info = atlasweave.add(quick_library, *arrays_of(phantom_dataset, "phantom00"), name="twin")
    assert "same as atlas phantom00" in info.notes[0]
    atlasweave.remove(quick_library, "phantom00")
    assert "twin" in atlasweave.info(quick_library).atlases


def test_remove_refuses_an_unknown_name_and_the_last_atlas(quick_library):
    with pytest.raises(InputError, match=r"no atlas named 'nobody'.*phantom00"):
        atlasweave.remove(quick_library, "nobody")
    for name in ("phantom00", "phantom01", "phantom02"):
        atlasweave.remove(quick_library, name)
    with pytest.raises(InputError, match="only atlas"):
        atlasweave.remove(quick_library, "phantom03")


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ([0.95, 0.94, 0.96, 0.95, 0.4], ["e"]),
        ([0.95, 0.95, 0.95, 0.95, 0.9], []),
        ([0.8, 0.3, 0.6, 0.5, 0.1], []),
        ([0.95, 0.95, 0.1], []),
    ],
)
def test_outliers_are_far_below_the_rest_and_their_spread(scores, expected):
    assert list(outliers(dict(zip("abcde", scores, strict=False)))) == expected
