"""No stored atlas, and no new name, is lost unless the user asks for that."""

import json
import shutil

import nibabel
import numpy as np
import pytest

import atlasweave
from atlasweave import InputError, cli
from atlasweave.library.store import open_library, reading


@pytest.fixture
def add(quick_library, phantom_dataset):
    def add(name, **options):
        pair = [phantom_dataset / part / "phantom04.nii.gz" for part in ("imagesTs", "labelsTs")]
        return atlasweave.add(quick_library, *pair, name=name, **options)

    return add


def atlases_in(folder):
    return [(a.name, a.fingerprint, a.subject) for a in open_library(folder).atlases]


def edit(folder, change):
    manifest = json.loads((folder / "library.json").read_text())
    change(manifest)
    (folder / "library.json").write_text(json.dumps(manifest))


def typo(path):
    path.write_text(path.read_text().replace('"settings":', '"settings"'))


def lost_with_the_hidden_files(path):
    for file in (path, path.with_name(".atlasweave")):
        file.unlink()


@pytest.mark.parametrize("damage", [typo, lost_with_the_hidden_files])
@pytest.mark.parametrize("name", ["extra", "phantom01"])
def test_building_again_mends_the_manifest_and_keeps_everything(
    quick_library, phantom_dataset, add, damage, name
):
    add(name, subject="ann", overwrite=True)
    atlasweave.rename(quick_library, "large organ", "liver")
    before = atlases_in(quick_library)
    damage(quick_library / "library.json")
    with pytest.raises(InputError, match=r"library\.json.*run `build` again"):
        atlasweave.info(quick_library)
    info = atlasweave.build(phantom_dataset, quick_library)
    assert atlases_in(quick_library) == before
    assert info.structures[0].name == "liver" and f"Restored {name}" in info.notes[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_may_be_saved_by_any_editor(quick_library, encoding):
    before, path = open_library(quick_library).fingerprint, quick_library / "library.json"
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert open_library(quick_library).fingerprint == before


def test_an_atlas_outlives_a_manifest_that_lacks_it(quick_library, phantom_dataset, add):
    add("extra")
    edit(quick_library, lambda manifest: manifest["atlases"].pop(0))
    assert "extra" not in atlasweave.remove(quick_library, "phantom00").atlases
    assert "extra" in atlasweave.build(phantom_dataset, quick_library).atlases


def test_a_removed_atlas_is_not_restored(quick_library, phantom_dataset, add):
    add("extra")
    with reading(quick_library):
        atlasweave.remove(quick_library, "extra")
    (quick_library / "library.json").unlink()
    assert "extra" not in atlasweave.build(phantom_dataset, quick_library).atlases
    assert len(list((quick_library / "atlases").iterdir())) == 4


def test_build_reverts_a_replaced_atlas_only_when_told_to(quick_library, phantom_dataset, add):
    original = atlases_in(quick_library)
    add("phantom01", overwrite=True)
    replaced = atlases_in(quick_library)
    with pytest.raises(InputError, match=r"same name \(phantom01\).*--overwrite"):
        atlasweave.build(phantom_dataset, quick_library)
    assert atlases_in(quick_library) == replaced
    atlasweave.build(phantom_dataset, quick_library, overwrite=True)
    assert atlases_in(quick_library) == original
    assert len(list((quick_library / "atlases").iterdir())) == 4


def test_another_scan_of_the_same_name_replaces_no_atlas(quick_library, phantom_dataset, tmp_path):
    dataset = shutil.copytree(phantom_dataset, tmp_path / "dataset")
    for kind in ("images", "labels"):
        (dataset / f"{kind}Ts/phantom04.nii.gz").replace(dataset / f"{kind}Tr/phantom02.nii.gz")
    with pytest.raises(InputError, match=r"same name \(phantom02\)"):
        atlasweave.build(dataset, quick_library)


def test_a_new_name_needs_no_learning_and_outlives_a_build(quick, quick_library, phantom_dataset):
    def names(info):
        return [structure.name for structure in info.structures[:3]]

    assert cli.run(["rename", str(quick_library), "1", "=Leber, groß"]) == 0
    for old, new in ("Left_Twin", "x"), ("right twin", "left twin"), ("x", "right twin"):
        info = atlasweave.rename(quick_library, old, new)
    assert names(info) == ["=Leber, groß", "right twin", "left twin"]
    assert info.structures[0].expected_dice == pytest.approx(0.9)
    assert names(atlasweave.build(phantom_dataset, quick_library)) == names(info)
    assert quick == []
    afresh = atlasweave.build(phantom_dataset, quick_library, overwrite=True)
    assert names(afresh) == ["large organ", "left twin", "right twin"]


def test_masks_still_match_by_an_old_name(quick_library, phantom_dataset, phantom_scans, tmp_path):
    labels = nibabel.load(phantom_dataset / "labelsTs" / phantom_scans[0].name)
    (masks := tmp_path / "masks").mkdir()
    mask = (labels.get_fdata() == 1).astype(np.uint8)
    nibabel.Nifti1Image(mask, labels.affine).to_filename(masks / "Large_Organ.nii.gz")
    atlasweave.rename(quick_library, "large organ", "liver")
    command = ["add", quick_library, phantom_scans[0], masks, "--subject", "ann"]
    assert cli.run(list(map(str, command))) == 0
    added = open_library(quick_library).atlases[-1]
    assert (added.ids, added.subject) == ((1,), "ann")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("spleen", "x", r"no 'spleen'.*1 \(large organ\)"),
        (1, "Left Twin", "structure 2 is called"),
        (1, " ", "cannot be empty"),
        (1, "ignore", "nobody labelled"),
    ],
)
def test_a_bad_rename_is_refused(quick_library, old, new, message):
    with pytest.raises(InputError, match=message):
        atlasweave.rename(quick_library, old, new)


def test_edited_settings_are_named_and_building_again_mends_them(
    quick_library, phantom_dataset, phantom_scans
):
    text = (quick_library / "library.json").read_text()
    for name in [*json.loads(text)["settings"], "unknown"]:
        for value in (-1, 1e-9, 1e9, "2", [5, 5], [1], float("nan")):
            (quick_library / "library.json").write_text(text)
            edit(quick_library, lambda manifest: manifest["settings"].update({name: value}))  # noqa: B023
            with pytest.raises(InputError, match=rf"library\.json: the setting {name} was"):
                atlasweave.segment(quick_library, phantom_scans[0])
    with pytest.raises(InputError, match="setting unknown"):
        atlasweave.remove(quick_library, "phantom00")
    atlasweave.build(phantom_dataset, quick_library)
    assert (quick_library / "library.json").read_text() == text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: manifest["structures"].reverse(), "their order"),
        (lambda manifest: manifest["structures"][0].update(id=2), "id 2 occurs twice"),
        (lambda manifest: manifest["structures"][0].update(name=1), r"structures\[0\]\.name"),
        (lambda manifest: manifest["structures"][0].update(colour=[0, 0, 999]), "colour of large"),
        (lambda manifest: manifest["atlases"][0].update(name="phantom01"), "occurs twice"),
        (lambda manifest: manifest["atlases"].clear(), "atlases"),
    ],
)
def test_other_edits_are_named(quick_library, change, message):
    edit(quick_library, change)
    with pytest.raises(InputError, match=message):
        atlasweave.info(quick_library)
