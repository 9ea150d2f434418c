"""Files that earwitness 0.1.0 wrote still load, and give the scores that they gave then.

Text, counts and parameter fingerprints must be equal. Other numbers must agree to 1e-5, relative to the largest
magnitude in their array (for a single number, its own), or to 1 if that is smaller.

That holds on any processor for what is computed from stored embeddings. From audio it holds where the arithmetic
rounds as it did when the files were written. Elsewhere float32 features differ in their last bits, which can move a
Gaussian across the pruning threshold or swap two ranks in feature warping. With SSE kernels in place of AVX2, the
release itself differs from its pins by up to 3e-5, and by 1.1e-3 with warping, so other processors get wider bounds.
"""

import json
import shutil
from functools import cache

import numpy as np
import pytest
from released import observations as observe
from released.observations import AUDIO_MODELS, EMBEDDING_FILES, FOLDER, INPUT_FILES, STORES, load_model

import earwitness as ew
from earwitness.model.bundled import earlier_bundled_models

TOLERANCE = 1e-5
MODELS = [*AUDIO_MODELS, *INPUT_FILES]
GATED = ["default", "adapted"]


def tolerance_from_audio(kind):
    """The pins were written with other versions of Numba and NumPy, whose rounding moves a few pruned posteriors."""
    return 1e-2 if kind == "per-gender" else 1e-3


def expected(name):
    return json.loads((FOLDER / "expected" / f"{name}.json").read_text(encoding="utf-8"), object_hook=as_decided_now)


@cache
def fingerprints():
    """Map each parameter fingerprint, which the release gave as the fingerprint, to the model's whole one."""
    systems = [*map(load_model, MODELS), *(ew.load(model.path) for model in earlier_bundled_models())]
    return {system.model.parameter_fingerprint: system.fingerprint for system in systems}


def as_decided_now(pin):
    """Allow for three intended changes of decision and wording, none of which moves a ratio.

    The release rejected on evidence in favour that was short of the threshold, and had reasons of its own for
    narrow-band speech and for an accept after a spoof check.
    """
    pin = pin | {key: fingerprints()[pin[key]] for key in ("fingerprint", "model_fingerprint") if key in pin}
    if pin.get("decision") == "accept" and pin["spoof_llr"] is not None:
        return pin | {"reason": "the same voice, with no sign of synthesis"}
    if pin.get("reason") == "narrow-band speech, for which this model has no calibration":
        return pin | {"reason": "audio unlike any that this model was calibrated on"}
    if pin.get("reason") == "narrow-band speech on both sides, which holds too little of the voice":
        if pin["speech_seconds"] < 4:
            return pin | {"reason": "too little speech"}
        pin = pin | {"decision": "reject", "reason": "another speaker"}
    if pin.get("decision") == "reject" and pin["llr"] > 0 and pin["reason"] != "likely synthetic":
        doubt = "may be synthetic" if pin["reason"] == "may be synthetic" else "may be another speaker"
        return pin | {"decision": "inconclusive", "reason": f"evidence in favour, but short of the threshold; {doubt}"}
    return pin


def assert_same(actual, pinned, tolerance, where="pins"):
    if isinstance(pinned, dict):
        assert actual.keys() == pinned.keys(), where
        for key in pinned:
            assert_same(actual[key], pinned[key], tolerance, f"{where} / {key}")
    elif np.asarray(pinned).dtype.kind == "f":
        assert np.shape(actual) == np.shape(pinned), where
        scale = max(1, np.abs(pinned).max())
        np.testing.assert_allclose(actual, pinned, rtol=0, atol=tolerance * scale, err_msg=where)
    elif isinstance(pinned, list):
        for position, (got, wanted) in enumerate(zip(actual, pinned, strict=True)):
            assert_same(got, wanted, tolerance, f"{where} / {position}")
    else:
        assert actual == pinned, where


def copy_of_store(kind, folder, system):
    return ew.Voiceprints(shutil.copy(FOLDER / "stores" / f"{kind}.sqlite", folder), system)


@pytest.fixture
def as_gated(kind, monkeypatch):
    """Put silence in place of the speech that this model's music gate refused, since its pins are of no speech."""
    if kind in GATED:
        monkeypatch.setitem(observe.AUDIO, "short", observe.AUDIO["silence"])


