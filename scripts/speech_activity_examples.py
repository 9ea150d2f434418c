"""Training examples for the speech activity model, mixed from the prepared pools.

Independent sounds add in power, and a smooth filter multiplies it, so mixing and filtering are done on mel energies.
"""

from pathlib import Path

import numpy as np
from scipy import ndimage
from speech_activity_sounds import log_uniform

from earwitness.features.analysis import POWER_FLOOR
from earwitness.features.spectrum import log_energies
from earwitness.features.speech_activity import FILTERS, RATE, filter_bank
from earwitness.runtime.arrays import Floats

FRAMES = 512
_SPEECH_SHARES = {"speech": 0.92, "synthetic": 0.04, "simulated": 0.04}
_SOUND_SHARES = {"music": 0.26, "midi": 0.26, "noises": 0.25, "signals": 0.23}
_HARSH_SPEECH_SHARES = {"speech": 0.67, "synthetic": 0.03, "simulated": 0.05, "harsh-speech": 0.25}
_HARSH_SOUND_SHARES = {"music": 0.19, "midi": 0.19, "noises": 0.29, "signals": 0.19, "harsh-sounds": 0.14}
_HERTZ = filter_bank().filters.argmax(axis=1) * RATE / 512
_RIPPLES = np.cos(np.outer(np.arange(1, 9), np.linspace(0, np.pi, FILTERS))) / np.arange(1, 9)[:, None] ** 0.7
_DE_EMPHASIS = np.abs(1 - 0.97 * np.exp(2j * np.pi * _HERTZ / RATE)) ** -2
_SOUND_WEIGHT = 2.0  # of frames that hold another sound and no speech
_EDGE_WEIGHT = 0.3  # of frames within 30 ms of a change of label, whose exact place is arbitrary


def mel_energies(samples: Floats) -> Floats:
    return np.exp(next(log_energies([np.ascontiguousarray(samples, np.float32)], filter_bank()))[:, 1:])


def frame_powers(energies: Floats) -> Floats:
    """Sum the mel energies with pre-emphasis undone, so that signal-to-noise ratios are those of the waveform."""
    return energies @ _DE_EMPHASIS.astype(np.float32)


