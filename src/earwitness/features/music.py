"""What tells speech from music and other sounds that also rise, fall and change their spectrum."""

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
    """Of frames that are not yet normalised: their mean, spread and speed, and how the broad features go together.

    A voice's formants glide all the time. Notes hold still and then jump, so their median speed is far below the mean.
    """
    size = front_end.size // (front_end.deltas + 1)
    every, broad = with_deltas(frames[:, :size], 2), min(size, _BROAD)
    vector = np.zeros(5 * size + min(size, 3) + broad * (broad - 1) // 2)
    _describe(every, np.sort(np.abs(every[:, size : 2 * size].T, order="C")), vector)
    return vector.astype(np.float32)


@compiled
def _describe(every: Floats, ordered_speeds: Floats, vector: Floats) -> None:
    """In order: the statics' means, all log deviations, log median speeds, three speeds' skews, the correlations."""
    (count, width), size = every.shape, len(ordered_speeds)
    means, deviations = np.zeros(width), np.zeros(width)
    for t in range(count):
        for d in range(width):
            means[d] += every[t, d] / count
    for t in range(count):
        for d in range(width):
            deviations[d] += (every[t, d] - means[d]) ** 2 / count
    for d in range(width):
        deviations[d] = np.sqrt(deviations[d]) + 1e-3
        vector[size + d] = np.log(deviations[d])
    for d in range(size):
        vector[d] = means[d]
        vector[4 * size + d] = np.log((ordered_speeds[d, (count - 1) // 2] + ordered_speeds[d, count // 2]) / 2 + 1e-3)
    at = 5 * size
    for d in range(size, size + min(size, 3)):
        for t in range(count):
            vector[at] += (every[t, d] / deviations[d]) ** 3 / count
        at += 1
    for i in range(min(size, _BROAD)):
        for j in range(i + 1, min(size, _BROAD)):
            for t in range(count):
                vector[at] += (
                    (every[t, i] - means[i]) * (every[t, j] - means[j]) / (count * deviations[i] * deviations[j])
                )
            at += 1


def movements(frames: Floats, front_end: FrontEnd) -> Floats:
    """Of stretches spread through a recording."""
    parts = even_slices(len(frames), round(STRETCH_SECONDS / front_end.frame_seconds))
    return np.stack([movement(frames[part], front_end) for part in parts[:: -(-len(parts) // _MOST_STRETCHES)]])
