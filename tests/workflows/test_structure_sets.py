"""Overlaps, aliases and choices, from a planning system's export to every output."""

import csv
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import highdicom
import nibabel as nib
import nrrd
import numpy as np
import pydicom
import pytest
from formats.dicom_samples import edit
from formats.samples import AFFINE, load_case, save, save_segments, save_series

import atlasweave
from atlasweave import InputError, cli
from atlasweave.formats.datasets.cases import open_dataset
from atlasweave.formats.datasets.lookalikes import lookalikes
from atlasweave.formats.dicom.writing import write_dicom_seg, write_rtstruct
from atlasweave.formats.finding import find_scans
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.formats.structures.label_tables import read_itksnap_labels
from atlasweave.formats.writing import mask_names, write_labels
from atlasweave.image.volumes import Structure
from atlasweave.library.library import Learned
from atlasweave.library.store import open_library
from atlasweave.library.summary import summarise

SHAPE = 20, 18, 8
VOXEL_ML = abs(np.linalg.det(AFFINE[:3, :3])) / 1000


def box(*spans):
    mask = np.zeros(SHAPE, bool)
    mask[tuple(slice(*span) for span in spans)] = True
    return mask


BODY = box((1, 19), (1, 17), (0, 8))
HEART = box((3, 12), (3, 12), (1, 7))
LV = box((5, 9), (5, 9), (2, 5))
LUNG = box((10, 17), (4, 15), (1, 7))
PTV = box((8, 13), (8, 13), (3, 6))
ORGANS = {"Heart": HEART, "LV": LV, "Lung_L": LUNG}


def voxels(seed):
    noise = np.random.default_rng(seed).integers(-20, 20, SHAPE)
    return (BODY * 1000 - 1000 + 60 * HEART + 90 * LV - 700 * LUNG + noise).astype(np.int16)


def save_masks(folder, masks):
    for name, mask in masks.items():
        save(folder / f"{name}.nii.gz", mask.astype(np.uint8))
    return folder


def save_patient(folder, number, masks, **tags):
    """Slices, and beside them an RTSTRUCT of the masks."""
    tags = {"PatientID": f"SECRET{number}", "FrameOfReferenceUID": f"2.25.9{number}"} | tags
    save_series(folder, voxels(number), number=number, **tags)
    scan = read_scan(folder)
    loaded = read_labels(save_masks(folder / "masks", masks), on=scan)
    shutil.rmtree(folder / "masks")
    write_rtstruct(folder / "RS.dcm", loaded.labels, scan, loaded.structures)
    return folder


def zipped(folder):
    shutil.make_archive(folder, "zip", folder.parent, folder.name)
    shutil.rmtree(folder)
    return folder.with_suffix(".zip")


def masks_of(loaded, structures=None):
    return {s.name: s.mask_in(loaded.labels.voxels) for s in structures or loaded.structures}


def assert_masks(found, expected):
    assert found.keys() == expected.keys()
    for name, mask in expected.items():
        np.testing.assert_array_equal(found[name], mask, name)


def volumes(out):
    with (out / "volumes.csv").open(encoding="utf-8") as file:
        return {row["structure"]: float(row["volume_ml"]) for row in csv.DictReader(file)}


def in_ml(masks):
    return pytest.approx({name: mask.sum() * VOXEL_ML for name, mask in masks.items()}, rel=1e-4)


@pytest.fixture
def export(tmp_path):
    for number, name in enumerate(("LV", "Left Ventricle", "Ventricle_L", "LV"), 1):
        masks = {"BODY": BODY, "Heart": HEART, name: LV, "Lung_L": LUNG, f"PTV{number}": PTV}
        save_patient(tmp_path / f"export/p{number}", number, masks)
    zipped(tmp_path / "export/p2")
    return tmp_path / "export"


@pytest.fixture
def library(quick, tmp_path):
    for n in range(2):
        save(tmp_path / f"set/images/a{n}.nii.gz", voxels(n))
        save_masks(tmp_path / f"set/labels/a{n}", ORGANS)
    return atlasweave.build(tmp_path / "set", tmp_path / "library")


