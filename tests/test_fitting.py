"""The fit that `setup` makes: the speech that it chooses, its folds, its checkpoints and its spoof detector."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from test_encoders import graph, spectrum

import earwitness as ew
from earwitness.augmentation.voices import RATE, simulate
from earwitness.backend.cross_validation import corpus_clusters, likely_genders
from earwitness.backend.examples import TrainingExamples
from earwitness.training.selection import select_speech


def corpus_of(prefix, speakers, sessions, lengths):
    """Return recordings of these lengths in every session. Choosing reads only how long they are."""
    samples = {seconds: ew.Audio((np.zeros(round(8000 * seconds), np.float32), 8000)) for seconds in lengths}
    return [
        ew.Recording(f"{prefix}{speaker}-{session}-{at}", samples[seconds], f"{prefix}{speaker}", session)
        for speaker in range(speakers)
        for session in sessions
        for at, seconds in enumerate(lengths)
    ]


def seconds_by_session(recordings):
    totals = Counter()
    for recording in recordings:
        totals[recording.speaker, recording.session] += recording.audio.end - recording.audio.start
    return totals


def test_every_corpus_gives_speakers_and_those_with_sessions_give_most():
    readers, crowd, few = (
        corpus_of("r", 60, "abcd", [12] * 4),
        corpus_of("c", 900, [None], [8] * 4),
        corpus_of("f", 30, "a", [3, 3]),
    )
    spoofs = [replace(recording, id=f"fake {recording.id}", attack="A") for recording in corpus_of("r", 5, "e", [9])]
    chosen = select_speech([readers + spoofs, crowd, few])
    totals = list(map(seconds_by_session, chosen))
    assert [len({speaker for speaker, _ in part}) for part in totals] == [60, 390, 30]
    assert [Counter(part.values()) for part in totals] == [{30: 48 * 3, 20: 12}, {20: 390}, {6: 30}]
    assert not any(recording.attack for recording in chosen[0])


def test_one_long_span_gives_two_that_neither_overlap_nor_leave_it():
    (recording,) = corpus_of("s", 1, "a", [90])
    (spans,) = select_speech([[replace(recording, audio=replace(recording.audio, start=40, end=56))]])
    assert [(span.audio.start, span.audio.end) for span in spans] == [(40, 48), (48, 56)]


def test_unlabelled_speech_is_refused_and_an_unreadable_file_is_left_for_training_to_name(tmp_path):
    (tmp_path / "broken.wav").write_bytes(b"no audio")
    broken = ew.Recording("broken", ew.Audio.of(tmp_path / "broken.wav"), "someone")
    assert [recording.id for recording in select_speech([[broken]])[0]] == ["broken"]
    with pytest.raises(ew.EarwitnessError, match="no speaker is given for broken"):
        select_speech([[replace(broken, speaker=None)]])


def test_each_corpus_is_one_cluster_without_the_folds_speakers(rng):
    names = [f"{at:02}" for at in range(60)]
    examples = TrainingExamples.of(rng.normal(size=(60, 2)), names)
    corpora = [names[:15], names[10:55], [*names[55:], "absent"]]
    clusters = corpus_clusters(examples, [np.array(names[:2]), np.array(names[50:52])], corpora)
    assert [cluster.tolist() for cluster in clusters] == [names[15:50] + names[52:55], names[2:15]]


def test_speakers_with_no_gender_get_the_nearer_one_if_both_are_known(rng):
    truth, names = np.array(["f", "m"] * 20), [f"{at:02}" for at in range(40)]
    vectors = rng.normal(size=(40, 8)) + np.where(truth == "f", 2, -2)[:, None]
    labels = ["m", *truth[1:10], *[""] * 30]
    assert list(likely_genders(TrainingExamples.of(vectors, names, genders=labels)).values()) == ["m", *truth[1:]]
    labels = ["f", *[""] * 39]
    assert list(likely_genders(TrainingExamples.of(vectors, names, genders=labels)).values()) == labels


def test_an_uncentred_back_end_gives_fishers_z_of_the_encoders_own_cosines(training, testing):
    settings = {"augmentation.channels": 0, "calibration.folds": 0, "backend.channel_weight": 0, "copies.seconds": []}
    system = ew.train(training, recipe="neural", extractor=spectrum, settings=settings)
    table = system.embed(testing[:6])
    units = table.vectors / np.linalg.norm(table.vectors, axis=1, keepdims=True)
    scores = system.score(table, [(table.ids[0], name) for name in table.ids]).values
    np.testing.assert_allclose(np.tanh(scores), units @ units[0], atol=2e-4)
    assert np.isfinite(scores).all()


def test_shared_conditions_resume_from_their_checkpoints(tmp_path):
    calls, corpus = [], simulate(40, sessions=2, files=1, seconds=1.5, seed=4)

    def counted(samples):
        calls.append(len(samples))
        return spectrum(samples)

    settings = {"augmentation.channels": 0, "calibration.conditions": 2, "copies.seconds": []}
    first = ew.train(corpus, extractor=counted, settings=settings, resume=tmp_path)
    calls.clear()
    assert ew.train(corpus, extractor=counted, settings=settings, resume=tmp_path).fingerprint == first.fingerprint
    assert set(calls) == {3 * RATE}  # the voice by which a model recognises its encoder


def test_setups_model_has_the_bundled_spoof_detector(tmp_path, training, testing):
    (tmp_path / "encoder.onnx").write_bytes(graph())
    system = ew.setup(training[:12], encoder=tmp_path / "encoder.onnx", out=tmp_path / "model.safetensors")
    ours, bundled = (model.embed(testing[:3]).genuine for model in (system, ew.load("bundled")))
    np.testing.assert_allclose(ours, bundled)
    assert system.model.checks_spoofs
