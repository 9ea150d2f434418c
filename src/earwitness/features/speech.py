"""Detect speech from frame energies, and check that its spectrum changes as a voice's does."""

import math

import numpy as np

from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.compiled import compiled

DB = float(np.log(10) / 10)  # one decibel, in natural-log energy
DIGITAL_SILENCE = -119 * DB  # just above the floor that energies are given
AUDIBLE = -90 * DB  # one step of 16-bit audio
ABOVE_BACKGROUND = 6 * DB
_LEAST_GROWTH = 1.03  # so that a faint drift over a long recording does not count
_NOISE_DEVIATION = 0.45  # of the growth in noise, for one pair of frames


def detect_speech(log_energies: Floats, range_db: float, margin: int = 0) -> tuple[Flags, float]:
    """Mark frames that stand above the background and lie within `range_db` of the loud speech.

    The background is the 2nd percentile of the frames that are not digital silence. The loud speech, whose
    log energy is returned too, is the 90th percentile of the frames above the background. Both move with the
    recording's gain, and steady noise or a steady tone has no frame above its own background. `margin`
    frames are kept on either side of the speech.
    """
    speech = np.zeros(len(log_energies), np.bool_)
    return speech, _mark(log_energies, np.sort(log_energies), range_db * DB, margin, speech)


def within_range(log_energies: Floats, speech: Flags, range_db: float) -> tuple[Flags, float]:
    """Keep the frames of `speech` that lie within `range_db` of its 90th percentile, and return that level too."""
    energies = log_energies[speech := speech & (log_energies > DIGITAL_SILENCE)]
    level = float(np.partition(energies, rank := len(energies) * 9 // 10)[rank]) if len(energies) else 0.0
    return speech & (log_energies >= level - range_db * DB), level


@compiled
def _mark(energies: Floats, ordered: Floats, depth: float, margin: int, speech: Flags) -> float:
    """Flag the speech frames in `speech`, and return the log energy of the loud speech, or 0 if there is none."""
    sounding = ordered[np.count_nonzero(ordered <= DIGITAL_SILENCE) :]
    if not len(sounding):
        return 0.0
    background = sounding[len(sounding) // 50] + ABOVE_BACKGROUND
    raised = sounding[np.count_nonzero(sounding < background) :]
    if not len(raised):
        return 0.0
    loud = raised[len(raised) * 9 // 10]
    for t in range(len(energies)):
        if energies[t] >= max(background, loud - depth, AUDIBLE):
            for near in range(max(t - margin, 0), min(t + margin + 1, len(energies))):
                speech[near] = energies[near] > DIGITAL_SILENCE
    return float(loud)


def articulation(spectra: Floats, speech: Flags, lag: int) -> float:
    """Measure how surely the spectrum's shape changes as a voice's does, in standard errors of steady noise.

    Frames `lag` apart do not overlap. In noise of any colour or level, they already differ as much as frames three
    times as far apart. In speech the difference keeps growing. `spectra` are the front end's statics.
    """
    (near, _), (far, pairs) = (_mean_change(spectra, speech, distance) for distance in (lag, 3 * lag))
    return (far / near - _LEAST_GROWTH) * math.sqrt(pairs) / _NOISE_DEVIATION if near else 0.0


@compiled
def _mean_change(spectra: Floats, speech: Flags, lag: int) -> tuple[float, int]:
    """Return the mean square change of spectral shape between speech frames `lag` apart, and the number of pairs.

    A change of level alone does not count.
    """
    total, pairs, size = 0.0, 0, spectra.shape[1]
    for t in range(len(spectra) - lag):
        if speech[t] and speech[t + lag]:
            sums = squares = np.float32(0)
            for d in range(1, size):
                change = spectra[t + lag, d] - spectra[t, d]
                sums, squares = sums + change, squares + change * change
            total, pairs = total + squares - sums * sums / size, pairs + 1
    return total / max(pairs, 1), pairs