def test_the_radiotherapy_recipe(export, quick, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    masks = {"BODY": BODY, "heart": HEART, "Ventricle_L": LV, "PTV": PTV}
    shutil.copytree(save_patient(tmp_path / "held-out/p9", 9, masks), "new/p9")
    Path("new/p9/RS.dcm").unlink()
    for folder in "new/p9", "held-out/p9":
        zipped(tmp_path / folder)
    page = (Path(__file__).parents[2] / "docs/structures.md").read_text(encoding="utf-8")
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "json":
            draft = json.loads((export / "dataset.json").read_text())
            assert draft["aliases"] == json.loads(text)["aliases"]
            assert {*draft["structures"]} == {"BODY", *ORGANS, "PTV1", "PTV2", "PTV3", "PTV4"}
            (export / "dataset.json").write_text(text)
        for line in text.splitlines() if language == "sh" else ():
            assert cli.run(shlex.split(line)[1:]) == 0, line
    assert "LV, Left Ventricle look like one structure" in capsys.readouterr().err
    assert volumes(tmp_path / "results") == in_ml(ORGANS)
    scan = read_scan("new/p9.zip/p9")
    for output in "results/rtstruct/p9.dcm", "results/masks/p9":
        assert_masks(masks_of(read_labels(output, on=scan)), ORGANS)
    scores = json.loads(Path("scores/scores.json").read_text())["structures"]
    assert {s["name"]: s["true_ml"] for s in scores} == in_ml({"Heart": HEART, "LV": LV})
    assert [s["dice"]["mean"] for s in scores] == [1, 1]
    assert b"SECRET" not in b"".join(p.read_bytes() for p in Path("library").rglob("*.json"))


def test_every_format_holds_whole_structures(library, tmp_path):
    save_series(tmp_path / "ct", voxels(7))
    out, formats = tmp_path / "out", ["seg.nrrd", "dicom-seg", "nrrd"]
    (result,) = atlasweave.segment(
        library, tmp_path / "ct", out, formats=formats, probabilities=True
    )
    assert_masks({name: result.mask(name) for name in ORGANS}, ORGANS)
    assert_masks({s.name: result.probability(s.id) > 0.5 for s in library.structures}, ORGANS)
    layers, header = nrrd.read(str(out / "seg.nrrd/ct.seg.nrrd"))
    assert header["kinds"][0] == "list" and len(layers) == 2
    fields = [
        [header[f"Segment{n}_{k}"] for k in ("Name", "Layer", "LabelValue")] for n in range(3)
    ]
    assert_masks({name: layers[int(at)] == int(value) for name, at, value in fields}, ORGANS)
    seg = highdicom.seg.segread(out / "dicom-seg/ct.dcm")
    assert seg.SegmentsOverlap == "YES"
    stacks = seg.get_volume().array
    assert stacks.sum(axis=(0, 1, 2)).tolist() == [mask.sum() for mask in ORGANS.values()]
    described = read_itksnap_labels(out / "labels.txt")
    assert_masks(masks_of(read_labels(out / "nrrd/ct.nrrd"), described), ORGANS)
    assert '"Heart + Lung_L"' in (out / "labels.txt").read_text()
    # A nested structure keeps its id.
    np.testing.assert_array_equal(result.labels == library.structures[1].id, LV)


def test_a_correction_may_overlap_in_a_new_way(library, tmp_path):
    out, scan = tmp_path / "out", save(tmp_path / "ct.nii.gz", voxels(7))
    atlasweave.segment(library, scan, out, formats=["seg.nrrd", "masks"])
    edited = ORGANS | {"LV": box((1, 12), (5, 9), (2, 5))}
    layers = [mask.astype(np.uint8) for mask in edited.values()]
    save_segments(out / "seg.nrrd/ct.seg.nrrd", layers, [(n, k, 1) for k, n in enumerate(edited)])
    for _ in range(2):
        assert atlasweave.segment(library, scan, out)[0].status == "corrected"
        assert volumes(out) == in_ml(edited)
        assert_masks(masks_of(read_labels(out / "masks/ct")), edited)
    with pytest.raises(InputError, match="a person corrected"):
        atlasweave.evaluate(out / "masks", save_masks(tmp_path / "truth/ct", ORGANS).parent)
    labels = np.asarray(nib.load(out / "ct.nii.gz").dataobj)
    labels[:, :, 4:] = 0
    save(out / "ct.nii.gz", labels)
    atlasweave.segment(library, scan, out)
    assert volumes(out) == in_ml({name: mask[:, :, :4] for name, mask in edited.items()})


def test_an_edited_mask_is_never_lost(library, tmp_path):
    out, scan = tmp_path / "out", save(tmp_path / "ct.nii.gz", voxels(7))
    atlasweave.segment(library, scan, out, formats="masks")
    edited = save(out / "masks/ct/LV.nii.gz", PTV.astype(np.uint8)).read_bytes()
    with pytest.raises(InputError, match=r"LV\.nii\.gz: it was changed"):
        atlasweave.segment(library, scan, out, formats="masks")
    assert (out / "masks/ct/LV.nii.gz").read_bytes() == edited


def test_add_brings_new_overlaps_and_building_again_keeps_them(library, tmp_path):
    atlasweave.build(tmp_path / "set", library)
    masks = ORGANS | {"PTV": PTV}
    folder = save_masks(tmp_path / "more", masks | {"BODY": BODY})
    added = atlasweave.add(library, (voxels(5), AFFINE), folder, name="0", structures=list(masks))
    assert {s.name: s.missing_from for s in added.structures} == dict.fromkeys(ORGANS, ()) | {
        "PTV": ("a0", "a1")
    }
    (result,) = atlasweave.segment(library, (voxels(7), AFFINE))
    assert_masks({name: result.mask(name) for name in masks}, masks)


def test_atlases_in_memory_and_one_hot_masks_stay_whole(quick, tmp_path):
    one_hot = np.stack(list(ORGANS.values()), -1).astype(np.uint8)
    pairs = {f"a{n}": ((voxels(n), AFFINE), (one_hot, AFFINE)) for n in range(2)}
    library = atlasweave.build(pairs, tmp_path / "library", names=dict(enumerate(ORGANS, 1)))
    (result,) = atlasweave.segment(library, (voxels(7), AFFINE))
    assert_masks({name: result.mask(name) for name in ORGANS}, ORGANS)


@pytest.mark.parametrize("choice", [(), ["core"], ["whole", 3]])
def test_nnunet_regions(choice, quick, tmp_path):
    labels = (BODY * 1 + HEART + LV).astype(np.uint8)
    for n in range(3):
        save(tmp_path / f"set/imagesTr/a{n}_0000.nii.gz", voxels(n))
        save(tmp_path / f"set/labelsTr/a{n}.nii.gz", labels)
    regions = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
    description = {"labels": regions, "regions_class_order": [1, 2, 3]}
    (tmp_path / "set/dataset.json").write_text(json.dumps(description))
    masks = {"whole": BODY, "core": HEART, "enhancing": LV}
    masks = {n: m for k, (n, m) in enumerate(masks.items(), 1) if not choice or {k, n} & {*choice}}
    library = atlasweave.build(tmp_path / "set", tmp_path / "library", structures=choice)
    (result,) = atlasweave.segment(library, {"a0": (voxels(7), AFFINE)}, tmp_path / "out")
    assert volumes(tmp_path / "out") == in_ml(masks)
    np.testing.assert_array_equal(result.labels, labels * np.any(list(masks.values()), axis=0))
    for scores in (
        atlasweave.evaluate(tmp_path / "out", tmp_path / "set/labelsTr", structures=choice),
        atlasweave.crossval(tmp_path / "set", folds=3, structures=choice).methods["auto"],
    ):
        assert {s.name: s.true_ml for s in scores.summaries} == in_ml(masks)
        assert scores.mean_dice == 1


@pytest.mark.parametrize(
    "description",
    [
        {"labels": {"7": ["LV", "Left Ventricle", "Ventricle_L"]}},
        {"labels": {"LV": 7, "Left Ventricle": 7, "Ventricle_L": 7}},
        {"labels": {"LV": 7}, "aliases": {"Left Ventricle": ["lv", "ventricle left"]}},
        {"labels": ["LV"], "aliases": {"Left Ventricle": "LV", "Ventricle_L": "LV"}},
    ],
)
def test_the_list_in_dataset_json_chooses_and_joins(description, export):
    (export / "dataset.json").write_text(json.dumps(description))
    dataset = open_dataset(export)
    for case in dataset.cases:
        assert_masks(masks_of(load_case(dataset, case), dataset.structures), {"LV": LV})
    (warning,) = atlasweave.check(export)
    assert "left out" in warning.problem and "BODY" in warning.problem


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"structures": ["Hart"]}, "no structure called Hart. Choose from .*Heart"),
        ({"structures": {"Heart": 1}}, 'Write "structures" as'),
        ({"aliases": ["LV", "Left Ventricle"]}, 'Write "aliases" as'),
        ({"aliases": {"LV": ["x"], "Heart": ["X"]}}, "to both LV and Heart"),
        ({"labels": {"LV": 1, "Heart": 2}, "aliases": {"LV": ["Heart"]}}, "different ids"),
        ({"labels": {"Liver": 1}}, "has none of the chosen structures, only"),
    ],
)
def test_a_wrong_list_is_refused(description, message, tmp_path):
    save_patient(tmp_path / "p1", 1, ORGANS)
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    problem = atlasweave.check(tmp_path)[0]
    assert problem.severity == "error" and re.search(message, str(problem))


