"""A recording's ratio allows for attacks that leave no trace, for partial fakes, and for the number of looks."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import earwitness as ew
from earwitness.augmentation.attacks import vocoded
from earwitness.augmentation.voices import RATE
from earwitness.backend.calibration import Calibrator
from earwitness.spoofing.base import SpoofingSettings
from earwitness.spoofing.detector import Detector
from earwitness.spoofing.excitation import ExcitationCountermeasure


def exact_detector(**shares):
    """Return a detector whose calibrator leaves a score as it is."""
    identity = Calibrator(np.ones((2, 2)), np.zeros((2, 2)), np.array([[1.0, 1], [1, 9]]), np.full(2, 1e-30))
    return Detector(ExcitationCountermeasure, (identity, identity), SpoofingSettings(**shares))


@given(st.integers(2, 20), st.integers(0, 100))
def test_the_partial_ratio_equals_its_equation(count, seed):
    rng, detector = np.random.default_rng(seed), ew.load("bundled").model.detector
    scores, seconds = rng.normal(0, 4, (count, 2)), rng.uniform(1, 2, count)

    def odds(run):
        return np.exp(-detector.calibrate(scores[run].mean(axis=0)[None], seconds[run].sum(keepdims=True)))

    lengths = [length for length in (1, 2, 4, 8, 16) if length < count]
    means = [np.mean([odds(slice(at, at + length)) for at in range(count - length + 1)]) for length in lengths]
    assert detector.partial_llr(scores, seconds) == pytest.approx(-np.log(np.mean(means)))


def test_no_ratio_exceeds_what_undetected_attacks_allow():
    detector, scores = exact_detector(unseen_share=0.8, undetected_share=0.25), np.array([[30.0, 30], [0, 0], [-9, 2]])
    expected = [np.log(4), 0, -np.log(0.75 * (0.2 * np.exp(9) + 0.8 * np.exp(-2)) + 0.25)]
    np.testing.assert_allclose(detector.calibrate(scores, np.ones(3)), expected, atol=1e-9)


@pytest.mark.parametrize("count", [4, 64, 1024])
def test_more_looks_at_real_speech_raise_no_more_alarms(rng, count):
    """Each window's score is a true ratio, so that e^−llr has a mean of 1. The worst window alone would soon veto."""
    recordings = rng.normal(2, 2, (200, count, 1)).repeat(2, axis=2)
    llrs = np.array([exact_detector().partial_llr(scores, np.ones(count)) for scores in recordings])
    assert np.mean(llrs < -3) <= 0.01
    assert count < 1000 or np.mean(recordings.min(axis=(1, 2)) < -3) > 0.9


def test_a_short_fake_lowers_the_ratio_of_a_long_recording(guarded, testing, rng):
    real = np.concatenate([recording.audio.read(RATE) for recording in testing[:4]])
    mixed = np.concatenate([real[: 8 * RATE], vocoded(real[8 * RATE : 14 * RATE], RATE, rng), real[14 * RATE :]])
    found, clean = guarded.timeline((mixed, RATE)), guarded.timeline((real, RATE))
    worst = min(found.windows, key=lambda window: window.llr)
    assert 7 < worst.start < worst.end < 15 and found.llr < -0.5 < 0 < clean.llr
