"""This module simulates sounds that are not speech: tunes, chords, drums, sirens, beeps and gusts of noise."""

import numpy as np

from earwitness.augmentation.channels import any_channel, convolved, microphone, room
from earwitness.runtime.arrays import Floats

_SECONDS = 3.5
_TABLE = 1024  # samples in one period of an instrument's waveform


def some_sounds(count: int, rate: int, rng: np.random.Generator) -> list[Floats]:
    """Return `count` sounds of 3.5 s, of which half are one ensemble and half a dense mix of several.

    Many are played in a room or through a random channel.
    """
    ensembles = [ensemble(_SECONDS, rate, rng) for _ in range(-(-count // 2))]
    mixes = [
        sum(np.roll(part, rng.integers(len(part))) * np.float32(rng.random()) for part in ensembles) for _ in ensembles
    ]
    sounds = []
    for sound in [*ensembles, *mixes][:count]:
        sound = np.asarray(sound)
        sound = convolved(sound, room(rate, rng)) if rng.random() < 0.4 else sound
        sounds.append(any_channel(sound, rate, rng) if rng.random() < 0.3 else sound)
    return sounds


def ensemble(seconds: float, rate: int, rng: np.random.Generator) -> Floats:
    """Mix one to three parts that play at the same tempo."""
    times, beat = np.arange(round(seconds * rate), dtype=np.float32) / rate, 0.08 * 8 ** rng.random()
    sound = np.zeros(len(times), np.float32)
    for kind in rng.choice(3, rng.integers(1, 4), p=[0.65, 0.25, 0.1]):
        notes, elapsed = _rhythm(times, beat * rng.choice([0.5, 1, 1, 2, 4]), rng)
        source = (_notes, _hiss, _glide)[kind](notes, times, rate, rng)
        part = source * _envelope(notes, elapsed, rng)
        sound += part * np.float32(rng.lognormal(0, 0.7) / max(part.std(), 1e-10))
    return sound


def _rhythm(times: Floats, beat: float, rng: np.random.Generator) -> tuple[np.ndarray, Floats]:
    """Return the index of the note at each sample, and the seconds since that note began."""
    lengths = beat * rng.choice([1, 1, 1, 2, 0.5] if rng.random() < 0.6 else [1], int(2 * times[-1] / beat) + 2)
    onsets = (np.cumsum(lengths) - lengths[0]).astype(np.float32)
    notes = onsets.searchsorted(times, "right") - 1
    return notes, times - onsets[notes]


def _envelope(notes: np.ndarray, elapsed: Floats, rng: np.random.Generator) -> Floats:
    """Return the amplitude envelope of notes that are struck, plucked, bowed or keyed, with rests."""
    count, attack, decay = notes[-1] + 1, np.float32(0.002 * 60 ** rng.random()), np.float32(0.04 * 60 ** rng.random())
    loudness = (rng.lognormal(0, 0.3, count) * (rng.random(count) > rng.uniform(-0.2, 0.3))).astype(np.float32)
    left = elapsed[np.searchsorted(notes, np.arange(count), "right") - 1][notes] * rng.uniform(0.6, 1.3) - elapsed
    return loudness[notes] * np.minimum(elapsed / attack, 1) * np.exp(-elapsed / decay) * np.clip(left / attack, 0, 1)


def _notes(notes: np.ndarray, times: Floats, rate: int, rng: np.random.Generator) -> Floats:
    """Synthesise a tune or chords on one instrument, sometimes with vibrato."""
    steps = np.cumsum(rng.integers(-5, 6, notes[-1] + 1)).clip(-12, 12)
    pitches = 55 * 18 ** rng.random() * 2 ** (steps / 12)
    vibrato = 1 + rng.choice([0, 0.02]) * rng.random() * np.sin(2 * np.pi * rng.uniform(4, 7) * times)
    cycles, table = np.cumsum(pitches[notes] * vibrato) / rate, _waveform(rate / 3 / pitches.max(), rng)
    chord = [0, *rng.choice([3, 4, 5, 7, 10, 12], rng.choice([0, 0, 1, 2, 3]), replace=False)]
    return sum(table[(cycles * 2 ** (step / 12) * _TABLE).astype(np.int64) % _TABLE] for step in chord)  # type: ignore[return-value]


def _glide(notes: np.ndarray, times: Floats, rate: int, rng: np.random.Generator) -> Floats:
    """Synthesise a tone whose pitch glides up and down, like a siren."""
    turns = rng.integers(2, 16)
    pitches = (
        80 * 20 ** rng.random() * 2 ** np.interp(times, np.linspace(0, times[-1], turns), rng.normal(0, 0.6, turns))
    )
    return _waveform(rate / 3 / pitches.max(), rng)[(np.cumsum(pitches) / rate * _TABLE).astype(np.int64) % _TABLE]


def _hiss(notes: np.ndarray, times: Floats, rate: int, rng: np.random.Generator) -> Floats:
    """Synthesise noise that switches between two colours from note to note, like two drums."""
    white = rng.standard_normal(len(times), np.float32)
    colours = [
        convolved(white, convolved(microphone(rate, rng), 0.99 ** (np.arange(200) * 99 ** rng.random()))) for _ in "ab"
    ]
    return np.where((rng.random(notes[-1] + 1) < 0.5)[notes], *(colour / colour.std() for colour in colours))


def _waveform(most_harmonics: float, rng: np.random.Generator) -> Floats:
    """Draw one period of an instrument's waveform, with at most `most_harmonics` harmonics."""
    harmonics = np.arange(1, 1 + int(np.clip(60 ** rng.uniform(0, 1.3), 1, max(most_harmonics, 1))))
    gains = harmonics ** -rng.uniform(0.3, 2) * rng.lognormal(0, rng.random(), len(harmonics))
    gains[1::2] *= rng.random() < 0.8
    return np.fft.irfft(np.r_[0, gains * np.exp(2j * np.pi * rng.random(len(gains)))], _TABLE).astype(np.float32)
