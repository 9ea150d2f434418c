"""Random music, signals and animal-like calls, as examples of what the speech activity model must reject."""

import struct
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from earwitness.features.speech_activity import RATE
from earwitness.runtime.arrays import Floats

PIECE_SECONDS = 5
_DRUMS = 9  # General MIDI's percussion channel
_SCALES = ([0, 2, 4, 5, 7, 9, 11], [0, 2, 3, 5, 7, 8, 10], [0, 3, 5, 7, 10], list(range(12)))
_TIMES = np.arange(PIECE_SECONDS * RATE, dtype=np.float32) / RATE


def log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return low * (high / low) ** rng.random()


def rendered_music(pieces: int, soundfont: Path, rng: np.random.Generator) -> Floats:
    """Compose short random pieces, and play them one after another with FluidSynth."""
    events = [
        (round(1000 * (piece * PIECE_SECONDS + time)), message)
        for piece in range(pieces)
        for time, message in _composition(rng)
    ]
    events.sort(key=lambda event: event[0])
    delays = np.diff([0] + [tick for tick, _ in events]).tolist()
    track = b"".join(
        bytes([128 | delay >> 7, delay & 127, *message]) for delay, (_, message) in zip(delays, events, strict=True)
    )
    track += b"\0\xff\x2f\0"
    with tempfile.TemporaryDirectory() as folder:
        score = Path(folder, "music.mid")
        # At MIDI's default tempo, 500 ticks to the beat make a tick one millisecond.
        score.write_bytes(struct.pack(">4sIHHH4sI", b"MThd", 6, 0, 1, 500, b"MTrk", len(track)) + track)
        options = ["-niq", "-R0", "-C0", "-o", "synth.polyphony=32", "-O", "float", "-T", "raw", "-r", str(RATE)]
        command = ["fluidsynth", *options, "-F", "-", soundfont, score]
        # FluidSynth renders until every voice is silent, which may be never, so only the score's length is read.
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as synthesiser:
            stereo = np.frombuffer(synthesiser.stdout.read(8 * pieces * PIECE_SECONDS * RATE), np.float32)
            synthesiser.kill()
    if len(stereo) < 2 * (pieces - 1) * PIECE_SECONDS * RATE:
        raise RuntimeError(f"fluidsynth stopped before the end of the music; check {soundfont}")
    return stereo[::2] + stereo[1::2]


def _composition(rng: np.random.Generator) -> Iterator[tuple[float, list[int]]]:
    """Yield the timed MIDI messages of one to four parts, which may have chords, vibrato and slides."""
    beat, scale = log_uniform(0.1, 0.45, rng), _SCALES[rng.integers(len(_SCALES))]
    key, parts = int(rng.integers(12)), rng.choice([1, 1, 1, 2, 3, 4])
    for part in range(parts):
        channel = _DRUMS if rng.random() < (0.8 if part == 2 else 0.08) else part
        yield PIECE_SECONDS - 0.002, [0xB0 | channel, 120, 0]  # all sound off
        # Strings, voices, winds and synthesiser leads are the nearest to speech, so they are drawn more often.
        yield 0, [0xC0 | channel, int(rng.integers(40, 88) if rng.random() < 0.45 else rng.integers(128))]
        yield 0, [0xB0 | channel, 1, int(rng.choice([0, 127]) * rng.random() ** 0.5)]
        yield 0, [0xB0 | channel, 7, int(rng.integers(70, 128))]
        yield 0, [0xE0 | channel, 0, 64]
        if rng.random() < 0.2:
            knots = np.linspace(0, PIECE_SECONDS, rng.integers(5, 30))
            bends = rng.uniform(0, 127, len(knots))
            for time in np.arange(0, PIECE_SECONDS, 0.02):
                yield time, [0xE0 | channel, 0, int(np.interp(time, knots, bends))]
        degree, time = int(rng.uniform(2.5, 6) * len(scale)), 0.0
        chord = [0] if rng.random() < 0.7 else [0, 2, 4]
        legato, rests, looseness = rng.uniform(0.4, 1.05), rng.uniform(0, 0.3), rng.choice([0, 0.25])
        while time < PIECE_SECONDS - 0.1:
            length = beat * rng.choice([0.5, 1, 1, 1, 2, 2, 4]) * rng.lognormal(0, looseness)
            degree = int(np.clip(degree + rng.integers(-3, 4), 2 * len(scale), 7 * len(scale)))
            for interval in chord if rng.random() > rests else []:
                octave, place = divmod(degree + interval, len(scale))
                note = int(rng.integers(35, 82)) if channel == _DRUMS else key + 12 * octave + scale[place]
                yield time, [0x90 | channel, note, int(rng.integers(60, 128))]
                yield min(time + legato * length, PIECE_SECONDS - 0.01), [0x80 | channel, note, 0]
            time += length


