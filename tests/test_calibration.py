from dataclasses import replace
from itertools import combinations, compress

import numpy as np
import pytest
from conftest import SMALL

import earwitness as ew
from earwitness.augmentation.voices import RATE, simulate
from earwitness.backend.back_end import ScoringSettings, UncertainEmbeddings
from earwitness.backend.calibration import KNEE_SECONDS, LabelledScores, train_calibrator
from earwitness.backend.cross_validation import speaker_folds
from earwitness.backend.scoring import Pairs
from earwitness.runtime.cache import Cache
from earwitness.training.back_ends import train_group
from earwitness.training.from_audio import audio_training_data
from earwitness.training.shared_conditions import CalibrationSpeech


def extraction_of(recordings, recipe, folder, held_out=()):
    """Train the extractor as `train` does, and return it with its embeddings of the examples."""
    return audio_training_data(recordings, recipe, Cache(folder), "the corpus", {}).groups["main"](held_out)[0]


def folds_of(extraction, recipe, moved=False):
    """Return each fold's calibration trials, after moving the embeddings in the rows that `moved` flags."""
    vectors = extraction.examples.vectors
    examples = replace(extraction.examples, vectors=np.where(np.c_[moved], vectors[:, ::-1], vectors))
    return train_group(
        lambda _, fold=False: [extraction._replace(examples=examples)], recipe, CalibrationSpeech()
    ).folds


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
def test_calibration_trials_hold_speakers_out_and_never_meet_the_same_speech(tmp_path, rng, sessions):
    corpus = simulate(40, sessions=sessions, files=4 // sessions, seconds=3, seed=3)
    corpus += [replace(recording, id=f"again {recording.id}") for recording in corpus[::4]]
    recipe = ew.load_recipe("baseline", SMALL)
    extraction = extraction_of(corpus, recipe, tmp_path)
    examples = extraction.examples
    assert examples.seconds[examples.is_joined].sum() == pytest.approx(
        examples.seconds[examples.is_recording].sum() * 0.8, rel=0.02
    )

    # Distinct durations show which rows a trial is made of. A model is one row, or two joined segments.
    examples = replace(examples, seconds=examples.seconds + rng.uniform(0, 1e-3, len(examples)))
    rows_of = {seconds: [row] for row, seconds in enumerate(examples.seconds)}
    rows_of |= {
        examples.seconds[[*rows]].sum(): [*rows] for rows in combinations(np.flatnonzero(examples.is_joined), 2)
    }
    extraction = extraction._replace(examples=examples)
    folds = folds_of(extraction, recipe)
    assert len(folds) == 2
    model = ew.train(corpus, recipe=recipe).model
    assert model.calibration
    assert model.provenance.calibration == LabelledScores.joined(folds).describe("cross-validated")

    for number, (scores, _, enrolment_seconds, test_seconds, *_) in enumerate(folds):
        models, tested = [rows_of[s] for s in enrolment_seconds], examples[np.ravel([rows_of[s] for s in test_seconds])]
        for end in (0, -1):
            enrolled = examples[np.array([rows[end] for rows in models])]
            assert not enrolled.is_recording.any() and not tested.is_recording.any()
            assert (enrolled.groups != tested.groups).all()
            assert sessions == 1 or (enrolled.sessions != tested.sessions).all()
            assert (enrolled.genders == tested.genders).all()
            assert enrolled.seconds.max() > 4

        # If the back end had learned from a tested speaker, moving them would change the other speakers' scores.
        speakers = np.unique(tested.speakers)
        for half in (speakers[::2], speakers[1::2]):
            moved = folds_of(extraction, recipe, np.isin(examples.speakers, half))
            others = ~np.isin(enrolled.speakers, half) & ~np.isin(tested.speakers, half)
            assert others.sum() > 50
            np.testing.assert_allclose(moved[number].scores[others], scores[others], atol=1e-6)
            assert np.abs(moved[1 - number].scores - folds[1 - number].scores).mean() > 0.01


def test_a_held_out_speaker_is_held_out_with_their_spoofs_and_augmentations(tmp_path, training, training_spoofs):
    settings = {"spoofing.verifier": "joint", "augmentation.speeds": [0.9], "augmentation.recordings": 1}
    recipe = ew.load_recipe("baseline", SMALL | settings | {"extractor.iterations": 1})
    extraction = extraction_of(training + training_spoofs, recipe, tmp_path)
    examples, folds = extraction.examples, folds_of(extraction, recipe)
    assert len(folds) == 2
    for number, speakers in enumerate(speaker_folds(examples, 2, recipe.seed)):
        held_out = np.array([name.startswith(tuple(speakers)) for name in examples.speakers])
        assert (len(speakers), len(set(examples.speakers[~held_out]))) == (20, 60)
        for kind in (examples.is_spoof, ~examples.is_spoof & ~np.isin(examples.speakers, speakers)):
            moved = folds_of(extraction, recipe, held_out & kind)
            np.testing.assert_array_equal(moved[number].scores, folds[number].scores)
            assert np.abs(moved[1 - number].scores - folds[1 - number].scores).mean() > 0.01


def test_a_folds_extractor_never_learns_from_its_speakers(tmp_path, training, trainings):
    settings = {"augmentation.speeds": [1.1], "augmentation.recordings": 1, "calibration.retrain": True}
    settings["augmentation.leave_out"] = ["babble"]  # all folds share the augmentations, and babble is of anyone
    recipe = ew.load_recipe("baseline", SMALL | settings | {"extractor.iterations": 1})
    ew.train(training, recipe=recipe)
    used = [
        [
            recording
            for shard, rows in zip(data.shards, data.used, strict=True)
            for recording in compress(shard.usable, rows)
        ]
        for data, _ in trainings
    ]
    assert list(map(len, used)) == [160, 80, 80]
    everyone, first, second = ({recording.speaker for recording in recordings} for recordings in used)
    assert first | second == everyone
    assert not first & second

    for held_out, (_, extractor) in zip((second, first), trainings[1:], strict=True):
        backwards = [
            replace(r, audio=ew.Audio((r.audio.read(RATE)[::-1].copy(), RATE))) if r.speaker in held_out else r
            for r in training
        ]
        np.testing.assert_equal(
            extraction_of(backwards, recipe, tmp_path, held_out).extractor.arrays(), extractor.arrays()
        )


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
    embeddings = system.embed(simulate(40, sessions=2, files=2, seconds=2, seed=3))
    # Each speaker has four single models and two of a whole session, and each meets the other session's two files.
    assert ew.train(embeddings).provenance.calibration.startswith(f"{40 * 6 * 2} target")


def test_two_speakers_give_raw_scores_and_a_note(training, caplog):
    assert ew.train(training[:6], settings=SMALL).model.calibration is None
    assert "too few to calibrate" in caplog.text


@pytest.mark.parametrize("method", ["cosine", "ud"])
def test_adaptive_s_norm_equals_its_definition(system, testing, method):
    backend, embeddings = system.model.subsystems["main"].backend, system.embed(testing[:7])
    # The cohort's uncertainty is rounded more coarsely than a model's, so give it durations that need no rounding.
    vectors, seconds, knee = backend.cohort.vectors, backend.cohort.seconds, backend.duration.knee
    propagated = backend.propagate(UncertainEmbeddings(vectors, seconds), ScoringSettings(weight=10))
    octaves = propagated.scales * np.diag(np.linalg.solve(backend.residual.within, propagated.shape)).mean()
    seconds = (seconds + knee) * octaves / np.resize([1, 1e-9], len(seconds)) - knee
    assert seconds.min() > 0
    backend = replace(backend, cohort=replace(backend.cohort, seconds=seconds))
    inputs, cohort = UncertainEmbeddings(embeddings.vectors, embeddings.seconds), UncertainEmbeddings(vectors, seconds)
    models, tests = inputs[np.arange(3)], inputs[np.arange(3, 7)]

    def matrix(left, right, top=0):
        shape, settings = (
            (len(left.vectors), len(right.vectors)),
            ScoringSettings(method=method, weight=10, cohort_top=top),
        )
        return backend.score(left, np.arange(shape[0]), right, Pairs.every(*shape), settings).reshape(shape)

    raw, by_model, by_test = (
        matrix(models, tests),
        np.sort(matrix(models, cohort))[:, -15:],
        np.sort(matrix(cohort, tests), 0)[-15:],
    )
    expected = (raw - by_model.mean(1)[:, None]) / by_model.std(1)[:, None] + (raw - by_test.mean(0)) / by_test.std(0)
    assert len(cohort.vectors) == 40
    np.testing.assert_allclose(matrix(models, tests, top=15), expected / 2, atol=1e-8)
