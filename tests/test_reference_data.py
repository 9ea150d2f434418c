"""Checks on real speech and published scores, which run when EARWITNESS_DATA names a folder that holds them."""

import os
from pathlib import Path

import pytest

import earwitness as ew

DATA = Path(os.environ.get("EARWITNESS_DATA") or "no reference data")
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="EARWITNESS_DATA names no folder of reference data")


def test_metrics_match_the_asvspoof_2019_verification_scores():
    evaluation = ew.evaluate(DATA / "scores/organisers-asv-eval.txt.gz")
    rates = [100 * evaluation.roc.eer(convention) for convention in ("nearest", "interpolated", "hull")]
    assert rates == pytest.approx([2.457784, 2.458101, 2.427844], abs=1e-6)
    assert [evaluation.cllr, evaluation.min_cllr] == pytest.approx([0.288369, 0.088899], abs=1e-6)


def test_metrics_match_a_countermeasures_scores():
    evaluation = ew.evaluate(DATA / "scores/rawgat-cm-eval.txt.gz", costs=ew.Costs(0.95, miss=1, false_alarm=10))
    rates = [100 * evaluation.roc.eer(convention) for convention in ("nearest", "hull")]
    assert rates == pytest.approx([1.060135, 1.052154], abs=1e-6)
    figures = [evaluation.min_dcf, evaluation.act_dcf, evaluation.cllr]
    assert figures == pytest.approx([0.029893, 0.044395, 0.066252], abs=1e-6)


def test_metrics_match_a_neural_verifiers_scores():
    evaluation = ew.evaluate(DATA / "scores/ecapa-aasist-eval.tsv.gz", column="asv", eer="interpolated")
    assert 100 * evaluation.eer == pytest.approx(1.638734, abs=1e-6)


def test_tandem_costs_match_the_challenges():
    scores = DATA / "scores"
    figures = ew.evaluate(scores / "rawgat-cm-eval.txt.gz", verifier=scores / "organisers-asv-eval.txt.gz").as_dict()
    names = ("min_tdcf_2019", "min_tdcf_2021", "cm_min_dcf", "cm_act_dcf")
    assert [figures[name] for name in names] == pytest.approx([0.033539, 0.094168, 0.029893, 0.044395], abs=1e-6)
    assert list(figures["attacks"]) == [f"A{number:02}" for number in range(7, 20)]


@pytest.mark.parametrize(
    ("weight", "expected"),
    [(0, [23.836127, 1.638734, 30.752012, 0.550121]), (1, [20.614525, 38.733706, 0.654331, 0.169533])],
)
def test_sasv_metrics_match_the_challenges(weight, expected):
    verifier, detector = (ew.read_scores(DATA / "scores/ecapa-aasist-eval.tsv.gz", name) for name in ("asv", "cm"))
    figures = ew.evaluate(
        ew.Scores(verifier.table.with_columns(score=verifier.values + weight * detector.values))
    ).as_dict()
    found = [*(100 * figures[name] for name in ("sasv_eer", "sv_eer", "spoof_eer")), figures["min_adcf"]]
    assert found == pytest.approx(expected, abs=1e-6)


def test_fusion_of_published_scores():
    fusion = ew.train_fusion(DATA / "scores/ecapa-aasist-dev.tsv.gz")
    assert ew.evaluate(fusion(DATA / "scores/ecapa-aasist-eval.tsv.gz")).as_dict()["sasv_eer"] < 0.015


def test_the_bundled_model_verifies_real_speakers_and_finds_known_spoofs():
    speech, system = DATA / "speech/eval", ew.load()
    scores = system.score(
        speech / "5s.tsv", ew.read_trials(speech / "trials.txt").table[:12_000], speech / "enroll.txt"
    )
    accepted, is_target = scores.values >= ew.Costs().threshold, (scores.table["key"] == "target").to_numpy()
    assert accepted[is_target].mean() > 0.45
    assert accepted[~is_target].mean() < 0.01
    known = [
        recording
        for recording in ew.read_corpus(DATA / "spoof/eval.tsv")[::10]
        if recording.attack in (None, *system.provenance.attacks)
    ]
    assert ew.evaluate(system.detect(known)).eer < 0.03


def test_a_small_model_verifies_real_speakers():
    speech, settings = DATA / "speech", {"ubm.components": 128, "extractor.rank": 100}
    system = ew.train(ew.read_corpus(speech / "train.tsv")[::3], recipe="baseline", settings=settings)
    evaluation = ew.evaluate(
        system.score(speech / "eval/5s.tsv", speech / "eval/trials.txt", speech / "eval/enroll.txt")
    )
    assert evaluation.eer < 0.08
    assert evaluation.min_dcf < 0.5
