from dataclasses import replace

import numpy as np
import pytest
from conftest import SMALL

import earwitness as ew
from earwitness.augmentation.voices import simulate
from earwitness.backend import cross_validation
from earwitness.backend.back_end import Backend, ScoringSettings, UncertainEmbeddings
from earwitness.backend.calibration import KNEE_SECONDS, LabelledScores, train_calibrator
from earwitness.backend.scoring import Pairs
from earwitness.system import extractor_training


def apply(calibrator, scores, enrolled, tested):
    rows = np.arange(len(scores))
    return calibrator(np.asarray(scores, float), Pairs(rows, rows), np.asarray(enrolled), np.asarray(tested))


@pytest.mark.parametrize("prior", [0.5, 0.1])
def test_a_planted_dependence_on_both_durations_is_recovered(rng, prior):
    is_target, enrolled, tested = (
        rng.random(150_000) < 0.3,
        rng.choice([2, 10, 60], 150_000),
        rng.choice([1, 3, 20], 150_000),
    )
    p, q = 1 / (enrolled + KNEE_SECONDS), 1 / (tested + KNEE_SECONDS)
    separation = 4 - 5 * p - 10 * q
    llrs = rng.normal(np.where(is_target, separation, -separation), np.sqrt(2 * separation))
    scores = (llrs - (3 * p - 8 * q)) / (0.1 + 0.3 * q + 2 * p * q)
    calibrator = train_calibrator(LabelledScores(scores, is_target, enrolled, tested), prior)
    assert np.std(apply(calibrator, scores, enrolled, tested) - llrs) < 0.15
    assert apply(calibrator, [5], [60], [20]) == pytest.approx(apply(calibrator, [5], [9000], [9000]))


def test_ratios_stay_finite_without_errors_and_useless_scores_are_refused(rng):
    is_target, seconds = np.arange(200) < 50, np.full(200, 5.0)
    perfect = train_calibrator(LabelledScores(np.where(is_target, 1.0, -1), is_target, seconds, seconds))
    np.testing.assert_allclose(apply(perfect, [1, -1], [5, 5], [5, 5]), [np.log(51), -np.log(151)], atol=1.1)
    with pytest.raises(ew.EarwitnessError, match="no higher than the non-targets"):
        train_calibrator(LabelledScores(rng.normal(np.where(is_target, -1.0, 1)), is_target, seconds, seconds))


def test_scores_are_calibrated_by_default_on_unseen_voices(system):
    corpus = simulate(40, sessions=3, files=1, seconds=2, seed=5)
    trials = [
        (a.id, b.id, a.speaker == b.speaker) for a in corpus for b in corpus if a.id < b.id and a.gender == b.gender
    ]
    embeddings = system.embed(corpus)
    calibrated = ew.evaluate(system.score(embeddings, trials))
    assert calibrated.cllr < calibrated.min_cllr + 0.15
    assert calibrated.cllr < ew.evaluate(system.score(embeddings, trials, calibrated=False)).cllr


def test_refitting_on_a_users_trials(tmp_path, system, testing, protocol, caplog):
    assert ew.evaluate(system.score(testing, *protocol, method="cosine")).cllr > 0.7
    assert "these scores are raw" in caplog.text
    system.calibrate(testing, *protocol, method="cosine").save(tmp_path / "model")
    refitted = ew.load(tmp_path / "model")
    evaluation = ew.evaluate(refitted.score(system.embed(testing), *protocol))
    assert evaluation.cllr < evaluation.min_cllr + 0.15
    assert refitted.recipe.scoring.method == "cosine" != system.recipe.scoring.method
    assert "24 target and 120 non-target given trials" in refitted.describe()
    with pytest.raises(ew.EarwitnessError, match="needs 10 target"):
        system.calibrate(testing, protocol[0][:20], protocol[1])


