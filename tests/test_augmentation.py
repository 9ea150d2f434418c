import pickle
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

import earwitness as ew
from earwitness.augmentation import acoustics, attacks, channels, codecs, electronics
from earwitness.augmentation.conditions import KINDS, Condition
from earwitness.augmentation.corpus import AugmentationSettings, augmented, forged
from earwitness.augmentation.denoising import Denoising
from earwitness.augmentation.labels import class_of, session_of
from earwitness.augmentation.library import Sound, SoundLibrary
from earwitness.augmentation.voices import RATE
from earwitness.backend.projection import Projection, damp_channel_directions
from earwitness.features.normalisation import normalise_moments
from earwitness.features.spectrum import linear_filters
from earwitness.training.corpus import without_excerpts, without_repeats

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
    frames = [front_end.frames((samples, RATE)).values for samples in (speech, channels.telephone(speech, RATE, rng))]
    assert list(map(front_end.is_narrow_band, frames)) == [False, True]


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
    assert [recording.audio.end for recording in without_repeats([whole, again, span])] == [None, 3]
    assert [recording.id for recording in without_excerpts(without_repeats([span, whole]))] == ["whole"]
    with pytest.raises(ew.EarwitnessError, match="both as bona fide and as a spoof"):
        without_repeats([whole, replace(again, attack="S1")])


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


def tone(hertz, seconds=2):
    return np.sin(2 * np.pi * hertz * np.arange(seconds * RATE) / RATE).astype(np.float32)


def band_db(samples, low_hz, high_hz=None):
    """Return the power in a band, or within 16 Hz of one frequency."""
    hertz, density = signal.welch(samples, RATE, "blackmanharris", 4096)
    low_hz, high_hz = (low_hz - 16, low_hz + 16) if high_hz is None else (low_hz, high_hz)
    return 10 * np.log10(density[(low_hz <= hertz) & (hertz <= high_hz)].sum() + 1e-30)


def snr_db(clean, degraded):
    return 10 * np.log10(clean.var() / (degraded - clean).var())


def impulse_response(degradation):
    return degradation(signal.unit_impulse(2 * RATE, dtype=np.float32), RATE, np.random.default_rng(0))


@pytest.fixture(scope="module")
def sounds(tmp_path_factory):
    """The noise is a tone at 700 Hz, the music one at 1,900 Hz, and the room a late, long and loud tail."""
    folder = tmp_path_factory.mktemp("sounds")
    tail = np.random.default_rng(0).standard_normal(2 * RATE) * 0.1 ** (np.arange(2 * RATE) / RATE) / 5
    for kind, samples in {"noises": tone(700), "music": tone(1900), "room": np.r_[np.zeros(3000), tail]}.items():
        (folder / kind).mkdir()
        soundfile.write(folder / kind / "a.wav", samples / 2, RATE)
    (folder / "list.tsv").write_text("path\tkind\nroom/a.wav\troom\nnoises/a.wav\tnoise\nmusic/a.wav\tmusic\n")
    return folder


@pytest.fixture(scope="module")
def library(sounds, training):
    return SoundLibrary.of(sounds, training)


