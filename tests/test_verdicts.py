import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy import signal

import earwitness as ew
from earwitness.augmentation.channels import telephone
from earwitness.augmentation.voices import RATE
from earwitness.backend.calibration import Calibrator
from earwitness.backend.condition_calibration import ConditionCalibration
from earwitness.backend.quality import QualityRange
from earwitness.model.storage import BUNDLED
from earwitness.model.version1 import BandCalibration
from earwitness.runtime.errors import ModelError

LENIENT = ew.Costs(0.1)  # forty simulated voices cannot support ratios much above the default threshold

SAME, UNCHECKED = ("accept", "the same voice, with no sign of synthesis"), ("accept", "the same speaker")
ANOTHER, SYNTHETIC = ("reject", "another speaker"), ("reject", "likely synthetic")
MAY_BE_ANOTHER = "inconclusive", "evidence in favour, but short of the threshold; may be another speaker"
MAY_BE_SYNTHETIC = "inconclusive", "evidence in favour, but short of the threshold; may be synthetic"
NO_SPEECH, TOO_SHORT = ("inconclusive", "no speech"), ("inconclusive", "too little speech")
UNFAMILIAR = "inconclusive", "audio unlike any that this model was calibrated on"


def changed(system, **fields):
    return ew.System(replace(system.model, **fields))


def constant_calibrator(llr):
    return Calibrator(np.zeros((2, 2)), np.full((2, 2), llr), np.ones((2, 2)), np.zeros(2))


def constant_calibration(llr):
    """Return a calibration that gives this ratio to every trial, and finds no audio unfamiliar."""
    any_quality = QualityRange(np.zeros((3, 3)), np.zeros(3), np.zeros((2, 3)))
    return ConditionCalibration(constant_calibrator(llr), any_quality, None)


def sounds():
    """Return sounds that are not speech, made in other ways than those that the speech activity model trains on."""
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


def test_the_bundled_model_is_small_complete_and_refuses_simulated_impostors(bundled, testing, speech):
    assert BUNDLED.stat().st_size < 40e6
    verifier, detector = (
        ew.load_recipe(Path(__file__).parents[1] / f"benchmarks/{name}.toml")
        for name in ("bundled", "bundled-detector")
    )
    spoofing = detector.spoofing.model_copy(update={"verifier": "bona-fide"})
    assert bundled.recipe == verifier.model_copy(update={"spoofing": spoofing, "network": detector.network})
    assert bundled.model.checks_spoofs and bundled.model.calibration.network
    assert not bundled.compare((speech, RATE), (speech, RATE))
    others = [recording for recording in testing[::4] if recording.speaker != testing[0].speaker]
    assert others and not any(bundled.compare(testing[0].audio, recording.audio) for recording in others)


