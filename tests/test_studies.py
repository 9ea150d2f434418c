import numpy as np
import polars as pl
import pytest
from conftest import SMALL
from scipy.stats import multivariate_normal

import earwitness as ew
from earwitness.augmentation.voices import RATE
from earwitness.evaluation.metrics import Roc
from earwitness.extractors.statistics import Statistics
from earwitness.features.segments import Segment
from earwitness.studies.conditions import noise_levels, truncations

PAPER = SMALL | {"ubm.components": 16, "extractor.rank": 16, "backend.lda": 10, "copies.seconds": [0.5, 1]}


@pytest.fixture(scope="module")
def paper(training):
    return ew.train(training, recipe="saeidi-alku", settings=PAPER)


def figure(study, condition, system, column="eer", group="pooled"):
    return study.table.filter(group=group, condition=condition, system=system)[column].item()


def naive_oracle_figures(system, recordings, trials, enrolment, frames):
    """Return EER and minDCF of PLDA with uncertainty decoding, on tests cut to their first `frames` of speech.

        score = log N(t; μ + G (w − μ), T − G B + S) − log N(t; μ, T + S),   T = B + W,   G = B T⁻¹

    S is diag((v − v*)²) carried through the projection and length normalisation, with v* from the whole recording.
    """
    front_end, scores = system.recipe.features, {"target": [], "nontarget": []}
    speech = {recording.id: front_end.frames(recording.audio).values for recording in recordings}

    def statistics(subsystem, parts):
        normalised = [front_end.normalise(part) for part in parts]
        return Statistics.of(normalised, subsystem.extractor.ubm, subsystem.extractor.pruning)

    def ivectors(subsystem, parts):
        return subsystem.extractor.subspace.posterior(statistics(subsystem, parts)).means

    for model, test, key in trials:
        known = [speech[name] for name in enrolment[model]]
        gender = max(system.model.subsystems.values(), key=lambda s: statistics(s, known).log_likelihoods.sum())
        projection, plda = gender.backend.projection, gender.backend.residual
        w = gender.backend.transform(ivectors(gender, known)).mean(axis=0)
        short, whole = ivectors(gender, [speech[test][:frames], speech[test]])
        t = (short - projection.centre) @ projection.matrix
        uncertainty = projection.matrix.T @ np.diag((short - whole) ** 2) @ projection.matrix / (t @ t)
        w, t, total = w / np.linalg.norm(w), t / np.linalg.norm(t), plda.between + plda.within
        gain = plda.between @ np.linalg.inv(total)
        same = multivariate_normal(plda.mean + gain @ (w - plda.mean), total - gain @ plda.between + uncertainty)
        scores[key].append(same.logpdf(t) - multivariate_normal(plda.mean, total + uncertainty).logpdf(t))
    roc = Roc(np.array(scores["target"]), np.array(scores["nontarget"]))
    return [roc.eer(), roc.min_dcf(ew.Costs(0.001))]


def test_the_papers_recipe_has_its_sizes():
    recipe = ew.load_recipe("saeidi-alku")
    assert (recipe.features.size, recipe.features.window_ms, recipe.features.normalisation) == (60, 20, "warp")
    assert (recipe.ubm.components, recipe.ubm.per_gender, recipe.extractor.rank, recipe.backend.lda) == (
        2048,
        True,
        400,
        200,
    )
    assert recipe.backend.multi_duration and recipe.backend.wccn


def test_the_duration_study(paper, testing, protocol):
    study = ew.study_duration(paper, ew.Protocol.read(testing, *protocol), [0.5, 2], resamples=20)
    assert study.table["condition"].unique(maintain_order=True).to_list() == ["0.5 s", "2 s", "full", "average"]
    assert study.table["group"].unique(maintain_order=True).to_list() == ["pooled", "f", "m"]
    assert figure(study, "full", "PLDA", "targets", "f") == 12

    expected = ew.evaluate(paper.score(testing, *protocol, calibrated=False), costs=ew.Costs(0.001))
    assert [figure(study, "full", "PLDA", name) for name in ("eer", "min_dcf")] == pytest.approx(
        [expected.eer, expected.min_dcf]
    )
    for system, reference in (
        study.table.filter(pl.col("system").str.contains("oracle")).select("system", "reference").unique().rows()
    ):
        assert figure(study, "full", system) == pytest.approx(figure(study, "full", reference))
    assert figure(study, "0.5 s", "PLDA") > figure(study, "full", "PLDA")
    oracle, plain = (
        [figure(study, "0.5 s", system, name) for name in ("eer", "min_dcf")]
        for system in ("PLDA+UD oracle LN", "PLDA")
    )
    assert oracle == pytest.approx(naive_oracle_figures(paper, testing, *protocol, frames=50))
    assert oracle != pytest.approx(plain)
    assert figure(study, "average", "RS") == pytest.approx(
        np.mean([figure(study, c, "RS") for c in ("0.5 s", "2 s", "full")])
    )
    assert (study.table["eer_low"] <= study.table["eer_high"]).all()


