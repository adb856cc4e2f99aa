"""A beating ball, labelled by a stand-in that thresholds it."""

import csv
import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from formats.samples import itk_image, save, save_series

import atlasweave
from atlasweave import InputError, cli
from atlasweave.image.soft_labels import SoftLabels
from atlasweave.image.volumes import LabelMap
from atlasweave.methods import auto
from atlasweave.methods.estimate import Estimate

AFFINE = np.diag([-2.0, -2.0, 3.0, 1.0])
SHAPE = 40, 40, 26
DISTANCES_MM = np.linalg.norm(
    (np.moveaxis(np.indices(SHAPE), 0, -1) - [20, 19, 13]) * [2, 2, 3], axis=-1
)
RADII_MM = 21 + 4 * np.cos(np.linspace(0, 2 * np.pi, 15, endpoint=False))
TRUTH = (DISTANCES_MM[..., None] < RADII_MM).astype(np.uint8)


def frame(radius_mm, seed=0):
    noise = np.random.default_rng(seed).normal(0, 5, SHAPE)
    return (300 + 200 * np.tanh(radius_mm - DISTANCES_MM) + noise).astype(np.int16)


CINE = np.stack([frame(radius, n) for n, radius in enumerate(RADII_MM)], -1)


@pytest.fixture
def calls(quick, monkeypatch):
    """A log of the frames that the method was asked for."""
    log = []

    def label(library, target, options):
        labels = LabelMap((target.scan.voxels > 300).astype(np.uint16), target.scan.grid)
        log.append(labels.voxels.sum())
        return Estimate(SoftLabels.of(labels), ("a0",), {1: 0.9})

    monkeypatch.setitem(auto.METHODS, "auto", label)
    return log


@pytest.fixture
def library(calls, tmp_path):
    for n, radius_mm in enumerate((26, 15)):
        save(tmp_path / f"atlases/images/a{n}.nii.gz", frame(radius_mm, 99), AFFINE)
        save(tmp_path / f"atlases/labels/a{n}.nii.gz", np.uint8(radius_mm > DISTANCES_MM), AFFINE)
    return atlasweave.build(tmp_path / "atlases", tmp_path / "library", names={1: "<LV>"})


