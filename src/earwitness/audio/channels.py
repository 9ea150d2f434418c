"""Mix channels down to mono, provided that they carry the same voice."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError

STEP_SECONDS = 0.05
LEAST_SWING_DB = 10  # a channel whose level moves less than this holds hum or hiss
FAINTEST_DB = -35  # a channel this far below the loudest adds nothing to the mix
LEAST_CORRELATION = 0.5


def mix_down(blocks: Iterator[Floats], rate: int) -> Iterator[Floats]:
    """Average the channels of each (n, channels) block, and raise `AudioError` at the end if their voices differ."""
    step = round(STEP_SECONDS * rate)
    powers = []
    for block in blocks:
        channels = np.ascontiguousarray(block.T)
        steps = channels[:, : len(block) // step * step].reshape(len(channels), -1, step)
        powers.append(steps.var(axis=2))
        # A channel wired in opposite phase would cancel the voice, so invert it.
        centred = channels - channels.mean(axis=1, keepdims=True)
        agreement = centred @ centred[powers[-1].sum(axis=1).argmax()]
        yield (np.where(agreement * (agreement[0] or 1) < 0, -1, 1).astype(np.float32) @ channels / len(channels))
    if powers and not _is_one_voice(np.hstack(powers)):
        raise AudioError(
            "its channels carry different voices; choose one with --channel or a manifest's channel column"
        )


def _is_one_voice(powers: Floats) -> bool:
    """Return True if the short-time `powers` (channels, steps) of all active channels rise and fall together.

    Microphones that record one talker grow loud and quiet together, whereas the two sides of a call alternate.
    """
    if not powers.size:
        return True
    quiet, loud = 10 * np.log10(np.quantile(powers, [0.1, 0.99], axis=1) + 1e-12)
    active = (loud - quiet > LEAST_SWING_DB) & (loud > loud.max() + FAINTEST_DB)
    envelopes = np.sqrt(powers[active])
    return all(np.corrcoef(a, b)[0, 1] > LEAST_CORRELATION for a, b in combinations(envelopes, 2))
