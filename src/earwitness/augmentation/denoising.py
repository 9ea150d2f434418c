"""This module degrades speech as noise suppressors do, leaving holes in the spectrum and musical noise."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earwitness.augmentation.degradation import amplitude, log_uniform, one_of, uniform
from earwitness.augmentation.library import SoundLibrary
from earwitness.runtime.arrays import Floats

_NOISE_FRAMES = 200  # about how many frames the noise is estimated from


@dataclass(frozen=True)
class Denoising:
    """This degradation attenuates the bins of the short-time spectrum that are not well above the noise.

    The noise power N(f) comes from a `quantile` q of each bin's power P over time. The power of Gaussian noise is
    exponential, so N is that quantile divided by −ln(1 − q). With γ = P / (`strength` N), the gains are

        subtraction    √max(1 − 1/γ, 0)
        wiener         γ / (1 + γ)
        gate           1 where γ > 1, and otherwise 0

    They are averaged over `smoothing` frames and bins, and are never lower than `depth_db` below 1.
    """

    rule: Literal["subtraction", "wiener", "gate"]
    strength: float = 2
    depth_db: float = 30
    quantile: float = 0.2
    frame_seconds: float = 0.032
    smoothing: tuple[int, int] = (1, 1)
    kind = "denoising"

    def __call__(self, samples: Floats, rate: int, rng: np.random.Generator) -> Floats:
        from scipy import fft
        from scipy.ndimage import uniform_filter

        hop = fft.next_fast_len(round(self.frame_seconds * rate / 2), real=True)
        window = np.sin(np.pi * (np.arange(2 * hop, dtype=np.float32) + 0.5) / (2 * hop))
        spectra = fft.rfft(sliding_window_view(np.pad(samples, (hop, 2 * hop)), 2 * hop)[::hop] * window)
        gains = uniform_filter(self._gains(spectra.real**2 + spectra.imag**2), self.smoothing)
        frames = fft.irfft(spectra * np.maximum(gains, amplitude(-self.depth_db))) * window
        return (frames[:-1, hop:] + frames[1:, :hop]).ravel()[: len(samples)]

    def _gains(self, powers: Floats) -> Floats:
        """Return the gain of each bin, from the powers (frames, bins)."""
        ordered = np.sort(powers[:: 1 + len(powers) // _NOISE_FRAMES], axis=0)
        noise = ordered[int(self.quantile * len(ordered))] * np.float32(self.strength / -np.log1p(-self.quantile))
        if self.rule == "gate":
            return (powers > noise).astype(np.float32)
        if self.rule == "wiener":
            return powers / (powers + noise + 1e-30)
        return np.sqrt(np.maximum(powers - noise, 0) / (powers + 1e-30))


def draw_denoising(rng: np.random.Generator, library: SoundLibrary) -> Denoising:
    """Draw a noise suppressor, from mild to aggressive."""
    return Denoising(
        rule=one_of(rng, ("subtraction", "wiener", "gate")),
        strength=log_uniform(rng, 1, 8),
        depth_db=uniform(rng, 10, 60),
        quantile=uniform(rng, 0.1, 0.45),
        frame_seconds=log_uniform(rng, 0.016, 0.08),
        smoothing=(one_of(rng, (1, 3, 5)), one_of(rng, (1, 3, 5))),
    )