def test_check_never_replaces_a_file(tmp_path):
    save_patient(tmp_path / "p1", 1, ORGANS)
    (tmp_path / "dataset.json").write_text("{}")
    with pytest.raises(InputError, match="left alone"):
        atlasweave.check(tmp_path, tmp_path / "dataset.json")
    assert (tmp_path / "dataset.json").read_text() == "{}"


def test_lookalikes_respect_sides_numbers_and_cases():
    alike = [["SpinalCord", "Cord"], ["Esophagus", "Oesophagus"], ["Parotid_L", "Lt Parotid Gland"]]
    apart = ["Parotid_R", "Lens_L", "Lung_L", "PTV60", "PTV70", "Rib 1", "Rib 11"]
    names = [*(name for group in alike for name in group), *apart]
    together = {"Brain": {"a"}, "Brainstem": {"a"}}
    assert lookalikes({name: {name} for name in names} | together) == alike


def test_exports_pair_by_series_then_by_space(tmp_path):
    top = tmp_path / "export"
    save_patient(top / "a/ct", 1, ORGANS)
    (top / "a/rs").mkdir()
    (top / "a/ct/RS.dcm").rename(top / "a/rs/RS.dcm")
    save_patient(top / "a/later", 2, ORGANS, PatientID="SECRET1")
    for file in save_series(tmp_path / "mr", voxels(0)[:9], number=3, Modality="MR"):
        file.rename(top / "a/later" / f"mr{file.name}")
    slices = [p for p in save_patient(top / "b", 4, ORGANS).iterdir() if p.name != "RS.dcm"]
    edit(slices, lambda file: setattr(file, "SeriesInstanceUID", "2.25.1234"))
    save_series(top / "unlabelled", voxels(5), number=5)
    dataset = open_dataset(zipped(top))
    assert [(case.name, case.subject) for case in dataset.cases] == [
        ("a_ct", "a_ct"),
        ("a_later", "a_ct"),
        ("b", "b"),
    ]
    for case in dataset.cases:
        assert_masks(masks_of(load_case(dataset, case), dataset.structures), ORGANS)


