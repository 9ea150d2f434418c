"""This module simulates voices for the demo and the tests. They are not speech, and say nothing of accuracy on it.

A voice is a pulse train at its pitch, filtered by the resonances of its vocal tract as it moves between vowels.
A session adds a microphone response, background noise and a small change of pitch and tract length.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from earwitness.audio.source import Audio
from earwitness.data.recording import Recording
from earwitness.runtime.arrays import Floats

RATE = 16_000
_HOP = 256
_FREQUENCIES = np.fft.rfftfreq(2 * _HOP, 1 / RATE).astype(np.float32)
_VOWELS_HZ = np.array(
    [
        [280, 2250, 2950, 3600, 4700],
        [400, 1950, 2550, 3500, 4600],
        [550, 1800, 2500, 3500, 4600],
        [700, 1150, 2450, 3400, 4500],
        [560, 850, 2400, 3300, 4500],
        [310, 870, 2250, 3300, 4400],
        [500, 1400, 2400, 3400, 4500],
    ]
)


@dataclass(frozen=True, eq=False)
class Voice:
    """A voice holds the traits of one simulated speaker.

    `formants` is (vowels, 5) in Hz, and `tilt` is how fast the spectrum falls.
    """

    gender: str
    pitch: float
    formants: Floats
    tilt: float
    breathiness: float

    @classmethod
    def draw(cls, gender: str, rng: np.random.Generator) -> Self:
        """Draw a random voice of the given gender, "f" or "m"."""
        pitch, tract = (205, 1.15) if gender == "f" else (115, 1.0)
        accent = rng.lognormal(0, 0.04) * rng.lognormal(0, 0.035, 5) * rng.lognormal(0, 0.04, _VOWELS_HZ.shape)
        return cls(
            gender, pitch * rng.lognormal(0, 0.12), tract * accent * _VOWELS_HZ, *rng.uniform([0.6, 0.05], [1.1, 0.3])
        )

    def session(self, files: int, seconds: float, rng: np.random.Generator) -> Iterator[Floats]:
        """Yield `files` recordings that share a microphone, a noise level, a mean pitch and formants."""
        pitch, formants = self.pitch * rng.lognormal(0, 0.06), self.formants * rng.lognormal(0, 0.008, 5)
        microphone = 10 ** (np.interp(_FREQUENCIES, np.linspace(0, RATE / 2, 7), rng.normal(0, 2, 7)) / 20)
        noise, level = 10 ** (-rng.uniform(28, 42) / 20), rng.uniform(0.02, 0.1)
        for _ in range(files):
            samples = self._synthesise(round(seconds * RATE), pitch, formants, microphone, rng)
            samples = samples / samples.std() + noise * rng.standard_normal(len(samples))
            yield (level * samples).clip(-1, 1).astype(np.float32)

    def _synthesise(
        self, length: int, pitch: float, formants: Floats, microphone: Floats, rng: np.random.Generator
    ) -> Floats:
        """Synthesise `length` samples of random syllables, with pauses."""
        frames = length // _HOP + 2
        times = np.arange(frames) * _HOP / RATE
        syllables = np.cumsum(np.r_[0, rng.uniform(0.12, 0.3, int(times[-1] / 0.12) + 1)])
        phase = np.interp(times, syllables, np.arange(len(syllables)))
        loudness = rng.uniform(0.4, 1, len(syllables)) * (np.arange(len(syllables)) % 6 != rng.integers(2, 6))
        loudness = loudness[phase.astype(int)] * np.abs(np.sin(np.pi * phase)) ** 0.5

        targets = formants[rng.integers(len(formants), size=len(syllables))]
        targets = targets * rng.lognormal(0, 0.02, targets.shape)
        shape = np.zeros((frames, len(_FREQUENCIES)), np.float32)
        for track in targets.T:
            centre = np.interp(phase - 0.5, np.arange(len(syllables)), track).astype(np.float32)[:, None]
            shape += 1 / (1 + ((_FREQUENCIES - centre) / (50 + 0.03 * centre)) ** 2)
        shape *= loudness[:, None] * microphone * (1 + _FREQUENCIES / 500) ** -self.tilt

        melody = pitch * rng.lognormal(0, 0.08, len(syllables))
        cycles = np.cumsum(np.interp(np.arange((frames + 1) * _HOP) / RATE, syllables, melody)) / RATE
        buzz = np.diff(np.floor(cycles), prepend=0) * np.sqrt(RATE / pitch)
        buzz += self.breathiness * rng.standard_normal(len(buzz)) - buzz.mean()

        # Filter half-overlapping windows by each frame's shape, and add them up again.
        window = np.sin(np.pi * (np.arange(2 * _HOP) + 0.5) / (2 * _HOP))
        windows = np.lib.stride_tricks.sliding_window_view(buzz, 2 * _HOP)[::_HOP] * window
        windows = np.fft.irfft(np.fft.rfft(windows) * shape) * window
        return (windows[:-1, _HOP:] + windows[1:, :_HOP]).ravel()[:length]


def simulate(speakers: int, sessions: int = 3, files: int = 2, seconds: float = 4, seed: int = 0) -> list[Recording]:
    """Return a corpus in memory, with speakers of alternating gender. Corpora with different seeds share no voice."""
    recordings = []
    for number, rng in enumerate(np.random.default_rng(seed).spawn(speakers)):
        voice, speaker = Voice.draw("fm"[number % 2], rng), f"voice{seed}-{number:03}"
        for session in (f"session{at}" for at in range(sessions)):
            for at, samples in enumerate(voice.session(files, seconds, rng)):
                name = f"{speaker}/{session}/{at}.wav"
                recordings.append(Recording(name, Audio((samples, RATE)), speaker, session, voice.gender))
    return recordings
