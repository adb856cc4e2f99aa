import re
from dataclasses import replace
from html import unescape

from chromium import chromium

from atlasweave.evaluation.phantom import STRUCTURES, phantom_cohort, write_dataset
from atlasweave.image.volumes import Structure
from atlasweave.report.overlay import overlay_jpeg
from atlasweave.report.pages import write_segment_report
from atlasweave.report.triage import triage
from atlasweave.results.records import Measurement, ScanRecord
from atlasweave.workflows.evaluate import evaluate

MARKUP = "\"><script>document.title='ran'</script>"


def record(name, confidence=None, volume_ml=10.0, structure="organ", **changes):
    measurements = (Measurement(1, structure, volume_ml, 50.0, confidence),)
    plain = ScanRecord(name, f"{name}.nii.gz", "auto", (), (), (), 1.0, measurements)
    return replace(plain, **changes)


def headings(path):
    return [unescape(name) for name in re.findall("<h3>(.*)</h3>", path.read_text("utf-8"))]


def test_flagged_scans_come_first_and_corrected_ones_last(tmp_path):
    records = [
        record("corrected", 0.1, doubts=("Odd.",), corrected=True),
        record("sure", 0.9),
        record("unsure", 0.6),
        record("flagged", 0.95, doubts=("Unlike the library.",)),
    ]
    write_segment_report(tmp_path / "report.html", records, {"sure": tmp_path / "gone.jpg"}, ())
    assert headings(tmp_path / "report.html") == ["flagged", "unsure", "sure", "corrected"]
    suggested = re.findall(r'<li><a href="#scan\d+">(\w+)', (tmp_path / "report.html").read_text())
    assert suggested == ["flagged", "unsure"]


def test_without_confidence_odd_volumes_set_the_order():
    volumes_ml = {"a": 10, "b": 11, "c": 9, "huge": 25, "d": 10, "empty": 0}
    first, second, *rest = triage([record(name, None, ml) for name, ml in volumes_ml.items()])
    assert first.remarks == ("Unusual volume for this cohort: organ (not found).",)
    assert "organ (2.5 times the median)" in second.remarks[0]
    assert not any(scan.remarks for scan in rest)


def test_no_records_still_give_a_page(tmp_path):
    write_segment_report(tmp_path / "report.html", [], {}, ())
    assert "0 scans" in (tmp_path / "report.html").read_text()


def test_only_the_500_most_doubtful_scans_have_pictures(tmp_path):
    (tmp_path / "scan.jpg").write_bytes(b"picture")
    records = [record(f"scan{n}", 1 - n / 1000) for n in range(502)]
    pictures = {scan.name: tmp_path / "scan.jpg" for scan in records}
    write_segment_report(tmp_path / "report.html", records, pictures, ())
    page = (tmp_path / "report.html").read_text()
    assert re.findall(r"Slices of scan(\d+)", page) == [str(n) for n in range(501, 1, -1)]
    assert "Only the 500 most doubtful" in page and page.count("<article") == 502


def test_an_evaluation_shows_the_worst_scan_first(tmp_path):
    first, (scan, labels) = phantom_cohort(2, size=24)
    write_dataset(tmp_path / "true", [first, (scan, labels)])
    write_dataset(tmp_path / "guess", [first, (scan, replace(labels, voxels=labels.voxels % 8))])
    sides = tmp_path / "guess/labelsTr", tmp_path / "true/labelsTr"
    evaluate(*sides, images=tmp_path / "true/imagesTr", output=tmp_path)
    assert headings(tmp_path / "scores.html") == ["phantom01", "phantom00"]
    assert "lowest for thin vessel (0.000)" in (tmp_path / "scores.html").read_text()


def test_500_scans_with_markup_in_their_names_open_and_sort_in_a_browser(tmp_path):
    (tmp_path / "scan.jpg").write_bytes(overlay_jpeg(*phantom_cohort(1, size=24)[0], STRUCTURES))
    records = [record(f"scan{n}", 0.9 - n % 7 / 100, 10 + n / 100, MARKUP) for n in range(499)]
    records.append(record(MARKUP, 0.2, 900, MARKUP, doubts=(MARKUP,), notes=(MARKUP,)))
    pictures = {scan.name: tmp_path / "scan.jpg" for scan in records}
    write_segment_report(tmp_path / "report.html", records, pictures, [Structure(1, MARKUP)])
    with chromium() as browser:
        page = browser.new_page()
        page.goto((tmp_path / "report.html").as_uri())
        assert page.title() == "Segmentation report"
        assert [page.locator(tag).count() for tag in ("article", "svg", "script")] == [500, 2, 1]
        assert not page.locator('[src]:not([src^="data:"]), [href]:not([href^="#"])').count()
        assert page.locator("h3").first.text_content() == MARKUP
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        page.locator("img").last.scroll_into_view_if_needed()
        assert page.locator("img").last.evaluate("i => i.decode().then(() => i.width)") == 720
        for column, highest in (0, "scan498"), (1, "0.90"):
            page.locator("#overview th").nth(column).dblclick()
            assert page.locator("#overview td").nth(column).text_content() == highest
