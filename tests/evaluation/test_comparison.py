import pytest

from atlasweave.evaluation.comparison import Comparison, holm
from atlasweave.evaluation.results import Evaluation, ScanScores
from atlasweave.evaluation.scores import Score
from atlasweave.image.volumes import Structure
from atlasweave.report.plots import fraction_plot, volume_plot


def compared(first, second, subjects):
    def evaluation(dice):
        scans = [ScanScores(str(n), (Score(1, value, 0, 0, 1, 1),)) for n, value in enumerate(dice)]
        return Evaluation((Structure(1, "organ"),), tuple(scans))

    methods = {"old": evaluation(first), "new": evaluation(second)}
    return Comparison(methods, subjects, subjects).paired_tests("new", "old")[0]


def test_six_gains_in_six_pairs_have_the_exact_p():
    test = compared([0.5] * 6, [0.51, 0.52, 0.53, 0.54, 0.55, 0.56], "012345")
    assert (test.pairs, test.difference, test.p) == pytest.approx((6, 0.035, 2 / 2**6))


def test_one_persons_scans_make_one_pair():
    test = compared([0.5] * 6, [0.51, 0.52, 0.53, 0.54, 0.55, 0.56], ["01", "23", "45"])
    assert (test.pairs, test.p) == (3, 2 / 2**3)


@pytest.mark.filterwarnings("error")
def test_equal_methods_do_not_differ():
    assert compared([0.5, 0.7], [0.5, 0.7], "01").p == 1


def test_holm_matches_a_worked_example():
    assert holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


def test_boxes_hold_quartiles_and_name_their_outliers():
    samples = dict(zip("abcde", [0.0, 0.7, 0.8, 0.9, 1.0], strict=True))
    [(_, [box])] = fraction_plot("", [("organ", [samples])]).rows
    assert [box.low, *box.quartiles, box.high] == pytest.approx([0.7, 0.7, 0.8, 0.9, 1])
    assert box.outliers == [("a", 0)]


def test_volumes_lie_on_a_logarithmic_axis_without_zeros():
    plot = volume_plot(
        "", [("organ", [{"a": 10, "b": 0}]), ("tiny", [{"a": 2}]), ("no", [{"a": 0}])]
    )
    assert [label for label, _ in plot.rows] == ["organ", "tiny"]
    assert plot.rows[0][1][0].quartiles[1] == dict(plot.ticks)["10"] == 0.5
