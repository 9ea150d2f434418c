import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from conftest import SMALL

import earwitness as ew
from earwitness.augmentation.voices import RATE

PLAIN = {"streams": "none", "augmentation.channels": 0, "augmentation.speeds": [], "calibration.conditions": 0}
TINY = PLAIN | {"ubm.components": 8, "extractor.rank": 10, "extractor.iterations": 2}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ubm.covariance": "full", "ubm.components": 8},
        {"features.kind": "logmel", "features.deltas": 1, "features.normalisation": "mean-variance"},
        {"features.normalisation": "warp", "features.window_ms": 20},
        {"backend.lda": 20, "backend.wccn": True, "backend.plda_rank": 15},
        {"ubm.per_gender": True},
        {"extractor.session_rank": 10},
        {"streams.second.features.kind": "lfcc", "streams.second.extractor.rank": 20, "extractor.half_precision": True},
        {"scoring.method": "ud", "scoring.uncertainty": "posterior", "scoring.cohort_top": 20},
    ],
    ids=["plain", "full", "logmel", "warp", "lda", "gender", "jfa", "subsystems", "posterior"],
)
def test_every_kind_of_system_tells_voices_apart_and_survives_saving(tmp_path, training, testing, protocol, settings):
    system = ew.train(training, recipe="baseline", settings=SMALL | settings)
    scores = system.score(testing, *protocol)
    assert ew.evaluate(scores).eer < 0.15
    assert ew.evaluate(system.score(testing, *protocol, method="gmm-ubm")).eer < 0.2
    system.save(tmp_path / "model")
    loaded = ew.load(tmp_path / "model")
    assert (loaded.recipe, loaded.provenance) == (system.recipe, system.provenance)
    np.testing.assert_array_equal(loaded.score(testing, *protocol).values, scores.values)


def test_each_speaker_is_scored_in_the_subsystem_of_their_gender(training, testing, protocol):
    trials, enrolment = protocol
    settings = SMALL | {"streams.second.features.kind": "lfcc", "calibration.folds": 0}
    both = ew.train(training, recipe="baseline", settings=settings | {"ubm.per_gender": True}).score(
        testing, trials, enrolment, calibrated=False
    )
    genders = {recording.speaker: recording.gender for recording in testing}
    for gender in "fm":
        alone = ew.train([r for r in training if r.gender == gender], recipe="baseline", settings=settings)
        of_gender = np.array([genders[model] == gender for model, *_ in trials])
        np.testing.assert_allclose(
            both.values[of_gender],
            alone.score(testing, trials, enrolment, calibrated=False).values[of_gender],
            atol=1e-3,
        )


def test_the_model_depends_on_the_seed_but_not_on_the_threads(monkeypatch, training):
    augmentation = {"augmentation.channels": 1, "augmentation.recordings": 1, "calibration.conditions": 4}

    def trained(threads, seed):
        monkeypatch.setenv("EARWITNESS_THREADS", str(threads))
        return ew.train(training, settings=TINY | augmentation | {"seed": seed}).fingerprint

    assert trained(1, seed=0) == trained(3, seed=0) != trained(3, seed=1)


def test_the_cache_is_reused_until_the_audio_or_the_recipe_changes(tmp_path, files, monkeypatch, speech):
    corpus = shutil.copytree(files / "train", tmp_path / "corpus")
    for path in list(corpus.rglob("*.wav")):  # as FLAC, which goes through libsndfile and so can be counted
        soundfile.write(path, *soundfile.read(path), format="FLAC")
    decoded, open_file = [], soundfile.SoundFile.__init__
    monkeypatch.setattr(
        soundfile.SoundFile, "__init__", lambda *given, **options: decoded.append(1) or open_file(*given, **options)
    )

    def trained(cache=tmp_path / "cache", **settings):
        decoded.clear()
        return ew.train(
            corpus, recipe="baseline", settings=TINY | {"calibration.folds": 0} | settings, cache=cache
        ).provenance.extractor

    first = trained()
    assert len(decoded) == 120
    assert trained() == first
    assert not decoded
    soundfile.write(next(corpus.rglob("*.wav")), speech[: 4 * RATE], RATE, format="FLAC")
    changed = trained()
    assert 0 < len(decoded) < 30
    assert first != changed == trained(cache=None)
    for change in ({"features.preemphasis": 0.5}, {"ubm.pruning": 0.2}):
        assert changed != trained(**change) == trained(cache=None, **change)


def test_the_temporary_cache_is_removed(tmp_path, monkeypatch, training):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    ew.train(training, settings=TINY)
    assert not list(tmp_path.iterdir())


def test_unusable_recordings_are_named_skipped_and_counted(tmp_path, training, caplog):
    (tmp_path / "corrupt.wav").write_bytes(b"RIFF" + bytes(50))
    extra = [
        ew.Recording("corrupt", ew.Audio(tmp_path / "corrupt.wav"), "x"),
        ew.Recording("hush", ew.Audio((np.zeros(RATE), RATE)), "x"),
        replace(training[0], id="fake", attack="S1"),
    ]
    provenance = ew.train(training + extra, settings=TINY).provenance
    assert (provenance.recordings, provenance.skipped, provenance.speakers) == (120, 2, 40)
    for words in (
        "corrupt.wav: is not audio",
        "skipped 1 of 122",
        "hush",
        "not 122 and 1, so this model has no spoof check",
    ):
        assert words in caplog.text


def test_too_little_data_give_a_smaller_sound_model(training, testing, protocol, caplog):
    system = ew.train(training[:36], recipe="baseline")
    assert "Gaussians, not 512" in caplog.text
    assert "dimensions, not 200" in caplog.text
    assert ew.evaluate(system.score(testing, *protocol)).eer < 0.25


@pytest.mark.parametrize(
    ("speakers", "settings", "cause"),
    [
        ("abc", {}, "every speaker has one recording"),
        ("aaa", {}, "two speakers or more"),
        (["a", "a", None], {}, "no speaker is given for 2"),
        ("aab", {"ubm.per_gender": True}, "needs a gender"),
    ],
)
def test_hopeless_data_are_explained_before_any_audio_is_read(tmp_path, speakers, settings, cause, caplog):
    recordings = [
        ew.Recording(str(at), ew.Audio(tmp_path / f"{at}.wav"), name, gender="f" * at)
        for at, name in enumerate(speakers)
    ]
    with pytest.raises(ew.EarwitnessError, match=cause):
        ew.train(recordings, settings=settings)
    assert "skipped" not in caplog.text


def test_a_back_end_trained_on_stored_embeddings_equals_that_trained_on_audio(tmp_path, training, testing, protocol):
    # With leave_out, the system's back end would train on other vectors than those that it embeds.
    system = ew.train(training, recipe="baseline", settings=SMALL | {"extractor.leave_out": False})
    system.embed(training).save(tmp_path / "train.npz")
    ew.train(tmp_path / "train.npz", recipe="baseline").save(tmp_path / "model")
    backend, embeddings = ew.load(tmp_path / "model"), system.embed(testing)
    np.testing.assert_allclose(
        backend.score(embeddings, *protocol, calibrated=False).values,
        system.score(testing, *protocol, calibrated=False).values,
        atol=1e-3,
    )
    with pytest.raises(ew.EarwitnessError, match="takes embeddings and not audio"):
        backend.embed(testing)
