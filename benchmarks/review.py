"""How quickly the review page responds, in Chromium, on large CT scans and on a long list.

The scans are generated, so DATA is not read. It needs `chromium` on PATH, and the extra `test`.
"""

import shutil
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
from common import arguments, print_table
from playwright.sync_api import expect

import atlasweave
from atlasweave.evaluation.phantom import phantom_cohort, write_dataset
from atlasweave.image.resample import warp_scan
from atlasweave.results.records import read_record, write_record

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from chromium import chromium

SHAPE = 512, 512, 300
SCANS = 3
LONG_LIST = 5000
LOOK_S = 3
"""How long the simulated reader looks at a scan. The next one is read meanwhile."""

# From an event until a condition holds on the page, and the frame after that has been drawn.
TIMED = """async ([act, isDone]) => {
  const frame = () => new Promise(requestAnimationFrame);
  const text = (selector) => document.querySelector(selector).textContent;
  const press = (key) =>
    document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
  const [title, name, started] = [text(".main .title"), text("#name"), performance.now()];
  eval(act);
  do await frame(); while (!eval(isDone));
  await new Promise((drawn) => setTimeout(drawn));
  return performance.now() - started;
}"""
NEW_SLICE = "text('.main .title') !== title"
NEW_SCAN = "text('#name') !== name && !document.querySelector('#accept').disabled"


def prepared(work):
    """A library of phantoms, and large noisy scans of further ones with their results."""
    if not (work / "results/report.html").exists():
        cohort = phantom_cohort(4 + SCANS, size=48)
        write_dataset(work / "dataset", cohort[:4], cohort[4:])
        atlasweave.build(work / "dataset", work / "library")
        (work / "scans").mkdir(exist_ok=True)
        for n, (scan, _) in enumerate(cohort[4:]):
            large = warp_scan(scan, scan.grid.with_spacing(scan.grid.extent_mm / SHAPE))
            voxels = np.nan_to_num(large.voxels, nan=-1000).astype(np.int16)
            voxels += np.random.default_rng(n).integers(-20, 20, voxels.shape, np.int16)
            nibabel.Nifti1Image(voxels, large.grid.affine).to_filename(work / f"scans/{n}.nii.gz")
        atlasweave.segment(work / "library", work / "scans", work / "results")
    shutil.rmtree(work / "copy", ignore_errors=True)
    return shutil.copytree(work / "results", work / "copy")


def opened(browser, server):
    page = browser.new_page(viewport={"width": 1920, "height": 1080}, bypass_csp=True)
    started = time.perf_counter()
    page.goto(server.url)
    page.locator(".row").first.wait_for()
    listed_ms = 1000 * (time.perf_counter() - started)
    expect(page.locator("#accept")).to_be_enabled(timeout=120_000)
    return page, listed_ms, 1000 * (time.perf_counter() - started)


def large_scans(browser, work):
    folder, times = prepared(work), {}
    with atlasweave.review(work / "library", work / "scans", folder, browser=False) as server:
        page, _, first_ms = opened(browser, server)
        times["The page and its first scan"] = [first_ms]
        time.sleep(LOOK_S)
        for title, key in ("The next slice", "ArrowDown"), ("A slice ten further on", "PageUp"):
            times[title] = [page.evaluate(TIMED, [f"press('{key}')", NEW_SLICE]) for _ in range(9)]
        time.sleep(LOOK_S)
        click = "rows.onpointerdown({target: rows.lastChild})"
        times["A scan that was not read ahead"] = [page.evaluate(TIMED, [click, NEW_SCAN])]
        for _ in range(SCANS - 1):
            time.sleep(LOOK_S)
            taken = page.evaluate(TIMED, ["press('a')", NEW_SCAN])
            times.setdefault("Accepting, until the next scan shows", []).append(taken)
        page.keyboard.press("b")
        for n in range(5):
            started = time.perf_counter()
            page.mouse.click(700, 400 + 40 * n)
            page.wait_for_function("() => document.querySelector('#saved').textContent == 'Saved'")
            taken = 1000 * (time.perf_counter() - started)
            times.setdefault("Saving a stroke", []).append(taken)
        page.close()
    return times


def long_list(browser, work):
    """Further rows are copies of one record, under names that sort after the real ones."""
    folder = prepared(work)
    scans = {str(n): work / f"scans/{n}.nii.gz" for n in range(SCANS)}
    record = read_record(folder, "0")
    sure = tuple(replace(each, confidence=1.0) for each in record.structures)
    for name in (f"copy{n}" for n in range(LONG_LIST - SCANS)):
        copy = replace(record, name=name, labels_file=f"{name}.nii.gz", structures=sure, doubts=())
        write_record(folder, copy)
        (folder / copy.labels_file).touch()
        scans[name] = scans["0"]
    started = time.perf_counter()
    with atlasweave.review(work / "library", scans, folder, browser=False) as server:
        times = {"Starting the server": [1000 * (time.perf_counter() - started)]}
        page, listed_ms, _ = opened(browser, server)
        times["Showing the list"] = [listed_ms]
        for title, box, values, event in (
            ("Sorting", "sort", ("name", "confidence", "doubt"), "onchange"),
            ("Searching", "search", ("c", "copy4", "copy49"), "oninput"),
        ):
            acts = [f"Object.assign({box}, {{value: '{each}'}}).{event}()" for each in values]
            times[title] = [page.evaluate(TIMED, [act, "true"]) for act in acts]
        page.close()
    return times


if __name__ == "__main__":
    parts = {
        "large": (f"CT scans of {'x'.join(map(str, SHAPE))} voxels", large_scans),
        "list": (f"A list of {LONG_LIST:,} scans", long_list),
    }
    given = arguments(__doc__, parts=list(parts))
    with chromium() as browser:
        for title, measure in map(parts.get, given.parts):
            rows = [
                (step, f"{statistics.median(times):.0f}", f"{max(times):.0f}")
                for step, times in measure(browser, given.cache / "review").items()
            ]
            print_table(title, ("Step", "Median ms", "Longest ms"), rows)
