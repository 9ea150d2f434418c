import base64
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llreval.cllr import cllr, min_cllr
from llreval.pav_rocch import PAV, ROCCH

import earwitness as ew
from earwitness import Costs, Roc

tied_scores = st.lists(st.integers(-6, 6).map(float), min_size=1, max_size=30).map(np.array)
costs = st.builds(Costs, st.floats(0.001, 0.999), st.floats(0.1, 10), st.floats(0.1, 10))


def naive_rates(targets, nontargets):
    thresholds = [*np.unique(np.r_[targets, nontargets]), np.inf]
    return np.array([[(targets < at).mean(), (nontargets >= at).mean()] for at in thresholds])


@given(tied_scores, tied_scores, costs)
def test_costs_equal_a_search_over_thresholds(targets, nontargets, costs):
    weights = np.array([costs.prior * costs.miss, (1 - costs.prior) * costs.false_alarm])
    threshold, roc = np.log(weights[1] / weights[0]), Roc(targets, nontargets)
    assert roc.min_dcf(costs) == pytest.approx((naive_rates(targets, nontargets) @ weights).min() / weights.min())
    actual = weights @ [(targets < threshold).mean(), (nontargets >= threshold).mean()]
    assert roc.act_dcf(costs) == pytest.approx(actual / weights.min())


@given(tied_scores, tied_scores)
def test_the_hull_eer_is_the_best_mixture_of_two_thresholds(targets, nontargets):
    rates = naive_rates(targets, nontargets)
    crossings = [
        a[0] + (b[0] - a[0]) * (a[1] - a[0]) / (b[0] - b[1] + a[1] - a[0])
        for a in rates[rates[:, 0] <= rates[:, 1]]
        for b in rates[rates[:, 0] > rates[:, 1]]
    ]
    roc = Roc(targets, nontargets)
    assert roc.eer() == pytest.approx(min(crossings), abs=1e-12)
    assert roc.eer() <= roc.eer("interpolated") + 1e-12
    assert roc.min_cllr() <= min(1, roc.cllr()) + 1e-12


@pytest.mark.parametrize("decimals", [0, 1, 9])
def test_agreement_with_llreval(rng, decimals):
    targets, nontargets = rng.normal(2, 2, 800).round(decimals), rng.normal(-2, 2, 5000).round(decimals)
    fit, roc = PAV(np.r_[targets, nontargets], np.repeat([1, 0], [800, 5000])), Roc(targets, nontargets)
    assert roc.eer() == pytest.approx(ROCCH(fit).EER(), abs=1e-6)
    assert roc.cllr() == pytest.approx(cllr(targets, nontargets), abs=1e-10)
    assert roc.min_cllr() == pytest.approx(min_cllr(fit), abs=1e-10)


def test_the_three_conventions_on_a_worked_example():
    # (misses, false alarms) pass (0, 1/2), (1/3, 1/2) and (1/3, 0); the hull skips the middle point.
    roc = Roc([1, 3, 4], [0, 2])
    assert roc.eer("nearest") == pytest.approx(5 / 12)
    assert roc.eer("interpolated") == pytest.approx(1 / 3)
    assert roc.eer("hull") == pytest.approx(1 / 5)


def test_scores_that_are_all_equal_are_useless_and_separate_ones_perfect():
    useless, perfect = Roc(np.zeros(5), np.zeros(9)), Roc([2, 3], [0, 1])
    assert [useless.eer(), useless.eer("nearest"), useless.eer("interpolated")] == [0.5] * 3
    assert [useless.min_dcf(), useless.cllr(), useless.min_cllr()] == pytest.approx([1, 1, 1])
    assert [perfect.eer(), perfect.eer("interpolated"), perfect.min_dcf(), perfect.min_cllr()] == [0] * 4


@pytest.mark.parametrize(
    ("targets", "nontargets", "cause"),
    [([], [1], "no target"), ([1], [], "no non-target"), ([1, np.nan], [0], "NaN"), ([1], [-np.inf, 0], "infinite")],
)
def test_unusable_scores_are_refused(targets, nontargets, cause):
    with pytest.raises(ew.EarwitnessError, match=cause):
        Roc(targets, nontargets)


def test_the_report_is_self_contained_and_keeps_names_as_text(tmp_path):
    (tmp_path / "scores").write_text("a x 2 target\na y 1 nontarget\nb x 3 nontarget\nb y 4 target\n")
    name = r"_<script>$\bad{$"
    ew.write_report(tmp_path / "report.html", {name: ew.evaluate(tmp_path / "scores")})
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "25.00%" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 4
    assert all(b"<svg" in base64.b64decode(source.removeprefix("data:image/svg+xml;base64,")) for source in sources)
