import json

import numpy as np
import polars as pl
import pytest

import earwitness as ew
from earwitness.evaluation.resampling import Resampling, interval


def speaker_trials(rng, speakers=12, gap=3.0):
    """Two models and three tests a speaker. Speakers differ in how well they are recognised."""
    models, tests = np.indices((2 * speakers, 3 * speakers)).reshape(2, -1)
    is_target = models // 2 == tests // 3
    return models + 3 * speakers, tests, is_target, rng.normal(is_target * rng.normal(gap, 1, speakers)[tests // 3] - 1)


@pytest.mark.parametrize("convention", ["hull", "nearest", "interpolated"])
def test_a_draw_equals_repeating_its_speakers_trials(rng, convention):
    models, tests, is_target, scores = speaker_trials(rng)
    scores, costs = scores.round(1), ew.Costs(0.2)
    resampling = Resampling.of(models, tests, is_target, resamples=10)
    assert resampling.draws.shape == (12, 10)
    for draw, figures in zip(resampling.draws.T, resampling.figures(scores, costs, convention), strict=True):
        repeats = np.where(is_target, draw[tests // 3], draw[(models - 36) // 2] * draw[tests // 3]).astype(int)
        roc = ew.Roc(*(np.repeat(scores[kind], repeats[kind]) for kind in (is_target, ~is_target)))
        np.testing.assert_allclose(figures, [roc.eer(convention), roc.min_dcf(costs), roc.act_dcf(costs), roc.cllr()])


def test_a_recording_that_is_both_model_and_test_is_one_speaker(tmp_path, rng):
    pairs = [(a, b) for a in range(12) for b in range(a)]
    lines = (f"u{a} u{b} {rng.normal()} {'target' if a // 3 == b // 3 else 'nontarget'}\n" for a, b in pairs)
    (tmp_path / "scores").write_text("".join(lines))
    assert "of 4 speakers" in ew.compare_scores(tmp_path / "scores", tmp_path / "scores", resamples=10).method


def test_intervals_cover_the_populations_figure(rng):
    *_, is_target, scores = speaker_trials(rng, speakers=500)
    truth, covered = ew.Roc(scores[is_target], scores[~is_target]).cllr(), 0
    for _ in range(40):
        *trials, scores = speaker_trials(rng, speakers=30)
        low, high = interval(Resampling.of(*trials, resamples=100).figures(scores, ew.Costs()))[:, 3]
        covered += low < truth < high
    assert covered >= 34


def test_comparing_score_files_is_paired_and_ignores_their_order(tmp_path, rng, run):
    models, tests, is_target, scores = speaker_trials(rng, speakers=25)
    table = pl.DataFrame({"model": [f"m{m}" for m in models], "test": [f"t{t}" for t in tests], "score": scores})
    ew.Scores(table).save(tmp_path / "a")
    ew.Scores(table.with_columns(score=pl.Series(scores - 0.3 * is_target)).reverse()).save(tmp_path / "b")
    table.select("model", "test", key=pl.Series(np.where(is_target, "target", "nontarget"))).write_csv(tmp_path / "key")

    arguments = "evaluate", tmp_path / "a", "--key", tmp_path / "key", "--resamples", 200, "--against"
    result = json.loads(run(*arguments, tmp_path / "b", "--json", "--report", tmp_path / "r.html")[1])
    change = result["differences"]["eer"]
    assert change["difference"] == pytest.approx(result["eer"] - result["against"]["eer"])
    assert change["low"] < change["difference"] < change["high"] < 0
    assert "Is the difference real?" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert run(*arguments, tmp_path / "a")[1].count("unclear") == 4
    ew.Scores(table.head(50)).save(tmp_path / "c")
    assert "lacks trials" in run(*arguments, tmp_path / "c")[2]
