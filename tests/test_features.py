import kaldi_native_fbank as knf
import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.signal import lfilter

from earwitness import FrontEnd
from earwitness.audio.decoders import BLOCK
from earwitness.audio.source import Audio
from earwitness.augmentation.voices import RATE
from earwitness.features.deltas import with_deltas
from earwitness.features.frames import analyse_together
from earwitness.features.normalisation import normalise_moments, warp
from earwitness.features.segments import Segment
from earwitness.features.speech import detect_speech
from earwitness.spoofing.excitation_features import ExcitationAnalyser, summarise

seeds = st.integers(0, 2**32 - 1)


def kaldi_features(options, computer, front_end, samples):
    frame = options.frame_opts
    frame.dither, frame.window_type = 0, front_end.taper.replace("hann", "hanning")
    frame.frame_length_ms, frame.frame_shift_ms = front_end.window_ms, front_end.hop_ms
    mel = options.mel_opts
    mel.num_bins, mel.low_freq, mel.high_freq = front_end.filters, front_end.low_hz, front_end.high_hz
    online = computer(options)
    online.accept_waveform(RATE, (samples * 32768).tolist())
    online.input_finished()
    return np.array([online.get_frame(t) for t in range(online.num_frames_ready)])


@pytest.mark.parametrize("taper", ["hamming", "hann", "povey", "blackman", "rectangular"])
@pytest.mark.parametrize(("window_ms", "hop_ms"), [(25, 10), (20, 10), (40, 15)])
def test_log_mel_equals_kaldis(speech, taper, window_ms, hop_ms):
    front_end = FrontEnd(kind="logmel", filters=40, taper=taper, window_ms=window_ms, hop_ms=hop_ms)
    expected = kaldi_features(knf.FbankOptions(), knf.OnlineFbank, front_end, speech)
    np.testing.assert_allclose(front_end.statics((speech, RATE))[:, 1:] + 2 * np.log(32768), expected, atol=3e-3)


def test_cepstra_and_energy_equal_kaldis(speech):
    front_end, options = FrontEnd(), knf.MfccOptions()
    options.num_ceps, options.cepstral_lifter = front_end.cepstra + 1, 0
    expected = kaldi_features(options, knf.OnlineMfcc, front_end, speech)
    statics = front_end.statics((speech, RATE))
    np.testing.assert_allclose(statics[:, 1:], expected[:, 1:], atol=2e-3)
    np.testing.assert_allclose(statics[:, 0] + np.log(400 * 32768**2), expected[:, 0], atol=1e-3)


@pytest.mark.parametrize("block", [97, 400, 5000])
def test_frames_do_not_depend_on_the_blocks_that_audio_comes_in(speech, block):
    front_end, blocks = FrontEnd(), (speech[at : at + block] for at in range(0, len(speech), block))
    frames = front_end.select(analyse_together(blocks, [front_end])[0])
    np.testing.assert_allclose(front_end.normalise(frames.values), front_end((speech, RATE)), atol=1e-4)


@given(seeds, st.integers(1, 30), st.integers(1, 4))
def test_deltas_equal_the_regression_formula(seed, length, width):
    statics = np.random.default_rng(seed).standard_normal((length, 3))

    def naive(x):
        at = lambda t: x[np.clip(t, 0, length - 1)]  # noqa: E731
        steps = range(1, width + 1)
        terms = [sum(k * (at(t + k) - at(t - k)) for k in steps) for t in range(length)]
        return np.array(terms) / (2 * sum(k * k for k in steps))

    expected = np.hstack([statics, naive(statics), naive(naive(statics))])
    np.testing.assert_allclose(with_deltas(statics, 2, width), expected, atol=1e-12)