def test_all_of_an_exports_problems_are_listed(tmp_path):
    twice = save_patient(tmp_path / "twice", 1, ORGANS)
    shutil.copy(twice / "RS.dcm", twice / "RS2.dcm")
    orphan = pydicom.dcmread(save_patient(tmp_path / "gone", 2, ORGANS) / "RS.dcm")
    shutil.rmtree(tmp_path / "gone")
    orphan.save_as(tmp_path / "RS.dcm")
    (tmp_path / "cut.zip").write_bytes(b"PK\3\4")
    cut, lone, doubled = atlasweave.check(tmp_path)
    assert "zip file" in cut.problem and "not here" in lone.problem and "RS2" in doubled.problem
    assert [scan.name for scan in find_scans([tmp_path])] == ["cut", "twice"]


def test_masks_get_names_that_are_safe_and_apart():
    names = ["../x", "a:b", "Lung", "lung", "é" * 300]
    files = mask_names([Structure(n, name) for n, name in enumerate(names, 1)])
    assert files[:4] == ["1#..%2Fx.nii.gz", "a%3Ab.nii.gz", "3#Lung.nii.gz", "4#lung.nii.gz"]
    assert len(files[4].encode()) < 200


@pytest.mark.parametrize("kind", ["seg.nrrd", "dicom-seg", "rtstruct"])
@pytest.mark.parametrize("spreads", [False, True])
def test_a_new_overlap_outlasts_refine_and_add(spreads, kind, library, tmp_path):
    out, folder = tmp_path / "out", tmp_path / "ct"
    save_series(folder, voxels(7), number=7)
    atlasweave.segment(library, folder, out, formats=kind)
    edited = ORGANS | {"LV": LV | box((1, 9), (5, 9), (3, 4))}
    if spreads:
        edited["Lung_L"] = LUNG & ~box((0, 20), (0, 18), (3, 4))
    scan, (file,) = read_scan(folder), (out / kind).iterdir()
    loaded = read_labels(save_masks(tmp_path / "edited", edited), on=scan)
    write = {"dicom-seg": write_dicom_seg, "rtstruct": write_rtstruct}.get(kind, write_labels)
    write(file, loaded.labels, scan, loaded.structures)
    saved = file.read_bytes()

    (result,) = atlasweave.refine(library, folder, out)
    assert result.status == "refined"
    assert [path.read_bytes() for path in (out / "before-refine").iterdir()] == [saved]
    masks = masks_of(read_labels(file, on=scan))
    assert masks.keys() == ORGANS.keys()
    np.testing.assert_array_equal(masks["LV"][:, :, 3], edited["LV"][:, :, 3])
    assert (masks["Lung_L"] != edited["Lung_L"]).any() == spreads
    assert volumes(out) == in_ml(masks)

    added = atlasweave.add(library, folder, out / "ct.nii.gz", name="0")
    assert [structure.name for structure in added.structures] == list(ORGANS)
    (again,) = atlasweave.segment(library, folder)  # the stand-in copies the first atlas
    assert_masks({name: again.mask(name) for name in masks}, masks)


def test_add_keeps_to_the_structures_that_were_chosen(library, tmp_path):
    chosen = atlasweave.build(tmp_path / "set", tmp_path / "chosen", structures=["Heart", "LV"])
    atlasweave.rename(chosen, "LV", "ventricle")
    for number, choice in enumerate([(), (), ["Heart", "Lung_L"]]):
        image, masks = (voxels(5 + number), AFFINE), tmp_path / "set/labels/a0"
        added = atlasweave.add(chosen, image, masks, name=f"b{number}", structures=choice)
        assert [s.name for s in added.structures] == ["Heart", "ventricle", *choice[1:]]


def test_expected_dice_covers_all_parts_of_a_structure(library):
    opened = open_library(library.path)
    scores = {v: 0.5 if v == library.structures[1].id else 0.9 for v in opened.atlases[0].ids}
    info = summarise(library.path, replace(opened, learned=Learned({}, {"a0": scores})))
    heart = 0.9 - 0.4 * LV.sum() / HEART.sum()
    assert [s.expected_dice for s in info.structures] == pytest.approx([heart, 0.5, 0.9])