def test_tests_shorter_than_the_longest_truncation_are_left_out(system, testing, protocol, caplog):
    short = [
        ew.Recording(recording.id, ew.Audio(recording.audio.source, 0, 1)) if at == 3 else recording
        for at, recording in enumerate(testing)
    ]
    study = ew.study_duration(system, ew.Protocol.read(short, *protocol), [3], resamples=10)
    assert figure(study, "full", "RS", "targets") == 23
    assert "1 of 24 tests have under 3 s" in caplog.text
    with pytest.raises(ew.EarwitnessError, match="24 of 24 tests have under 40 s"):
        ew.study_duration(system, ew.Protocol.read(testing, *protocol))


def test_truncation_comes_before_warping(paper, speech, rng):
    front_end, extractor = paper.recipe.features, paper.model.extractors[0]
    short, full = truncations([1]).segments(ew.Audio((speech, RATE)), lambda audio: Segment.of(audio, front_end), rng)
    vector, frames = extractor.embed([short]).vectors, full.speech.values
    before, after = (
        extractor.subspace.posterior(Statistics.of([warped], extractor.ubm, extractor.pruning)).means
        for warped in (front_end.normalise(frames[:100]), front_end.normalise(frames)[:100])
    )
    np.testing.assert_allclose(vector, before, atol=1e-4)
    assert np.abs(vector - after).max() > 0.1


@pytest.mark.parametrize("recorded", [False, True])
def test_noise_is_added_at_the_ratio_asked_for(rng, recorded):
    clean = np.r_[np.zeros(RATE), 0.2 * np.sin(np.arange(4 * RATE)), np.zeros(RATE)] + rng.normal(0, 1e-4, 6 * RATE)
    conditions = noise_levels([10, 0], (rng.normal(0, 0.3, 999), RATE) if recorded else None, RATE)
    segments = conditions.segments(ew.Audio((clean, RATE)), lambda audio: Segment.of(audio, ew.FrontEnd()), rng)
    *noisy, same = (segment.audio.read(RATE) for segment in segments)
    assert conditions.labels == ["0 dB", "10 dB", "clean"]
    np.testing.assert_allclose([10 * np.log10(0.02 / np.var(mixture - clean)) for mixture in noisy], [0, 10], atol=0.1)
    np.testing.assert_allclose(same, clean, atol=1e-7)


def test_both_studies_from_the_command_line(run, files, tmp_path):
    common = (
        "--test",
        files / "eval",
        "--trials",
        files / "trials.txt",
        "--enroll",
        files / "enroll.txt",
        "--resamples",
        10,
    )
    sizes = [f"--set={key}={value}" for key, value in PAPER.items()]
    status, out, err = run(
        "study", "duration", "--train", files / "train", *common, *sizes, "--durations", "1", "--out", tmp_path
    )
    assert status == 0
    assert "gives no genders" in err
    assert (tmp_path / "tables.txt").read_text() == out
    assert "RS+MI" in out and "minDCF (p = 0.001)" in out
    assert (tmp_path / "report.html").read_text(encoding="utf-8").count("<img") == 6

    assert (
        run(
            "study", "noise", "--model", tmp_path / "model.safetensors", *common, "--snrs", "0", "--out", tmp_path / "n"
        )[0]
        == 0
    )
    results = pl.read_csv(tmp_path / "n/results.csv").filter(system="Cosine")
    assert results["condition"].to_list() == ["0 dB", "clean", "average"]
    assert results["eer"][0] > results["eer"][1]
    assert "either --train" in run("study", "noise", *common, "--out", tmp_path)[2]