def signal(rng: np.random.Generator) -> Floats:
    """Return one piece of key tones, call tones, an alarm, hum, clicks, noise, a synthesised tune or calls."""
    kinds = (_key_tones, _call_tone, _alarm, _hum, _clicks, _noise, _noise, _tune, _tune, _tune, _calls, _calls)
    return kinds[rng.integers(len(kinds))](rng).astype(np.float32)


def _events(seconds: float, gap: float, looseness: float, rng: np.random.Generator) -> tuple[np.ndarray, Floats]:
    """Return each sample's event, and how far through that event it is: from 1 upwards, it is in the gap."""
    count = int(3 * PIECE_SECONDS / (seconds + gap)) + 3
    lengths = seconds * rng.lognormal(0, looseness, count)
    onsets = np.r_[0, np.cumsum(lengths + gap * rng.lognormal(0, 2 * looseness, count))[:-1]]
    event = onsets.searchsorted(_TIMES, "right") - 1
    return event, ((_TIMES - onsets[event]) / lengths[event]).astype(np.float32)


def _oscillator(hertz: Floats | float, rng: np.random.Generator, harmonics: int = 1) -> Floats:
    """Follow a pitch contour with a random waveform of at most so many harmonics."""
    numbers = np.arange(1, 1 + int(np.clip(RATE / 2 / np.mean(hertz), 1, harmonics)))
    gains = numbers ** -rng.uniform(0, 2) * rng.lognormal(0, rng.choice([0, 0.7]), len(numbers))
    gains[1::2] *= rng.random() < 0.8
    period = np.fft.irfft(np.r_[0, 1j * gains], 4096).astype(np.float32)
    cycles = np.cumsum(np.broadcast_to(hertz, _TIMES.shape), dtype=np.float64) / RATE
    return period[(cycles * 4096).astype(np.int64) & 4095] / period.std()


def _resonant(samples: Floats, rng: np.random.Generator) -> Floats:
    """Add up to four fixed resonances, as an instrument's body or an animal's throat does."""
    from scipy.signal import iirpeak, lfilter

    peaks = [iirpeak(log_uniform(300, 4500, rng), rng.uniform(2, 12), RATE) for _ in range(rng.integers(5))]
    return sum((rng.uniform(1, 10) * lfilter(*peak, samples) for peak in peaks), samples)


def _key_tones(rng: np.random.Generator) -> Floats:
    event, progress = _events(log_uniform(0.05, 0.3, rng), log_uniform(0.03, 0.3, rng), rng.choice([0, 0.3]), rng)
    groups = ([697, 770, 852, 941], [1209, 1336, 1477, 1633])
    return sum(_oscillator(rng.choice(group, event[-1] + 1)[event], rng) for group in groups) * (progress < 1)


def _call_tone(rng: np.random.Generator) -> Floats:
    _, progress = _events(log_uniform(0.1, 3, rng), log_uniform(0.05, 2, rng), 0, rng)
    hertz = rng.uniform(330, 500) if rng.random() < 0.6 else log_uniform(80, 4000, rng)
    return sum(_oscillator(hertz + offset, rng) for offset in (0, rng.uniform(0, 140))) * (progress < 1)


