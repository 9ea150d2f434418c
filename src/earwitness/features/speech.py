"""Speech detection from frame energies."""

import numpy as np

from earwitness.arrays import Flags, Floats

DIGITAL_SILENCE_DB = -119  # just above the floor that energies are given
AUDIBLE_DB = -90  # one step of 16-bit audio
ABOVE_BACKGROUND_DB = 6


def detect_speech(log_energies: Floats, range_db: float, margin: int = 0) -> Flags:
    """Mark frames that stand above the background and lie within ``range_db`` of the loud speech.

    The background is the 2nd percentile of the frames that are not digital silence. The loud speech is the
    90th percentile of the frames above the background. Both move with the recording's gain, and steady
    noise or a steady tone has no frame above its own background. ``margin`` frames are kept on either side.
    """
    levels = log_energies * np.float32(10 / np.log(10))
    audible = levels > AUDIBLE_DB
    ordered = np.sort(levels[levels > DIGITAL_SILENCE_DB])
    if not len(ordered):
        return audible
    background = ordered[len(ordered) // 50] + ABOVE_BACKGROUND_DB
    raised = ordered[np.searchsorted(ordered, background) :]
    if not len(raised):
        return np.zeros_like(audible)
    speech = levels >= max(background, raised[len(raised) * 9 // 10] - range_db)
    return audible & np.convolve(speech, np.ones(2 * margin + 1, bool))[margin : margin + len(speech)]
