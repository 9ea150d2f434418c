"""Δ and ΔΔ features."""

import numpy as np

from earwitness.arrays import Floats
from earwitness.compiled import compiled


def with_deltas(statics: Floats, order: int, width: int = 2) -> Floats:
    """Append ``order`` derivatives, each of the one before: (T, D) to (T, (order + 1) D).

    Δₜ = Σₖ k (xₜ₊ₖ − xₜ₋ₖ) / (2 Σₖ k²) for k = 1 ... width, with the first and last frames repeated.
    """
    steps = np.arange(1, width + 1)
    weights = (steps / (2 * steps @ steps)).astype(statics.dtype)
    parts = [statics]
    for _ in range(order if len(statics) else 0):
        padded = np.concatenate([parts[-1][:1]] * width + [parts[-1]] + [parts[-1][-1:]] * width)
        parts.append(np.zeros(statics.shape, statics.dtype))
        _add_differences(padded.ravel(), statics.shape[1], weights, parts[-1].ravel())
    return np.hstack(parts) if len(statics) else np.tile(statics, order + 1)


@compiled
def _add_differences(padded: Floats, size: int, weights: Floats, out: Floats) -> None:
    width = len(weights)
    for k in range(1, width + 1):
        later, earlier, weight = padded[(width + k) * size :], padded[(width - k) * size :], weights[k - 1]
        for i in range(len(out)):
            out[i] += weight * (later[i] - earlier[i])
