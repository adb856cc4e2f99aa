"""`add` with several scans."""

import shutil

import nibabel
import numpy as np
import pytest
from workflows.result_folders import paint

import atlasweave
from atlasweave import cli

NEW = ("phantom04", "phantom05", "phantom06")


@pytest.fixture
def label_folder(phantom_dataset, tmp_path):
    return shutil.copytree(phantom_dataset / "labelsTs", tmp_path / "labels")


def test_two_folders_are_learned_from_once(quick, quick_library, scan_folder, label_folder):
    assert cli.run(["add", *map(str, (quick_library, scan_folder, label_folder))]) == 0
    assert atlasweave.info(quick_library).atlases[4:] == NEW
    assert [call for call in quick if call[0] == "learn"] == [("learn", 7)]


def test_lists_of_files_and_arrays(quick_library, scan_folder, label_folder):
    scans, labels = (sorted(folder.iterdir())[:2] for folder in (scan_folder, label_folder))
    image = nibabel.load(scans[1])
    scans[1] = np.asarray(image.dataobj), image.affine
    for names, problem in (None, "no name"), ("a", "for each"), (["a", "A"], "one name"):
        with pytest.raises(atlasweave.InputError, match=problem):
            atlasweave.add(quick_library, scans, labels, name=names)
    with pytest.raises(atlasweave.InputError, match="not 1 for 2"):
        atlasweave.add(quick_library, scans, labels[:1])
    assert atlasweave.add(quick_library, scans, labels, name=["a", "b"]).atlases[:2] == ("a", "b")


def test_all_bad_pairs_are_named_and_none_is_added(quick_library, scan_folder, label_folder):
    before = sorted((quick_library / "atlases").iterdir())
    for name in NEW[1:]:
        (label_folder / f"{name}.nii.gz").write_bytes(b"cut off")
    with pytest.raises(atlasweave.InputError, match=r"(?s)phantom05.*phantom06"):
        atlasweave.add(quick_library, scan_folder, label_folder)
    (label_folder / "phantom05.nii.gz").unlink()
    with pytest.raises(atlasweave.InputError, match="has no label map"):
        atlasweave.add(quick_library, scan_folder, label_folder)
    assert sorted((quick_library / "atlases").iterdir()) == before


def test_only_corrected_results_are_taken_from_an_output_folder(
    quick_library, scan_folder, out, run
):
    run()
    with pytest.raises(atlasweave.InputError, match="no corrected or accepted result"):
        atlasweave.add(quick_library, scan_folder, out)
    paint(out / "phantom05.nii.gz", (1, 1, 1), 1)
    library = atlasweave.add(quick_library, scan_folder, out)
    assert library.atlases[4:] == ("phantom05",)
    assert "Left out phantom04" in library.notes[0]
