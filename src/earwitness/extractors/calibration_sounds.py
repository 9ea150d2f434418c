"""Synthetic speech from which the ranges of a quantised graph's tensors are found, alike on every machine."""

import numpy as np

from earwitness.runtime.arrays import Floats

_FORMANT_RANGES_HZ = ((250, 850), (800, 2400), (2200, 3200), (3200, 4200), (4300, 5500), (5500, 7500))


def calibration_sound(seed: int, rate: int, seconds: float = 2) -> Floats:
    """Synthesise a voice's vowels, fricatives and pauses, through a channel that the seed also chooses.

    Across seeds the pitch, the vocal tract, the bandwidth, the reverberation and the noise vary more widely than they
    do in recordings. NumPy promises never to change the numbers that `RandomState` draws.
    """
    random, count = np.random.RandomState(seed), round(seconds * rate)
    times, hertz = np.arange(count) / rate, np.fft.rfftfreq(count, 1 / rate)
    edges = np.cumsum(np.r_[0, random.uniform(0.04, 0.2, round(25 * seconds))])
    pitch = 75 * 4 ** random.rand() * np.exp(np.interp(times, edges, random.normal(0, 0.12, len(edges))))
    phase, harmonics = np.pi * np.cumsum(pitch) / rate + 1e-3, np.floor(rate / 2 / pitch)
    pulses = np.sin((2 * harmonics + 1) * phase) / np.sin(phase) - 1
    voicing, hiss = np.fft.rfft(pulses / pulses.std()), np.fft.rfft(random.randn(count))
    tract, tilt, breath = random.uniform(0.85, 1.25), random.uniform(0.7, 1.6), 10 ** random.uniform(-2, -0.7)

    samples = np.zeros(count)
    for start, end in zip(edges[edges < seconds], edges[1:], strict=False):
        kind, level = random.rand(), 10 ** random.uniform(-0.7, 0)
        centres = tract * np.array([random.uniform(*limits) for limits in _FORMANT_RANGES_HZ])[:, None]
        resonances = random.uniform(0.2, 1, (len(centres), 1)) / (1 + ((hertz - centres) / (40 + centres / 30)) ** 2)
        if kind < 0.6:
            spectrum = (voicing + breath * hiss * (1 + hertz / 1000)) * resonances.sum(0) / (1 + hertz / 600) ** tilt
        else:
            spectrum, level = hiss * resonances[random.randint(2, 5) :].sum(0), level * 0.3 * (kind < 0.78)
        sound = np.fft.irfft(spectrum, count)
        samples += (
            level * sound / sound.std() * np.interp(times, [start - 0.01, start + 0.01, end, end + 0.03], [0, 1, 1, 0])
        )

    echoes = random.randn(count) * np.exp(-times / random.uniform(0.01, 0.12))
    room = 1 + (seed % 3 == 1) * np.fft.rfft(echoes / np.linalg.norm(echoes))
    noise = np.fft.irfft(np.fft.rfft(random.randn(count)) / (1 + hertz / 100) ** random.rand(), count)
    samples = np.fft.irfft(np.fft.rfft(samples) * room, count)
    samples = samples / samples.std() + noise / noise.std() * 10 ** random.uniform(-3.5, -0.4)
    band = (hertz > 200) & (hertz < 3700) if seed % 4 == 2 else 1
    return (10 ** random.uniform(-2.3, -0.9) * np.fft.irfft(np.fft.rfft(samples) * band, count)).astype(np.float32)
