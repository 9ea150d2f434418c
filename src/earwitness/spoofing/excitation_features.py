"""From the frames' excitation cues to one vector for each stretch of speech."""

from collections.abc import Iterable, Iterator

import numpy as np

from earwitness.audio.source import resampled_blocks
from earwitness.features import excitation as cues
from earwitness.features.speech import DB
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.compiled import compiled
from earwitness.runtime.threads import even_slices

STRETCH_FRAMES = 150  # three seconds
FRAME_SECONDS = cues.HOP / cues.RATE
_LOUD_RANGE = 26 * DB

# The voiced means that describe the pulses' regularity and energy, which depend least on the microphone.
STEADY = np.r_[: cues.NAMED - 1, cues.CUES - 9 : cues.CUES - 1]


def cues_of(blocks: Iterator[Floats], rate: int) -> Iterator[Floats]:
    return cues.excitation(resampled_blocks(blocks, rate, cues.RATE))


def loud(parts: Iterable[Floats]) -> Floats:
    """The cues of the frames near the recording's own top level, so that neither gain nor silence counts."""
    frames = np.concatenate([np.empty((0, cues.CUES), np.float32), *parts])
    return (
        frames[_are_loud(energies := frames[:, cues.LOG_ENERGY].copy(), np.sort(energies))] if len(frames) else frames
    )


@compiled
def _are_loud(energies: Floats, ordered: Floats) -> Flags:
    """The top level is the loud frames' own 90th percentile, which pauses of any length leave as it is."""
    first = np.count_nonzero(ordered <= ordered[-1] - 1.5 * _LOUD_RANGE)
    place = first + 0.9 * (len(ordered) - 1 - first)
    below, above = ordered[int(place)], ordered[min(int(place) + 1, len(ordered) - 1)]
    flags = np.empty(len(energies), np.bool_)
    for t in range(len(energies)):
        flags[t] = energies[t] > below + place % 1 * (above - below) - _LOUD_RANGE
    return flags


def summarise(frames: Floats) -> Floats:
    """Each cue's mean and log variance over the voiced frames, and its mean over the others: (3 (CUES − 1),)."""
    moments = np.zeros((3, cues.CUES))
    _weigh(frames, moments)
    return moments[:, cues.LOG_ENERGY + 1 :].astype(np.float32).ravel()


@compiled
def _weigh(frames: Floats, moments: Floats) -> None:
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


def stretches(frames: Floats) -> Floats:
    """The summaries of near-equal stretches, none longer than those that training saw."""
    return np.array([summarise(frames[part]) for part in even_slices(len(frames), STRETCH_FRAMES)])
