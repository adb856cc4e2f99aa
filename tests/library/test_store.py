import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest

import atlasweave
from atlasweave import InputError
from atlasweave.image.annotation import Annotation, label_values
from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.grid import Grid
from atlasweave.image.volumes import LabelMap, Scan, Structure
from atlasweave.library import store
from atlasweave.library.arrays import load_arrays, save_arrays
from atlasweave.library.atlas import Atlas
from atlasweave.library.inventory import store_atlas
from atlasweave.library.library import Learned, Library
from atlasweave.library.store import open_library, publish, reading, writing
from atlasweave.library.succession import are_equal
from atlasweave.runtime.hashes import fingerprint


@pytest.fixture
def atlas(tmp_path):
    grid = Grid.regular((4, 5, 6), (1, 2, 3))
    voxels = np.random.default_rng(0).random(grid.shape, np.float32)
    labels = np.array([0, 17, 614454277], np.uint32)[(voxels * 3).astype(int)]
    folder = store_atlas(tmp_path, Scan(voxels, grid), Annotation(LabelMap(labels, grid)))
    return Atlas("one", folder, (614454277, 5, 17))


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 2 // 5] ^= 0xFF
    path.write_bytes(data)


def delete(path):
    path.unlink()


def test_an_atlas_gives_back_its_voxels_and_the_librarys_indices(atlas):
    voxels = atlas.scan().voxels
    assert voxels.shape == (6, 5, 4)
    assert np.array_equal(atlas.labels().voxels, np.array([0, 3, 1])[(voxels * 3).astype(int)])
    assert atlas.ids == (17, 614454277) and atlas.indices == (3, 1)


def test_atlases_are_compared_as_given_and_without_their_librarys_structures(atlas, tmp_path):
    atlas.copy_to(tmp_path / "copy")
    copy = Atlas("copy", tmp_path / "copy", (), axis_order=AxisOrder(flipped=(0,)))
    assert are_equal(atlas, copy)


def test_channels_partial_annotations_overlaps_and_subjects_come_back(quick_library, tmp_path):
    grid, folder = Grid.regular((4, 5, 6), (1, 2, 3)), tmp_path / "new"
    first, second = np.random.default_rng(0).random((2, *grid.shape), np.float32)
    scan = Scan(first, grid, "MR", (second,))
    values = np.array([0, 2, 70000, 9], np.uint32)[(first * 4).astype(int)]
    annotation = Annotation(LabelMap(values, grid), second > 0.3, absent_ids=(4,))
    structures = (
        Structure(2, "liver", (1, 2, 3), aliases=("Leber",), overlap_values=(9,)),
        Structure(4, "gallbladder"),
        Structure(70000, "target", overlap_values=(9,)),
    )
    with writing(folder, create=True):
        stored = store_atlas(folder, scan, annotation)
        atlas = Atlas("caf\udce9", stored, label_values(structures), "ann", "model", added=True)
        atlas = atlas.reordered(AxisOrder((1, 2, 0), flipped=(2,)))
        learned = Learned({"x": np.arange(3)}, {atlas.name: {70000: np.float32(0.5)}})
        written = Library((atlas,), structures, open_library(quick_library).settings, learned)
        publish(folder, written, edition=1)

    library = open_library(folder)
    assert library.fingerprint == written.fingerprint
    assert library.structures == structures and structures[0].values == {2, 9}
    assert library.learned.atlas_dice == learned.atlas_dice
    atlas = pickle.loads(pickle.dumps(library.atlases[0]))
    assert (atlas.subject, atlas.labelled_by, atlas.added) == ("ann", "model", True)
    assert atlas.axis_order == AxisOrder((1, 2, 0), flipped=(2,))
    assert np.array_equal(atlas.scan().voxels, first.T.transpose(1, 2, 0)[:, :, ::-1])
    assert atlas.modality == atlas.scan().modality == "MR"
    atlas = atlas.as_given
    assert np.array_equal(atlas.scan().channels, [first.T, second.T])
    assert np.array_equal(atlas.annotation().labels.voxels, values.T)
    assert np.array_equal(atlas.annotation().annotated, second.T > 0.3)
    assert atlas.annotation().absent_ids == (4,)
    indices = np.array([0, 1, 3, 4])[(first * 4).astype(int)]
    assert np.array_equal(atlas.labels().voxels.T[second > 0.3], indices[second > 0.3])

    others = [
        (replace(scan, modality="CT"), annotation),
        (replace(scan, further_channels=()), annotation),
        (scan, replace(annotation, annotated=None)),
        (scan, replace(annotation, absent_ids=())),
    ]
    assert len({stored, *(store_atlas(folder, *other) for other in others)}) == 5


def test_a_setting_that_a_later_release_adds_takes_its_default(quick_library, monkeypatch):
    @dataclass(frozen=True)
    class LaterSettings(store.Settings):
        patch_mm: float = 3.0

    monkeypatch.setattr(store, "Settings", LaterSettings)
    assert open_library(quick_library).settings.patch_mm == 3.0


def test_arrays_of_any_kind_come_back_equal_and_writable(tmp_path):
    arrays = {
        "empty": np.zeros((0, 3)),
        "scalar": np.float32(2),
        "mapped": np.arange(2**18, dtype=np.int64).reshape(2, -1).T,
        "flags": np.array([True, False]),
    }
    save_arrays(tmp_path / "arrays", arrays)
    for name, array in load_arrays(tmp_path / "arrays").items():
        assert array.dtype == arrays[name].dtype and np.array_equal(array, arrays[name])
        assert array.flags.writeable and array.flags.c_contiguous


