"""The review page, used in Chromium."""

import errno
import re
import subprocess
import sys
from dataclasses import replace
from io import BytesIO

import nibabel
import numpy as np
import pytest
from chromium import chromium
from PIL import Image
from playwright.sync_api import expect
from reviewing.client import NAME, eventually, labels_in
from workflows.result_folders import edit, table

import atlasweave
from atlasweave.formats.labels.reading import read_labels
from atlasweave.results.records import read_record, write_record
from atlasweave.results.scan_files import scan_group
from atlasweave.results.verdicts import review_of
from atlasweave.reviewing.colours import colour_at

MARKUP = "<img src=x onerror=document.title='ran'>"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens a tab. No script may fail in it, and it may ask only its own server for anything."""
    context = browser.new_context(viewport={"width": 1200, "height": 640})
    errors, addresses = [], []
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: addresses.append(request.url))

    def visit(url, name=NAME):
        page = context.new_page()
        page.goto(f"{url}#{name}")
        shows(page, name)
        return page

    yield visit
    context.close()
    assert not errors
    assert all(address.startswith("http://127.0.0.1:") for address in addresses)


def shows(page, name):
    if name:
        expect(page.locator("#name")).to_have_text(name)
    expect(page.locator("#accept")).to_be_enabled()


def picture(page):
    return np.array(Image.open(BytesIO(page.locator(".main").screenshot())).convert("RGB"))


def drag(page, start=(0.3, 0.5), end=(0.7, 0.5), button="left", release=True):
    box = page.locator(".main").bounding_box()
    places = [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, end)]
    page.mouse.move(*places[0])
    page.mouse.down(button=button)
    page.mouse.move(*places[1], steps=2)
    if release:
        page.mouse.up(button=button)


def stroke(page, *places):
    """Draw, and wait until the page has the server's answer."""
    with page.context.expect_event("response", lambda answer: answer.url.endswith("/stroke")):
        drag(page, *places)
    expect(page.locator("#saved")).to_have_text("Saved")


def test_judging_a_cohort_by_keyboard(serve, visit, out):
    record = read_record(out, "phantom06")
    structures = replace(record.structures[0], name=MARKUP), *record.structures[1:]
    write_record(out, replace(record, doubts=(MARKUP,), structures=structures))
    page = visit(serve().url, "")
    shows(page, "phantom06")
    expect(page.locator("#doubts")).to_have_text(MARKUP)
    expect(page.locator("#structures [aria-current=true] button")).to_have_text(MARKUP)
    page.keyboard.press("c")
    page.keyboard.insert_text(MARKUP)
    page.keyboard.press("Enter")
    second, third = page.locator(".row b").all_text_contents()[1:]
    page.keyboard.press("r")
    shows(page, second)
    page.keyboard.down("a")
    shows(page, third)
    page.keyboard.down("a")  # held, so it repeats
    page.keyboard.up("a")
    page.reload()
    shows(page, third)
    expect(page.locator("#progress-text")).to_have_text("2 of 3 reviewed")
    page.select_option("#filter", "rejected")
    expect(page.locator(".row small")).to_have_text([f"Rejected · “{MARKUP}”"])
    assert page.locator("img").count() == 1
    expected = {("phantom06", "rejected", MARKUP), (second, "accepted", ""), (third, "", "")}
    eventually(lambda: {(r["scan"], r["verdict"], r["comment"]) for r in table(out)} == expected)


def test_the_viewer(server, visit):
    def changes(action):
        before = picture(page)
        action()
        eventually(lambda: not np.array_equal(picture(page), before))

    def has_outline():
        return (picture(page) == colour_at(0)).all(axis=2).any()

    page = visit(server.url)
    expect(page.locator(".main .letter")).to_have_text([*"RLAP"])
    assert has_outline()
    page.locator("#structures input").first.uncheck()
    eventually(lambda: not has_outline())
    page.locator("#structures input").first.check()
    titles = page.locator(".title")
    before = titles.all_text_contents()
    drag(page, end=(0.6, 0.7))
    for n in 1, 2:  # the other two planes follow the cursor
        expect(titles.nth(n)).not_to_have_text(before[n])
    page.mouse.wheel(0, 100)
    expect(titles.first).not_to_have_text(before[0])
    changes(lambda: page.keyboard.press("o"))
    changes(lambda: page.keyboard.press("+"))
    changes(lambda: page.select_option("#preset", "Lung"))
    drag(page, button="right")
    assert float(page.input_value("#width")) > 1500
    page.keyboard.press("u")
    expect(page.locator("#scale")).to_be_visible()