@pytest.mark.parametrize("kind", GATED)
def test_speech_that_a_released_music_gate_refused_is_now_found(kind):
    pinned = expected(f"model-{kind}")["embeddings"]
    refused = [name for name, seconds in zip(pinned["ids"], pinned["seconds"], strict=True) if not seconds]
    assert refused == ["short", "tune", "silence"]
    assert load_model(kind).embed({name: observe.AUDIO[name] for name in refused}).has_speech.tolist() == [1, 0, 0]


@pytest.mark.parametrize("kind", MODELS)
def test_a_released_model_gives_its_scores_embeddings_and_verdicts(kind, as_gated):
    pinned = expected(f"model-{kind}")
    if kind in GATED:
        pinned["verdicts"]["ann1 short"]["audio_sha256"] = pinned["verdicts"]["ann1 silence"]["audio_sha256"]
    assert_same(observe.of_model(kind, load_model(kind)), pinned, tolerance_from_audio(kind))


@pytest.mark.parametrize("kind", MODELS)
def test_saving_a_released_model_again_keeps_its_scores_and_fingerprint(kind, as_gated, tmp_path):
    shutil.copy(FOLDER / "models/encoder.onnx", tmp_path)
    load_model(kind).save(tmp_path / "model")
    actual, pinned = observe.of_scoring(kind, load_model(kind, tmp_path / "model")), expected(f"model-{kind}")
    assert_same(actual, {key: pinned[key] for key in actual}, tolerance_from_audio(kind))


@pytest.mark.parametrize(("name", "kind"), EMBEDDING_FILES.items())
def test_released_embeddings_are_read_and_scored(name, kind):
    assert_same(observe.of_embeddings_file(name, load_model(kind)), expected(f"embeddings-{name}"), TOLERANCE)


@pytest.mark.parametrize("kind", STORES)
def test_a_released_store_verifies_and_identifies(kind, tmp_path):
    assert_same(
        observe.of_store(kind, copy_of_store(kind, tmp_path, load_model(kind))),
        expected(f"store-{kind}"),
        tolerance_from_audio(kind),
    )


@pytest.mark.parametrize("kind", STORES)
def test_a_released_store_can_be_changed(kind, tmp_path):
    voiceprints, speech = copy_of_store(kind, tmp_path, load_model(kind)), observe.speech_for(kind)
    assert voiceprints.enroll("bob", speech["bob1"], speech["bob2"], force=True).recordings == 2
    voiceprints.forget("narrow")
    assert [speaker.name for speaker in voiceprints.speakers()] == ["ann", "bob"]
    assert_same(
        observe.of_verdict(voiceprints.verify("ann", speech["ann3"])),
        expected(f"store-{kind}")["verify ann3"],
        tolerance_from_audio(kind),
    )


def test_the_released_bundled_model_gives_its_scores_embeddings_and_verdicts():
    (released,) = (model for model in earlier_bundled_models() if model.release == "0.1")
    system = ew.load(released.path)
    assert system.model.parameter_fingerprint == released.fingerprint
    assert system.provenance.extractor == released.extractor
    assert system.recipe.features.speech_detector == "confirmed-energy"
    assert_same(observe.of_model("bundled", system), expected("model-bundled"), tolerance_from_audio("bundled"))


def test_embeddings_and_a_store_made_with_the_bundled_model_still_verify(tmp_path):
    """Users hold such files, so they must keep working when another model is bundled."""
    assert_same(observe.of_embeddings_file("bundled.npz", ew.load()), expected("embeddings-bundled.npz"), TOLERANCE)
    pinned, tolerance = expected("store-bundled"), tolerance_from_audio("bundled")
    released = ew.load(earlier_bundled_models()[0].path)
    assert_same(observe.of_store("bundled", copy_of_store("bundled", tmp_path, released)), pinned, tolerance)

    store, renewed = copy_of_store("bundled", tmp_path, None), released.with_detector("bundled")
    for test in ("ann3", "spoof"):  # with no model named, audio gets today's detector
        verdict = store.verify("ann", observe.AUDIO[test])
        assert_same(verdict.speaker_llr, pinned[f"verify {test}"]["speaker_llr"], tolerance)
        assert verdict.model_fingerprint == renewed.fingerprint != released.fingerprint
        assert verdict.spoof_share == store.system.recipe.spoofing.spoof_share