@pytest.fixture(scope="module")
def conditions(library):
    return [Condition.draw(rng, library) for rng in np.random.default_rng(0).spawn(2000)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_keeps_the_length_and_level_and_is_repeatable(speech, library, kind):
    for seed, (rate, gain) in enumerate([(16_000, 1), (8000, 1e-4), (22_050, 1), (16_000, 0), (8000, 1)]):
        condition = Condition.draw(np.random.default_rng(seed), library, [kind])
        samples = speech[4000 : 6300 + 1111 * seed] * np.float32(gain)
        degraded, again = (condition(samples, rate, np.random.default_rng(0)) for _ in range(2))
        assert condition.kinds == (kind,)
        assert (degraded.shape, degraded.dtype) == (samples.shape, np.float32)
        assert degraded.std() == pytest.approx(samples.std(), rel=1e-3)
        assert snr_db(samples, degraded) < 70 if gain else not degraded.any()
        np.testing.assert_array_equal(degraded, again)


def test_conditions_have_few_steps_and_a_quarter_are_telephone_lines(conditions):
    kinds = Counter(kind for condition in conditions for kind in condition.kinds)
    assert set(kinds) == set(KINDS)
    assert kinds["telephone"] / len(conditions) == pytest.approx(0.25, abs=0.03)
    assert min(len(condition.steps) for condition in conditions) == 1
    assert np.mean([len(condition.steps) <= 3 for condition in conditions]) > 0.8
    assert len(set(conditions)) > 0.99 * len(conditions)


def test_a_condition_is_plain_data(conditions):
    restored = pickle.loads(pickle.dumps(conditions))
    assert restored == conditions
    assert set(restored) == set(conditions)
    assert len(set(map(repr, conditions))) == len(set(conditions))
    assert not any(word in repr(conditions) for word in ("np.", " at 0x", "array", ".wav"))


def test_another_process_draws_the_same_conditions(sounds):
    code = f"""
import numpy as np
from earwitness.augmentation.conditions import Condition, SoundLibrary
library = SoundLibrary.of({str(sounds / "list.tsv")!r})
print([Condition.draw(np.random.default_rng(seed), library) for seed in range(100)])"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    library = SoundLibrary.of(sounds)
    assert printed.strip() == repr([Condition.draw(np.random.default_rng(seed), library) for seed in range(100)])


def test_low_pass_edges_cover_the_range_with_gentle_and_steep_slopes():
    edges, widths = [], []
    for rng in np.random.default_rng(0).spawn(60):
        step = electronics.draw_low_pass(rng, SoundLibrary())
        gains = 20 * np.log10(np.abs(np.fft.rfft(impulse_response(step), RATE)) + 1e-9)  # one for each hertz
        corner, edge = (gains > -3.01).sum(), (gains > -20).sum()
        assert corner == pytest.approx(step.high_hz, rel=0.01)
        edges.append(edge)
        widths.append(edge / corner)
    assert np.histogram(edges, 5, (2490, 8001))[0].sum() == 60
    assert np.histogram(edges, 5, (2490, 8001))[0].min() > 4
    assert min(widths) < 1.1 and max(widths) > 3


def test_a_band_limit_has_butterworth_edges():
    hertz = np.array([100, 200, 400, 1000, 3000, 3400, 4000])
    gains = np.abs(np.fft.rfft(impulse_response(electronics.BandLimit("telephone", 300, 3, 3400, 12)), RATE))[hertz]
    edges = signal.butter(3, 300, "high", analog=True), signal.butter(12, 3400, analog=True)
    np.testing.assert_allclose(gains, np.prod([abs(signal.freqs(*edge, hertz)[1]) for edge in edges], 0), rtol=0.01)


@pytest.mark.parametrize("interpolation", ["sinc", "linear", "nearest"])
def test_only_bad_resampling_leaves_aliases_and_images(rng, interpolation):
    alias = band_db(electronics.Resampling(9000, down=interpolation)(tone(6000), RATE, rng), 3000)
    image = band_db(electronics.Resampling(9000, up=interpolation)(tone(3000), RATE, rng), 6000)
    for level in (alias, image):
        below = band_db(tone(3000), 3000) - level
        assert below > 60 if interpolation == "sinc" else below < 20


@pytest.mark.parametrize("curve", ["hard", "soft", "logarithmic"])
def test_clipping_adds_odd_harmonics_at_any_level(rng, curve):
    for gain in (np.float32(1), np.float32(1e-3)):
        clipped = electronics.Clipping(0.7, curve)(gain * tone(500), RATE, rng)
        assert band_db(clipped, 1500) > band_db(clipped, 500) - 25
        assert band_db(clipped, 1000) < band_db(clipped, 500) - 60


@pytest.mark.parametrize(("most_gain_db", "range_db"), [(30, 5), (0, 20 - 0.75 * 10 * np.log10(2 / 1.01))])
def test_gain_control_divides_the_dynamic_range_by_its_ratio(rng, most_gain_db, range_db):
    levelled = electronics.GainControl(4, 0.05, most_gain_db)(np.r_[tone(400, 1), tone(400, 1) / 10], RATE, rng)
    assert 20 * np.log10(levelled[4000:12_000].std() / levelled[20_000:28_000].std()) == pytest.approx(
        range_db, abs=0.1
    )


def test_quantisation_leaves_few_levels_and_the_stated_noise(rng):
    samples = rng.standard_normal(RATE, np.float32)
    quantised = electronics.Quantisation(20)(samples, RATE, rng)
    assert snr_db(samples, quantised) == pytest.approx(20, abs=0.2)
    assert len(np.unique(quantised)) < 32


def test_hiss_is_broad_and_hum_is_at_harmonics_of_the_mains(speech, rng):
    hissing, humming = (step(speech, RATE, rng) for step in (electronics.Hiss(25), electronics.Hum(15, 60, 1, 0)))
    assert (snr_db(speech, hissing), snr_db(speech, humming)) == pytest.approx((25, 15), abs=0.01)
    assert band_db(hissing - speech, 6000, 8000) == pytest.approx(band_db(hissing - speech, 0, 2000), abs=0.5)
    harmonics, between = (max(band_db(humming - speech, 60 * n + shift) for n in range(1, 9)) for shift in (0, 30))
    assert harmonics > between + 30


@pytest.mark.parametrize("rule", ["subtraction", "wiener", "gate"])
def test_a_denoiser_lowers_noise_with_its_strength_and_keeps_the_signal(rng, rule):
    burst = np.r_[np.zeros(2 * RATE, np.float32), tone(1000, 1)]
    noisy = burst + rng.standard_normal(len(burst), np.float32) / 20
    mild, strong = (Denoising(rule, strength)(noisy, RATE, rng) for strength in (1, 8))
    assert snr_db(burst, strong) > snr_db(burst, mild) + 5 > snr_db(burst, noisy) + 6
    np.testing.assert_allclose(Denoising(rule, depth_db=0)(noisy, RATE, rng), noisy, atol=1e-5)


@pytest.mark.parametrize("on_line", [False, True])
@pytest.mark.parametrize("kind", codecs.FAMILIES)
def test_a_codec_is_lossy_but_keeps_the_speech_in_time(speech, kind, on_line):
    samples, least_db = speech[:RATE], 25 if kind == "opus" else 60  # Opus's decoder upsamples, and leaves images
    for rng in np.random.default_rng(0).spawn(4):
        decoded = codecs.draw_codec(rng, [kind], on_line)(samples, RATE, rng)
        correlation = signal.correlate(decoded, samples) / np.linalg.norm(samples) / np.linalg.norm(decoded)
        assert 0.3 < correlation.max() < 0.99999
        assert abs(correlation.argmax() + 1 - len(samples)) <= 0.006 * RATE
        assert decoded.std() == pytest.approx(samples.std(), rel=0.4)
        if on_line and codecs.FAMILIES[kind].line_weight:
            assert band_db(decoded, 4500, 8000) < band_db(decoded, 0, 4000) - least_db


@pytest.mark.parametrize(
    ("kind", "encoder", "options"),
    [("mp3", "libmp3lame", ()), ("aac", "aac", (("aac_coder", "fast"), ("aac_pns", "0")))],
)
def test_a_low_bit_rate_empties_part_of_the_spectrum(speech, rng, kind, encoder, options):
    def share_of_holes(bit_rate):
        decoded = codecs.Codec(kind, encoder, RATE, bit_rate, options)(speech, RATE, rng)
        before, after = (signal.spectrogram(samples, window="hann", nperseg=512)[2] for samples in (speech, decoded))
        return np.mean(after[:200] < before[:200] / 1000)

    assert share_of_holes(8000) > 0.1
    assert share_of_holes(64_000) < 0.01


@pytest.mark.parametrize(("kind", "hertz"), [("noise", 700), ("music", 1900)])
def test_backgrounds_are_simulated_or_recorded_and_come_at_their_ratio(speech, library, kind, hertz):
    samples, recorded = np.tile(speech, 4), []
    for rng in np.random.default_rng(0).spawn(12):
        (step,) = Condition.draw(rng, library, [kind]).steps
        added = step(samples, RATE, rng) - samples
        assert snr_db(samples, samples + added) == pytest.approx(step.snr_db, abs=1)
        recorded.append(band_db(added, hertz) > band_db(added, 0, 8000) - 0.1)
        assert recorded[-1] == isinstance(step.sounds[0], Sound)
    assert set(recorded) == {False, True}


def test_a_recorded_room_starts_at_once_and_keeps_speech_clear(library):
    energy = impulse_response(acoustics.RecordedRoom(library.rooms[0], 1.1, 4, clarity_db=6)) ** 2
    assert energy[:80].sum() > 0.03 * energy.sum()
    assert 10 * np.log10(energy[:800].sum() / energy[800:].sum()) == pytest.approx(6, abs=0.01)


def test_a_microphone_colours_and_a_simulated_room_reverberates():
    microphone, room = (impulse_response(step) for step in (acoustics.Microphone(1), acoustics.SimulatedRoom(1)))
    assert np.ptp(20 * np.log10(np.abs(np.fft.rfft(microphone, RATE))[200:5000])) > 3
    assert np.sum(microphone[800:] ** 2) < 1e-6 < 1e-3 < np.sum(room[800:] ** 2)


def condition_of(recording):
    return recording.audio.effect.channel


def test_babble_is_the_other_speakers():
    pitches = {"a": 500, "b": 1100, "c": 1700}
    corpus = [ew.Recording(name, ew.Audio((tone(hertz), RATE)), name) for name, hertz in pitches.items()]
    settings = AugmentationSettings(channels=2, leave_out=[kind for kind in KINDS if kind != "babble"])
    for recording in augmented(corpus, settings):
        (step,), samples = condition_of(recording).steps, recording.audio.read(RATE)
        assert {sound.speaker for sound in step.sounds} == pitches.keys() - {recording.speaker}
        for sound in step.sounds:
            below = band_db(samples, pitches[recording.speaker]) - band_db(samples, pitches[sound.speaker])
            assert below == pytest.approx(step.snr_db + 3.01, abs=0.1)
    assert Condition.draw(np.random.default_rng(0), SoundLibrary.of("", corpus[:1]), ["babble"]).steps == ()


def test_a_shared_background_is_one_sound_at_other_offsets():
    rng = np.random.default_rng(0)
    condition = Condition.draw(rng, kinds=["music"])
    notch = np.arange(4 * RATE + 1) != 8000
    first, second = (np.fft.rfft(condition(tone(1000, 8), RATE, rng)) * notch for _ in range(2))
    correlation = np.fft.irfft(first * second.conj()) / np.fft.irfft(abs(first) ** 2)[0]
    assert correlation.max() > 0.99
    assert correlation.argmax() != 0


def test_augmentations_have_their_own_conditions_without_the_kinds_left_out(training, sounds):
    settings = {
        "augmentation.channels": 4,
        "augmentation.sounds_from": str(sounds),
        "augmentation.leave_out": "codec,hum",
    }
    settings = ew.load_recipe("baseline", settings).augmentation
    drawn = list(map(condition_of, augmented(training, settings)))
    assert len(set(drawn)) > 0.99 * len(drawn)
    assert {kind for condition in drawn for kind in condition.kinds} == set(KINDS) - {"hum", *codecs.FAMILIES}
    assert any(isinstance(step, acoustics.RecordedRoom) for condition in drawn for step in condition.steps)
    with pytest.raises(ew.EarwitnessError, match="reverb is not one of room, noise"):
        ew.load_recipe("baseline", {"augmentation.leave_out": ["reverb"]})


def test_faults_in_the_sounds_are_named_before_training(tmp_path, sounds):
    with pytest.raises(ew.EarwitnessError, match="no such file or folder"):
        SoundLibrary.of(tmp_path / "missing")
    with pytest.raises(ew.EarwitnessError, match="noise, room or music"):
        SoundLibrary.of(sounds / "room")
    (tmp_path / "noise").mkdir()
    (tmp_path / "noise/broken.wav").write_text("not audio")
    with pytest.raises(ew.EarwitnessError, match=r"broken\.wav"):
        SoundLibrary.of(tmp_path)
    unreadable = [ew.Recording(name, ew.Audio(tmp_path / name), name) for name in ("noise/broken.wav", "missing.wav")]
    assert SoundLibrary.of("", unreadable).talkers == ()


def test_a_silent_sound_changes_nothing(speech, rng):
    silence = Sound.of(ew.Audio((np.zeros(RATE), RATE)))
    for step in (acoustics.Background("noise", (silence,), 0), acoustics.RecordedRoom(silence, 1, 1, 5)):
        np.testing.assert_array_equal(step(speech, RATE, rng), speech)
