"""Speech detection from frame energies."""

import numpy as np

from earwitness.arrays import Flags, Floats
from earwitness.compiled import compiled

DB = float(np.log(10) / 10)  # one decibel, in natural-log energy
DIGITAL_SILENCE = -119 * DB  # just above the floor that energies are given
AUDIBLE = -90 * DB  # one step of 16-bit audio
ABOVE_BACKGROUND = 6 * DB


def detect_speech(log_energies: Floats, range_db: float, margin: int = 0) -> tuple[Flags, float]:
    """Mark frames that stand above the background and lie within ``range_db`` of the loud speech.

    The background is the 2nd percentile of the frames that are not digital silence. The loud speech, whose
    log energy is returned too, is the 90th percentile of the frames above the background. Both move with the
    recording's gain, and steady noise or a steady tone has no frame above its own background. ``margin``
    frames are kept on either side of the speech.
    """
    speech = np.zeros(len(log_energies), np.bool_)
    return speech, _mark(log_energies, np.sort(log_energies), range_db * DB, margin, speech)


@compiled
def _mark(energies: Floats, ordered: Floats, depth: float, margin: int, speech: Flags) -> float:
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
