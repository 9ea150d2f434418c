"""Verdicts under a detector that says little in favour: the veto, the spoof share, and large galleries."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
from released.observations import AUDIO, FOLDER, load_model
from test_verdicts import ANOTHER, MAY_BE_ANOTHER, SAME, SYNTHETIC, TOO_SHORT, constant_calibration, outcome_of

import earwitness as ew
from earwitness.spoofing.joint import least_llr, mixture_llr

MODEL = FOLDER / "models/default.safetensors"
HONEST = {"spoofing.spoof_share": 0.002, "decision.synthetic_below": -3}
UNSURE = "but the spoof check is too unsure for the share of spoofs expected"
MATCHES, MAY_MATCH = (("inconclusive", f"the voice {how}, {UNSURE}") for how in ("matches", "may match"))
DESPITE = "accept", "the same voice, despite some sign of synthesis"


@pytest.fixture(scope="module")
def crafted():
    """Return a function that makes a system and two stored embeddings, whose trial has the evidence given."""
    model, stored = load_model("default").model, ew.read_embeddings(FOLDER / "embeddings/default.npz")

    def craft(speaker_llr, spoof_llr, seconds=10, enrolled_llr=50.0, settings=HONEST, bound=40):
        calibration = constant_calibration(speaker_llr)
        calibrator = replace(calibration.calibrator, outliers=np.exp([-40.0, -bound]))
        calibration = replace(calibration, calibrator=calibrator)
        system = ew.System(replace(model, calibration=calibration, recipe=ew.load_recipe(model.recipe, settings)))
        known = stored["ann1"].replace(seconds=[10], genuine=[enrolled_llr], speakers=None)
        return system, known, stored["ann3"].replace(seconds=[seconds], genuine=[spoof_llr])

    return craft


@pytest.mark.parametrize(
    ("evidence", "options", "expected"),
    [
        # At a share of 0.002, the joint ratio is at most the spoof check's + 6.21, against a threshold of 4.60.
        ((9, 2), {}, SAME),
        ((9, 0), {}, SAME),
        ((9, -1), {}, SAME),
        ((9, -1.5), {}, DESPITE),
        ((9, -1.7), {}, MATCHES),
        ((9, -2.9), {}, MATCHES),
        ((9, -3.1), {}, SYNTHETIC),
        ((-9, -2.9), {}, ANOTHER),
        ((-9, -3.1), {}, SYNTHETIC),
        ((2, -0.5), {}, MAY_BE_ANOTHER),
        # The veto holds whatever the threshold and the share.
        ((9, -3.1), {"threshold": -5}, SYNTHETIC),
        ((9, -3.1), {"spoof_share": 1e-9}, SYNTHETIC),
        ((9, -2.9), {"spoof_share": 1e-9}, DESPITE),
        # An unsure spoof check is not put down to another speaker, or to too little speech.
        ((9, 1), {"spoof_share": 0.2}, MATCHES),
        ((9, 1, 3), {"spoof_share": 0.2}, MATCHES),
        ((9, -2.5), {"spoof_share": 0.5}, MATCHES),
        ((2, -2.5), {"spoof_share": 0.5}, MAY_MATCH),
        ((12, 1), {"costs": ew.Costs(1e-4)}, MATCHES),
        ((9, 1, 1.5), {}, TOO_SHORT),
        ((2, 1, 3), {}, TOO_SHORT),
    ],
)
def test_the_decision_follows_from_the_evidence_the_share_and_the_veto(crafted, evidence, options, expected):
    assert outcome_of(*crafted(*evidence), **options) == expected


def test_a_small_share_does_not_let_a_fake_past_a_recipe_with_no_veto(crafted):
    trial = crafted(9, -1.2, settings={})
    assert outcome_of(*trial, spoof_share=1e-4) == outcome_of(*trial) == SYNTHETIC
    assert outcome_of(*trial, threshold=0) == DESPITE


def test_an_enrolment_that_the_detector_knows_nothing_of_costs_little(crafted):
    sure, unsure = (system.compare(*pair) for system, *pair in (crafted(9, 1), crafted(9, 1, enrolled_llr=0.0)))
    assert unsure and 0 < sure.llr - unsure.llr < 0.03
    assert outcome_of(*crafted(9, 0, enrolled_llr=-2.9)) == SAME
    assert outcome_of(*crafted(9, 2, enrolled_llr=-9.0)) == SYNTHETIC


def test_the_detail_says_what_an_accept_would_take(crafted):
    def detail(*evidence, bound=40, **options):
        system, *pair = crafted(*evidence, bound=bound)
        return system.compare(*pair, **options).detail

    assert detail(9, 1, spoof_share=0.2) == "at a spoof share of 0.2, an accept needs a spoof check of +3.0 or more"
    assert outcome_of(*crafted(9, 3.05), spoof_share=0.2) == SAME
    assert "keeps the ratio below +7.2, whatever the voice" in detail(8, 1, threshold=9)
    assert "stop at +6.0, so the threshold is out of its reach" in detail(20, 2, bound=6, threshold=7)
    assert detail(2, 1) is None
    assert "needs a spoof check above -1.6" in crafted(9, 1, bound=6)[0].describe()


@pytest.mark.parametrize("share", [1e-6, 0.002, 0.9])
def test_the_least_ratio_just_reaches_the_mixture(share):
    assert mixture_llr(7, least_llr(4.6, 7, share), share) == pytest.approx(4.6)
    assert least_llr(4.6, 1, share) == math.inf


def test_a_thousand_speakers_ask_more_of_the_voice_and_no_more_of_the_spoof_check(crafted, tmp_path):
    system, known, _ = crafted(0, 0, enrolled_llr=0.0)
    table = ew.Embeddings.joined([known.replace(ids=[at], counts=None) for at in range(1000)])
    ew.Voiceprints(tmp_path / "store", system).enroll_embeddings(table)

    def outcome(*evidence, **options):
        system, _, questioned = crafted(*evidence)
        found = ew.Voiceprints(tmp_path / "store", system).identify(questioned, **options)
        assert found.candidates[0].speaker_llr == pytest.approx(evidence[0])
        return found.decision, found.reason

    assert outcome(12, 0) == SAME  # ln(99 × 1,000) = 11.5
    assert outcome(11, 0) == ("inconclusive", "too little evidence to pick one of 1,000 speakers")
    assert outcome(12, 0, spoof_share=0.2) == MATCHES
    assert outcome(20, -3.1) == SYNTHETIC


def test_enrolment_and_detect_have_the_verdicts_veto(crafted, tmp_path):
    for llr, conclusion in ((-1, "no sign of synthesis"), (-2.9, "some sign of synthesis"), (-3.1, "likely synthetic")):
        system, _, recording = crafted(9, llr)
        assert system.detect(recording).table["conclusion"].to_list() == [conclusion]
        store = ew.Voiceprints(tmp_path / f"{llr}", system)
        if llr < -3:
            with pytest.raises(ew.EarwitnessError, match=conclusion):
                store.enroll("ann", recording)
        else:
            assert store.enroll("ann", recording).recordings == 1


def test_a_share_that_is_invalid_or_would_do_nothing_is_refused(crafted):
    system, *pair = crafted(9, 1)
    table, trials = ew.Embeddings.joined(pair), [("ann1", "ann3")]
    for share in (0, 1, -0.1, 5, math.nan, "0.1"):
        with pytest.raises(ew.EarwitnessError, match="between 0 and 1"):
            system.compare(*pair, spoof_share=share)
    with pytest.raises(ew.EarwitnessError, match="not both"):
        system.compare(*pair, spoof_share=0.1, spoof_check=False)
    with pytest.raises(ew.EarwitnessError, match="would be raw"):
        system.score(table, trials, spoof_share=0.1, calibrated=False)
    with pytest.raises(ew.EarwitnessError, match="has no spoof check"):
        load_model("baseline").compare(AUDIO["ann1"], AUDIO["ann3"], spoof_share=0.1)


def test_the_share_on_the_command_line(run, tmp_path):
    stored, model = FOLDER / "embeddings/default.npz", ("--model", MODEL)
    (tmp_path / "trials").write_text("ann1 ann3\n")
    scoring = ("score", stored, "--trials", tmp_path / "trials", "--out", tmp_path / "scores")
    assert run(*scoring, *model, "--spoof-share", 0.7)[0] == run("enroll", "ann", f"{stored}#ann1", *model)[0] == 0
    for command in (("compare", f"{stored}#ann1"), ("verify", "ann"), ("identify",)):
        arguments = (*command, f"{stored}#ann3", *model, "--json")
        verdict = json.loads(run(*arguments, "--spoof-share", 0.7)[1])
        assert verdict["llr"] == pytest.approx(mixture_llr(verdict["speaker_llr"], verdict["spoof_llr"], 0.7))
        assert verdict["llr"] == pytest.approx(ew.read_scores(tmp_path / "scores").values[0], abs=1e-3)
        others = (json.loads(run(*arguments, *more)[1])["spoof_share"] for more in ((), ("--no-spoof-check",)))
        assert [verdict["spoof_share"], *others] == [0.7, 0.2, None]
        assert run(*arguments, "--spoof-share", 1)[0] == 2
