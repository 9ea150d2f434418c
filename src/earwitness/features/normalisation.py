"""Normalise features by their mean and variance, or by feature warping.

A window is centred on its frame, and slides inward at the ends so that it keeps its length. A window longer than the
recording is the whole recording.
"""

import numpy as np

from earwitness.runtime.arrays import Floats
from earwitness.runtime.compiled import compiled

VARIANCE_FLOOR = 1e-4
MOST_DEVIATIONS = 10.0


def normalise_moments(frames: Floats, window: int | None = None, variance: bool = False, share: float = 1) -> Floats:
    """Return x − share · mean for frames (T, D), divided by the standard deviation if `variance` is set.

    The moments are those of a sliding `window`, or of the whole recording. The mean reflects the microphone, but also
    much of the speaker, so a share below 1 keeps some of both.
    """
    out = np.empty(frames.shape, frames.dtype)
    _slide_moments(np.ascontiguousarray(frames), min(window or len(frames), len(frames)), variance, float(share), out)
    return out


@compiled
def _slide_moments(frames: Floats, window: int, variance: bool, share: float, out: Floats) -> None:
    """Fill `out` with the normalised frames, keeping running sums over the window in float64."""
    length, size = frames.shape
    sums, squares = np.zeros(size), np.zeros(size)
    end = 0
    for t in range(length):
        while end < min(max(t - window // 2, 0) + window, length):
            for d in range(size):
                value = np.float64(frames[end, d])
                sums[d] += value
                squares[d] += value * value
            if end >= window:
                for d in range(size):
                    value = np.float64(frames[end - window, d])
                    sums[d] -= value
                    squares[d] -= value * value
            end += 1
        for d in range(size):
            out[t, d] = frames[t, d] - share * sums[d] / window
        if variance:
            for d in range(size):
                spread = max(squares[d] / window - (sums[d] / window) ** 2, VARIANCE_FLOOR)
                out[t, d] = min(max(out[t, d] / np.sqrt(spread), -MOST_DEVIATIONS), MOST_DEVIATIONS)


def warp(frames: Floats, window: int) -> Floats:
    """Map each value of the frames (T, D) to Φ⁻¹((rank − ½) / window), by its rank within its window.

    Tied values share their mean rank.
    """
    from scipy.special import ndtri

    window = min(window, len(frames))
    out = np.empty(frames.shape, frames.dtype)
    quantiles = ndtri(np.arange(2 * window) / max(2 * window, 1)).astype(frames.dtype)
    _slide_ranks(np.ascontiguousarray(frames.T), window, quantiles, out)
    return out


@compiled
def _slide_ranks(tracks: Floats, window: int, quantiles: Floats, out: Floats) -> None:
    """Fill `out` (T, D) with the quantile of each value of `tracks` (D, T) within its window."""
    size, length = tracks.shape
    for d in range(size):
        for t in range(length):
            first = min(max(t - window // 2, 0), length - window)
            around, value = tracks[d, first : first + window], tracks[d, t]
            halves = np.float32(0)  # 2 (rank − ½); a float, since Numba widens integer sums and halves the SIMD
            for i in range(window):
                halves += np.float32(around[i] < value) + np.float32(around[i] <= value)
            out[t, d] = quantiles[int(halves)]
