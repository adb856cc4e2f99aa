import numpy as np
import pytest

from atlasweave.methods.auto.doubts import seems_mirrored, trouble, unlikeness
from atlasweave.methods.auto.quality import QualityEstimator, Traits, projected

USUAL = Traits(volume_ml=100, grey=120, blur=-3, departure=-2, is_cut=False)


def estimator(dice=(0.9,) * 12, fits=((0.3, 40), (0.4, 42))):
    truths = [{1: USUAL._replace(volume_ml=ml)} for ml in (*np.linspace(80, 120, 11), 3000)]
    fits = [(*fit, 1) for fit in fits]
    return QualityEstimator.fit(truths, [{1: value} for value in dice], [{1: USUAL}], fits)


def test_confidence_is_the_usual_dice_and_falls_with_each_bad_sign():
    quality = estimator()
    assert quality.confidence(1, USUAL) == pytest.approx(0.9, abs=0.002)
    assert quality.confidence(1, USUAL._replace(blur=-3.5)) > 0.92
    for sign in {"blur": -2}, {"departure": -1.3}, {"volume_ml": 10}:
        assert 0.7 < quality.confidence(1, USUAL._replace(**sign)) < 0.82
    assert quality.confidence(1, USUAL._replace(volume_ml=10, is_cut=True)) == pytest.approx(0.9)


def test_of_two_results_the_likelier_one_counts_more():
    shares, usual = estimator().shares, {1: USUAL}
    assert shares(usual, usual) == {1: 0.5}
    assert shares(usual, {1: USUAL._replace(departure=-0.5)})[1] > 0.85
    assert (shares({}, usual), shares(usual, {})) == ({1: 0}, {1: 1})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"volume_ml": 500}, "implausibly large: 500 ml, against 84 to 120"),
        ({"volume_ml": 12.34}, "implausibly small: 12 ml"),
        ({"grey": 20}, "much darker"),
        ({"grey": 220}, "much brighter"),
        ({"blur": -1}, "outline is unclear"),
        ({"departure": -0.5}, "disagree on where it lies"),
    ],
)
def test_a_doubt_names_its_cause(changes, cause):
    assert cause in trouble(1, USUAL._replace(**changes), estimator())


@pytest.mark.parametrize(
    "changes", [{}, {"volume_ml": 170}, {"volume_ml": 9, "is_cut": True}, {"departure": -1.7}]
)
def test_ordinary_variation_raises_no_doubt(changes):
    assert trouble(1, USUAL._replace(**changes), estimator()) is None


def test_a_scan_is_unlike_the_library_by_its_votes_or_its_fit():
    assert not unlikeness(0.5, 43, estimator().fits)
    for agreement, mismatch in (0.01, 43), (0.04, 43), (0.5, 50):
        assert unlikeness(agreement, mismatch, estimator().fits)
    assert not unlikeness(0.04, 43, estimator(fits=[(0.06, 42)]).fits)


def test_one_failed_case_among_few_neither_lowers_confidence_nor_excuses_a_misfit():
    quality = estimator((0.85, 0.86, 0.1), [(0.2, 42), (0.2, 43), (0.1, 70)])
    assert quality.confidence(1, USUAL) > 0.8
    assert unlikeness(0.2, 66, quality.fits)


def test_a_slight_asymmetry_counts_only_where_many_atlases_agree_on_it():
    regular = np.linspace(0.001, 0.01, 10)
    assert seems_mirrored(-0.002, regular) and not seems_mirrored(0.0005, regular)
    assert not seems_mirrored(-0.002, regular[:4])
    assert not seems_mirrored(-0.002, np.ones(10))  # an anatomy that is not symmetric
    assert not seems_mirrored(-0.002, regular - 0.004)


def test_untested_cases_lose_the_share_of_error_that_tested_ones_lost():
    votes = {"tested": {1: 0.8}, "other": {1: 0.6, 2: 0.9}, "missed": {1: 0.0}}
    dice = projected(votes, {"tested": {1: 0.9}})
    assert dice["tested"] == {1: 0.9}
    assert dice["other"] == pytest.approx({1: 0.8, 2: 0.95}, abs=1e-4)
    assert dice["missed"] == {1: 0}
