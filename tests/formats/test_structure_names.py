import numpy as np
import pytest
from formats.samples import anatomy, assert_same, load_case, save, save_segments

from atlasweave.formats.datasets.cases import open_dataset
from atlasweave.formats.datasets.checks import check_dataset
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.structures.names import matching_keys
from atlasweave.image.volumes import Structure
from atlasweave.runtime.errors import InputError

_, LABELS = anatomy()
SAME = [
    [
        "Left kidney",
        "LeftKidney",
        "LEFTKIDNEY",
        "kidney_left",
        "Kidney (L)",
        "Lt. kidney",
        "KidneyL",
    ],
    ["Right kidney", "Kidney_R", "r-kidney_mask", "RKidney"],
    ["kidney", "Kidney.", " seg_kidney", "label-kidney_mask", "KidneyROI"],
    ["SpinalCord", "spinal cord", "Spinalcord"],
    ["rib_left_1", "Left rib 1", "Rib1_L"],
    *([name] for name in ("rib_left_11", "rib_left_1_1", "rib 1", "kidney_1", "kidney 2")),
    ["vertebra_L1", "VertebraL1"],
    *([name] for name in ("vertebra 1 L", "PTV+5", "PTV-5", "CD4", "CD4-", "LV", "RV", "V")),
    *([name] for name in ("mask", "label", "label_1", "roi_1", "肝", "腎", "()", "[]")),
]


def test_names_match_across_decoration_but_not_across_sides_or_numbers():
    keys = matching_keys([name] for names in SAME for name in names)
    for names in SAME:
        assert [name for name, key in keys.items() if key == keys[names[0]]] == names


def data_set(folder, **cases):
    """Each case has a mask for each of its names, which are those of labels 1 and 2."""
    for seed, (case, names) in enumerate(cases.items()):
        save(folder / f"images/{case}.nii", anatomy(seed)[0])
        for label, name in enumerate(names, 1):
            save(folder / f"labels/{case}/{name}.nii", np.uint8(label == LABELS))
    return folder


def test_cases_that_decorate_their_names_share_their_structures(tmp_path):
    data_set(
        tmp_path,
        a=("Kidney_L", "Kidney_R"),
        bob=("bob_left_kidney", "Bob_right_kidney"),
        s01=("LeftKidney_mask_s01", "RightKidney_mask_s01"),
        s02=(),
    )
    segments = [("kidney (right)", 0, 1), ("kidney (left)", 0, 2)]
    save_segments(tmp_path / "labels/s02.seg.nrrd", [(3 - LABELS) % 3], segments)
    dataset = open_dataset(tmp_path)
    assert [structure.name for structure in dataset.structures] == ["Kidney_L", "Kidney_R"]
    for case in dataset.cases:
        assert_same(load_case(dataset, case).labels, LABELS)


def test_names_that_one_case_tells_apart_stay_apart(tmp_path):
    dataset = open_dataset(data_set(tmp_path, a=("brain", "brain_mask"), b=("Brain", "Brain-Mask")))
    for case in dataset.cases:
        assert_same(load_case(dataset, case).labels, LABELS)


def test_a_renamed_structure_keeps_its_earlier_names(tmp_path):
    known = (
        Structure(5, "left kidney", aliases=("Kidney_L",)),
        Structure(6, "spleen", aliases=("Milz",)),
    )
    masks = data_set(tmp_path, a=("LeftKidney", "milz_seg")) / "labels/a"
    assert_same(read_labels(masks, known=known).labels, np.array([0, 5, 6])[LABELS])


def test_cases_that_share_no_structure_are_refused(tmp_path):
    data_set(tmp_path, a=("liver", "spleen"), b=("Leber", "Milz"))
    with pytest.raises(InputError, match=r"share no structure .*liver, spleen.*Leber, Milz"):
        open_dataset(tmp_path)
    assert "share no structure" in check_dataset(tmp_path)[0].problem
