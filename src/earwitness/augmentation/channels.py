"""This module simulates microphones, rooms, noise, band limits and codecs on float32 samples."""

import io
from functools import cache
from typing import Any

import numpy as np

from earwitness.runtime.arrays import Floats

TELEPHONE_RATE = 8000
_FILTER_SECONDS = 0.032

# Each codec's container, its share of the draws, and the range of libsndfile's compression level. The slow ones
# are drawn seldom.
_CODECS: dict[str, tuple[str, float, tuple[float, float] | None]] = {
    "ULAW": ("WAV", 0.25, None),
    "IMA_ADPCM": ("WAV", 0.25, None),
    "GSM610": ("WAV", 0.13, None),
    "VORBIS": ("OGG", 0.2, (0.6, 1.0)),
    "MPEG_LAYER_III": ("MP3", 0.15, (0.6, 0.95)),
    "OPUS": ("OGG", 0.02, (0.9, 0.98)),
}
_CODEC_RATES = (8000, 16_000)  # the sample rates that all of these codecs support


def resampled(samples: Floats, rate: float, new_rate: float) -> Floats:
    """Convert samples from one sample rate to another, without aliasing."""
    import soxr

    return samples if rate == new_rate else soxr.resample(samples, rate, new_rate, "MQ")


def convolved(samples: Floats, response: Floats) -> Floats:
    """Convolve samples with an impulse response, and cut the result to the length of the samples."""
    from scipy import fft

    size = fft.next_fast_len(len(samples) + len(response), real=True)
    return fft.irfft(fft.rfft(samples, size) * fft.rfft(response.astype(np.float32), size), size)[: len(samples)]


def minimum_phase(log_gains: Floats) -> Floats:
    """Return the spectrum (..., N + 1) of the causal filter that has these natural-log gains and the least delay.

    Its cepstrum is that of the gains, with the negative quefrencies folded onto the positive ones.
    """
    from scipy import fft

    cepstrum = fft.irfft(log_gains)
    half = log_gains.shape[-1] - 1
    cepstrum[..., 1:half] *= 2
    cepstrum[..., half + 1 :] = 0
    return np.exp(fft.rfft(cepstrum))


def microphone(rate: int, rng: np.random.Generator, low_hz: float | None = None) -> Floats:
    """Draw a microphone's impulse response, with a tilt, a few resonances and dips, and a roll-off at each end."""
    hertz = np.maximum(np.fft.rfftfreq(2 * round(rate * _FILTER_SECONDS / 2), 1 / rate), 10)
    octaves, bumps = np.log2(hertz / 1000), rng.integers(2, 9)
    centres, widths = rng.uniform(-3.3, 3, (bumps, 1)), rng.uniform(0.15, 1.2, (bumps, 1))
    decibels = rng.normal(0, 1.5) * octaves + rng.normal(0, 4.5, bumps) @ np.exp(-(((octaves - centres) / widths) ** 2))
    low, high = low_hz or 20 * 15 ** rng.random(), rng.uniform(5000, 14_000)
    decibels -= 10 * np.log10((1 + (low / hertz) ** 4) * (1 + (hertz / high) ** 8))
    return np.fft.irfft(minimum_phase(decibels * np.log(10) / 20))


