"""Several channels, as numbered files, 4D images and BIDS suffixes."""

import csv
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from formats.samples import AFFINE, anatomy, load_case, save
from scipy.ndimage import affine_transform, binary_dilation

import atlasweave
from atlasweave import InputError, SomeScansFailed, cli
from atlasweave.alignment.affine import rotation_about
from atlasweave.evaluation.phantom import phantom_cohort
from atlasweave.formats.channels import read_channels
from atlasweave.formats.datasets.cases import open_dataset
from atlasweave.formats.finding import find_scans
from atlasweave.formats.scans import ReadOptions
from atlasweave.image.grid import affine_of
from atlasweave.library.store import open_library
from atlasweave.methods import auto
from atlasweave.results.records import Measurement, ScanRecord
from atlasweave.results.tables import wide_table

LABELS = anatomy()[1]
TWO = ReadOptions(channels=("", ""))


def images(seed):
    first = anatomy(seed)[0]
    return first, 2000 - first


def save_session(root, name, seed, suffixes=("T1w", "T2w"), labels="dseg"):
    folder = Path(*name.split("_"), "anat")
    for suffix, voxels in zip(suffixes, images(seed) * 2, strict=False):
        save(root / folder / f"{name}_{suffix}.nii.gz", voxels)
    if labels:
        save(root / "derivatives/manual" / folder / f"{name}_{labels}.nii.gz", LABELS)


@pytest.fixture
def study(tmp_path):
    root = tmp_path / "study"
    for seed, name in enumerate(("sub-01_ses-1", "sub-01_ses-2", "sub-02_ses-1")):
        save_session(root, name, seed)
    save_session(root, "sub-04_ses-1", 4, ("T1w", "T2w", "FLAIR", "defacemask"), None)
    save(root / "sub-04/ses-1/func/sub-04_ses-1_task-rest_bold.nii.gz", np.stack(images(5), -1))
    table = "index\tname\tcolor\n0\tbackground\tn/a\n1\tLeft <b>\t#ff0080\n2\t3rd\tn/a\n"
    (root / "derivatives/manual/dseg.tsv").write_text(table)
    return root


@pytest.fixture
def seen(quick, monkeypatch):
    """The channels of each scan that reaches the method, in the file's axis order."""
    scans, label = [], auto.METHODS["auto"]

    def logged(library, target, options):
        scans.append([target.orientation.turn_back(each) for each in target.scan.channels])
        return label(library, target, options)

    monkeypatch.setitem(auto.METHODS, "auto", logged)
    return scans


