"""Every release must open `format1/library`, and label `format1/scan.nii.gz` well from it.

Release 0.1.0 built it from the first three of `phantom_cohort(4, size=24)`, and its derived arrays
were then deleted. The scan and its truth are the fourth.
"""

import shutil
from pathlib import Path

import pytest

import atlasweave

STORED = Path(__file__).parent / "format1"


def test_a_library_of_format_version_1_still_labels_a_scan(tmp_path):
    library = atlasweave.info(shutil.copytree(STORED / "library", tmp_path / "library"))
    assert library.atlases == ("phantom00", "phantom01", "phantom02")
    assert [own.id for own in library.structures] == [1, 2, 3, 5, 8]
    (result,) = atlasweave.segment(library, STORED / "scan.nii.gz")
    scores = atlasweave.evaluate((result.labels, result.affine), STORED / "truth.nii.gz")
    organs = zip(scores.summaries[:3], result.record.structures[:3], strict=True)
    for summary, measured in organs:
        assert summary.dice.mean > 0.8
        assert measured.confidence == pytest.approx(summary.dice.mean, abs=0.15)
