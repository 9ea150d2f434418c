"""What tells speech from music and other sounds that also rise, fall and change their spectrum."""

import numpy as np

from earwitness.arrays import Floats
from earwitness.features.deltas import with_deltas
from earwitness.features.front_end import FrontEnd
from earwitness.parallel import even_slices

STRETCH_SECONDS = 3
_MOST_STRETCHES = 20
_BROAD = 5  # the leading features: the energy, and the spectrum's broad shape


def movement(frames: Floats, front_end: FrontEnd) -> Floats:
    """Of frames that are not yet normalised: their mean, spread and speed, and how the broad features go together.

    A voice's formants glide all the time. Notes hold still and then jump, so their median speed is far below the mean.
    """
    size = front_end.size // (front_end.deltas + 1)
    statics, speeds, _ = np.hsplit(every := with_deltas(frames[:, :size], 2), 3)
    deviations = every.std(axis=0) + 1e-3
    broad = ((statics - statics.mean(axis=0)) / deviations[:size])[:, :_BROAD]
    return np.concatenate(
        [
            statics.mean(axis=0),
            np.log(deviations),
            np.log(np.median(np.abs(speeds), axis=0) + 1e-3),
            ((speeds[:, :3] / deviations[size : 2 * size][:3]) ** 3).mean(axis=0),
            (broad.T @ broad / len(broad))[np.triu_indices(broad.shape[1], 1)],
        ]
    )


def movements(frames: Floats, front_end: FrontEnd) -> Floats:
    """Of stretches spread through a recording."""
    parts = even_slices(len(frames), round(STRETCH_SECONDS / front_end.frame_seconds))
    return np.stack([movement(frames[part], front_end) for part in parts[:: -(-len(parts) // _MOST_STRETCHES)]])
