"""Evidence short of the threshold is inconclusive, and thresholds can be chosen from scores and given to verdicts."""

import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from released.observations import AUDIO, FOLDER, load_model

import earwitness as ew

MODEL = FOLDER / "models/default.safetensors"
SCORES = st.lists(st.integers(-4, 4), min_size=1, max_size=40)


@pytest.fixture(scope="module")
def small():
    return load_model("default")


def test_evidence_in_favour_is_inconclusive_and_evidence_against_is_a_reject(guarded, testing, testing_spoofs):
    table = guarded.embed(testing)
    rows = [table[name] for name in table.ids[table.seconds >= 4]]
    verdicts = [guarded.compare(known, test, threshold=50) for known in rows[:4] for test in rows if test is not known]
    assert {(v.llr > 0, v.decision) for v in verdicts if v.spoof_llr > 0} == {(True, "inconclusive"), (False, "reject")}
    assert all("short of the threshold" in v.reason for v in verdicts if v.decision == "inconclusive")
    spoofed = guarded.compare(testing[1].audio, testing_spoofs[0].audio, threshold=50)
    assert (spoofed.decision, spoofed.reason) == ("reject", "likely synthetic")


def test_a_threshold_is_on_the_scale_of_scores_and_rises_for_identify(small, tmp_path):
    table = small.embed({name: AUDIO[name] for name in ("ann1", "ann3", "bob1")})
    known, test, score = table["ann1"], table["ann3"], small.score(table, [("ann1", "ann3")]).values[0]
    store = ew.Voiceprints(tmp_path / "store", small)
    store.enroll("ann", known)
    for threshold, is_accept in ((score - 0.01, True), (score + 0.01, False)):
        for verdict in (
            small.compare(known, test, threshold=threshold),
            store.verify("ann", test, threshold=threshold),
            store.identify(test, threshold=threshold),
        ):
            assert (bool(verdict), verdict.threshold) == (is_accept, pytest.approx(threshold))
    store.enroll("bob", table["bob1"])
    assert store.identify(test, threshold=0).threshold == pytest.approx(math.log(2 * 0.8 + 0.2))
    for options, cause in (({"threshold": 0, "costs": ew.Costs()}, "not both"), ({"threshold": math.nan}, "finite")):
        with pytest.raises(ew.EarwitnessError, match=cause):
            small.compare(known, test, **options)


def test_the_threshold_on_the_command_line(run):
    assert run("enroll", "ann", AUDIO["ann1"], "--model", MODEL)[0] == 0
    for command in (("compare", AUDIO["ann1"]), ("verify", "ann"), ("identify",)):
        arguments = (*command, AUDIO["ann3"], "--model", MODEL, "--threshold")
        assert [run(*arguments, threshold)[0] for threshold in (-1, 50)] == [0, 3]
        for option in (("--prior", 0.01), ("--miss-cost", 1), ("--false-alarm-cost", 2)):
            status, _, error = run(*arguments, 1, *option)
            assert status == 2 and "not both" in error


@given(SCORES, SCORES, st.sampled_from([0.001, 0.05, 0.1, 0.25, 1 / 3, 0.5, 0.9]))
def test_the_chosen_threshold_is_the_lowest_that_keeps_the_rate_despite_ties(targets, nontargets, rate):
    point = ew.Roc(targets, nontargets).at_false_accept_rate(rate)
    assert point.false_accept_rate == np.mean(np.array(nontargets) >= point.threshold) <= rate
    assert point.false_reject_rate == np.mean(np.array(targets) < point.threshold)
    assert all(
        np.mean(np.array(nontargets) >= lower) > rate for lower in targets + nontargets if lower < point.threshold
    )
    assert point.too_few_trials == (len(nontargets) < 3 / rate)


def test_evaluate_reports_operating_points_in_every_form(run, tmp_path):
    trials = [("target", 80.5 + at) for at in range(20)] + [("nontarget", at) for at in range(100)]
    scores, key, page = tmp_path / "scores", tmp_path / "key", tmp_path / "page.html"
    scores.write_text("".join(f"m{at % 20} t{at} {score}\n" for at, (_, score) in enumerate(trials)))
    key.write_text("".join(f"m{at % 20} t{at} {label}\n" for at, (label, _) in enumerate(trials)))
    command = ("evaluate", scores, "--key", key)

    figures = json.loads(run(*command, "--false-accept-rate", 0.1, "--threshold", 95, "--json")[1])
    errors = {"false_accept_rate": 0.05, "false_reject_rate": 0.75, "false_accepts": 5, "false_rejects": 15}
    assert figures["at_threshold"] == {"threshold": 95, **errors}
    chosen = figures["at_false_accept_rate"]
    assert (chosen["threshold"], chosen["false_accepts"], chosen["too_few_trials"]) == (89.5, 10, False)
    assert "at_threshold" not in json.loads(run(*command, "--json")[1])

    for more in ((), ("--against", scores, "--resamples", 10)):
        text = run(*command, "--false-accept-rate", 0.001, "--threshold", 95, "--report", page, *more)[1]
        for shown in (text, page.read_text(encoding="utf-8")):
            assert all(part in shown for part in ("0.1% false accepts", "99.5", "needs 3,000 non-targets", "75% (15)"))
    for option in (("--false-accept-rate", 0), ("--false-accept-rate", 5), ("--threshold", "inf")):
        assert run(*command, *option)[0] == 2
