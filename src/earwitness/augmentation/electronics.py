"""This module degrades speech as lines and converters do: band limits, resampling, clipping, gain control and noise.

Every level is relative to the recording's own, so a degradation is as severe on a quiet recording as on a loud one.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from earwitness.augmentation import channels
from earwitness.augmentation.degradation import amplitude, log_uniform, new_seed, one_of, uniform, weighted
from earwitness.augmentation.library import SoundLibrary
from earwitness.runtime.arrays import Floats

Interpolation = Literal["sinc", "linear", "nearest"]
_INTERPOLATIONS: dict[Interpolation, float] = {"sinc": 0.55, "linear": 0.3, "nearest": 0.15}
_FILTER_SECONDS = 0.256
_STOPBAND_DB = 100
_GAIN_HOP_SECONDS = 0.005
_HUM_TABLE = 4096  # samples in one period of the mains


@dataclass(frozen=True)
class BandLimit:
    """This degradation is a minimum-phase filter with Butterworth edges of any real order, at most 100 dB deep.

    The power gain at the frequency f is

        |H(f)|² = 1 / ((1 + (low_hz / f)^(2 low_order)) (1 + (f / high_hz)^(2 high_order)))
    """

    kind: str
    low_hz: float = 0
    low_order: float = 1
    high_hz: float = float("inf")
    high_order: float = 1

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        hertz = np.maximum(np.fft.rfftfreq(2 * round(rate * _FILTER_SECONDS / 2), 1 / rate), 1)
        nepers = np.log1p((self.low_hz / hertz) ** (2 * self.low_order)) / 2
        nepers += np.log1p((hertz / self.high_hz) ** (2 * self.high_order)) / 2
        spectrum = channels.minimum_phase(-np.minimum(nepers, np.log(amplitude(_STOPBAND_DB))))
        return channels.convolved(samples, np.fft.irfft(spectrum))


@dataclass(frozen=True)
class Resampling:
    """This degradation converts to the sample rate `through_hz` and back.

    Any interpolation but "sinc" leaves aliases on the way `down`, and images on the way `up`.
    """

    through_hz: int
    down: Interpolation = "sinc"
    up: Interpolation = "sinc"
    kind = "resampling"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        converted = _interpolated(samples, rate, self.through_hz, self.down)
        return channels.match_length(_interpolated(converted, self.through_hz, rate, self.up), samples)


@dataclass(frozen=True)
class Clipping:
    """This degradation saturates at `level` standard deviations: abruptly, softly, or on a compander's log curve."""

    level: float
    curve: Literal["hard", "soft", "logarithmic"] = "hard"
    kind = "clipping"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        limit = np.float32(max(self.level * float(samples.std()), 1e-20))
        if self.curve == "hard":
            return samples.clip(-limit, limit)
        driven = samples / limit
        return limit * (np.tanh(driven) if self.curve == "soft" else np.copysign(np.log1p(np.abs(driven)), driven))


@dataclass(frozen=True)
class GainControl:
    """This degradation evens out the level, as a compressor or an automatic gain control does, and so lifts pauses.

    With p the power in a window of `seconds`, relative to the recording's, the gain is

        min(p^((1 / ratio − 1) / 2), `most_gain_db`)
    """

    ratio: float
    seconds: float
    most_gain_db: float
    kind = "gain-control"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        from scipy.ndimage import uniform_filter1d

        hop = round(_GAIN_HOP_SECONDS * rate)
        starts = np.arange(0, len(samples), hop)
        powers = np.add.reduceat(samples**2, starts)
        powers = uniform_filter1d(powers / max(powers.mean(), 1e-20), max(1, round(self.seconds / _GAIN_HOP_SECONDS)))
        gains = np.minimum(np.maximum(powers, 1e-10) ** ((1 / self.ratio - 1) / 2), amplitude(self.most_gain_db))
        return samples * np.interp(np.arange(len(samples)), starts + hop / 2, gains).astype(np.float32)


@dataclass(frozen=True)
class Quantisation:
    """This degradation rounds to a step Δ whose noise, Δ²/12, is `snr_db` down. Quieter pauses become exact zeros."""

    snr_db: float
    kind = "quantisation"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        step = np.float32(max(float(12**0.5 * samples.std() * amplitude(-self.snr_db)), 1e-20))
        return np.rint(samples / step) * step


@dataclass(frozen=True)
class Hiss:
    """This degradation adds white noise, filtered by 1 + `tilt` z⁻¹, so that a positive tilt favours the bass."""

    snr_db: float
    tilt: float = 0
    kind = "hiss"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        white = rng.standard_normal(len(samples) + 1, np.float32)
        return samples + channels.match_level(white[1:] + self.tilt * white[:-1], samples) * amplitude(-self.snr_db)