def test_correcting_refining_and_learning(server, visit, out, quick_library):
    page, labels = visit(server.url), labels_in(out)
    page.keyboard.press("b")
    stroke(page)
    painted = labels_in(out)
    changed = np.nonzero(painted != labels)
    assert set(painted[changed]) == {1} and len(set(changed[2])) == 1
    for keys, expected in ("Control+z", labels), ("Control+Shift+z", painted):
        page.keyboard.press(keys)
        eventually(lambda expected=expected: np.array_equal(labels_in(out), expected))

    page.keyboard.press("f")
    expect(page.locator("#toast")).to_contain_text("spread in 3D")
    refined = labels_in(out)
    assert (refined[changed] == 1).all() and (refined != painted).any()
    page.keyboard.press("Control+z")
    eventually(lambda: np.array_equal(labels_in(out), painted))

    page.locator("#structures input").first.uncheck()
    page.keyboard.press("e")
    stroke(page, (0.1, 0.5), (0.9, 0.5))
    assert np.array_equal(labels_in(out) == 1, painted == 1)  # it is hidden
    page.locator("#structures input").first.check()
    drag(page)
    page.keyboard.press("a")
    page.click("#learn:enabled")
    assert not labels_in(out)[changed].any()
    page.click("#confirm .primary")
    expect(page.locator("#toast")).to_contain_text("Labelled again: 2")
    assert NAME in atlasweave.info(quick_library).atlases


def test_no_stroke_is_lost_to_a_second_tab_or_a_killed_server(
    serve, visit, out, quick_library, scan_folder
):
    command = [sys.executable, "-m", "atlasweave", "review", quick_library, scan_folder, "-o", out]
    counts = [np.count_nonzero(labels_in(out) == 1)]
    with subprocess.Popen([*command, "--no-browser", "--port", "0"], stdout=subprocess.PIPE) as run:
        try:
            url = run.stdout.readline().decode().strip()
            tabs = visit(url), visit(url)
            for tab, height in zip(tabs, (0.1, 0.9), strict=True):
                tab.keyboard.press("b")
                stroke(tab, (0.3, height), (0.7, height))
                counts.append(np.count_nonzero(labels_in(out) == 1))
            tabs[1].reload()  # to have seen both strokes, whichever tab has sent them
            shows(tabs[1], NAME)
        finally:
            run.kill()
    tabs[1].keyboard.press("b")
    drag(tabs[1], (0.9, 0.3), (0.9, 0.7))
    tabs[1].keyboard.press("a")
    expect(tabs[1].locator("#banner")).to_contain_text("2 unsaved changes")
    for tab in tabs:
        tab.close()

    with serve(port=int(re.search(r":(\d+)/", url)[1])) as server:
        visit(server.url).close()
    counts.append(np.count_nonzero(labels_in(out) == 1))
    assert counts == sorted(set(counts)) and table(out)[0]["verdict"] == "accepted"
    assert np.array_equal(read_labels(out / f"nrrd/{NAME}.nrrd").labels.voxels, labels_in(out))