def window_around(frames, t, window):
    first = max(0, min(t - window // 2, len(frames) - window))
    return frames[first : first + window]


@given(seeds, st.integers(5, 60), st.integers(5, 80), st.booleans())
def test_sliding_moments_equal_a_naive_window(seed, length, window, variance):
    frames = np.random.default_rng(seed).normal(50, 3, (length, 4))
    windows = [window_around(frames, t, window) for t in range(length)]
    expected = [(x - w.mean(0)) / (w.std(0) if variance else 1) for x, w in zip(frames, windows, strict=True)]
    np.testing.assert_allclose(normalise_moments(frames, window, variance), expected, atol=1e-8)


def test_whole_recording_normalisation(rng):
    frames = rng.normal(7, 3, (900, 5)).astype(np.float32)
    np.testing.assert_allclose(normalise_moments(frames, variance=True), stats.zscore(frames), atol=1e-4)


@given(seeds, st.integers(1, 50), st.integers(1, 60))
def test_warping_equals_naive_ranks_with_ties(seed, length, window):
    frames = np.random.default_rng(seed).integers(0, 8, (length, 3)).astype(float)
    expected = []
    for t in range(length):
        around = window_around(frames, t, window)
        rank = (around < frames[t]).sum(0) + ((around == frames[t]).sum(0) + 1) / 2
        expected.append(stats.norm.ppf((rank - 0.5) / len(around)))
    np.testing.assert_allclose(warp(frames, window), expected, atol=1e-12)


@pytest.mark.parametrize("window", [None, 300])
def test_a_feature_constant_but_for_one_frame_does_not_blow_up(window):
    frames = np.full((5000, 2), 1234.5, np.float32)
    frames[100, 0] += 40
    for normalised in (normalise_moments(frames, window, variance=True), warp(frames, 300)):
        assert np.abs(normalised).max() <= 10
        assert np.abs(normalised[1000:]).max() < 0.1


def test_speech_detection_finds_the_loud_stretch_at_any_gain(rng):
    levels_db = np.r_[
        np.full(50, -200), rng.normal(-60, 0.5, 100), rng.uniform(-35, -20, 200), rng.normal(-60, 0.5, 100)
    ]
    expected = np.repeat([False, True, False], [150, 200, 100])
    for gain in (-25, 0, 15):
        np.testing.assert_array_equal(detect_speech((levels_db + gain) * np.log(10) / 10, 30)[0], expected)
    assert detect_speech(levels_db * np.log(10) / 10, 30, margin=3)[0].sum() == 206


@pytest.mark.parametrize(
    "kind", ["zeros", "dither", "hiss", "tone", "offset", "click", "gated", "rumble", "throb", "empty", "one frame"]
)
def test_what_is_not_speech_gives_no_frames(kind, rng, speech):
    samples = {
        "zeros": np.zeros(RATE * 3),
        "dither": rng.integers(-2, 3, RATE * 3).astype(np.int16),
        "hiss": np.r_[np.zeros(RATE), rng.normal(0, 0.1, RATE * 3)],
        "tone": np.sin(np.arange(RATE * 3) * 0.2),
        "offset": np.full(RATE * 3, 0.3),
        "click": rng.normal(0, 1e-3, RATE * 3) + (np.arange(RATE * 3) == 9000),
        "gated": rng.normal(0, 1e-4, RATE * 9) * np.repeat([0.3, 1], [RATE, RATE * 8]),
        "rumble": lfilter([1], [1, -0.999], rng.normal(0, 1e-3, RATE * 9)),
        "throb": rng.normal(0, 0.01, RATE * 3) * (1.05 + np.sin(np.arange(RATE * 3) / 640)),
        "empty": np.zeros(0),
        "one frame": speech[2000:2400],
    }[kind]
    assert FrontEnd()((samples, RATE)).shape == (0, 60)


@pytest.mark.parametrize("kind", ["mfcc", "logmel"])
@pytest.mark.parametrize("normalisation", ["none", "mean", "mean-variance"])
def test_features_ignore_gain_and_offset(speech, kind, normalisation):
    front_end = FrontEnd(kind=kind, normalisation=normalisation)
    frames = front_end((speech, RATE))
    assert frames.shape[1] == front_end.size
    np.testing.assert_allclose(front_end((speech / 20 + 0.02, RATE)), frames, atol=0.02)


@pytest.mark.parametrize("settings", [{}, {"kind": "logmel"}, {"energy": False, "deltas": 0}])
def test_narrow_band_speech_is_told_from_wide(speech, settings):
    front_end, narrow = FrontEnd(**settings), (soxr.resample(speech, RATE, 8000), 8000)
    assert [front_end.is_narrow_band(front_end.frames(audio).values) for audio in ((speech, RATE), narrow)] == [
        False,
        True,
    ]
    telephone = FrontEnd(sample_rate=8000, high_hz=3700)
    assert not telephone.is_narrow_band(telephone.frames(narrow).values)


def test_the_summaries_are_those_of_their_definition(speech):
    analyser = ExcitationAnalyser(RATE)
    frames = np.vstack([*analyser.analyse(iter([speech]))])
    energies, depth = frames[:, 0], 26 * np.log(10) / 10
    loud = frames[energies > np.quantile(energies[energies > energies.max() - 1.5 * depth], 0.9) - depth]
    np.testing.assert_array_equal(analyser.select(frames).values, loud)
    voicing, values = loud[:, 1].clip(0, 1), loud[:, 1:].astype(float)
    mean = np.average(values, 0, voiced := voicing**3 + 1e-4)
    naive = [
        mean,
        np.log(np.average((values - mean) ** 2, 0, voiced) + 1e-6),
        np.average(values, 0, (0.55 - voicing).clip(0.01)),
    ]
    np.testing.assert_allclose(summarise(loud), np.concatenate(naive), rtol=1e-4, atol=1e-5)


def test_a_segment_decodes_once_and_gives_what_each_analyser_does_alone(speech):
    reads = []

    class CountedAudio(Audio):
        def blocks(self, rate):
            reads.append(rate)
            return super().blocks(rate)

    samples = np.tile(speech, BLOCK // len(speech) + 1)  # longer than one block
    analysers = [FrontEnd(), FrontEnd(kind="lfcc"), ExcitationAnalyser(RATE)]
    segment = Segment.of(CountedAudio((samples, RATE)), analysers[0], analysers[1:])
    assert reads == [RATE]
    for analyser in analysers:
        alone = analyser.select(np.vstack([*analyser.analyse(iter([samples]))]))
        np.testing.assert_allclose(segment.frames[analyser].values, alone.values, atol=1e-4)


@pytest.mark.parametrize("block", [97, 5000])
def test_analysers_at_different_rates_share_small_blocks(speech, block):
    analysers = [FrontEnd(), FrontEnd(kind="lfcc"), ExcitationAnalyser(RATE)]
    together = analyse_together((speech[at : at + block] for at in range(0, len(speech), block)), analysers)
    for analyser, rows in zip(analysers, together, strict=True):
        np.testing.assert_allclose(rows, np.vstack([*analyser.analyse(iter([speech]))]), atol=1e-4)
