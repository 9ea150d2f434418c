from dataclasses import replace

import numpy as np
import pytest
from earwitness.system.material import class_of, distinct, session_of, without_excerpts
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import earwitness as ew
from earwitness.augmentation import attacks, channels
from earwitness.augmentation.corpus import AugmentationSettings, augmented, forged
from earwitness.augmentation.voices import RATE
from earwitness.backend.projection import Projection, damp_channel_directions
from earwitness.features.normalisation import normalise_moments
from earwitness.features.spectrum import linear_filters

EFFECTS = [channels.any_channel, channels.telephone, channels.coded, attacks.vocoded, attacks.replayed]


@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from(EFFECTS),
    st.sampled_from([8000, 16_000, 22_050]),
    st.sampled_from([0, 1e-4, 1]),
)
def test_every_effect_keeps_the_length_and_stays_finite(speech, seed, effect, rate, gain):
    samples = speech[: 2500 + seed % 5000] * np.float32(gain)
    altered = effect(samples, rate, np.random.default_rng(seed))
    assert (altered.shape, altered.dtype) == (samples.shape, np.float32)
    assert np.isfinite(altered).all()


def test_a_minimum_phase_filter_is_recovered_from_its_gains():
    response = np.fft.rfft([1, -0.5, 0.3], 256)
    np.testing.assert_allclose(channels.minimum_phase(np.log(np.abs(response))), response, atol=1e-9)


def test_noise_comes_at_the_ratio_asked_for(speech):
    for rng in np.random.default_rng(0).spawn(10):
        noise = channels.noisy(speech, RATE, rng, 12) - speech
        assert 10 * np.log10(speech.var() / noise.var()) == pytest.approx(12, abs=0.01)


def test_a_telephone_line_is_found_to_be_narrow(speech, rng):
    front_end = ew.FrontEnd()
    frames = [front_end.speech_frames((samples, RATE)) for samples in (speech, channels.telephone(speech, RATE, rng))]
    assert list(map(front_end.is_narrow, frames)) == [False, True]


@pytest.mark.parametrize("seed", range(4))
def test_a_vocoded_spoof_keeps_the_level_the_pauses_and_the_spectrum_but_not_the_waveform(speech, seed):
    spoof, front_end = attacks.vocoded(speech, RATE, np.random.default_rng(seed)), ew.FrontEnd()
    before, after = (front_end.statics((samples, RATE)) for samples in (speech, spoof))
    assert spoof.std() == pytest.approx(speech.std(), rel=1e-3)
    assert np.corrcoef(before[:, 0], after[:, 0])[0, 1] > 0.95
    assert np.corrcoef(before[:, 3], after[:, 3])[0, 1] > 0.8
    assert np.abs(signal.correlate(speech, spoof)).max() < 0.4 * speech @ speech


def test_forgeries_come_in_pairs_that_differ_in_nothing_else(training):
    pairs = forged(training[:24], AugmentationSettings(vocoded=2, replayed=1))
    assert [recording.attack for recording in pairs] == [None, "vocoded"] * 16 + [None, "replayed"] * 8
    assert {recording.audio.effect.channel for recording in pairs} == {"none", "codec"}
    for twin, spoof in zip(pairs[::2], pairs[1::2], strict=True):
        assert twin.audio.effect == replace(spoof.audio.effect, attack=None)
        real, fake = twin.audio.read(RATE), spoof.audio.read(RATE)
        assert len(real) == len(fake)
        assert fake.std() == pytest.approx(real.std(), rel=0.25)


def test_another_speed_is_another_class_of_the_same_person(training):
    unlabelled = [replace(recording, session=None) for recording in training[:3]]
    same, slow = augmented(unlabelled, AugmentationSettings(channels=1, speeds=[0.8], recordings=1))
    assert class_of(unlabelled[0]) == class_of(same) != class_of(slow)
    assert session_of(unlabelled[0]) == session_of(same)
    assert slow.speaker == same.speaker
    assert len(slow.audio.read(RATE)) == pytest.approx(len(same.audio.read(RATE)) / 0.8, abs=1)
    np.testing.assert_array_equal(same.audio.read(RATE), same.audio.read(RATE))


def test_one_file_under_two_paths_is_used_once(tmp_path):
    (tmp_path / "spoof").mkdir()
    whole = ew.Recording("whole", ew.Audio(tmp_path / "a.wav"))
    again, span = (ew.Recording("x", ew.Audio(tmp_path / "spoof/../a.wav", end=end)) for end in (None, 3))
    assert [recording.audio.end for recording in distinct([whole, again, span])] == [None, 3]
    assert [recording.id for recording in without_excerpts(distinct([span, whole]))] == ["whole"]
    with pytest.raises(ew.EarwitnessError, match="both as bona fide and as a spoof"):
        distinct([whole, replace(again, attack="S1")])


def test_the_directions_that_channels_move_are_damped(rng):
    changes = rng.standard_normal((100_000, 4)) * [1, 0, 0, 0]
    matrix = damp_channel_directions(Projection(np.zeros(4), np.eye(4)), changes, 2).matrix
    np.testing.assert_allclose(matrix @ matrix.T, np.diag([1 / 9, 1, 1, 1]), atol=1e-3)


def test_part_of_the_mean_can_be_kept(rng):
    frames = rng.normal(3, 1, (50, 4))
    np.testing.assert_allclose(normalise_moments(frames, share=0.25), frames - frames.mean(axis=0) / 4)


def test_linear_filters_are_even_triangles():
    filters, hertz = linear_filters(7, 512, RATE, 0, 8000), np.fft.rfftfreq(512, 1 / RATE)
    for centre, weights in zip(range(1000, 8000, 1000), filters, strict=True):
        np.testing.assert_allclose(weights, np.interp(hertz, [centre - 1000, centre, centre + 1000], [0, 1, 0]))