def rows(path):
    with Path(path).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_cine_recipe(library, calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "cines/heart.nii.gz", CINE, AFFINE)
    page = (Path(__file__).parents[2] / "docs/time-series.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w*)\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    for line in blocks["sh"].splitlines():
        assert cli.run(shlex.split(line)[1:]) == 0, line
    exec(blocks["python"], {})
    assert len(calls) == 3 and nib.load("results/heart.nii.gz").shape == CINE.shape
    true_ml = TRUTH.sum(axis=(0, 1, 2)) * 0.012
    long, (wide,) = rows("results/volumes.csv"), rows("results/volumes-wide.csv")
    assert [int(row["frame"]) for row in long] == list(range(15)) and not wide["doubts"]
    assert [float(row["volume_ml"]) for row in long] == pytest.approx(true_ml.tolist(), rel=0.08)
    assert float(wide["LV_fraction"]) == pytest.approx(1 - true_ml.min() / true_ml.max(), abs=0.03)
    plot = ElementTree.parse("results/curves/heart.svg").getroot()
    assert len(plot.find("{*}polyline").get("points").split()) == 15
    assert "<LV>" in "".join(plot.itertext())
    scores = atlasweave.evaluate(
        "results", save(tmp_path / "truth/heart.nii", TRUTH, AFFINE).parent
    )
    assert len(scores.scans) == 15 and scores.summaries[0].dice.worst > 0.94
    save(tmp_path / "truth/heart.nii", TRUTH[..., 7], AFFINE)
    with pytest.raises(InputError, match="has 15 frames, and its truth 1"):
        atlasweave.evaluate("results", "truth")
    assert atlasweave.evaluate("results", "truth", channel=7).mean_dice > 0.94


def test_nrrd_and_dicom_cines_get_the_same_labels(library, tmp_path):
    cine = CINE[..., [0, 4, 7]]
    for n in range(3):
        tags = {"Modality": "MR", "TriggerTime": 100 * n}
        for file in save_series(tmp_path / str(n), cine[..., n], AFFINE, seed=n, **tags):
            (tmp_path / "dicom").mkdir(exist_ok=True)
            file.rename(tmp_path / f"dicom/{n}{file.name}")
    scans = {"a": (cine, AFFINE), "b": tmp_path / "dicom", "c": tmp_path / "c.nrrd"}
    sitk.WriteImage(
        sitk.JoinSeries([itk_image(cine[..., n], AFFINE) for n in range(3)]), scans["c"]
    )
    first, *others = atlasweave.segment(library, scans)
    assert first.labels.shape == cine.shape and first.mask(1).any()
    for other in others:
        np.testing.assert_array_equal(other.labels, first.labels)


def test_an_edited_series_is_kept_and_measured(library, calls, tmp_path):
    scan, out = save(tmp_path / "a.nii", CINE[..., [0, 7]], AFFINE), tmp_path / "out"
    labels = atlasweave.segment(library, scan, out, formats="masks")[0].labels
    save(out / "a.nii.gz", labels.astype(np.int16), AFFINE)
    assert atlasweave.segment(library, scan, out)[0].status == "up to date"
    labels[20:, ..., 1] *= 2
    edited = save(out / "a.nii.gz", labels, AFFINE).read_bytes()
    for _ in range(2):
        (result,) = atlasweave.segment(library, scan, out)
        assert result.status == "corrected" and (out / "a.nii.gz").read_bytes() == edited
    added_ml = pytest.approx((labels == 2).sum() * 0.012)
    assert result.curves["label_2"].volumes_ml == (0, added_ml) and len(calls) == 2
    np.testing.assert_array_equal(nib.load(out / "masks/a/label_2.nii.gz").dataobj, labels == 2)
    save(scan, CINE[..., [0, 6]], AFFINE)
    with pytest.raises(InputError, match="was corrected on a scan whose voxels"):
        atlasweave.segment(library, scan, out)


def test_one_wrong_key_frame_does_not_set_the_fraction(library, monkeypatch):
    def label(library, target, options):
        inside = target.scan.voxels > 300
        if 1.2 * TRUTH[..., 7].sum() < inside.sum() < 0.9 * TRUTH[..., 0].sum():
            inside[:16] = False
        return Estimate(SoftLabels.of(LabelMap(np.uint16(inside), target.scan.grid)), ("a0",))

    monkeypatch.setitem(auto.METHODS, "auto", label)
    (result,) = atlasweave.segment(library, (np.roll(CINE, 4, axis=3), AFFINE))
    true_ml = np.roll(TRUTH.sum(axis=(0, 1, 2)) * 0.012, 4)
    assert result.curves["<LV>"].volumes_ml == pytest.approx(true_ml.tolist(), rel=0.1)


def test_a_phase_that_no_atlas_shows_is_doubted(library):
    atlasweave.remove(library, "a1")
    (result,) = atlasweave.segment(library, (CINE[..., [0, 7]], AFFINE))
    assert "lack this phase of <LV>" in " ".join(result.record.doubts)


def test_outputs_that_need_one_frame_are_refused(library, tmp_path):
    with pytest.raises(InputError, match="no --format rtstruct"):
        atlasweave.segment(library, (CINE, AFFINE), tmp_path / "out", formats="rtstruct")


def test_refine_spreads_an_edit_within_its_frame(library, tmp_path):
    save(tmp_path / "cine.nii.gz", CINE[..., :3], AFFINE)
    given = library, tmp_path / "cine.nii.gz", tmp_path / "out"
    model = atlasweave.segment(*given)[0].labels
    assert np.array_equal(atlasweave.refine(*given)[0].labels, model)
    edited = model.copy()
    edited[:17, :, 13, 1] = 0
    save(tmp_path / "out/cine.nii.gz", edited, AFFINE)
    assert atlasweave.segment(*given)[0].status == "corrected"
    (result,) = atlasweave.refine(*given)
    assert result.status == "refined"
    assert not result.labels[:17, :, 13, 1].any()
    assert result.labels[..., 1].sum() < edited[..., 1].sum()
    assert np.array_equal(result.labels[..., ::2], model[..., ::2])
