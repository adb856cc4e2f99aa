"""The server's guards, and what it does to the output folder."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from urllib.parse import urlsplit

import nibabel
import numpy as np
import pytest
from formats.samples import save_series
from reviewing.client import NAME, Client, Refused, eventually, labels_in
from workflows.result_folders import contents, edit, paint, table

import atlasweave
from atlasweave.formats.labels.reading import read_labels
from atlasweave.formats.scans import read_scan
from atlasweave.image.axis_order import AxisOrder
from atlasweave.image.grid import Grid
from atlasweave.results.records import read_record, write_record
from atlasweave.results.scan_files import scan_group
from atlasweave.runtime import atomic
from atlasweave.workflows.segment import label_scan


def verdicts(out):
    return {row["scan"]: (row["verdict"], row["comment"]) for row in table(out)}


def test_it_answers_only_its_own_page(server, client):
    def status(path, body=None, **headers):
        return client.request(path, body, **headers)[0].status

    assert urlsplit(server.url).hostname == "127.0.0.1"
    page, state = f"/?token={client.token}", f"/{client.token}/api/state"
    assert status(page) == status(state) == 200
    assert "default-src 'none'" in client.request(page)[0].getheader("Content-Security-Policy")
    for path in "/", "/?token=wrong", "/?token=%C3%A9", "/?ticket=", "/wrong/api/state":
        assert status(path) == 403
    assert status(state, Host="other.invalid") == status(state, Host="localhost.invalid") == 403
    assert status(state, Host="localhost:9", Origin="http://localhost:9") == 200  # a tunnel
    for origin in "null", "http://127.0.0.1:9", "http://other.invalid":
        assert status(f"/{client.token}/api/learn", "{}", Origin=origin) == 403
    assert status(f"/{client.token}/page/../routes.py") == 404
    assert status(f"/{client.token}/api/stroke", "{") == 400


def test_a_browser_gets_a_ticket_that_works_once(server, client, monkeypatch):
    opened = []
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.setattr("webbrowser.open", opened.append)
    server.open_browser()
    eventually(lambda: opened)
    assert client.token not in opened[0]
    first, second = (client.request(f"/?{urlsplit(opened[0]).query}")[0] for _ in range(2))
    assert (first.getheader("Location"), second.status) == (f"/?token={client.token}", 403)


def test_bad_requests_change_nothing(client, out):
    before = contents(out, "*.gz", "verdicts/*")
    for request, message in (
        (lambda: client.get("scan", name="../scans/phantom04"), "no scan of that name"),
        (lambda: client.post("comment", name="../x", comment="?"), "no scan of that name"),
        (lambda: client.get("slice", name=NAME, layer="image", axis=0, index=99), "no such slice"),
        (lambda: client.paint(runs=[[1, 10**6]]), "outside the scan"),
        (lambda: client.paint(changes={0: 999}), "no label 999"),
        (lambda: client.paint(image="other"), "another scan"),
        (lambda: client.seen("verdict", decision="fine"), "malformed"),
    ):
        with pytest.raises(Refused, match=message):
            request()
    assert contents(out, "*.gz", "verdicts/*") == before


def test_a_wrong_folder_or_a_taken_port_is_refused(server, serve, tmp_path):
    with pytest.raises(atlasweave.InputError, match="no such folder"):
        serve(folder=tmp_path / "none")
    with pytest.raises(atlasweave.InputError, match="holds no result"):
        serve(folder=tmp_path)
    with pytest.raises(atlasweave.InputError, match="Choose another with --port"):
        serve(port=server.port)


def test_labels_are_never_shown_on_another_scan(serve, scan_folder):
    shutil.copy(scan_folder / "phantom05.nii.gz", scan_folder / f"{NAME}.nii.gz")
    shutil.copy(scan_folder / "phantom05.nii.gz", scan_folder / "new.nii.gz")
    client = Client(serve().url)
    with pytest.raises(Refused, match="made from another scan"):
        client.get("scan", name=NAME)
    assert not client.row("new")["labelled"]


def test_verdicts_last_until_the_labels_change(serve, out, quick_library, scan_folder):
    with serve() as server:
        client = Client(server.url)
        client.seen("verdict", decision="accepted")
        client.post("comment", name=NAME, comment="=1+1, «naïve»")
        client.seen("verdict", "phantom05", decision="rejected")
    assert verdicts(out) == {
        NAME: ("accepted", "'=1+1, «naïve»"),
        "phantom05": ("rejected", ""),
        "phantom06": ("", ""),
    }
    edit(out / "phantom05.nii.gz", lambda labels: labels)
    client = Client(serve().url)
    assert [client.row(name)["standing"] for name in (NAME, "phantom05")] == [
        "accepted",
        "rejected",
    ]
    seen = client.get("scan", name=NAME)["revision"]
    paint(out / f"nrrd/{NAME}.nrrd", (0, 0, 0), 1)
    eventually(lambda: verdicts(out)[NAME] == ("lapsed", "'=1+1, «naïve»"))
    with pytest.raises(Refused, match="changed meanwhile"):
        client.post("verdict", name=NAME, seen=seen, decision="accepted")
    atlasweave.segment(quick_library, scan_folder, out)
    assert [verdict for verdict, _ in verdicts(out).values()] == ["lapsed", "rejected", ""]


@pytest.mark.parametrize("order", [AxisOrder(), AxisOrder((1, 2, 0), (0, 2))])
def test_slices_and_strokes_follow_the_patient_not_the_file(
    order, serve, quick_library, scan_folder, tmp_path
):
    scan = nibabel.as_closest_canonical(nibabel.load(scan_folder / f"{NAME}.nii.gz"))
    voxels, grid = scan.get_fdata(dtype=np.float32), Grid(scan.shape, scan.affine)
    turned = nibabel.Nifti1Image(order.voxels(voxels), order.reindexed(grid).affine)
    turned.to_filename(path := tmp_path / f"{NAME}.nii.gz")
    atlasweave.segment(quick_library, path, tmp_path / "turned")
    client, before = Client(serve(path, tmp_path / "turned").url), labels_in(tmp_path / "turned")
    assert client.get("scan", name=NAME)["letters"] == [[*"RLAP"], [*"RLSI"], [*"APSI"]]
    shown = client.get("slice", name=NAME, layer="image", axis=0, index=3)
    assert np.array_equal(shown, voxels[::-1, ::-1, -4].T.ravel())
    client.paint(axis=1, index=2, runs=[[1, 1]])  # nearly the right, anterior, superior corner
    changed = order.inverse.voxels(labels_in(tmp_path / "turned") != before)
    assert (np.argwhere(changed) - scan.shape).tolist() == [[-2, -3, -1]]


def test_a_stroke_reaches_every_format_and_undoing_it_leaves_no_trace(client, out):
    files = "*.gz", "*nrrd/*", "records/*"
    before, labels = contents(out, *files), labels_in(out)
    client.paint(id="once")
    painted = labels_in(out)
    assert np.count_nonzero(painted != labels) == 5
    client.seen("verdict", decision="accepted")
    eventually(
        lambda: (table(out)[0]["method"], table(out)[0]["verdict"]) == ("corrected", "accepted")
    )
    for file in f"nrrd/{NAME}.nrrd", f"seg.nrrd/{NAME}.seg.nrrd":
        assert np.array_equal(read_labels(out / file).labels.voxels, painted)
    assert client.seen("history", direction="undo")["can_redo"]
    client.paint(id="once")  # sent again, as by a tab that missed the answer
    eventually(lambda: contents(out, *files) == before)
    client.seen("history", direction="redo")
    assert np.array_equal(labels_in(out), painted)


def test_erasing_an_earlier_sessions_stroke_reaches_the_other_formats(serve, out):
    labels = labels_in(out)
    for changes in {0: 1}, {1: 0}:
        with serve() as server:
            Client(server.url).paint(changes=changes)
    assert np.array_equal(read_labels(out / f"nrrd/{NAME}.nrrd").labels.voxels, labels)


def test_an_editors_correction_outlasts_a_stroke_that_is_undone(
    client, out, quick_library, scan_folder
):
    paint(out / f"seg.nrrd/{NAME}.seg.nrrd", (0, 0, 0), 2)
    client.paint()
    client.seen("verdict", decision="accepted")
    eventually((out / "superseded").exists)
    client.seen("history", direction="undo")
    assert client.row()["standing"] == "lapsed"
    eventually(
        lambda: (read_labels(out / f"nrrd/{NAME}.nrrd").labels.voxels == labels_in(out)).all()
    )
    assert atlasweave.segment(quick_library, scan_folder, out)[NAME].status == "corrected"
    assert labels_in(out)[0, 0, 0] == 2


def test_strokes_reach_dicom_results(serve, quick_library, scan_folder, tmp_path):
    scan = nibabel.load(scan_folder / f"{NAME}.nii.gz")
    save_series(tmp_path / NAME, scan.get_fdata().round().astype(np.int16), scan.affine)
    folder = tmp_path / "dicom"
    atlasweave.segment(quick_library, tmp_path / NAME, folder, formats="dicom-seg,rtstruct")
    with serve(tmp_path / NAME, folder) as server:
        Client(server.url).paint()
    known = [each.structure for each in read_record(folder, NAME).structures]
    for kind in "dicom-seg", "rtstruct":
        read = read_labels(
            folder / kind / f"{NAME}.dcm", on=read_scan(tmp_path / NAME), known=known
        )
        assert np.array_equal(read.labels.voxels, labels_in(folder))


def test_strokes_join_those_of_other_editors_and_servers(serve, out):
    labels, clients = labels_in(out), [Client(serve().url) for _ in range(2)]
    clients[0].get("scan", name=NAME)
    paint(out / f"seg.nrrd/{NAME}.seg.nrrd", (0, 0, 0), 2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: clients[n % 2].paint(runs=[[n, 1]]), range(8)))
    assert labels_in(out)[0, 0, 0] == 2
    assert np.count_nonzero(labels_in(out) != labels) == 9


def test_a_stroke_survives_a_segment_that_is_about_to_publish(
    client, out, quick_library, scan_folder, monkeypatch
):
    labels, strokes = labels_in(out), []

    def paint_meanwhile(draft):
        if not strokes:
            strokes.append(client.paint())
        atomic.flush(draft)

    monkeypatch.setattr("atlasweave.results.checksums.flush", paint_meanwhile)
    with pytest.raises(atlasweave.SomeScansFailed, match="was left alone"):
        atlasweave.segment(quick_library, scan_folder / f"{NAME}.nii.gz", out, seed=1)
    assert np.count_nonzero(labels_in(out) != labels) == 5


def test_accepted_labels_outlast_another_method_and_gain_formats(
    client, out, quick_library, scan_folder
):
    labels = labels_in(out)
    client.seen("verdict", decision="accepted")
    client.seen("verdict", "phantom05", decision="rejected")
    (out / f"nrrd/{NAME}.nrrd").unlink()
    for _ in range(2):
        results = atlasweave.segment(quick_library, scan_folder, out, seed=1, formats="nrrd,masks")
        assert results[NAME].status == "accepted" != results["phantom05"].status
    assert np.array_equal(read_labels(out / f"nrrd/{NAME}.nrrd").labels.voxels, labels)
    assert any((out / "masks" / NAME).iterdir()) and verdicts(out)[NAME][0] == "accepted"
    again = atlasweave.segment(quick_library, scan_folder, out, overwrite=True)
    assert again[NAME].status == "labelled"


@pytest.mark.parametrize("status", ["accepted", "corrected"])
def test_what_a_person_does_while_a_scan_is_labelled_is_kept(
    status, client, out, quick_library, scan_folder, monkeypatch
):
    def label_meanwhile(*arguments):
        client.seen("verdict", decision=status) if status == "accepted" else client.paint()
        return label_scan(*arguments)

    monkeypatch.setattr("atlasweave.workflows.cohort.label_scan", label_meanwhile)
    [result] = atlasweave.segment(quick_library, scan_folder / f"{NAME}.nii.gz", out, seed=1)
    assert result.status == status


def test_a_verdict_follows_its_pages_strokes_but_no_others(client):
    seen = client.get("scan", name=NAME)["revision"]
    client.paint(id="mine", seen=seen)
    assert client.post("verdict", name=NAME, seen="mine", decision="accepted")["standing"]
    client.paint(id="another tab's", seen=seen, index=2)
    for path, body in ("verdict", {"decision": "accepted"}), ("history", {"direction": "undo"}):
        for seen in "mine", "another tab's":
            with pytest.raises(Refused, match="changed meanwhile"):
                client.post(path, name=NAME, seen=seen, **body)


def test_another_run_leaves_the_servers_unfinished_files(server, out, quick_library, scan_folder):
    with atomic.staging(out) as draft:
        atlasweave.segment(quick_library, scan_folder, out)
        assert draft.exists()


def test_a_stroke_waits_while_files_are_moved_in(client, out):
    client.get("scan", name=NAME)
    with ThreadPoolExecutor(1) as pool:
        with scan_group(out, NAME).locked():
            stroke = pool.submit(client.paint)
            with pytest.raises(TimeoutError):
                stroke.result(0.3)
            paint(out / f"{NAME}.nii.gz", (0, 0, 0), 2)
        assert stroke.result()["can_undo"]
    assert labels_in(out)[0, 0, 0] == 2


def test_a_scan_opens_at_the_structure_that_a_doubt_names(serve, out):
    record = read_record(out, NAME)
    first, second, *rest = record.structures
    named = replace(first, name="rib 1"), replace(second, name="rib 12"), *rest
    write_record(out, replace(record, structures=named, doubts=("rib 12 may have failed.",)))
    opening = Client(serve().url).get("scan", name=NAME)
    assert opening["focus"] == second.id


def test_each_channel_has_its_slices(serve, phantom_dataset, tmp_path):
    def pair(name):
        scan = nibabel.load(phantom_dataset / f"imagesTr/{name}.nii.gz")
        channels = np.stack([scan.get_fdata(), 5000 - scan.get_fdata()], axis=3)
        return (channels, scan.affine), phantom_dataset / f"labelsTr/{name}.nii.gz"

    library = atlasweave.build({"atlas": pair("phantom00")}, tmp_path / "two")
    scans = {NAME: pair("phantom01")[0]}
    atlasweave.segment(library, scans, tmp_path / "both")
    client = Client(serve(scans, tmp_path / "both", library).url)
    assert [each["is_hounsfield"] for each in client.get("scan", name=NAME)["channels"]] == [1, 0]
    first, second = (
        client.get("slice", name=NAME, layer="image", axis=0, index=9, channel=n) for n in (0, 1)
    )
    assert np.allclose(first + second, 5000)


def test_uncertainty_comes_from_stored_probabilities(serve, quick_library, scan_folder, out):
    atlasweave.segment(quick_library, scan_folder, out, probabilities=True)
    for path in (out / "probabilities" / NAME).iterdir():
        image, share = nibabel.load(path), 0.2 * (path.name == "1.nii.gz")
        nibabel.Nifti1Image(np.full(image.shape, share, np.float32), image.affine).to_filename(path)
    client = Client(serve().url)
    assert not client.task("uncertainty", name=NAME)["has_failed"]
    assert set(client.get("slice", name=NAME, layer="uncertainty", axis=2, index=0)) == {102}


def test_learning_keeps_formats_and_replaces_only_its_own_atlases(
    client, out, quick, quick_library, scan_folder
):
    client.seen("verdict", decision="accepted")
    for _ in range(2):
        client.paint(runs=[[len(quick), 1]])
        client.seen("verdict", decision="accepted")
        assert "Labelled again: 2" in client.task("learn")["message"]
    assert [call for call in quick if call[0] == "learn"] == [("learn", 5)] * 2
    assert (out / "seg.nrrd/phantom05.seg.nrrd").exists()
    assert client.row()["standing"] == "accepted"

    other = scan_folder / "phantom06.nii.gz", out / "phantom06.nii.gz"
    atlasweave.add(quick_library, *other, name="phantom05")
    client.seen("verdict", "phantom05", decision="accepted")
    assert "named 'phantom05', of another scan" in client.task("learn")["message"]
