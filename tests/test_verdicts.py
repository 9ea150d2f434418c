import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from earwitness.system.storage import BUNDLED
from scipy import signal

import earwitness as ew
from earwitness.augmentation.channels import telephone
from earwitness.augmentation.voices import RATE
from earwitness.backend.calibration import Calibrator
from earwitness.runtime.errors import ModelError

LENIENT = ew.Costs(0.1)  # forty simulated voices cannot support ratios much above the default threshold


def sounds():
    """Made otherwise than those that the gate trains on."""
    rng, t = np.random.default_rng(1), np.arange(6 * RATE) / RATE
    beat, pitch = t % 0.4, 220 * 2 ** (rng.choice([0, 2, 4, 5, 7, 9, 12], 15)[(t / 0.4).astype(int)] / 12)
    tune = sum(np.sin(2 * np.pi * k * pitch * beat) / k for k in range(1, 7)) * np.exp(-5 * beat)
    keys = np.array([[697, 770, 852], [1209, 1336, 1477]])[:, rng.integers(3, size=30)][:, (t / 0.2).astype(int)]
    drums = rng.standard_normal(len(t)) * np.exp(-40 * (t % 0.2))
    return {
        "zeros": 0 * t,
        "hiss": rng.standard_normal(len(t)),
        "gusts": rng.standard_normal(len(t)) * (1.1 + np.sin(2 * np.pi * 4 * t)),
        "tone": np.sin(2 * np.pi * 440 * t),
        "sweep": signal.chirp(t % 1, 200, 1, 3000) * (1.2 + np.sin(2 * np.pi * 3 * t)),
        "keypad": np.sin(2 * np.pi * keys * t).sum(axis=0) * (t % 0.2 < 0.12),
        "tune": tune,
        "band": tune + 0.3 * drums + 0.4 * signal.sawtooth(np.pi * pitch * beat / 2),
    }


@pytest.fixture(scope="module")
def bundled():
    return ew.load()


@pytest.mark.parametrize("name", sounds())
def test_sounds_are_no_speech_even_against_themselves(bundled, name):
    sound = (0.1 * sounds()[name], RATE)
    verdict = bundled.compare(sound, sound, spoof_check=False)
    assert (verdict.decision, verdict.reason, verdict.llr, verdict.speech_seconds) == (
        "inconclusive",
        "no speech",
        0,
        0,
    )


def test_the_bundled_model_is_small_complete_and_not_fooled_by_a_simulated_voice(bundled, speech):
    assert BUNDLED.stat().st_size < 25e6
    assert bundled.recipe == ew.load_recipe("default")
    assert bundled.checks_spoofs and bundled.gate and set(bundled.calibrators) == {0, 1, 2}
    assert not bundled.compare((speech, RATE), (speech, RATE))