def test_a_stroke_waits_out_a_full_disk(server, visit, out, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    page, labels = visit(server.url), labels_in(out)
    with monkeypatch.context() as patch:
        patch.setattr("atlasweave.workflows.editing.write_labels", fail)
        page.keyboard.press("b")
        drag(page)
        expect(page.locator("#banner")).to_contain_text("No space left")
        page.keyboard.press("a")
        page.keyboard.press("j")
    expect(page.locator("#banner")).to_be_hidden()
    assert (labels_in(out) != labels).any()
    assert review_of(out, read_record(out, NAME)).standing == "accepted"


def test_changes_keep_their_order_while_the_server_is_busy(server, visit, out):
    page, labels = visit(server.url), labels_in(out)
    page.keyboard.press("b")
    with scan_group(out, NAME).locked():
        drag(page, (0.3, 0.1), (0.7, 0.1))
        page.keyboard.press("Control+z")
        # The verdict comes while the button is still down, and the scan is left at once.
        drag(page, (0.3, 0.9), (0.7, 0.9), release=False)
        page.keyboard.press("r")
        page.keyboard.press("j")
    expect(page.locator("#saved")).to_have_text("Saved")
    assert review_of(out, read_record(out, NAME)).standing == "rejected"
    towards_anterior = np.nonzero(labels_in(out) != labels)[1]
    assert towards_anterior.max() < labels.shape[1] / 2


def test_a_stroke_ends_when_its_slice_is_scrolled_away(server, visit, out):
    page, labels = visit(server.url), labels_in(out)
    page.keyboard.press("b")
    drag(page, (0.3, 0.9), (0.7, 0.9), release=False)
    title = page.inner_text(".main .title")
    page.mouse.wheel(0, 100)
    expect(page.locator(".main .title")).not_to_have_text(title)
    page.mouse.move(500, 150)
    page.mouse.up()
    expect(page.locator("#saved")).to_have_text("Saved")
    assert np.nonzero(labels_in(out) != labels)[1].max() < labels.shape[1] / 2


def test_correcting_one_frame_of_a_time_series(serve, visit, quick_library, scan_folder, tmp_path):
    scan, folder = nibabel.load(scan_folder / f"{NAME}.nii.gz"), tmp_path / "series"
    scans = {NAME: (np.stack([scan.get_fdata() + 30 * n for n in range(3)], axis=3), scan.affine)}
    atlasweave.segment(quick_library, scans, folder)
    page, labels, rows = visit(serve(scans, folder).url), labels_in(folder), table(folder)
    first = picture(page).mean()
    page.keyboard.press("ArrowLeft")
    eventually(lambda: picture(page).mean() > first + 5)
    page.keyboard.press("b")
    drag(page)
    eventually(lambda: table(folder)[0]["method"] == "corrected")
    page.keyboard.press("f")
    expect(page.locator("#toast")).to_contain_text("spread in 3D")
    assert set(np.nonzero(labels_in(folder) != labels)[3]) == {2}
    page.keyboard.press("Control+z")
    page.keyboard.press("Control+z")
    eventually(lambda: np.array_equal(labels_in(folder), labels))
    eventually(lambda: [r["volume_ml"] for r in table(folder)] == [r["volume_ml"] for r in rows])
    page.keyboard.press("a")
    eventually(lambda: table(folder)[0]["verdict"] == "accepted")
    edit(folder / f"{NAME}.nii.gz", lambda labels: labels)
    assert review_of(folder, read_record(folder, NAME)).standing == "accepted"


def test_the_tools_keep_overlaps_whole(server, visit):
    """Value 1 is a heart, 2 a ventricle within it, 3 a target, and 4 the target in the heart."""
    page = visit(server.url)
    changes = """async ([hidden, structure]) => {
        const { valueChanges } = await import(`${document.baseURI}brush.js`);
        const members = new Map([[], [1], [1, 2], [3], [1, 3]].entries());
        return valueChanges(members, new Set(hidden), structure);
    }"""
    assert page.evaluate(changes, [[], 3]) == {"0": 3, "1": 4, "2": 3}
    assert page.evaluate(changes, [[], 2]) == {"0": 2, "1": 2, "3": 2, "4": 2}
    assert page.evaluate(changes, [[1], None]) == {"2": 1, "3": 0, "4": 1}


def test_a_list_of_5000_scans_holds_only_the_rows_in_view(serve, visit, scan_folder):
    scans = dict.fromkeys([NAME, *map(str, range(4999))], scan_folder / f"{NAME}.nii.gz")
    page = visit(serve(scans).url)
    expect(page.locator("#shown")).to_have_text("5,000 scans")
    assert page.locator(".row").count() < 30
    page.select_option("#sort", "name")
    page.locator("#list").evaluate("list => list.scrollTop = 48 * 3000")
    page.click(".row[data-name='3001']")
    expect(page.locator("#cover")).to_contain_text("Not labelled yet")
    page.fill("#search", "PHANTOM")
    page.keyboard.press("Enter")
    shows(page, NAME)
