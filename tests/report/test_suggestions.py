"""What to label next."""

from dataclasses import replace

from atlasweave.report.suggestions import suggested
from atlasweave.report.triage import triage
from atlasweave.results.records import Measurement, ScanRecord


def record(name, confidence=0.95, volume_ml=100, intensity=50, doubts=()):
    structures = (
        Measurement(1, "spleen", volume_ml, intensity if volume_ml else None, confidence),
        Measurement(2, "liver", 1500, 100, confidence),
    )
    return ScanRecord(name, f"{name}.nii.gz", "auto", (), doubts, (), 1, structures)


def names(records):
    return [scan.record.name for scan in suggested(triage(records))]


def test_each_kind_of_bad_scan_is_suggested_before_a_second_of_any():
    large = [record(f"large{n}", 0.6 + n / 1000, volume_ml=400 + n) for n in range(8)]
    dark = [record(f"dark{n}", 0.7 + n / 1000, intensity=10) for n in range(4)]
    others = [record("missing", 0.75, volume_ml=0), *(record(f"good{n}") for n in range(13))]
    first, *rest = names([*large, *dark, *others])
    assert first == "large0"
    assert {name.rstrip("0123456789") for name in rest[:2]} == {"dark", "missing"}


def test_nothing_is_suggested_that_is_done_or_that_nothing_is_known_of():
    done = replace(record("a", 0.5), corrected=True), replace(record("b", 0.5), same_as_atlas="b")
    assert names([*done, record("c", None)]) == names([]) == []
    flagged = [record(name, None, 0, doubts=("Not found.",)) for name in "def"]
    assert names([*done, *flagged]) == ["d", "e", "f"]
