"""Compute features that tell speech from music, and from other sounds whose level and spectrum also change."""

import numpy as np

from earwitness.features.deltas import with_deltas
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.arrays import Floats
from earwitness.runtime.compiled import compiled
from earwitness.runtime.threads import even_slices

STRETCH_SECONDS = 3
_MOST_STRETCHES = 20
_BROAD = 5  # the leading features: the energy, and the spectrum's broad shape


def movement(frames: Floats, front_end: FrontEnd) -> Floats:
    """Summarise unnormalised frames by their mean, spread and speed, and the correlations of the broad features.

    A voice's formants glide all the time. Notes hold still and then jump, so their median speed is far below the mean.
    """
    size = front_end.size // (front_end.deltas + 1)
    features, broad = with_deltas(frames[:, :size], 2), min(size, _BROAD)
    vector = np.zeros(5 * size + min(size, 3) + broad * (broad - 1) // 2)
    _describe(features, np.sort(np.abs(features[:, size : 2 * size].T, order="C")), vector)
    return vector.astype(np.float32)


@compiled
def _describe(features: Floats, ordered_speeds: Floats, vector: Floats) -> None:
    """Fill `vector` with the summary.

    It holds, in order, the statics' means, all the log deviations, the log median speeds, the skews of three speeds,
    and the correlations.
    """
    (count, width), size = features.shape, len(ordered_speeds)
    means, deviations = np.zeros(width), np.zeros(width)
    for t in range(count):
        for d in range(width):
            means[d] += features[t, d] / count
    for t in range(count):
        for d in range(width):
            deviations[d] += (features[t, d] - means[d]) ** 2 / count
    for d in range(width):
        deviations[d] = np.sqrt(deviations[d]) + 1e-3
        vector[size + d] = np.log(deviations[d])
    for d in range(size):
        vector[d] = means[d]
        vector[4 * size + d] = np.log((ordered_speeds[d, (count - 1) // 2] + ordered_speeds[d, count // 2]) / 2 + 1e-3)
    at = 5 * size
    for d in range(size, size + min(size, 3)):
        for t in range(count):
            vector[at] += (features[t, d] / deviations[d]) ** 3 / count
        at += 1
    for i in range(min(size, _BROAD)):
        for j in range(i + 1, min(size, _BROAD)):
            for t in range(count):
                vector[at] += (
                    (features[t, i] - means[i]) * (features[t, j] - means[j]) / (count * deviations[i] * deviations[j])
                )
            at += 1


def movements(frames: Floats, front_end: FrontEnd) -> Floats:
    """Return the `movement` of up to 20 stretches spread through a recording, one in each row."""
    parts = even_slices(len(frames), round(STRETCH_SECONDS / front_end.frame_seconds))
    return np.stack([movement(frames[part], front_end) for part in parts[:: -(-len(parts) // _MOST_STRETCHES)]])