@dataclass(frozen=True)
class Hum:
    """This degradation adds mains hum or buzz. Harmonic n has about n^−`slope` of the amplitude, varied by `seed`."""

    snr_db: float
    mains_hz: float
    slope: float
    seed: int
    kind = "hum"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        harmonics = np.arange(1.0, min(3500, rate / 2) // self.mains_hz)
        scatter = np.random.default_rng(self.seed).standard_normal((len(harmonics), 2)) @ [1, 1j]
        period = np.fft.irfft(np.r_[0, scatter * harmonics**-self.slope], _HUM_TABLE).astype(np.float32)
        cycles = rng.random() + np.arange(len(samples)) * (self.mains_hz / rate)
        hum = period[(cycles * _HUM_TABLE).astype(np.int64) % _HUM_TABLE]
        return samples + channels.match_level(hum, samples) * amplitude(-self.snr_db)


def draw_low_pass(rng: np.random.Generator, library: SoundLibrary) -> BandLimit:
    """Draw a low-pass filter that is 20 dB down between 2.5 and 8 kHz. A gentle one starts far lower, and muffles."""
    edge_hz, order = uniform(rng, 2500, 8000), log_uniform(rng, 1.5, 64)
    return BandLimit("low-pass", high_hz=round(edge_hz / 99 ** (0.5 / order)), high_order=order)


def draw_high_pass(rng: np.random.Generator, library: SoundLibrary) -> BandLimit:
    """Draw a high-pass filter with its corner between 80 and 700 Hz."""
    return BandLimit("high-pass", log_uniform(rng, 80, 700), log_uniform(rng, 1, 8))


def draw_telephone(rng: np.random.Generator, library: SoundLibrary) -> BandLimit:
    """Draw the band of a telephone line, which starts at 50 to 400 Hz and ends at 3 to 3.9 kHz."""
    low_edge = uniform(rng, 50, 400), log_uniform(rng, 2, 10)
    return BandLimit("telephone", *low_edge, uniform(rng, 3000, 3900), log_uniform(rng, 6, 64))


def draw_resampling(rng: np.random.Generator, library: SoundLibrary) -> Resampling:
    """Draw a conversion through a usual sample rate or through any other, done well or badly in each direction."""
    usual = one_of(rng, (8000, 8000, 11_025, 12_000))
    through_hz = usual if rng.random() < 0.5 else round(uniform(rng, 6000, 15_500))
    return Resampling(through_hz, weighted(rng, _INTERPOLATIONS), weighted(rng, _INTERPOLATIONS))


def draw_clipping(rng: np.random.Generator, library: SoundLibrary) -> Clipping:
    """Draw a saturation, from one that touches only the peaks to heavy overload."""
    return Clipping(log_uniform(rng, 0.5, 4), one_of(rng, ("hard", "hard", "soft", "logarithmic")))


def draw_gain_control(rng: np.random.Generator, library: SoundLibrary) -> GainControl:
    """Draw anything from a fast compressor to a slow automatic gain control."""
    return GainControl(log_uniform(rng, 1.5, 10), log_uniform(rng, 0.02, 1), uniform(rng, 6, 25))


def draw_quantisation(rng: np.random.Generator, library: SoundLibrary) -> Quantisation:
    """Draw a quantiser, which for speech that peaks at full scale has about 5 to 9 bits."""
    return Quantisation(uniform(rng, 12, 36))


def draw_hiss(rng: np.random.Generator, library: SoundLibrary) -> Hiss:
    """Draw a hiss. Even a faint one matters, because it fills the band that a filter has emptied."""
    return Hiss(uniform(rng, 10, 40), uniform(rng, -0.9, 0.9))


def draw_hum(rng: np.random.Generator, library: SoundLibrary) -> Hum:
    """Draw the hum of mains at about 50 or 60 Hz."""
    mains_hz = round(one_of(rng, (50, 60)) + uniform(rng, -0.2, 0.2), 2)
    return Hum(uniform(rng, 5, 30), mains_hz, uniform(rng, 0.3, 2), new_seed(rng))


def _interpolated(samples: Floats, rate: int, new_rate: int, interpolation: Interpolation) -> Floats:
    """Convert samples to another sample rate by the given interpolation."""
    if interpolation == "sinc":
        return channels.resampled(samples, rate, new_rate)
    positions = np.arange(len(samples) * new_rate // rate) * (rate / new_rate)
    if interpolation == "nearest":
        return samples.take((positions + 0.5).astype(np.int64), mode="clip")
    return np.interp(positions, np.arange(len(samples)), samples).astype(np.float32)