def test_a_fingerprint_depends_on_values_and_shape_but_not_on_memory_order():
    array = np.arange(24).reshape(2, 3, 4)
    assert fingerprint(array) == fingerprint(np.asfortranarray(array))
    assert len({fingerprint(a) for a in (array, array + 1, array.reshape(2, 4, 3))}) == 3


def test_derived_arrays_are_computed_once_across_threads_and_processes(atlas):
    calls = []

    def ask(atlas):
        return atlas.derived("sum", 1, lambda: calls.append(1) or {"x": np.arange(3)})["x"].tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, [atlas] * 8)) == [[0, 1, 2]] * 8
    assert ask(pickle.loads(pickle.dumps(atlas))) == [0, 1, 2]
    assert len(calls) == 1


@pytest.mark.parametrize("damage", [cut, flip, delete])
def test_damaged_derived_arrays_are_computed_again(atlas, damage):
    atlas.derived("ramp", 1, lambda: {"x": np.arange(999)})
    damage(next(atlas.folder.rglob("x.npy")))
    reopened = Atlas(atlas.name, atlas.folder, atlas.structure_ids)
    assert np.array_equal(
        reopened.derived("ramp", 1, lambda: {"x": np.arange(999)})["x"], range(999)
    )


def test_derived_arrays_stay_in_memory_where_they_cannot_be_written(atlas):
    (atlas.folder / "derived").touch()
    assert atlas.derived("x", 1, lambda: {"x": np.ones(2)})["x"].sum() == 2
    assert atlas.derived("x", 1, lambda: pytest.fail("computed twice"))["x"].sum() == 2


def test_a_library_holds_only_plain_arrays_and_json(phantom_library):
    files = [path for path in phantom_library.rglob("[!.]*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".npy", ".npz"}
    for path in files:
        if path.suffix == ".npy":
            assert not np.load(path, allow_pickle=False).dtype.hasobject


@pytest.mark.parametrize("damage", [cut, flip, delete])
@pytest.mark.parametrize("part", ["atlases/*/original.npz", "atlases/*/atlas.json", "learned/*/*"])
def test_damage_is_named_and_building_again_mends_it(quick_library, phantom_dataset, part, damage):
    before = open_library(quick_library).fingerprint
    damage(next(quick_library.glob(part)))
    with pytest.raises(InputError, match="library is damaged") as caught:
        atlasweave.info(quick_library)
    assert str(quick_library) in str(caught.value)
    atlasweave.build(phantom_dataset, quick_library)
    assert open_library(quick_library).fingerprint == before
    assert len(atlasweave.info(quick_library).atlases) == 4


@pytest.mark.parametrize("text", ["", "[]", '{"format_version": 1}', '{"format_version": "1"}'])
def test_a_garbled_manifest_is_damage(quick_library, text):
    (quick_library / "library.json").write_text(text)
    with pytest.raises(InputError, match=r"library\.json: the library is damaged"):
        atlasweave.info(quick_library)


def test_a_manifest_cannot_lead_outside_its_library(quick_library):
    path = quick_library / "library.json"
    manifest = json.loads(path.read_text())
    manifest["atlases"][0]["fingerprint"] = "../atlases/" + manifest["atlases"][0]["fingerprint"]
    path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="damaged"):
        open_library(quick_library)


def test_a_damaged_atlas_can_be_removed(quick_library):
    shutil.rmtree(open_library(quick_library).atlases[1].folder)
    assert "phantom01" not in atlasweave.remove(quick_library, "phantom01").atlases


def test_a_newer_library_is_neither_read_nor_replaced(quick_library, phantom_dataset):
    (quick_library / "library.json").write_text('{"format_version": 3}')
    for verb in (
        lambda: atlasweave.info(quick_library),
        lambda: atlasweave.remove(quick_library, "phantom00"),
        lambda: atlasweave.build(phantom_dataset, quick_library, overwrite=True),
    ):
        with pytest.raises(InputError, match="newer release"):
            verb()


def test_a_library_can_be_moved(quick_library, tmp_path):
    before = open_library(quick_library).fingerprint
    assert open_library(quick_library.rename(tmp_path / "elsewhere")).fingerprint == before


def test_a_reader_keeps_its_atlases_until_it_is_done(quick_library):
    with reading(quick_library) as library:
        atlasweave.remove(quick_library, "phantom00")
        assert library.atlases[0].labels().voxels.any()
    atlasweave.remove(quick_library, "phantom01")
    assert len(list((quick_library / "atlases").iterdir())) == 2


def test_two_writers_both_get_their_change(quick_library, phantom_dataset, phantom_scans):
    def add(scan):
        atlasweave.add(quick_library, scan, phantom_dataset / "labelsTs" / scan.name)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, phantom_scans))
    assert len(atlasweave.info(quick_library).atlases) == 7


def test_a_change_deletes_only_the_librarys_own_folders(quick_library):
    (kept := quick_library / "atlases/results").mkdir()
    atlasweave.remove(quick_library, "phantom00")
    assert kept.is_dir() and len(list(kept.parent.iterdir())) == 4


def test_a_scan_in_the_librarys_place_is_refused(quick_library, phantom_scans):
    with pytest.raises(InputError, match="library's folder first"):
        atlasweave.segment(phantom_scans[0], quick_library)
