"""Every release must open `format1/library`, and label a phantom well from it.

Release 0.1.0 built it from the first three of `phantom_cohort(4, size=24)`, and its derived arrays
were then deleted. The tests label the fourth.

Release 0.2.0 made `format1-unet` likewise, from every third slice, with a U-Net of 400 steps.
"""

import shutil
from pathlib import Path

import pytest

import atlasweave
from atlasweave.evaluation.phantom import phantom_cohort

STORED = Path(__file__).parent / "format1"


def fourth_phantom(slice_step):
    """Its scan and its truth."""
    return [
        (own.voxels[..., ::slice_step], own.grid.affine * [1, 1, slice_step, 1])
        for own in phantom_cohort(4, size=24)[3]
    ]


def test_a_library_of_format_version_1_still_labels_a_scan(tmp_path):
    library = atlasweave.info(shutil.copytree(STORED / "library", tmp_path / "library"))
    assert library.atlases == ("phantom00", "phantom01", "phantom02")
    assert [own.id for own in library.structures] == [1, 2, 3, 5, 8]
    scan, truth = fourth_phantom(1)
    (result,) = atlasweave.segment(library, scan)
    scores = atlasweave.evaluate((result.labels, result.affine), truth)
    organs = zip(scores.summaries[:3], result.record.structures[:3], strict=True)
    for summary, measured in organs:
        assert summary.dice.mean > 0.8
        assert measured.confidence == pytest.approx(summary.dice.mean, abs=0.15)


def test_a_stored_unet_still_improves_on_the_corrector(tmp_path):
    stored, (scan, truth) = STORED.with_name("format1-unet"), fourth_phantom(3)
    library = shutil.copytree(stored / "library", tmp_path / "library")

    def dice(**options):
        (result,) = atlasweave.segment(library, scan, options=options)
        scores = atlasweave.evaluate((result.labels, result.affine), truth)
        return sum(own.dice.mean for own in scores.summaries[:3]) / 3

    assert dice() > max(0.89, dice(unet=False) + 0.02)