def _alarm(rng: np.random.Generator) -> Floats:
    _, progress = _events(log_uniform(0.05, 4, rng), rng.choice([0, 0.4]) * rng.random(), 0, rng)
    contour = (progress.clip(0, 1), np.sin(2 * np.pi * progress), progress < 0.5)[rng.integers(3)]
    hertz = log_uniform(150, 2000, rng) * 2 ** (rng.normal(0, 0.6) * contour)
    return _oscillator(hertz, rng, rng.choice([1, 5, 20])) * (progress < 1)


def _hum(rng: np.random.Generator) -> Floats:
    hertz = rng.choice([50, 60, 100, 120, log_uniform(40, 400, rng)])
    return _resonant(_oscillator(hertz, rng, rng.integers(1, 80)), rng) * _swell(rng)


def _clicks(rng: np.random.Generator) -> Floats:
    event, progress = _events(log_uniform(0.002, 0.1, rng), log_uniform(0.02, 0.7, rng), rng.choice([0, 0.4]), rng)
    envelope = np.exp(-3 * progress.clip(0, 8)) * rng.lognormal(0, 0.5, event[-1] + 1)[event]
    return _resonant(envelope * rng.standard_normal(len(_TIMES), np.float32), rng)


def _noise(rng: np.random.Generator) -> Floats:
    from scipy.signal import lfilter

    coloured = lfilter([1], [1, log_uniform(0.005, 1.5, rng) - 1], rng.standard_normal(len(_TIMES), np.float32))
    return _resonant(coloured, rng) * _swell(rng)


def _swell(rng: np.random.Generator) -> Floats | float:
    """Return a steady gain, or one that rises and falls at about the rate of syllables."""
    if rng.random() < 0.5:
        return 1.0
    return (1 + rng.uniform(0.3, 1) * np.sin(2 * np.pi * log_uniform(0.5, 8, rng) * _TIMES)) ** int(rng.integers(1, 3))


def _tune(rng: np.random.Generator) -> Floats:
    """Play a melody in the range of the voice, with vibrato, and sometimes in chords."""
    seconds = log_uniform(0.1, 0.7, rng)
    event, progress = _events(seconds, rng.choice([0, 0.15]) * rng.random(), rng.choice([0, 0.35]), rng)
    notes = log_uniform(90, 600, rng) * 2 ** (rng.integers(-6, 7, event[-1] + 1) / 12)
    vibrato = 1 + rng.choice([0, 0.02, 0.05]) * rng.random() * np.sin(2 * np.pi * rng.uniform(4, 7.5) * _TIMES)
    ratios, harmonics = [1, 1.5, 1.26, 0.5][: rng.choice([1, 1, 1, 2, 3, 4])], rng.integers(3, 40)
    sound = sum(_oscillator(notes[event] * vibrato * ratio, rng, harmonics) for ratio in ratios)
    arch = np.sin(np.pi * progress.clip(0, 1)).clip(0) ** log_uniform(0.05, 2, rng)
    envelope = arch if rng.random() < 0.5 else np.exp(-rng.uniform(0, 5) * progress) * (progress < 1)
    return _resonant(sound * envelope, rng)


def _calls(rng: np.random.Generator) -> Floats:
    """Imitate barks, howls, bleats and chirps: a rough, arching pitch through resonances that do not move."""
    event, progress = _events(log_uniform(0.1, 1.5, rng), log_uniform(0.05, 0.8, rng), 0.25, rng)
    progress = progress.clip(0, 1)
    arch = np.sin(np.pi * progress).clip(0)
    roughness = np.interp(_TIMES, np.linspace(0, PIECE_SECONDS, 400), rng.normal(0, 0.04 * rng.random(), 400))
    octaves = rng.normal(0.3, 0.3) * arch + rng.normal(0, 0.3) * progress + rng.normal(0, 0.1, event[-1] + 1)[event]
    sound = _oscillator(log_uniform(150, 3000, rng) * 2 ** (octaves + roughness), rng, 40)
    sound = sound + log_uniform(0.01, 0.7, rng) * rng.standard_normal(len(sound), np.float32)
    return _resonant(sound * arch ** rng.uniform(0.2, 1.5), rng)
