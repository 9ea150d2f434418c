"""From the frames' excitation cues to one vector for each stretch of speech."""

import numpy as np

from earwitness.arrays import Floats
from earwitness.features import excitation as cues
from earwitness.features.speech import DB
from earwitness.io.audio import Audio
from earwitness.parallel import even_slices

STRETCH_FRAMES = 150  # three seconds
FRAME_SECONDS = cues.HOP / cues.RATE
_LOUD_RANGE = 26 * DB

# The voiced means that describe the pulses' regularity and energy, which depend least on the microphone.
STEADY = np.r_[: cues.NAMED - 1, cues.CUES - 9 : cues.CUES - 1]


def loud_cues(audio: Audio) -> Floats:
    """The cues of the frames near the recording's own top level, so that neither gain nor silence counts."""
    frames = cues.excitation(audio.blocks(cues.RATE))
    energies = frames[:, cues.LOG_ENERGY]
    if not len(frames):
        return frames
    # The top level is the loud frames' own 90th percentile, which pauses of any length leave as it is.
    top = np.quantile(energies[energies > energies.max() - 1.5 * _LOUD_RANGE], 0.9)
    return frames[energies > top - _LOUD_RANGE]


def summarise(frames: Floats) -> Floats:
    """Each cue's mean and log variance over the voiced frames, and its mean over the others: (3 (CUES − 1),)."""
    voicing, values = frames[:, cues.VOICING].clip(0, 1), np.delete(frames, cues.LOG_ENERGY, axis=1)
    voiced, unvoiced = (weights / weights.sum() for weights in (voicing**3 + 1e-4, (0.55 - voicing).clip(0.01)))
    mean = voiced @ values
    return np.concatenate([mean, np.log(voiced @ (values - mean) ** 2 + 1e-6), unvoiced @ values])


def stretches(frames: Floats) -> Floats:
    """The summaries of near-equal stretches, none longer than those that training saw."""
    return np.stack([summarise(frames[part]) for part in even_slices(len(frames), STRETCH_FRAMES)])
