"""Log mel energies of overlapping windows, by Kaldi's conventions."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from earwitness.arrays import Fitted, Floats
from earwitness.compiled import compiled

Taper: TypeAlias = Literal["hamming", "hann", "povey", "blackman", "rectangular"]

POWER_FLOOR = np.float32(1e-12)  # far below the rounding noise of 16-bit audio, so that level does not matter
_BLOCK = 256  # frames whose windows and spectra stay in the processor's cache


def taper(name: Taper, length: int) -> Floats:
    shapes = {"hamming": np.hamming, "hann": np.hanning, "blackman": np.blackman, "rectangular": np.ones}
    return np.hanning(length) ** 0.85 if name == "povey" else shapes[name](length)  # type: ignore[operator]


def mel_filters(count: int, fft_size: int, rate: int, low_hz: float, high_hz: float) -> Floats:
    """Triangles spaced evenly in mel = 1127 ln(1 + f / 700): (fft_size / 2 + 1, count)."""
    bins = np.log1p(np.fft.rfftfreq(fft_size, 1 / rate) / 700)
    edges, width = np.linspace(*np.log1p([low_hz / 700, high_hz / 700]), count + 2, retstep=True)
    return np.maximum(0, 1 - np.abs(bins[:, None] - edges[1:-1]) / width)


def dct_matrix(filters: int, cepstra: int) -> Floats:
    """The first columns of the orthonormal DCT-II: (filters, cepstra)."""
    matrix = np.cos(np.pi / filters * np.outer(np.arange(filters) + 0.5, np.arange(cepstra)))
    return matrix / np.linalg.norm(matrix, axis=0)


@dataclass(frozen=True, eq=False)
class FilterBank(Fitted):
    """``window`` is the taper (L,), and ``filters`` weighs the power spectrum (fft_size / 2 + 1, M)."""

    window: Floats
    filters: Floats

    def log_energies(
        self, blocks: Iterable[Floats], hop: int, preemphasis: float
    ) -> Iterator[tuple[Floats, Floats]]:
        """For each block of samples, the log filter outputs (T, M) and log mean square (T,) of its frames.

        Frames lie wholly inside the recording, and do not depend on where the blocks were cut.
        """
        length, (bins, count) = len(self.window), self.filters.shape
        fft_size = 2 * (bins - 1)
        windows = np.zeros((_BLOCK, fft_size), np.float32)
        spectra = np.empty((_BLOCK, bins), np.complex64)
        powers = np.empty((_BLOCK, bins), np.float32)
        # NumPy's FFT stays in float32, at a ninth of the time, only if it is asked to scale the result.
        filters = self.filters * np.float32(fft_size)
        left_over = np.empty(0, np.float32)
        for block in blocks:
            samples = np.concatenate([left_over, block]) if len(left_over) else block
            frames = max(0, (len(samples) - length) // hop + 1)
            outputs, energies = np.empty((frames, count), np.float32), np.empty(frames, np.float32)
            for at in range(0, frames, _BLOCK):
                size, part = min(_BLOCK, frames - at), slice(at, at + _BLOCK)
                _cut_windows(
                    samples[at * hop :], hop, self.window, np.float32(preemphasis), windows, energies[part]
                )
                np.fft.rfft(windows[:size], norm="ortho", out=spectra[:size])
                _square_magnitudes(spectra[:size].view(np.float32).ravel(), powers.ravel())
                np.matmul(powers[:size], filters, out=outputs[part])
            left_over = samples[frames * hop :]
            yield np.log(outputs + POWER_FLOOR), np.log(energies + POWER_FLOOR)


@compiled
def _cut_windows(
    samples: Floats, hop: int, window: Floats, preemphasis: np.float32, out: Floats, energies: Floats
) -> None:
    """Take each frame's mean away, measure its mean square, then pre-emphasise and taper it."""
    length = len(window)
    for t in range(len(energies)):
        frame, row = samples[t * hop : t * hop + length], out[t]
        total = squares = np.float32(0)
        for i in range(length):
            total += frame[i]
        mean = total / np.float32(length)
        for i in range(length):
            squares += (frame[i] - mean) * (frame[i] - mean)
        energies[t] = squares / np.float32(length)
        offset = mean - preemphasis * mean
        row[0] = (frame[0] - preemphasis * frame[0] - offset) * window[0]
        for i in range(length - 1):
            row[i + 1] = (frame[i + 1] - preemphasis * frame[i] - offset) * window[i + 1]


@compiled
def _square_magnitudes(pairs: Floats, out: Floats) -> None:
    for i in range(len(pairs) // 2):
        out[i] = pairs[2 * i] * pairs[2 * i] + pairs[2 * i + 1] * pairs[2 * i + 1]
