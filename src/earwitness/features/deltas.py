"""Compute delta (Δ) and double-delta (ΔΔ) features."""

import numpy as np

from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.compiled import compiled

_FRAMES_AT_A_TIME = 1 << 16


def with_deltas(statics: Floats, order: int, width: int = 2) -> Floats:
    """Append `order` derivatives, each of the one before, turning (T, D) into (T, (order + 1) D).

        Δₜ = Σₖ k (xₜ₊ₖ − xₜ₋ₖ) / (2 Σₖ k²),    k = 1 ... width

    The first and last frames are repeated past the ends.
    """
    frames = np.zeros((len(statics), (order + 1) * statics.shape[1]), statics.dtype)
    _differentiate(np.ascontiguousarray(statics), width, frames)
    return frames


def kept_with_deltas(statics: Floats, kept: Flags, order: int, width: int = 2) -> Floats:
    """Return `with_deltas(statics)[kept]`, without holding all the frames that are not kept in memory."""
    frames, reach = np.empty((np.count_nonzero(kept), (order + 1) * statics.shape[1]), statics.dtype), order * width
    row = 0
    for start in range(0, len(statics), _FRAMES_AT_A_TIME):
        first, block_kept = max(0, start - reach), kept[start : start + _FRAMES_AT_A_TIME]
        block = with_deltas(statics[first : start + len(block_kept) + reach], order, width)[start - first :]
        chosen = np.flatnonzero(block_kept)
        np.take(block, chosen, axis=0, out=frames[row : (row := row + len(chosen))], mode="clip")
    return frames


@compiled
def _differentiate(statics: Floats, width: int, frames: Floats) -> None:
    """Fill the zeroed `frames` with the statics, followed by each order of their derivatives."""
    length, size = statics.shape
    for t in range(length):
        for d in range(size):
            frames[t, d] = statics[t, d]
    for column in range(size, frames.shape[1], size):
        for k in range(1, width + 1):
            weight = frames.dtype.type(3 * k / (width * (width + 1) * (2 * width + 1)))
            for t in range(length):
                later = frames[min(t + k, length - 1), column - size :]
                earlier = frames[max(t - k, 0), column - size :]
                delta = frames[t, column:]
                for d in range(size):
                    delta[d] += weight * (later[d] - earlier[d])
