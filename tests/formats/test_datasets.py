import json
import pickle

import nibabel as nib
import numpy as np
import pytest
from formats.samples import (
    AFFINE,
    anatomy,
    assert_same,
    load_case,
    save,
    save_segments,
    save_series,
)

from atlasweave.formats.datasets.cases import load_pair, open_dataset
from atlasweave.formats.datasets.checks import check_dataset
from atlasweave.formats.scans import ReadOptions
from atlasweave.image.volumes import Structure
from atlasweave.runtime.errors import InputError

VOXELS, LABELS = anatomy()
BY_ID = {"0": "background", "1": "liver", "2": "spleen"}
BY_NAME = {"background": 0, "both": [1, 2], "liver": 1, "spleen": [2]}


def make(folder, image="images/{}.nii.gz", labels="labels/{}.nii.gz", names=("a", "b")):
    for seed, name in enumerate(names):
        save(folder / image.format(name), anatomy(seed)[0])
        if labels:
            save(folder / labels.format(name), LABELS)
    return folder


def assert_clean(path, names=("a", "b"), options=ReadOptions()):  # noqa: B008
    dataset = pickle.loads(pickle.dumps(open_dataset(path, options)))
    assert tuple(case.name for case in dataset.cases) == names
    for seed, case in enumerate(dataset.cases):
        loaded = load_case(dataset, case, options)
        assert_same(loaded.scan, anatomy(seed)[0])
        assert_same(loaded.labels, LABELS)
    assert check_dataset(path, options) == []
    return dataset


@pytest.mark.parametrize(
    ("image", "labels", "names"),
    [
        ("images/{}.nii.gz", "labels/{}.nrrd", BY_ID),
        ("Images/{}.hdr", "Masks/{}_seg.nii", BY_ID),
        ("imagesTr/{}.nii.gz", "labelsTr/{}.nii.gz", BY_ID),
        ("imagesTr/{}_0000.nii.gz", "labelsTr/{}.nii.gz", BY_ID),
        ("imagesTr/{}_0000.mha", "labelsTr/{}.mha", BY_NAME),
        (
            "imagesTr/{}_0000.nii",
            "labelsTr/{}.nii",
            {"background": "0", "liver": "1", "spleen": "2"},
        ),
    ],
)
def test_folder_layouts(tmp_path, image, labels, names):
    make(tmp_path, image, labels)
    save(tmp_path / "imagesTs/c.nii.gz", VOXELS)
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": names}), "utf-8-sig")
    for litter in ("._a.nii.gz", ".DS_Store"):
        for pattern in (image, labels):
            (tmp_path / pattern).with_name(litter).write_bytes(b"\0\5\26\7")
    regions = (Structure(3, "both", overlap_values=(1, 2)),) * ("both" in names)
    expected = Structure(1, "liver"), Structure(2, "spleen"), *regions
    assert assert_clean(tmp_path).structures == expected


def test_dataset_json_pairs_files_of_different_names(tmp_path):
    make(tmp_path, "imagesTr/img{}.nii", "labelsTr/label{}.nii")
    pairs = [{"image": f"./imagesTr/img{n}.nii", "label": f"labelsTr/label{n}.nii"} for n in "ab"]
    (tmp_path / "dataset.json").write_text(json.dumps({"training": pairs}))
    assert_clean(tmp_path, ("imga", "imgb"))


def test_doubtful_names_are_reported(tmp_path):
    make(tmp_path)
    (tmp_path / "labels/b.nii.gz").unlink()
    save_segments(tmp_path / "labels/b.seg.nrrd", [LABELS], [("liver", 0, 1), ("spleen", 0, 2)])
    (problem,) = check_dataset(tmp_path)
    assert "others only number them" in problem.problem
    save(tmp_path / "labels/b.seg.nrrd", LABELS)
    (tmp_path / "dataset.json").write_text('{"labels": {"liver": 2, "gut": 3}}')
    texts = ("no name: 1", "no case has gut")
    assert all(t in p.problem for t, p in zip(texts, check_dataset(tmp_path), strict=True))


def test_numbered_cases_are_not_channels(tmp_path):
    assert_clean(make(tmp_path, names=("s_0000", "s_0001")), ("s_0000", "s_0001"))


def test_one_of_several_channel_files_can_be_chosen(tmp_path):
    make(tmp_path, "imagesTr/{}_0001.nii", "labelsTr/{}.nii")
    make(tmp_path, "imagesTr/{}_0000.nii", None, names=("b", "a"))
    with pytest.raises(InputError, match="--channel 0 to 1"):
        open_dataset(tmp_path, ReadOptions(channel=2))
    assert_clean(tmp_path, options=ReadOptions(channel=1))


def test_dicom_folders_as_images(tmp_path):
    for seed, folder in enumerate(("a", "b/study/ct")):
        save_series(tmp_path / "images" / folder, anatomy(seed)[0])
        save(tmp_path / f"labels/{folder[0]}.nii", LABELS)
    assert_clean(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "image,labels,subject\nimages/a.nii.gz,labels/a.nii.gz,007\nimages/b.nii.gz,labels/b.nii.gz,",
        "\ufeffMy atlases;;\r\n;;\r\nSubject ID; LABEL ;Image\r\n"
        "007;labels\\a.nii.gz;images\\a.nii.gz"
        '\r\n;;\r\n\r\n;"labels/b.nii.gz"; ./images/b.nii.gz \r\n',
    ],
)
def test_a_table_of_pairs(tmp_path, text):
    (make(tmp_path) / "pairs.csv").write_bytes(text.encode())
    assert [case.subject for case in assert_clean(tmp_path / "pairs.csv").cases] == ["007", None]