class Examples:
    """An endless, seeded supply of labelled mixtures of speech, music and noise, harsh ones included if asked."""

    def __init__(self, pools: Path, rng: np.random.Generator, harsh: bool) -> None:
        self._rng = rng
        self._speech_shares = _HARSH_SPEECH_SHARES if harsh else _SPEECH_SHARES
        self._sound_shares = _HARSH_SOUND_SHARES if harsh else _SOUND_SHARES
        self._pools = {name: np.load(pools / f"{name}.npy") for name in self._speech_shares | self._sound_shares}
        self._white = mel_energies(rng.standard_normal(60 * RATE))
        self._white /= frame_powers(self._white).mean()

    def batch(self, size: int) -> tuple[Floats, Floats, Floats]:
        """Return log mel energies (T, size, 64), and labels and loss weights (T, size)."""
        energies, labels, weights = (
            np.stack(part, axis=1) for part in zip(*(self._example() for _ in range(size)), strict=True)
        )
        edges = ndimage.maximum_filter1d(labels, 7, axis=0) != ndimage.minimum_filter1d(labels, 7, axis=0)
        weights[edges] = _EDGE_WEIGHT
        energies += POWER_FLOOR
        return np.log(energies, out=energies), labels, weights

    def _example(self) -> tuple[Floats, Floats, Floats]:
        rng = self._rng
        labels, weights = np.zeros(FRAMES, np.float32), np.full(FRAMES, _SOUND_WEIGHT, np.float32)
        layout = rng.random()
        if layout < 0.25:
            energies = self._sound()
        else:
            speech = self._crop(self._speech_shares, 0.3)
            energies, labels, weights[:] = speech[:, :-1] * self._colour(0.8), speech[:, -1], 1
            if layout < 0.55:
                span = self._span()
                energies[span], labels[span], weights[span] = 0, 0, _SOUND_WEIGHT
                if rng.random() < 0.85:
                    energies[span] = self._sound()[span] * 10 ** rng.normal(0, 0.9)
            background = rng.random()
            if background < 0.4:
                energies += self._sound() * self._gain(2, 25)
            elif background < 0.55 and layout >= 0.55:
                energies += self._babble() * self._gain(2, 18)
        if rng.random() < 0.5:
            energies += self._hiss() * self._colour(2) * self._gain(3, 50)
        if rng.random() < 0.35:
            energies *= self._band()
        if rng.random() < 0.1:
            energies[self._span()] *= 10 ** rng.uniform(-2.5, 2.5)
        if rng.random() < 0.4:
            energies += self._hiss() * frame_powers(energies).mean() * self._gain(20, 75)
        if rng.random() < 0.3:  # digital silence, which is also how a recording's end appears
            start = rng.integers(-40, FRAMES)
            gap = slice(max(start, 0), max(start + rng.integers(22, 70), 0))
            energies[gap], labels[gap] = 0, 0
        return energies * np.float32(10 ** rng.uniform(-6, 0)), labels, weights

    def _crop(self, shares: dict[str, float], octaves: float) -> Floats:
        """Cut frames from one of the pools, at a tempo that differs by up to so many octaves."""
        rng = self._rng
        pool = self._pools[list(shares)[np.searchsorted(np.cumsum(list(shares.values()))[:-1], rng.random())]]
        tempo = 2 ** rng.uniform(-octaves, octaves) if rng.random() < 0.4 else 1
        return pool[rng.integers(len(pool) - 2 * FRAMES) + (np.arange(FRAMES) * tempo).astype(int)]

    def _sound(self) -> Floats:
        """Return one sound that is not speech, or two together, perhaps backwards or moved in frequency."""
        rng = self._rng
        energies = self._crop(self._sound_shares, 0.7)[:: -1 if rng.random() < 0.15 else 1, :-1]
        if rng.random() < 0.25:
            energies = energies[:, (np.arange(FILTERS) + rng.integers(-4, 5)).clip(0, FILTERS - 1)]
        if rng.random() < 0.2:
            energies = energies + self._crop(self._sound_shares, 0.7)[:, :-1] * self._gain(0, 15)
        energies = energies * self._colour(1.3)
        return energies / (frame_powers(energies).mean() + 1e-3)

    def _babble(self) -> Floats:
        talkers = int(self._rng.integers(4, 10))
        return sum(self._crop({"speech": 1}, 0) for _ in range(talkers))[:, :-1] * np.float32(1.4 / talkers)

    def _hiss(self) -> Floats:
        start = self._rng.integers(len(self._white) - FRAMES)
        return self._white[start : start + FRAMES]

    def _span(self) -> slice:
        """Choose the start, the end or a middle part of an example."""
        length = self._rng.integers(80, FRAMES - 80)
        start = np.clip(self._rng.integers(-FRAMES // 2, FRAMES), 0, FRAMES - length)
        return slice(start, start + length)

    def _gain(self, least_db: float, most_db: float) -> np.float32:
        """Draw the power gain that puts a sound so many decibels below the foreground."""
        return np.float32(10 ** (-self._rng.uniform(least_db, most_db) / 10))

    def _colour(self, strength: float) -> Floats:
        """Draw a smooth frequency response, with a mean power gain of 1 where speech is loudest."""
        gains = np.exp(strength * self._rng.random() * self._rng.normal(0, 1.3, len(_RIPPLES)) @ _RIPPLES)
        return (gains / gains[3:36].mean()).astype(np.float32)

    def _band(self) -> Floats:
        """Draw the response of a line or of muffling, whose stop band is as deep as a window's leakage allows."""
        rng = self._rng
        low = (log_uniform(40, 500, rng) / _HERTZ) ** rng.uniform(2, 12)
        high = (_HERTZ / log_uniform(700, 7500, rng)) ** log_uniform(3, 40, rng)
        return (1 / (1 + low) / (1 + high) + log_uniform(1e-7, 1e-4, rng)).astype(np.float32)