def test_each_verdict_has_its_reason(guarded, testing, testing_spoofs, speech):
    def outcome(second, first=testing[1].audio, **options):
        verdict = guarded.compare(first, second, costs=LENIENT, **options)
        assert bool(verdict) == (verdict.decision == "accept")
        return verdict.decision, verdict.reason

    brief = (speech[: RATE // 2 + 4000], RATE)
    assert outcome(testing[3].audio) == SAME
    assert outcome(testing[4].audio) == ANOTHER
    assert outcome(testing_spoofs[0].audio) == SYNTHETIC
    assert outcome(testing[1].audio, first=testing_spoofs[0].audio) == SYNTHETIC
    assert outcome(testing_spoofs[1].audio, first=testing_spoofs[0].audio, spoof_check=False) == UNCHECKED
    assert outcome((speech[: 2 * RATE], RATE), first=(speech[2 * RATE :], RATE)) == TOO_SHORT
    assert outcome(brief, first=(speech[RATE : RATE + len(brief[0])], RATE)) == TOO_SHORT
    assert outcome(testing[1].audio) == ("inconclusive", "the same recording")
    assert outcome((np.zeros(RATE), RATE)) == outcome((speech[:10], RATE)) == NO_SPEECH


@pytest.fixture(scope="module")
def crafted(guarded, testing):
    """Return a function that makes a system and two stored embeddings, whose trial has exactly the evidence given.

    Its policy is that of a recipe with no veto of its own. test_spoof_verdicts.py has those that set one.
    """
    pair = guarded.embed(testing[:2])
    recipe = ew.load_recipe(guarded.recipe, {"spoofing.spoof_share": 0.2, "decision.synthetic_below": 0})

    def craft(speaker_llr, spoof_llr, seconds, known_seconds=10, narrow=(False, False), sides=None, settings=None):
        calibration = constant_calibration(speaker_llr)
        if sides:
            calibration = BandCalibration(dict.fromkeys(sides, calibration.calibrator), is_narrow_band=False)
        system = changed(guarded, calibration=calibration, recipe=ew.load_recipe(recipe, settings))
        table = pair.replace(seconds=[known_seconds, seconds], genuine=[50.0, spoof_llr], narrow=narrow)
        return system, *(table[name] for name in table.ids)

    return craft


def outcome_of(system, known, questioned, **options):
    verdict = system.compare(known, questioned, **options)
    assert bool(verdict) == (verdict.decision == "accept")
    return verdict.decision, verdict.reason


@pytest.mark.parametrize(
    ("speaker_llr", "spoof_llr", "seconds", "expected"),
    [
        (9, 9, 0, NO_SPEECH),
        # Under 1 s, no evidence decides. From 1 s it can reject, and from 2 s it can accept.
        (9, 9, 0.99, TOO_SHORT),
        (-9, 9, 0.99, TOO_SHORT),
        (9, -9, 0.99, TOO_SHORT),
        (-9, 9, 1, ANOTHER),
        (9, -9, 1, SYNTHETIC),
        (9, 9, 1.99, TOO_SHORT),
        (9, 9, 2, SAME),
        # The threshold is ln 99 = 4.595. With a fifth of impostors spoofs, the ratios gain −ln 0.8 and −ln 0.2.
        (4.38, 30, 10, SAME),
        (4.36, 30, 10, MAY_BE_ANOTHER),
        (30, 2.99, 10, SAME),
        (30, 2.98, 10, MAY_BE_SYNTHETIC),
        # A weak sign of a spoof is the reason only if the voice matches. Below −ln 3 = −1.099 it always is.
        (9, 0.1, 10, MAY_BE_SYNTHETIC),
        (9, -0.1, 10, SYNTHETIC),
        (-9, -1.09, 10, ANOTHER),
        (-9, -1.11, 10, SYNTHETIC),
        # Under 4 s, a joint ratio from −ln 3 up to the threshold is put down to having too little speech.
        (2, 30, 3.99, TOO_SHORT),
        (2, 30, 4, MAY_BE_ANOTHER),
        (-1.31, 30, 3, TOO_SHORT),
        (-1.33, 30, 3, ANOTHER),
        (-0.23, 30, 4, ANOTHER),  # the joint ratio is the speaker's − ln 0.8, so it passes 0 at −0.223
        (-0.22, 30, 4, MAY_BE_ANOTHER),
        (0.1, 30, 4, MAY_BE_ANOTHER),
        # The reason names the likelier alternative, and another speaker has prior odds of 4 = exp(1.386).
        (2.38, 1, 10, MAY_BE_ANOTHER),
        (2.39, 1, 10, MAY_BE_SYNTHETIC),
    ],
)
def test_the_decision_and_the_reason_follow_from_the_evidence(crafted, speaker_llr, spoof_llr, seconds, expected):
    assert outcome_of(*crafted(speaker_llr, spoof_llr, seconds)) == expected
    assert outcome_of(*crafted(speaker_llr, spoof_llr, 10, known_seconds=seconds)) == expected


@pytest.mark.parametrize(
    ("speaker_llr", "narrow", "calibrated_sides", "expected"),
    [
        (9, (True, True), (0, 1), UNFAMILIAR),
        (-9, (True, True), (0, 1), UNFAMILIAR),
        (9, (True, False), (0,), SAME),
        (9, (True, True), (0, 2), SAME),
        (2, (True, True), (0, 2), MAY_BE_ANOTHER),
        (2, (False, True), (0, 2), MAY_BE_ANOTHER),
        (-2, (True, True), (0, 2), ANOTHER),
    ],
)
def test_version_1_verdicts_on_narrow_band_speech(crafted, speaker_llr, narrow, calibrated_sides, expected):
    assert outcome_of(*crafted(speaker_llr, 30, 10, narrow=narrow, sides=calibrated_sides)) == expected


@pytest.mark.parametrize(("speaker_llr", "expected"), [(4.6, UNCHECKED), (4.59, MAY_BE_ANOTHER), (-0.1, ANOTHER)])
def test_without_the_spoof_check_only_the_voice_counts(crafted, speaker_llr, expected):
    assert outcome_of(*crafted(speaker_llr, -9, 10), spoof_check=False) == expected


def test_a_low_threshold_does_not_turn_too_little_speech_into_a_reject(crafted):
    costs = ew.Costs(0.95)  # a threshold of −2.94
    assert [outcome_of(*crafted(-2, 30, seconds), costs=costs) for seconds in (1.5, 2)] == [TOO_SHORT, SAME]


def test_the_figures_and_the_detail_of_a_verdict(crafted):
    def verdict_on(*evidence, **options):
        system, known, questioned = crafted(*evidence, **options)
        verdict = system.compare(known, questioned)
        detail = verdict.detail and verdict.detail.partition("#")[2]
        detail = detail and detail.replace(known.ids[0], "known").replace(questioned.ids[0], "questioned")
        return [verdict.llr, verdict.speaker_llr, verdict.spoof_llr], detail

    figures = pytest.approx([-np.log(0.8 * np.exp(-2) + 0.2 * np.exp(-3)), 2, 3])
    needs = "an accept needs 2 s at the least"
    assert verdict_on(2, 3, 10) == (figures, None)
    assert verdict_on(2, 3, 3) == (figures, "questioned: has 3.00 s of speech; more would help")
    assert verdict_on(2, 3, 10, known_seconds=1.5) == (figures, f"known: has 1.50 s of speech; {needs}")
    assert verdict_on(2, 3, 0.5) == (pytest.approx([0, 2, 3]), f"questioned: has 0.50 s of speech; {needs}")
    assert verdict_on(2, 3, 0) == ([0, 0, 0], f"questioned: has 0.00 s of speech; {needs}")


@pytest.mark.parametrize(
    ("speaker_llr", "spoof_llr", "expected"),
    [
        (6.7, 30, SAME),
        (6.6, 30, ("inconclusive", "too little evidence to pick one of 10 speakers")),
        (4.3, 30, MAY_BE_ANOTHER),
        (4.6, 1, MAY_BE_ANOTHER),
        (4.8, 1, MAY_BE_SYNTHETIC),
    ],
)
def test_verdicts_among_ten_speakers(crafted, tmp_path, speaker_llr, spoof_llr, expected):
    """The threshold is ln(99 × 8.2) = 6.699, and another speaker has prior odds of 40 = exp(3.689) against a spoof."""
    system, known, questioned = crafted(speaker_llr, spoof_llr, 10)
    store = ew.Voiceprints(tmp_path / "store", system)
    store.enroll_embeddings(ew.Embeddings.joined([known.replace(ids=[at], speakers=None) for at in range(10)]))
    found = store.identify(questioned)
    assert (found.decision, found.reason) == expected


@pytest.mark.parametrize(
    ("setting", "value", "evidence", "before", "after"),
    [
        ("least_seconds", 0.5, (-9, 9, 0.7), TOO_SHORT, ANOTHER),
        ("least_seconds", 6, (9, 9, 5), SAME, TOO_SHORT),
        ("least_seconds_to_accept", 1.2, (9, 9, 1.5), TOO_SHORT, SAME),
        ("least_seconds_to_accept", 3, (9, 9, 2.5), SAME, TOO_SHORT),
        ("least_seconds_to_accept", 8, (9, 9, 6), SAME, TOO_SHORT),
        ("ample_seconds", 20, (2, 9, 10), MAY_BE_ANOTHER, TOO_SHORT),
        ("clearly_against", -5, (-3, 9, 3), ANOTHER, TOO_SHORT),
        ("clearly_against", -5, (-9, -3, 10), SYNTHETIC, ANOTHER),
    ],
)
def test_the_decision_settings_change_verdicts(crafted, setting, value, evidence, before, after):
    assert outcome_of(*crafted(*evidence)) == before
    assert outcome_of(*crafted(*evidence, settings={f"decision.{setting}": value})) == after


def test_the_decision_settings_are_saved_with_the_model(crafted, tmp_path):
    system, known, questioned = crafted(9, 9, 6, settings={"decision.least_seconds_to_accept": 8})
    system.save(tmp_path / "model")
    verdict = ew.load(tmp_path / "model").compare(known, questioned)
    assert verdict.detail.endswith("has 6.00 s of speech; an accept needs 8 s at the least")


def test_a_verdicts_ratio_is_the_score_of_that_trial_and_is_bounded(guarded, testing):
    for other in (0, 2, 8):
        verdict = guarded.compare(testing[0].audio, testing[other].audio)
        assert verdict.llr == pytest.approx(
            guarded.score(testing, [(testing[0].id, testing[other].id)]).values[0], abs=1e-3
        )
        assert verdict.speaker_llr < np.log(2 * 2 * 10 * 9 + 2) + 1e-6  # the pairs of one gender in two folds
    assert verdict.threshold == pytest.approx(np.log(99))


@pytest.fixture
def calls(testing, rng):
    return {recording.id: (telephone(recording.audio.read(RATE), RATE, rng), RATE) for recording in testing}


def test_version_1_has_separate_calibrators_for_narrow_band_speech(system, testing, calls):
    audio = {"wide": testing[0].audio, "call": calls[testing[1].id], "another": calls[testing[2].id]}
    trials = [("wide", "wide"), ("wide", "call"), ("call", "wide"), ("call", "another")]

    def scores(calibrated_sides, is_narrow_band=False):
        calibrators = {sides: constant_calibrator(1 + sides) for sides in calibrated_sides}
        return changed(system, calibration=BandCalibration(calibrators, is_narrow_band)).score(audio, trials).values

    assert scores([0, 1, 2]) == pytest.approx([1, 2, 2, 3])
    assert scores([0]) == pytest.approx([1, 1, 1, -np.log1p(np.exp(-1 / 2))])
    assert scores([0], is_narrow_band=True) == pytest.approx([1, 1, 1, 1])


def test_calls_are_evidence_to_a_model_that_was_calibrated_on_such_lines(guarded, testing, protocol, calls):
    mixed = calls | {recording.id: recording.audio for recording in testing if recording.session < "session2"}
    roc = ew.evaluate(guarded.score(mixed, *protocol, spoof_check=False)).roc
    assert np.median(roc.targets) > 0 > np.median(roc.nontargets)
    assert ew.evaluate(guarded.score(calls, *protocol, spoof_check=False)).roc.nontargets.max() < np.log(99)


def test_calls_are_no_evidence_to_a_model_that_never_saw_such_a_line(system, testing, calls):
    verdict = system.compare(calls[testing[0].id], calls[testing[1].id], costs=ew.Costs(0.9))
    assert (verdict.decision, verdict.reason) == UNFAMILIAR


def test_threads_may_share_a_system_for_verdicts(tmp_path, guarded, testing):
    guarded.save(tmp_path / "model")
    fresh = ew.load(tmp_path / "model")
    with ThreadPoolExecutor(6) as pool:
        llrs = list(pool.map(lambda recording: fresh.compare(testing[0].audio, recording.audio).llr, testing[:12]))
    np.testing.assert_allclose(
        llrs, [guarded.compare(testing[0].audio, recording.audio).llr for recording in testing[:12]], atol=1e-4
    )
    assert fresh.fingerprint == guarded.fingerprint


def test_compare_on_the_command_line(run, tmp_path, monkeypatch, guarded, testing):
    monkeypatch.chdir(tmp_path)
    guarded.save("model")
    known, same, other = (testing[at].audio.read(RATE) for at in (1, 3, 4))
    for name, samples in {"a": known, "b@1-2": same, "both": np.r_[other, same], "call": np.c_[other, same]}.items():
        soundfile.write(name, samples, RATE, format="WAV")

    def compare(second, *options):
        status, out, _ = run("compare", "a", second, "--model", "model", "--prior", "0.1", "--json", *options)
        return status, out and json.loads(out)

    status, verdict = compare("b@1-2")
    assert (status, verdict["decision"]) == (0, "accept")
    assert verdict["llr"] < min(verdict["speaker_llr"] + 0.01, verdict["spoof_llr"] - np.log(verdict["spoof_share"]))
    hashes = [hashlib.sha256((tmp_path / name).read_bytes()).hexdigest() for name in ("model", "a", "b@1-2")]
    assert [verdict["model_sha256"], *verdict["audio_sha256"]] == hashes
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO((tmp_path / "b@1-2").read_bytes())))
    for form in ("both@6-", "call:2", "-"):
        assert compare(form)[1]["llr"] == pytest.approx(verdict["llr"], abs=1e-3)
    assert [compare(form)[0] for form in ("both@-6", "call:1", "both@6-6.5", "call", "missing.wav")] == [1, 1, 3, 2, 2]
    assert compare("call", "--channel", "2")[0] == 0
    assert compare("both@6-6.5")[1]["detail"].startswith("both (6 s to 6.5 s): has 0.")
    assert compare("b@1-2", "--false-alarm-cost", "1e6")[0] == 3


def test_raw_scores_give_no_verdict(system, speech):
    with pytest.raises(ModelError, match="has no calibration"):
        changed(system, calibration=None).compare((speech, RATE), (speech, RATE))
