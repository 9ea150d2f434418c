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


def test_a_small_model_verifies_real_speakers():
    speech, settings = DATA / "speech", {"ubm.components": 128, "extractor.rank": 100}
    system = ew.train(ew.read_corpus(speech / "train.tsv")[::3], recipe="baseline", settings=settings)
    evaluation = ew.evaluate(
        system.score(speech / "eval/5s.tsv", speech / "eval/trials.txt", speech / "eval/enroll.txt")
    )
    assert evaluation.eer < 0.08
    assert evaluation.min_dcf < 0.5