def room(rate: int, rng: np.random.Generator) -> Floats:
    """Draw a room's impulse response: direct sound, early reflections, and a tail whose treble decays fastest."""
    decay_seconds = 0.1 * 9 ** rng.random()  # to −60 dB
    times = np.arange(round(rate * max(0.8 * decay_seconds, 0.03)), dtype=np.float32) / rate
    white = rng.standard_normal(len(times), np.float32)
    bass = np.convolve(white, np.hanning(9) / 4, "same")
    tail = bass * 1e-3 ** (times / decay_seconds) + (white - bass) * 1e-3 ** (
        times / decay_seconds / rng.uniform(0.5, 1)
    )
    tail *= np.clip(times / rng.uniform(0.005, 0.03) - 0.1, 0, 1)
    reflections = rng.integers(rate // 500, rate // 40, 6)
    tail[reflections] += rng.normal(0, 0.2, len(reflections)) * np.linalg.norm(tail)
    tail *= 10 ** (-rng.uniform(-3, 15) / 20) / np.linalg.norm(tail)
    tail[0] = 1
    return tail


def noisy(samples: Floats, rate: int, rng: np.random.Generator, snr_db: float) -> Floats:
    """Add noise of a random colour at the given SNR. It may swell and fade, contain hum, or be babble."""
    from scipy import fft

    hertz, spectrum = noise_spectrum(rate, rng)
    kind = rng.random()
    if kind < 0.1:
        harmonics = np.arange(1, 12) * rng.uniform(45, 130)
        spectrum[np.searchsorted(hertz, harmonics)] *= rng.uniform(0, 40, len(harmonics))
    noise = np.resize(fft.irfft(spectrum), len(samples))
    if 0.1 <= kind < 0.3:
        noise *= swells(len(noise), rate, rng)
    elif 0.3 <= kind < 0.45:
        # Backwards and at other speeds, the recording itself serves as babble.
        voices = [np.resize(resampled(samples[::-1], speed, 1), len(samples)) for speed in (0.7, 1.35)]
        noise = np.sum([np.roll(voice, rng.integers(len(voice))) for voice in voices * 2], axis=0)
    return samples + noise * np.float32(10 ** (-snr_db / 20) * samples.std() / max(noise.std(), 1e-20))


def noise_spectrum(rate: int, rng: np.random.Generator) -> tuple[Floats, Any]:
    """Return the frequencies and the complex spectrum of a loop of noise with a random colour."""
    from scipy import fft

    hertz = fft.rfftfreq(len(_white_spectrum()) * 2 - 2, 1 / rate).astype(np.float32)
    corners = np.linspace(0, np.sqrt(rate / 2), 8) ** 2
    gains = 10 ** (rng.normal(0, 4, 8) / 20) * (1 + corners / rng.uniform(50, 1500)) ** -rng.uniform(-0.2, 1.3)
    white = np.roll(_white_spectrum(), rng.integers(len(hertz)))
    return hertz, white * np.interp(hertz, corners, gains).astype(np.float32)


def swells(length: int, rate: int, rng: np.random.Generator) -> Floats:
    """Return a gain for each of `length` samples, which rises and falls between 0.5 and 5 times a second."""
    gains = rng.lognormal(0, 0.6, 2 + round(length / rate * rng.uniform(0.5, 5)))
    return np.interp(np.linspace(0, len(gains) - 1, length), np.arange(len(gains)), gains)


@cache
def _white_spectrum() -> Any:
    """Return the spectrum of a fixed white noise, which is computed once."""
    return np.random.default_rng(0).standard_normal((32_769, 2), np.float32).view(np.complex64)[:, 0]


def telephone(samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
    """Pass samples through a telephone line with random band edges at 8 kHz, often with a codec, and back to `rate`."""
    hertz = np.maximum(np.fft.rfftfreq(256, 1 / TELEPHONE_RATE), 10)
    low, high = (rng.uniform(50, 400) / hertz) ** rng.uniform(4, 12), (hertz / rng.uniform(3100, 4200)) ** 24
    line = np.fft.irfft(minimum_phase(-np.log((1 + low) * (1 + high)).clip(max=16) / 2))
    narrow = convolved(resampled(samples, rate, TELEPHONE_RATE), line)
    narrow = coded(narrow, TELEPHONE_RATE, rng) if rng.random() < 0.4 else narrow
    return match_length(resampled(narrow, TELEPHONE_RATE, rate), samples)


def coded(samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
    """Encode and decode samples with one of six lossy codecs, chosen at random."""
    import soundfile

    name = str(rng.choice(list(_CODECS), p=[share for _, share, _ in _CODECS.values()]))
    container, _, levels = _CODECS[name]
    codec_rate, file = min(_CODEC_RATES, key=lambda supported: abs(supported - rate)), io.BytesIO()
    gain = np.float32(rng.uniform(0.1, 0.7) / max(np.abs(samples).max(), 1e-10))
    level = None if levels is None else rng.uniform(*levels)
    scaled = resampled(gain * samples, rate, codec_rate)
    soundfile.write(file, scaled, codec_rate, name, format=container, compression_level=level)
    file.seek(0)
    return match_length(resampled(soundfile.read(file, dtype="float32")[0], codec_rate, rate), samples) / gain


def any_channel(samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
    """Pass samples through a random channel, which may have a microphone, a room, noise, and a line or a codec."""
    response = microphone(rate, rng) if rng.random() < 0.8 else np.ones(1)
    if rng.random() < 0.5:
        response = convolved(room(rate, rng), response)
    samples = convolved(samples, response / np.linalg.norm(response))
    if rng.random() < 0.6:
        samples = noisy(samples, rate, rng, rng.uniform(5, 30))
    line = rng.random()
    if line < 0.2:
        return telephone(samples, rate, rng)
    return coded(samples, rate, rng) if line < 0.26 else samples


def match_length(samples: Floats, original: Floats) -> Floats:
    """Trim or zero-pad samples to the length of the original."""
    return np.pad(samples[: len(original)], (0, max(0, len(original) - len(samples))))


def match_level(samples: Floats, original: Floats) -> Floats:
    """Scale samples to the standard deviation of the original."""
    return samples * np.float32(original.std() / max(float(samples.std()), 1e-20))