def test_each_verdict_has_its_reason(guarded, testing, testing_spoofs, speech):
    def outcome(second, first=testing[1].audio, **options):
        verdict = guarded.compare(first, second, costs=LENIENT, **options)
        assert bool(verdict) == (verdict.decision == "accept")
        return verdict.decision, verdict.reason

    brief = (speech[: RATE // 2 + 4000], RATE)
    assert outcome(testing[2].audio) == ("accept", "the same speaker")
    assert outcome(testing[4].audio) == ("reject", "another speaker")
    assert outcome(testing_spoofs[0].audio) == ("reject", "likely synthetic")
    assert outcome(testing[1].audio, first=testing_spoofs[0].audio)[0] != "accept"
    assert outcome(testing_spoofs[0].audio, first=testing_spoofs[0].audio, spoof_check=False)[0] == "accept"
    assert outcome((speech[: 2 * RATE], RATE), first=(speech, RATE)) == ("inconclusive", "too little speech")
    assert outcome(brief, first=brief) == ("inconclusive", "too little speech")
    assert outcome((np.zeros(RATE), RATE)) == outcome((speech[:10], RATE)) == ("inconclusive", "no speech")


def test_a_verdicts_ratio_is_the_score_of_that_trial_and_is_bounded(guarded, testing):
    for other in (0, 2, 8):
        verdict = guarded.compare(testing[0].audio, testing[other].audio)
        assert verdict.llr == pytest.approx(
            guarded.score(testing, [(testing[0].id, testing[other].id)]).values[0], abs=1e-3
        )
        assert verdict.speaker_llr < np.log(2 * 2 * 10 * 9 + 2) + 1e-6  # the pairs of one gender in two folds
    assert verdict.threshold == pytest.approx(np.log(99))


def test_narrow_band_speech_has_calibrations_of_its_own(guarded, system, testing, protocol, rng):
    calls = {each.id: (telephone(each.audio.read(RATE), RATE, rng), RATE) for each in testing}
    audio = {"wide": testing[0].audio, "call": calls[testing[1].id], "another": calls[testing[2].id]}
    trials = [("wide", "wide"), ("wide", "call"), ("call", "wide"), ("call", "another")]
    flat = [Calibrator(np.zeros((2, 2)), np.full((2, 2), sides), np.ones((2, 2)), np.zeros(2)) for sides in range(3)]
    marked = replace(system, calibrators=dict(enumerate(flat)))
    assert marked.score(audio, trials).values == pytest.approx([0, 1, 1, 2])

    assert "narrow-band speech on both" in marked.compare(audio["call"], audio["another"]).reason

    mixed = calls | {each.id: each.audio for each in testing if each.session < "session2"}
    roc = ew.evaluate(guarded.score(mixed, *protocol, spoof_check=False)).roc
    assert 1 in guarded.calibrators
    assert guarded.score(calls, [(each, each) for each in calls], spoof_check=False).values.max() < 3.3
    assert np.median(roc.targets) > 0 > np.median(roc.nontargets)
    verdict = system.compare(calls[testing[0].id], calls[testing[0].id], costs=ew.Costs(0.9))
    assert verdict.decision == "inconclusive" and "narrow-band" in verdict.reason


def test_threads_may_share_a_system_for_verdicts(tmp_path, guarded, testing):
    guarded.save(tmp_path / "model")
    fresh = ew.load(tmp_path / "model")
    with ThreadPoolExecutor(6) as pool:
        llrs = list(pool.map(lambda each: fresh.compare(testing[0].audio, each.audio).llr, testing[:12]))
    np.testing.assert_allclose(
        llrs, [guarded.compare(testing[0].audio, each.audio).llr for each in testing[:12]], atol=1e-4
    )
    assert fresh.fingerprint == guarded.fingerprint


def test_compare_on_the_command_line(run, tmp_path, monkeypatch, guarded, testing):
    monkeypatch.chdir(tmp_path)
    guarded.save("model")
    known, same, other = (testing[at].audio.read(RATE) for at in (1, 2, 4))
    for name, samples in {"a": known, "b@1-2": same, "both": np.r_[other, same], "call": np.c_[other, same]}.items():
        soundfile.write(name, samples, RATE, format="WAV")

    def compare(second, *options):
        status, out, _ = run("compare", "a", second, "--model", "model", "--prior", "0.1", "--json", *options)
        return status, out and json.loads(out)

    status, verdict = compare("b@1-2")
    assert (status, verdict["decision"]) == (0, "accept")
    assert verdict["llr"] < min(verdict["speaker_llr"], verdict["spoof_llr"]) + np.log(5)
    hashes = [hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in ("model", "a", "b@1-2")]
    assert [verdict["model_sha256"], *verdict["audio_sha256"]] == hashes
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "b@1-2").read_bytes())))
    for form in ("both@6-", "call:2", "-"):
        assert compare(form)[1]["llr"] == pytest.approx(verdict["llr"], abs=1e-3)
    assert [compare(form)[0] for form in ("both@-6", "call:1", "both@6-6.5", "call", "missing.wav")] == [1, 1, 3, 2, 2]
    assert compare("call", "--channel", "2")[0] == 0
    assert compare("both@6-6.5")[1]["detail"].startswith("both (6 s to 6.5 s): has 0.")
    assert compare("b@1-2", "--false-alarm-cost", "1e6")[0] == 1


def test_raw_scores_give_no_verdict(system, speech):
    with pytest.raises(ModelError, match="has no calibration"):
        replace(system, calibrators={}).compare((speech, RATE), (speech, RATE))