def test_the_bids_recipe(study, seen, monkeypatch):
    monkeypatch.chdir(study.parent)
    page = (Path(__file__).parents[2] / "docs/channels.md").read_text(encoding="utf-8")
    blocks = dict(re.findall(r"^```(\w*)\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    assert all(Path(line).exists() for line in blocks[""].splitlines())
    for line in blocks["sh"].splitlines():
        assert cli.run([*shlex.split(line)[1:], "--threads", "1"]) == 0, line
    names = {}
    exec(blocks["python"], names)
    np.testing.assert_array_equal(seen, [images(seed) for seed in (0, 1, 2, 4)])
    library = open_library(Path("library"))
    assert [atlas.subject for atlas in library.atlases] == ["sub-01", "sub-01", "sub-02"]
    assert (library.atlases[0].modality, library.structures[0].colour) == ("MR", (255, 0, 128))
    with Path("results/volumes-wide.csv").open(encoding="utf-8") as file:
        *_, last = rows = list(csv.DictReader(file))
    assert (last["scan"], last["subject"], last["session"]) == (
        "sub-04_ses-1_T1w",
        "sub-04",
        "ses-1",
    )
    volume_ml = (LABELS == 2).sum() * abs(np.linalg.det(AFFINE)) / 1000
    assert float(last["label_3rd_volume_ml"]) == pytest.approx(volume_ml, rel=1e-4)
    assert [row["Left_b_volume_ml"] for row in names["rows"]] == [
        float(row["Left_b_volume_ml"]) for row in rows
    ]
    for shown in names["results"], names["results"][0]:
        assert "Left &lt;b&gt;" in shown._repr_html_()
    assert "base64,/9j/" in names["results"][0]._repr_html_()
    save_session(study, "sub-04_ses-1", 4)
    scores = atlasweave.evaluate("results", "study", images="study")
    assert [scan.name for scan in scores.scans] == ["sub-04_ses-1_T1w"] and scores.mean_dice == 1


def test_only_the_librarys_kind_is_labelled(study, seen, tmp_path, caplog):
    library = atlasweave.build(study, tmp_path / "library", series="T2w")
    save_session(study, "sub-05", 5, ["T1w"], None)
    results = atlasweave.segment(library, study, threads=1)
    assert len(results) == 4 and all(result.name.endswith("_T2w") for result in results)
    np.testing.assert_array_equal(seen[-1], images(4)[1:])
    assert "skipped sub-05" in caplog.text
    assert "base64,/9j/" in results[0]._repr_html_()
    (other,) = atlasweave.segment(library, study / "sub-05/anat")
    assert "the library's atlases are T2w" in other.record.notes[0]


def test_a_session_that_lacks_a_channel_fails_alone(study, quick, tmp_path):
    library = atlasweave.build(study, tmp_path / "library")
    save_session(study, "sub-05", 5, ["T1w"], None)
    save_session(study, "sub-06", 6, ["T2w"], None)
    with pytest.raises(SomeScansFailed, match=r"(?s)no T2w image.*no T1w image") as failure:
        atlasweave.segment(library, study)
    assert len(failure.value.results) == 4
    (one,) = atlasweave.segment(library, sorted(study.glob("sub-02/*/anat/*"), reverse=True))
    assert one.name == "sub-02_ses-1_T1w"


def test_a_library_from_elsewhere_needs_names_or_a_choice(study, quick, tmp_path):
    save(tmp_path / "set/images/a.nii", images(9)[0])
    save(tmp_path / "set/labels/a.nii", LABELS)
    library = atlasweave.build(tmp_path / "set", tmp_path / "unnamed")
    with pytest.raises(InputError, match=r"has FLAIR, T1w, T2w images.*--series"):
        atlasweave.segment(library, study)
    assert len(atlasweave.segment(library, study, series="FLAIR")) == 1
    (tmp_path / "set/dataset.json").write_text(json.dumps({"channel_names": {"0": "T2"}}))
    library = atlasweave.build(tmp_path / "set", tmp_path / "named")
    assert atlasweave.segment(library, study / "sub-02")[0].name == "sub-02_ses-1_T2w"


def test_labels_choose_their_image_and_run(tmp_path):
    suffixes = "run-1_T1w", "run-1_T2w", "run-2_T1w", "run-2_T2w"
    save_session(tmp_path, "sub-01", 0, suffixes, "run-2_T2w_seg-manual")
    save_session(tmp_path, "sub-01", 0, (), "space-MNI152_dseg")
    save_session(tmp_path, "sub-02", 1, ("T1w", "acq-tse_T2w", "FLAIR"), "T2w_seg-manual")
    cases = open_dataset(tmp_path).cases
    assert [case.name for case in cases] == ["sub-01_run-2_T2w", "sub-02_acq-tse_T2w"]
    assert {case.channels for case in cases} == {("T2w", "T1w")}
    shutil.copytree(tmp_path / "derivatives/manual", tmp_path / "derivatives/other")
    with pytest.raises(InputError, match="labels in several folders"):
        open_dataset(tmp_path)
    assert len(open_dataset(tmp_path / "derivatives/other", ReadOptions(channel=1)).cases) == 2


def test_runs_that_labels_do_not_tell_apart_are_refused(study):
    save_session(study, "sub-03", 3, ("run-1_T1w", "run-1_T2w", "run-2_T1w", "run-2_T2w"))
    (problem,) = atlasweave.check(study)
    assert "may go with sub-03_run-1_T1w.nii.gz or sub-03_run-2_T1w.nii.gz" in problem.problem


def test_bids_masks_are_named_by_their_label_entity(tmp_path):
    for name in "sub-01", "sub-02":
        save_session(tmp_path, name, int(name[-1]), ["T1w"], None)
        for label, mask in ("brain", LABELS > 0), ("GM", LABELS == 2):
            path = f"derivatives/manual/{name}/anat/{name}_label-{label}_mask.nii.gz"
            save(tmp_path / path, mask.astype(np.uint8))
    dataset = open_dataset(tmp_path)
    labels = load_case(dataset, dataset.cases[1]).labels.voxels
    sizes = {s.name: s.mask_in(labels).sum() for s in dataset.structures}
    assert sizes == {"brain": (LABELS > 0).sum(), "GM": (LABELS == 2).sum()}


@pytest.fixture
def library(quick, tmp_path):
    save(tmp_path / "set/images/a.nii.gz", np.stack(images(0), -1))
    for number, (voxels, ending) in enumerate(zip(images(1), (".nii.gz", ".mha"), strict=True)):
        save(tmp_path / f"set/images/b_000{number}{ending}", voxels)
    for name in "ab":
        save(tmp_path / f"set/labels/{name}.nii.gz", LABELS)
    return atlasweave.build(tmp_path / "set", tmp_path / "library")


def test_numbered_files_and_4d_images_are_the_same(library, seen, tmp_path):
    scans, out = tmp_path / "scans", tmp_path / "out"
    for number, voxels in enumerate(images(2)):
        save(scans / f"c_000{number}.nii.gz", voxels)
        save(scans / f"d_000{number}.nii.gz", np.stack(images(2), -1))
    results = atlasweave.segment(library, scans, out)
    assert [result.name for result in results] == ["c", "d_0000", "d_0001"]
    np.testing.assert_array_equal(seen, [images(2)] * 3)
    save(scans / "c_0001.nii.gz", images(3)[1])
    assert atlasweave.segment(library, scans / "c_0000.nii.gz", out)[0].status == "labelled"
    atlasweave.add(library, scans / "c_0000.nii.gz", (LABELS, AFFINE))
    for atlas, seeds in zip(
        open_library(library.path).atlases, ((0, 0), (1, 1), (2, 3)), strict=True
    ):
        stored = list(map(atlas.orientation.turn_back, atlas.scan().channels))
        np.testing.assert_array_equal(stored, [images(seed)[n] for n, seed in enumerate(seeds)])


def test_other_numbers_of_channels_are_refused(library, tmp_path):
    lone = save(tmp_path / "scans/c_0000.nii", images(2)[0])
    three = np.stack([*images(2), images(3)[0]], -1), AFFINE
    for scan, options, message in (
        (lone, {}, "has 1 channel, but the library 2"),
        (three, {}, "has 3 channels, but the library 2"),
        (three, {"channel": 0}, "--channel picks one channel"),
    ):
        with pytest.raises(InputError, match=message):
            atlasweave.segment(library, scan, **options)
    with pytest.raises(InputError, match="has 1 channel"):
        atlasweave.add(library, lone, (LABELS, AFFINE))
    (tmp_path / "set/images/b_0001.mha").unlink()
    assert "has 1 of the 2 channels" in atlasweave.check(tmp_path / "set")[0].problem
    assert [scan.name for scan in find_scans([lone], TWO)] == ["c"]


def test_a_channel_is_placed_by_its_header(tmp_path):
    first, second = images(0)
    flipped = AFFINE @ affine_of(np.diag([1, -1, 1]), [2, second.shape[1] - 1, 0])
    save(tmp_path / "a_0000.nii", first)
    save(tmp_path / "a_0001.nii", second[2:, ::-1], flipped)
    loaded = read_channels(tmp_path / "a_0000.nii", TWO)
    (channel,) = loaded.scan.further_channels
    np.testing.assert_allclose(channel[2:], second[2:], atol=0.5)
    assert np.isnan(channel[:2]).all() and not loaded.notes
    save(tmp_path / "a_0001.nii", second, affine_of(np.eye(3), [900, 0, 0]) @ AFFINE)
    with pytest.raises(InputError, match="lies outside its first channel"):
        read_channels(tmp_path / "a_0000.nii", TWO)
    loaded = read_channels(tmp_path / "a_0000.nii", ReadOptions(same_grid=True, channels=("", "")))
    np.testing.assert_array_equal(loaded.scan.further_channels[0], second)


@pytest.mark.parametrize("seed", range(3))
def test_a_channel_that_shows_one_spot_stays_where_it_is(tmp_path, seed):
    ((scan, labels),), random = phantom_cohort(1, seed=seed), np.random.default_rng(seed)
    spot = np.zeros(scan.grid.shape, bool)
    spot[*random.choice(np.argwhere(labels.voxels == 1))] = True
    second = 100 * binary_dilation(spot, iterations=4) + random.normal(0, 10, spot.shape)
    for number, voxels in enumerate((scan.voxels, second.astype(np.float32))):
        save(tmp_path / f"a_000{number}.nii", voxels, scan.grid.affine)
    loaded = read_channels(tmp_path / "a_0000.nii", TWO)
    np.testing.assert_allclose(loaded.scan.further_channels[0], second, atol=1e-3)
    assert not loaded.notes


def test_a_channel_that_moved_is_aligned(tmp_path):
    (ct, _), (mr, _) = (phantom_cohort(1, size=40, modality=kind)[0] for kind in ("ct", "mr"))
    save(tmp_path / "a_0000.nii", ct.voxels, ct.grid.affine)
    turn, middle = rotation_about(2, 6), np.array(mr.grid.shape) / 2
    moved = affine_transform(mr.voxels, turn, middle - turn @ middle + [2, -1, 0], order=1)
    for voxels, note_count in (mr.voxels, 0), (moved, 1):
        save(tmp_path / "a_0001.nii", voxels, mr.grid.affine)
        loaded = read_channels(tmp_path / "a_0000.nii", TWO)
        (channel,) = loaded.scan.further_channels
        known = np.isfinite(channel)
        assert np.corrcoef(channel[known], mr.voxels[known])[0, 1] > 0.96
        assert len(loaded.notes) == note_count
    assert np.corrcoef(moved.ravel(), mr.voxels.ravel())[0, 1] < 0.8


def test_the_wide_table_keeps_structures_apart():
    def record(*names):
        structures = tuple(Measurement(n, name, n, None, None) for n, name in enumerate(names, 1))
        return ScanRecord("a", "a.nii.gz", "auto", (), (), (), 0, structures)

    first, second = wide_table([record("a b", "A-B", "=1", "%"), record("a_b")])
    volumes = {key: value for key, value in first.items() if key.endswith("_ml")}
    stems = "a_b_1", "a_b_1_1", "A_B_2", "label_1", "label_4"
    assert volumes == dict(zip([f"{s}_volume_ml" for s in stems], (1, None, 2, 3, 4), strict=True))
    assert list(first) == list(second) and second["a_b_1_1_volume_ml"] == 1


@pytest.fixture
def two_grids(tmp_path):
    """A data set whose second channels are coarser than its first."""
    for seed, name in enumerate("ab"):
        first, second = images(seed)
        save(tmp_path / f"set/images/{name}_0000.nii", first)
        save(tmp_path / f"set/images/{name}_0001.nii", second[::2], AFFINE @ np.diag([2, 1, 1, 1]))
        save(tmp_path / f"set/labels/{name}.nii", LABELS)
    return tmp_path / "set"


def test_a_picked_channel_is_the_only_one_read(two_grids, capsys, quick):
    folder = two_grids / "images"
    assert [s.name for s in find_scans([folder], ReadOptions(channel=0))] == ["a_0000", "b_0000"]
    library = atlasweave.build(two_grids, two_grids.parent / "library", channel=0)
    (folder / "b_0001.nii").unlink()
    arguments = ["segment", library.path, folder, "-o", two_grids.parent / "out", "--channel", 1]
    assert cli.run(list(map(str, arguments))) == 0
    printed = capsys.readouterr()
    assert "1 scan:" in printed.out and "warning: Skipped b_0000.nii" in printed.err
    assert "has only the channels [0]" in atlasweave.check(two_grids, channel=1)[0].problem


def test_scores_are_on_the_first_channels_grid(two_grids):
    labels = two_grids / "labels"
    scores = atlasweave.evaluate(labels, labels, images=two_grids / "images")
    assert not scores.notes and len(scores.scans) == 2


def test_a_table_finds_numbered_channels(two_grids):
    table = two_grids / "pairs.csv"
    table.write_text("image,labels\nimages/a_0000.nii,labels/a.nii\nimages/b_0000.nii,labels/b.nii")
    cases = open_dataset(table).cases
    assert [(case.name, case.channels) for case in cases] == [("a", ("", "")), ("b", ("", ""))]
    assert open_dataset(table, ReadOptions(channel=1)).cases[0].image.name == "a_0001.nii"
    table.write_text("image,labels\nimages/a_0000.nii,labels/a.nii\nimages/a_0001.nii,labels/b.nii")
    assert [case.name for case in open_dataset(table).cases] == ["a_0000", "a_0001"]


def test_a_table_of_bids_files_has_subjects_and_channels(study):
    table, stem = study / "pairs.csv", "sub-01/ses-1/anat/sub-01_ses-1"
    table.write_text(f"image,labels\n{stem}_T1w.nii.gz,derivatives/manual/{stem}_dseg.nii.gz")
    (case,) = open_dataset(table, ReadOptions(series="T1w,T2w")).cases
    assert (case.subject, case.channels) == ("sub-01", ("T1w", "T2w"))


def test_a_channel_that_is_not_used_is_reported(study, two_grids):
    save_session(study, "sub-03", 3, ["T1w"])
    (problem,) = atlasweave.check(study)
    assert problem.problem == "T2w is not used, as there is none for sub-03_dseg.nii.gz"
    for file in two_grids.glob("images/*_0001.nii"):
        file.unlink()
    (two_grids / "dataset.json").write_text('{"channel_names": {"0": "T1", "1": "T2"}}')
    (problem,) = atlasweave.check(two_grids)
    assert "names the channels T1, T2, but scans have 1" in problem.problem


def test_add_knows_bids_subjects_and_channels(study, quick, tmp_path):
    library = atlasweave.build(study, tmp_path / "library")
    save_session(study, "sub-02_ses-2", 6, ("T1w", "T2w", "FLAIR"))
    (image,), (labels,) = study.rglob("sub-02_ses-2_T2w*"), study.rglob("sub-02_ses-2_dseg*")
    atlasweave.add(library, image, labels)
    last = open_library(library.path).atlases[-1]
    assert (last.name, last.subject) == ("sub-02_ses-2_T1w", "sub-02")
    save_session(study, "sub-07", 7)
    outside = shutil.move(study / "derivatives/manual/sub-07", tmp_path / "labels/sub-07").parent
    assert atlasweave.add(library, study, outside).atlases[-1] == "sub-07_T1w"
    assert len(atlasweave.add(library, study, study).atlases) == 5
    with pytest.raises(InputError, match="one suffix for each"):
        atlasweave.segment(library, study, series="T1w,T2w,FLAIR")


def test_bids_label_maps_must_agree_on_their_values(study):
    table = study / "derivatives/manual/sub-02/sub-02_dseg.tsv"
    table.write_text("index\tname\n1\t3rd\n2\tLeft <b>\n")
    assert "its value 1 is 3rd, but Left <b>" in atlasweave.check(study)[0].problem


def test_bids_masks_may_lie_among_the_images(tmp_path):
    for name, masks in ("sub-01", ("core", "rim")), ("sub-02", ("rim",)):
        save_session(tmp_path, name, int(name[-1]), ["T1w"], None)
        for label in masks:
            mask = ({"core": 1, "rim": 2}[label] == LABELS).astype(np.uint8)
            save(tmp_path / f"{name}/anat/{name}_label-{label}_mask.nii.gz", mask)
    dataset = open_dataset(tmp_path)
    rim, core = dataset.structures
    assert (rim.name, core.name) == ("rim", "core")
    for case in dataset.cases:
        np.testing.assert_array_equal(
            rim.mask_in(load_case(dataset, case).labels.voxels), LABELS == 2
        )


def test_no_bids_label_map_is_skipped_in_silence(tmp_path):
    save_session(tmp_path, "sub-01", 1, ["T1w"], "space-MNI152_dseg")
    save_session(tmp_path, "sub-02", 2, ["T1w"], None)
    save(tmp_path / "derivatives/manual/sub-02/sub-02_dseg.nii.gz", LABELS)
    assert [case.name for case in open_dataset(tmp_path).cases] == ["sub-02_T1w"]
    (problem,) = atlasweave.check(tmp_path)
    assert "space-MNI152" in problem.file and problem.severity == "warning"
    (image := tmp_path / "sub-02/anat/sub-02_T1w.nii.gz").unlink()
    image.symlink_to(tmp_path / "annex")
    assert "a link to a missing file" in atlasweave.check(tmp_path)[0].problem


@pytest.mark.parametrize("method", ["geodesic", "svf"])
def test_the_papers_methods_use_the_first_channel(method, quick, tmp_path):
    (*atlases, (target, _)), labelled = phantom_cohort(3, size=32), []
    for count in 1, 2:

        def image(scan, count=count):
            return np.stack([scan.voxels, -scan.voxels][:count], -1), scan.grid.affine

        pairs = {
            f"a{n}": (image(scan), (labels.voxels, scan.grid.affine))
            for n, (scan, labels) in enumerate(atlases)
        }
        library = atlasweave.build(pairs, tmp_path / str(count))
        labelled.append(
            atlasweave.segment(library, image(target), method=method, threads=1)[0].labels
        )
    assert labelled[0].any()
    np.testing.assert_array_equal(*labelled)
