from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import soxr

import earwitness as ew
from earwitness.augmentation.voices import RATE
from earwitness.backend.back_end import Method
from earwitness.runtime.errors import AudioError, ListError, ModelError

methods = pytest.mark.parametrize("method", [*get_args(Method.__value__), "gmm-ubm"])


@methods
def test_a_score_does_not_depend_on_the_other_trials(system, testing, protocol, method, monkeypatch):
    trials, enrolment = protocol
    together = system.score(testing, trials, enrolment, method=method)
    assert together.table.select("model", "test", "key").rows() == trials
    assert ew.evaluate(together).eer < 0.15
    alone = system.score(testing, [trials[37]] * 10, enrolment, method=method).values
    np.testing.assert_allclose(alone, together.values[37], atol=1e-3)
    monkeypatch.setenv("EARWITNESS_THREADS", "5")  # which cuts the recordings into batches of five or fewer
    backwards = system.score(testing[::-1], trials[::-1], enrolment, method=method)
    np.testing.assert_allclose(backwards.values[::-1], together.values, atol=1e-3)


def test_gmm_ubm_scores_more_speakers_than_it_holds_at_a_time(system, testing, rng):
    """With 4,096 Gaussians, 546 adapted speakers fill the 512 MiB that are allowed."""
    subsystem = system.model.subsystems["main"]
    ubm = subsystem.extractor.ubm
    variances = np.repeat(ubm.covariances, 128, axis=0)
    means = rng.normal(np.repeat(ubm.means, 128, axis=0), np.sqrt(variances))
    extractor = replace(subsystem.extractor, ubm=type(ubm)(np.repeat(ubm.weights / 128, 128), means, variances))
    large = ew.System(replace(system.model, subsystems={"main": replace(subsystem, extractor=extractor)}))
    audio = {str(at): (testing[at].audio.read(RATE)[RATE : RATE * 3 // 2], RATE) for at in range(7)}

    def scores(count):
        enrolment = {f"model{at:03}": [str(at % 7)] for at in range(count)}
        trials = [(model, str(at % 7 // 2)) for at, model in enumerate(enrolment)]
        return large.score(audio, trials, enrolment, method="gmm-ubm").values

    expected = scores(7)
    assert len(set(expected.round(3))) > 3
    np.testing.assert_allclose(scores(7 * 79), np.tile(expected, 79), atol=1e-4)


def test_stored_embeddings_score_as_the_audio_does(tmp_path, system, testing, protocol, caplog):
    embeddings = system.embed(testing)
    embeddings.save(tmp_path / "ours.npz")
    np.testing.assert_allclose(
        system.score(tmp_path / "ours.npz", *protocol).values, system.score(testing, *protocol).values
    )
    np.savez(tmp_path / "bare.npz", ids=embeddings.ids, embeddings=embeddings.vectors)
    bare, from_audio = (
        system.score(data, *protocol, calibrated=False).values for data in (tmp_path / "bare.npz", testing)
    )
    np.testing.assert_allclose(bare, from_audio)
    assert "bare.npz: has no seconds" in caplog.text


@pytest.mark.parametrize("method", ["ud", "ud-exact", "rs-mi"])
def test_posterior_uncertainty_comes_from_counts_or_stored_covariances(system, testing, protocol, method):
    embeddings = system.embed(testing, covariances=True)

    def scores(source="posterior", **missing):
        settings = {"scoring.uncertainty": source, "scoring.propagation": "pln"}
        return system.score(embeddings.replace(**missing), *protocol, method=method, settings=settings).values

    np.testing.assert_allclose(scores(counts=None), scores(covariances=None), atol=1e-3)
    assert np.abs(scores() - scores("duration")).max() > 0.1
    with pytest.raises(ModelError, match="neither the counts nor the covariances"):
        scores(counts=None, covariances=None)
    with pytest.raises(ew.EarwitnessError, match=r"only scoring\.\* settings"):
        system.score(embeddings, *protocol, settings={"ubm.components": 4})


def test_covariances_shrink_with_more_speech(system, speech):
    embeddings = system.embed({"short": (speech[:RATE], RATE), "long": (speech, RATE)}, covariances=True)
    short, long = np.linalg.eigvalsh(embeddings.covariances)
    assert (long > 0).all() and (long < short).all() and (short < 1).all()
    assert 0.5 < embeddings.seconds[0] < 1 < 4 < embeddings.seconds[1] < 6
    assert system.embed((speech, RATE)).covariances is None


def test_gain_offset_and_rate_barely_move_a_score(system, speech, testing):
    forms = {
        "plain": (speech, RATE),
        "quiet": (speech / 31.6, RATE),
        "offset": (speech + 0.1, RATE),
        "stereo": (np.tile(soxr.resample(speech, RATE, 48_000), (2, 1)), 48_000),
        "narrow": (soxr.resample(speech, RATE, 8_000), 8_000),
    }
    scores = system.score(forms | {"model": testing[1].audio}, [("model", name) for name in forms]).values
    np.testing.assert_allclose(scores[1:4], scores[0], atol=0.2)
    assert np.isfinite(scores[4])


@methods
def test_no_speech_is_no_evidence_and_is_named(system, speech, testing, method, caplog):
    audio = {"a": (speech, RATE), "b": testing[1].audio, "hush": (np.zeros(RATE), RATE), "blip": (speech[:50], RATE)}
    enrolment = {"a": ["a"], "mixed": ["hush", "a"], "mute": ["hush"]}
    trials = [("a", "b"), ("mixed", "b"), ("a", "blip"), ("mute", "b"), ("mute", "hush")]
    scores = system.score(audio, trials, enrolment, method=method).values
    assert scores[0] == pytest.approx(scores[1]) != 0
    assert scores[2:].tolist() == [0, 0, 0]
    for words in ("hush", "blip", "0.1 s", "3 of the trials score 0", "mute b"):
        assert words in caplog.text
    assert system.score(audio, [("hush", "hush")], method=method).values.tolist() == [0]


def test_narrow_band_pairs_cannot_match_until_the_model_is_calibrated_on_them(system, testing, protocol, caplog):
    narrow = {recording.id: (recording.audio.read(8000), 8000) for recording in testing}
    scores = system.score(narrow, *protocol)
    assert np.abs(scores.values).max() < 1
    assert "144 trials have audio unlike any" in caplog.text
    assert ew.evaluate(system.score(narrow, *protocol, calibrated=False)).eer < 0.3
    assert system.calibrate(narrow, *protocol).score(narrow, *protocol).values.max() > 1


def test_embedding_nothing_but_silence_is_an_error(system):
    with pytest.raises(ew.EarwitnessError, match=r"0\.1 s, in hush"):
        system.embed({"hush": (np.zeros(0), RATE)})


def test_an_unreadable_file_stops_scoring_unless_it_may_be_skipped(tmp_path, system, speech, caplog):
    (tmp_path / "corrupt.wav").write_text("not audio")
    audio, trials = {"a": (speech, RATE), "b": tmp_path / "corrupt.wav"}, [("a", "b"), ("a", "a")]
    with pytest.raises(AudioError, match=r"corrupt\.wav"):
        system.score(audio, trials)
    assert system.score(audio, trials[1:]).values[0] > 0
    assert (system.score(audio, trials, skip_unreadable=True).values > 0).tolist() == [False, True]
    assert "corrupt.wav" in caplog.text


def test_missing_ids_are_listed(system, testing, protocol):
    trials, enrolment = protocol
    with pytest.raises(ListError, match="not in the data: x0, x1, x2, x3, x4 and 2 more"):
        system.score(testing, [(trials[0][0], f"x{at}") for at in range(7)], enrolment)
    with pytest.raises(ListError, match="not in the enrolment list: nobody"):
        system.score(testing, [("nobody", trials[0][1])], enrolment)
    with pytest.raises(ListError, match="is an enrolment list needed"):
        system.score(testing, trials)


def test_files_answer_to_short_names_only_where_those_are_unique(system, speech):
    audio = dict.fromkeys(["a/x.wav", "b/x.wav", "b/y.wav"], (speech, RATE))
    assert len(system.score(audio, [("a/x", "y")])) == 1
    with pytest.raises(ListError, match="not in the data: x"):
        system.score(audio, [("y", "x")])


def test_embeddings_of_another_size_or_model_are_refused(system, testing, protocol):
    embeddings = system.embed(testing)
    with pytest.raises(ModelError, match="has 5 dimensions, but the model takes 30"):
        system.score(embeddings.replace(vectors=embeddings.vectors[:, :5]), *protocol)
    with pytest.raises(ModelError, match="was not made by"):
        system.score(embeddings.replace(extractor="another"), *protocol)


def test_threads_may_share_a_system(files, testing):
    system = ew.load(files / "model.safetensors")
    with ThreadPoolExecutor(4) as pool:
        vectors = list(pool.map(lambda recording: system.embed([recording]).vectors[0], testing[:12]))
    np.testing.assert_allclose(vectors, system.embed(testing[:12]).vectors, atol=1e-3)
    with pytest.raises(ValueError, match="read-only"):
        system.model.extractors[0].ubm.means[0] = 0