def test_a_tables_faults_are_listed_by_line(tmp_path):
    table = make(tmp_path) / "pairs.csv"
    table.write_text("image,label\nimages/a.nii.gz,\nimages/c.nii.gz,labels/b.nii.gz\n")
    first, second = check_dataset(table)
    assert first.problem == "line 2 has no labels" and second.problem.startswith("line 3 names")


def test_a_tables_names_are_unique_and_stay_in_their_folder(tmp_path):
    make(tmp_path, "{}/ct.nii", "{}/seg.nii")
    table = tmp_path / "pairs.csv"
    table.write_text("image,label\na/ct.nii,a/seg.nii\nb/ct.nii,b/seg.nii\n")
    assert_clean(table, ("a_ct", "b_ct"))
    table.write_text("image,label,name\na/ct.nii,a/seg.nii,../x\nb/ct.nii,b/seg.nii,=1+1\n")
    assert_clean(table, ("_._x", "=1+1"))


def test_all_unpaired_files_are_listed_at_once(tmp_path):
    make(tmp_path)
    for name in ("images/c.nii", "images/d.nii", "labels/e.nii", "labels/a.nrrd"):
        save(tmp_path / name, LABELS)
    with pytest.raises(InputError) as caught:
        open_dataset(tmp_path)
    causes = (
        "label maps of one case",
        "c.nii: has no label",
        "d.nii: has no label",
        "e.nii: has no scan",
    )
    assert all(
        cause in line for cause, line in zip(causes, str(caught.value).splitlines(), strict=True)
    )


def test_segmentations_and_masks_share_ids_by_name(tmp_path):
    make(tmp_path, labels=None, names="abc")
    save_segments(tmp_path / "labels/a.seg.nrrd", [LABELS], [("liver", 0, 1), ("spleen", 0, 2)])
    save_segments(tmp_path / "labels/b.seg.nrrd", [LABELS * 2], [("Spleen", 0, 4), ("Liver", 0, 2)])
    for label, name in enumerate(("liver", "spleen"), 1):
        save(tmp_path / f"labels/c/{name}.nii.gz", (label == LABELS).astype(np.uint8))
    assert [s.name for s in assert_clean(tmp_path, ("a", "b", "c")).structures] == [
        "liver",
        "spleen",
    ]


def test_an_itksnap_file_gives_names_and_colours(tmp_path):
    rows = '# IDX\n  0  0 0 0  0 0 0  "Clear Label"\n  1  255 0 9  1 1 1  "Left ventricle"\n'
    (make(tmp_path) / "labels.txt").write_text(rows + '2 0 1 2 0.5 1 0 "x"\n')
    (tmp_path / "readme.txt").write_text("1 2 3")
    (tmp_path / "dataset.json").write_text('{"labels": {"2": "wall"}}')
    expected = Structure(1, "Left ventricle", (255, 0, 9)), Structure(2, "wall", (0, 1, 2))
    assert assert_clean(tmp_path).structures == expected


@pytest.mark.parametrize("text", ["{", "[]", '{"labels": {"liver": "one"}}', '{"labels": 3}'])
def test_a_bad_dataset_json_is_named(tmp_path, text):
    (make(tmp_path) / "dataset.json").write_text(text)
    (problem,) = check_dataset(tmp_path)
    assert problem.severity == "error" and problem.file.endswith("dataset.json")


@pytest.mark.parametrize(
    ("image", "labels", "cause"),
    [
        (VOXELS, LABELS * 0, "no labelled voxels"),
        (LABELS, VOXELS, "swapped"),
        (LABELS, VOXELS / 7, "swapped"),
        (LABELS, (VOXELS + 50) // 3, "swapped"),
        (VOXELS + 50, VOXELS + 50, "copy of the scan"),
    ],
    ids=["empty", "signed", "float", "bytes", "copy"],
)
def test_unusable_atlases_are_refused(image, labels, cause):
    with pytest.raises(InputError, match=cause):
        load_pair((image, AFFINE), (labels, AFFINE))


def test_a_noiseless_phantom_is_not_taken_for_a_swap():
    assert_same(load_pair((np.sign(LABELS), AFFINE), (LABELS, AFFINE)).labels, LABELS)


def test_check_lists_everything_with_errors_first(tmp_path):
    make(tmp_path, names="abcdef")
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": BY_ID}))
    nib.save(nib.Nifti1Image(VOXELS, AFFINE).slicer[::-1], tmp_path / "images/b.nii.gz")
    save(tmp_path / "labels/c.nii.gz", LABELS % 2)
    (tmp_path / "images/d.nii.gz").write_bytes(b"")
    save(tmp_path / "labels/d.nii.gz", LABELS / 3)
    save(tmp_path / "labels/e.nii.gz", LABELS, np.eye(4))
    (tmp_path / "labels/f.nii.gz").unlink()
    expected = [
        ("error", "f.nii.gz: has no label map"),
        ("error", "d.nii.gz: cut off"),
        ("error", "d.nii.gz: has fractions"),
        ("error", "e.nii.gz: has the shape of"),
        ("warning", "b.nii.gz: is the same scan as"),
        ("warning", "c.nii.gz: has no spleen"),
    ]
    for problem, (severity, text) in zip(check_dataset(tmp_path), expected, strict=True):
        assert problem.severity == severity and text in str(problem) and problem.fix


def test_what_is_no_data_set(tmp_path):
    for path in (tmp_path, tmp_path / "missing", save(tmp_path / "a.nii", VOXELS)):
        (problem,) = check_dataset(path)
        assert problem.severity == "error" and problem.file == str(path)
