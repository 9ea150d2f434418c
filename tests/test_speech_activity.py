import tracemalloc

import numpy as np
import pytest
from scipy import signal

from earwitness.augmentation.attacks import vocoded
from earwitness.augmentation.voices import simulate
from earwitness.features.front_end import FrontEnd
from earwitness.features.speech_activity import RATE, SpeechActivityModel, speech_flags

TIMES = np.arange(6 * RATE) / RATE


def log_odds(*blocks):
    rows = SpeechActivityModel.bundled().log_odds(np.asarray(block, np.float32) for block in blocks)
    return np.concatenate([np.empty((0, 1), np.float32), *rows])


def flags(samples):
    return speech_flags(log_odds(samples))


def loud_frames(samples):
    energies = FrontEnd().statics((samples, RATE))[:, 0]
    return energies > np.percentile(energies, 95) - 4


def harmonics(hertz):
    phase = 2 * np.pi * np.cumsum(np.broadcast_to(hertz, TIMES.shape)) / RATE
    return sum(np.sin(number * phase) / number for number in range(1, 12))


def melody():
    notes = 220 * 2 ** (np.random.default_rng(0).choice([0, 2, 4, 5, 7, 9, 12], 24) / 12)
    vibrato = 1 + 0.015 * np.sin(2 * np.pi * 5.5 * TIMES)
    return harmonics(notes[(4 * TIMES).astype(int)] * vibrato) * np.exp(-6 * (TIMES % 0.25))


def hiss():
    return np.random.default_rng(1).standard_normal(len(TIMES))


def tones(*frequencies):
    return sum(np.sin(2 * np.pi * hertz * TIMES) for hertz in frequencies)


SOUNDS = {
    "silence": lambda: 0 * TIMES,
    "offset": lambda: 0 * TIMES + 3,
    "hiss": hiss,
    "hum": lambda: harmonics(50),
    "tone": lambda: tones(1000),
    "key tones": lambda: np.where(TIMES % 0.4 < 0.2, tones(697, 1209), tones(852, 1477)) * (TIMES % 0.2 < 0.12),
    "ringing": lambda: tones(440, 480) * (TIMES % 3 < 2),
    "siren": lambda: harmonics(500 + 150 * np.sin(2 * np.pi * TIMES)),
    "clicks": lambda: 5.0 * (np.arange(len(TIMES)) % 3000 == 0),
    "drums": lambda: hiss() * np.exp(-25 * (TIMES % 0.25)) + tones(70) * np.exp(-12 * (TIMES % 0.5)),
    "chords": lambda: (harmonics(196) + harmonics(247) + harmonics(294)) * np.exp(-4 * (TIMES % 0.5)),
    "melody": melody,
}

CONDITIONS = {
    "clean": lambda x: x,
    "telephone": lambda x: signal.sosfilt(signal.butter(6, [300, 3400], "band", fs=RATE, output="sos"), x),
    "muffled": lambda x: signal.sosfilt(signal.butter(4, 1200, fs=RATE, output="sos"), x),
    "clipped": lambda x: x.clip(-x.std(), x.std()),
    "aliased": lambda x: np.repeat(x[::2], 2),
    "noisy": lambda x: x + 0.3 * x.std() * hiss(),
    "over music": lambda x: x + 0.3 * x.std() * melody() / melody().std(),
    "vocoded": lambda x: vocoded(x, RATE, np.random.default_rng(2)),
}


@pytest.fixture(scope="module")
def voices():
    return [recording.audio.read(RATE) for recording in simulate(6, sessions=1, files=1, seconds=6, seed=7)]


@pytest.mark.parametrize("length", [0, 1, 399, 400, 559, 560, 720, 880, 1040, 3440, 3600, 3760, 16_000])
def test_there_is_one_row_for_each_frame_of_the_front_end(voices, length):
    samples = voices[0][:length]
    rows = log_odds(samples)
    assert rows.shape == (len(next(FrontEnd().analyse(iter([samples])))), 1)
    assert rows.dtype == np.float32
    assert np.isfinite(rows).all()
    assert speech_flags(rows).shape == (len(rows),)


def test_no_blocks_give_no_rows():
    assert not list(SpeechActivityModel.bundled().log_odds(iter([])))


def test_the_result_does_not_depend_on_where_blocks_are_cut(voices):
    samples = np.concatenate(voices)
    cuts = np.sort(np.r_[0, 1, 1, 300, 700, np.random.default_rng(0).integers(len(samples), size=200)])
    np.testing.assert_allclose(log_odds(*np.split(samples, cuts)), log_odds(samples), atol=2e-3)


def test_rows_come_within_a_quarter_of_a_second(voices):
    supplied = 0

    def blocks():
        nonlocal supplied
        for block in voices[0][:RATE].reshape(-1, 160):
            supplied += 1
            yield block

    received = 0
    for rows in SpeechActivityModel.bundled().log_odds(blocks()):
        assert supplied - received <= 3 + 23  # the oldest frame's own window spans three blocks
        received += len(rows)
    assert received == 98


def test_memory_does_not_grow_with_the_recording(voices):
    samples = np.tile(voices[0], 50)
    log_odds(voices[0])
    tracemalloc.start()
    frames = sum(map(len, SpeechActivityModel.bundled().log_odds([samples, samples])))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert frames == 59_998
    assert peak < 12e6


@pytest.mark.parametrize(("gain", "offset"), [(10**-1.5, 0), (30, 0), (1, 0.3), (10**-1.5, -0.1)])
def test_gain_and_offset_do_not_matter(voices, gain, offset):
    np.testing.assert_allclose(log_odds(gain * voices[0] + offset), log_odds(voices[0]), atol=0.05)


@pytest.mark.parametrize("condition", CONDITIONS)
def test_speech_is_found(voices, condition):
    for samples in voices:
        assert flags(CONDITIONS[condition](samples))[loud_frames(samples)].mean() > 0.85


def test_one_second_from_the_middle_of_speech_is_found(voices):
    for samples in voices:
        start = 160 * np.flatnonzero(loud_frames(samples))[100]
        cut = samples[start : start + RATE]
        assert flags(cut)[loud_frames(cut)].mean() > 0.8


@pytest.mark.parametrize("sound", SOUNDS)
def test_other_sounds_are_not_speech(sound):
    assert not flags(0.1 * SOUNDS[sound]()).any()


@pytest.mark.parametrize("sound", SOUNDS)
def test_other_sounds_are_cut_out_next_to_speech(voices, sound):
    other = 0.05 * SOUNDS[sound]()
    found = flags(np.concatenate([other, voices[1], other]))
    assert found[600:1198][loud_frames(voices[1])].mean() > 0.9
    assert not found[:580].any()
    assert not found[1220:].any()


def test_a_pause_is_left_out(voices):
    found = flags(np.concatenate([voices[2][: 2 * RATE], 1e-3 * hiss()[: 4 * RATE // 10], voices[2][2 * RATE :]]))
    assert not found[206:232].any()


def test_flags_bridge_short_pauses_and_drop_doubtful_stretches():
    values = [-5, 5, -5, 0.5, -5, 0.5, -5, 5, -5]
    frames = [20, 30, 10, 20, 25, 50, 30, 3, 20]
    expected = [False, True, True, True, False, False, False, False, False]
    np.testing.assert_array_equal(speech_flags(np.repeat(values, frames)), np.repeat(expected, frames))