@pytest.mark.parametrize("sessions", [1, 2])
def test_calibration_trials_hold_speakers_out_and_never_meet_a_copy(monkeypatch, sessions):
    corpus = simulate(24, sessions=sessions, files=4 // sessions, seconds=3, seed=3)
    corpus += [replace(each, id=f"again {each.id}") for each in corpus[::4]]
    seen, folds = {}, []
    held_out_trials, train_backend, score = (
        cross_validation.held_out_trials,
        cross_validation.train_backend,
        Backend.score,
    )

    def remember(examples, *rest):
        seen["examples"] = examples
        return held_out_trials(examples, *rest)

    def watch_training(examples, settings):
        seen["trained on"] = set(examples.speakers)
        return train_backend(examples, settings)

    def watch_scoring(backend, enrolment, model_index, tests, pairs, settings):
        examples = seen["examples"][~seen["examples"].is_recording]
        row_of = {vector.tobytes(): row for row, vector in enumerate(examples.vectors)}
        enrolled, tested = (
            examples[np.array([row_of[v.tobytes()] for v in side.vectors])] for side in (enrolment, tests)
        )
        assert not seen["trained on"] & set(tested.speakers)
        for row, owner in enumerate(model_index):
            met = tested[pairs.tests[pairs.models == owner]]
            assert enrolled.groups[row] not in met.groups
            assert sessions == 1 or enrolled.sessions[row] not in met.sessions
            assert set(met.genders) == {enrolled.genders[row]}
        folds.append(enrolled)
        return score(backend, enrolment, model_index, tests, pairs, settings)

    monkeypatch.setattr("earwitness.system.stream_training.held_out_trials", remember)
    monkeypatch.setattr(cross_validation, "train_backend", watch_training)
    monkeypatch.setattr(Backend, "score", watch_scoring)
    assert ew.train(corpus, recipe="baseline", settings=SMALL).calibrators
    examples = seen["examples"]
    assert len(folds) == 2
    assert max(fold.seconds.max() for fold in folds) > 4
    assert examples.seconds[examples.is_joined].sum() == pytest.approx(
        examples.seconds[examples.is_recording].sum() * 0.8, rel=0.02
    )


def test_each_folds_extractor_never_hears_its_speakers(monkeypatch, training):
    frames, recordings, train_gmm, last_step = [], [], extractor_training.train_gmm, extractor_training.last_step

    def watch_ubm(sample, *rest):
        frames.append({frame.tobytes() for frame in sample})
        return train_gmm(sample, *rest)

    def watch_subspace(shards, *rest):
        recordings.append(sum(len(load()) for load in shards))
        return last_step(shards, *rest)

    monkeypatch.setattr(extractor_training, "train_gmm", watch_ubm)
    monkeypatch.setattr(extractor_training, "last_step", watch_subspace)
    versions = {"augmentation.speeds": [1.1], "augmentation.recordings": 1, "calibration.retrain": True}
    ew.train(training, recipe="baseline", settings=SMALL | versions | {"extractor.iterations": 1})
    everyone, first, second = frames
    assert first | second == everyone
    assert not first & second
    assert recordings == [160, 80, 80]


def test_lengths_at_which_targets_are_common_are_no_evidence(rng):
    is_target = np.arange(40_000) < 20_000
    seconds = np.where(rng.random(40_000) < np.where(is_target, 0.9, 0.1), 30.0, 2.0)
    calibrator = train_calibrator(
        LabelledScores(rng.normal(np.where(is_target, 2, -2), 2), is_target, seconds, seconds)
    )
    both = np.arange(2)
    np.testing.assert_allclose(calibrator(np.ones(2), Pairs(both, both), *[np.array([2.0, 30])] * 2), 1, atol=0.15)


def test_targets_that_sound_like_someone_else_bound_the_ratio(rng):
    is_target, seconds = np.arange(60_000) < 20_000, np.full(60_000, 5.0)
    scores = rng.normal(np.where(is_target & (rng.random(60_000) > 0.04), 8, -8), 4)
    calibrator = train_calibrator(LabelledScores(scores, is_target, seconds, seconds))
    assert calibrator.outliers[0] == pytest.approx(0.04, abs=0.005)
    lowest, middle, highest = apply(calibrator, [-1e9, 2, 1e9], [5] * 3, [5] * 3)
    assert [lowest, middle] == pytest.approx([np.log(0.04), np.log(0.04 + 0.96 * np.exp(2))], abs=0.15)
    assert highest <= np.log(40_002) + 1e-9


def test_embeddings_keep_the_sessions_that_calibration_must_cross(system):
    embeddings = system.embed(simulate(24, sessions=2, files=2, seconds=2, seed=3))
    # Each speaker has four single models and two of a whole session, and each meets the other session's two files.
    assert ew.train(embeddings).provenance.calibration.startswith(f"{24 * 6 * 2} target")


def test_two_speakers_give_raw_scores_and_a_note(training, caplog):
    assert ew.train(training[:6], settings=SMALL).calibrators == {}
    assert "too few to calibrate" in caplog.text


@pytest.mark.parametrize("method", ["cosine", "ud"])
def test_adaptive_s_norm_equals_its_definition(system, testing, method, monkeypatch):
    monkeypatch.setattr("earwitness.backend.back_end._COHORT_STEPS", 4)  # as any other enrolment is rounded
    backend, embeddings = replace(system.streams["main"].backend), system.embed(testing[:7])
    heard, cohort = (
        UncertainEmbeddings(embeddings.vectors, embeddings.seconds),
        UncertainEmbeddings(backend.cohort.vectors, backend.cohort.seconds),
    )
    models, tests = heard[np.arange(3)], heard[np.arange(3, 7)]

    def matrix(left, right, top=0):
        shape, settings = ((len(left.vectors), len(right.vectors)), ScoringSettings(method=method, cohort_top=top))
        return backend.score(left, np.arange(shape[0]), right, Pairs.every(*shape), settings).reshape(shape)

    raw, by_model, by_test = (
        matrix(models, tests),
        np.sort(matrix(models, cohort))[:, -15:],
        np.sort(matrix(cohort, tests), 0)[-15:],
    )
    expected = (raw - by_model.mean(1)[:, None]) / by_model.std(1)[:, None] + (raw - by_test.mean(0)) / by_test.std(0)
    assert len(cohort.vectors) == 40
    np.testing.assert_allclose(matrix(models, tests, top=15), expected / 2, atol=1e-8)
