"""The features of the excitation countermeasure: the cues of loud frames, and one summary of them for each window."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from earwitness.audio.source import resampled_blocks
from earwitness.features import excitation as cues
from earwitness.features.frames import Frames, SpeechActivity
from earwitness.features.speech import DB
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.compiled import compiled

FRAME_SECONDS = cues.HOP / cues.RATE
_LOUD_RANGE = 26 * DB

# The voiced means that describe the pulses' regularity and energy, which depend least on the microphone.
STEADY = np.r_[: cues.NAMED - 1, cues.CUES - 9 : cues.CUES - 1]


@dataclass(frozen=True)
class ExcitationAnalyser:
    """Compute the excitation cues of samples at `rate`."""

    rate: int
    analysis_size: int = cues.CUES

    def analyse(self, blocks: Iterator[Floats]) -> Iterator[Floats]:
        return cues.excitation(resampled_blocks(blocks, self.rate, cues.RATE))

    def select(self, rows: Floats, activity: SpeechActivity | None = None) -> Frames:
        """Keep the frames near the top level of the speech, so that neither its gain nor its silences count."""
        loud = activity.on_grid(len(rows), FRAME_SECONDS) if activity else np.ones(len(rows), bool)
        if len(energies := rows[loud, cues.LOG_ENERGY]):
            loud[loud.copy()] = _are_loud(energies, np.sort(energies))
        return Frames(rows[loud], loud, loud, FRAME_SECONDS)


@compiled
def _are_loud(energies: Floats, ordered: Floats) -> Flags:
    """Mark the frames near the top level. That is the loud frames' 90th percentile, which pauses do not move."""
    first = np.count_nonzero(ordered <= ordered[-1] - 1.5 * _LOUD_RANGE)
    place = first + 0.9 * (len(ordered) - 1 - first)
    below, above = ordered[int(place)], ordered[min(int(place) + 1, len(ordered) - 1)]
    flags = np.empty(len(energies), np.bool_)
    for t in range(len(energies)):
        flags[t] = energies[t] > below + place % 1 * (above - below) - _LOUD_RANGE
    return flags


def summarise(frames: Floats) -> Floats:
    """Return each cue's mean and log variance over the voiced frames, and its mean over the others."""
    moments = np.zeros((3, cues.CUES))
    _weighted_moments(frames, moments)
    return moments[:, cues.LOG_ENERGY + 1 :].astype(np.float32).ravel()


@compiled
def _weighted_moments(frames: Floats, moments: Floats) -> None:
    voiced_total = unvoiced_total = 0.0
    for t in range(len(frames)):
        voicing = min(max(frames[t, cues.VOICING], 0.0), 1.0)
        voiced, unvoiced = voicing**3 + 1e-4, max(0.55 - voicing, 0.01)
        voiced_total, unvoiced_total = voiced_total + voiced, unvoiced_total + unvoiced
        for d in range(frames.shape[1]):
            moments[0, d] += voiced * frames[t, d]
            moments[1, d] += voiced * frames[t, d] * frames[t, d]
            moments[2, d] += unvoiced * frames[t, d]
    for d in range(frames.shape[1]):
        moments[0, d] /= voiced_total
        moments[1, d] = np.log(max(moments[1, d] / voiced_total - moments[0, d] ** 2, 0.0) + 1e-6)
        moments[2, d] /= unvoiced_total
