"""Arguments as scripts pass them."""

import numpy as np
import pytest
from formats.samples import AFFINE, anatomy

import atlasweave
from atlasweave import InputError
from atlasweave.library.store import open_library

IMAGE, LABELS = ((voxels, AFFINE) for voxels in anatomy())


@pytest.fixture
def library(quick, tmp_path):
    names = {np.int64(1): "liver", 2: 12}
    return atlasweave.build({7: (IMAGE, LABELS)}, tmp_path / "library", names=names)


def test_numbers_serve_as_names_and_subjects(library):
    images = [(anatomy(seed)[0], AFFINE) for seed in (1, 2)]
    atlasweave.add(library, images, [LABELS] * 2, name=np.array([8, 9]), subject=5)
    assert [atlas.subject for atlas in open_library(library.path).atlases] == [None, "5", "5"]
    assert atlasweave.remove(library, 8).atlases == ("7", "9")


def test_results_answer_to_names(library):
    results = atlasweave.segment(library, {3: IMAGE}, probabilities=True, formats=None)
    assert "3" in results and results[0] in results and "4" not in results
    np.testing.assert_array_equal(results["3"].probability("Liver") > 0.5, LABELS[0] == 1)
    np.testing.assert_array_equal(results["3"].mask("12"), LABELS[0] == 2)
    scores = atlasweave.evaluate(LABELS, LABELS, names={2: "spleen"}, structures=None)
    assert [summary.name for summary in scores.summaries] == ["label_1", "spleen"]


def test_wrong_kinds_of_argument_are_explained(library, tmp_path):
    for call, message in (
        (lambda: atlasweave.build({"a": "a.nii"}, tmp_path / "new"), "give a pair"),
        (lambda: atlasweave.build(tmp_path, tmp_path / "new", names={"liver": 1}), "by label id"),
        (lambda: atlasweave.segment(library, IMAGE, channel="T1"), "by its number"),
        (lambda: atlasweave.evaluate(atlasweave.segment(library, IMAGE), LABELS), "one of the"),
        (lambda: atlasweave.crossval({"a": (IMAGE, LABELS)}), "A path is needed"),
    ):
        with pytest.raises(InputError, match=message):
            call()
