"""Compute log filter-bank energies of overlapping windows, by Kaldi's conventions."""

from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from earwitness.features.analysis import Analysis, analyse
from earwitness.runtime.arrays import Floats

type Taper = Literal["hamming", "hann", "povey", "blackman", "rectangular"]


def taper(name: Taper, length: int) -> Floats:
    """Return the named window function, with `length` samples."""
    shapes = {"hamming": np.hamming, "hann": np.hanning, "blackman": np.blackman, "rectangular": np.ones}
    return np.hanning(length) ** 0.85 if name == "povey" else shapes[name](length)  # type: ignore[operator]


def mel_filters(count: int, fft_size: int, rate: int, low_hz: float, high_hz: float) -> Floats:
    """Return triangular filters (count, fft_size / 2 + 1), spaced evenly in mel = 1127 ln(1 + f / 700)."""
    bins = np.log1p(np.fft.rfftfreq(fft_size, 1 / rate) / 700)
    return _triangles(count, bins, np.log1p(low_hz / 700), np.log1p(high_hz / 700))


def linear_filters(count: int, fft_size: int, rate: int, low_hz: float, high_hz: float) -> Floats:
    """Return triangular filters (count, fft_size / 2 + 1), spaced evenly in hertz to keep high-frequency detail."""
    return _triangles(count, np.fft.rfftfreq(fft_size, 1 / rate), low_hz, high_hz)


def _triangles(count: int, bins: Floats, low: float, high: float) -> Floats:
    """Return `count` half-overlapping triangles between `low` and `high`, evaluated at the `bins`."""
    edges, width = np.linspace(low, high, count + 2, retstep=True)
    return np.maximum(0, 1 - np.abs(bins - edges[1:-1, None]) / width)


def dct_matrix(filters: int, cepstra: int) -> Floats:
    """Return the first columns of the orthonormal DCT-II, with shape (filters, cepstra)."""
    matrix = np.cos(np.pi / filters * np.outer(np.arange(filters) + 0.5, np.arange(cepstra)))
    return matrix / np.linalg.norm(matrix, axis=0)


def framed(blocks: Iterable[Floats], window: int, hop: int) -> Iterator[tuple[Floats, int]]:
    """Yield, for each block of samples, the samples that its frames span and the number of those frames.

    Frames lie wholly inside the recording, and do not depend on where the blocks were cut.
    """
    left_over: Floats = np.empty(0, np.float32)
    for block in blocks:
        samples = np.concatenate([left_over, block]) if len(left_over) else block
        yield samples, (frames := max(0, (len(samples) - window) // hop + 1))
        left_over = samples[frames * hop :]


def log_energies(blocks: Iterable[Floats], analysis: Analysis) -> Iterator[Floats]:
    """Yield, for each block of float32 samples, its frames' log variance and log filter outputs (T, 1 + M)."""
    for samples, frames in framed(blocks, len(analysis.window), analysis.hop):
        outputs = np.empty((frames, 1 + len(analysis.filters)), np.float32)
        analyse(samples, analysis, outputs)
        yield np.log(outputs, out=outputs)
