"""Mix channels down to mono, and choose among tracks, provided that they carry the same voice."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, combinations

import numpy as np

from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import AudioError

STEP_SECONDS = 0.05
LEAST_SWING_DB = 10  # a channel whose level moves less than this holds hum or hiss
FAINTEST_DB = -35  # a channel this far below the loudest adds nothing to the mix
LEAST_CORRELATION = 0.5
_REMEDY = "choose one with --channel, FILE:CHANNEL or a manifest's channel column"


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
        raise AudioError(f"its channels carry different voices; {_REMEDY}")


def choose_track(tracks: Sequence[Iterator[Floats]], rates: Sequence[int], channels: Sequence[int]) -> int:
    """Return the index of the first track that is not silent, or raise `AudioError` if the tracks' voices differ.

    Each track is given as its blocks (n, channels). Tracks are not mixed, since their codecs may delay them unequally.
    """
    contours = []
    for blocks, rate in zip(tracks, rates, strict=True):
        step, rest, contour = round(STEP_SECONDS * rate), list[Floats](), list[Floats]([np.empty(0)])
        for block in blocks:
            block = np.concatenate([*rest, block])
            whole = len(block) // step * step
            contour.append(block[:whole].reshape(-1, step, block.shape[1]).var(axis=1).mean(axis=1))
            rest = [block[whole:]]
        # A step is a whole number of samples, so its duration depends a little on the rate.
        power = np.concatenate(contour)
        contours.append(power[np.arange(0, len(power) - 0.5, STEP_SECONDS * rate / step).astype(int)])
    steps = max(map(len, contours))
    powers = np.array([np.pad(contour, (0, steps - len(contour))) for contour in contours])
    if not _is_one_voice(powers):
        places = (
            f"track {track} is " + (f"channel {last}" if count == 1 else f"channels {last - count + 1} to {last}")
            for track, (count, last) in enumerate(zip(channels, accumulate(channels), strict=True), 1)
        )
        raise AudioError(f"its audio tracks carry different voices; {_REMEDY} ({', '.join(places)})")
    return int(_active(powers).argmax()) if steps else 0


def _active(powers: Floats) -> Flags:
    """Flag the rows of short-time `powers` (channels, steps) that are neither steady nor faint."""
    quiet, loud = 10 * np.log10(np.quantile(powers, [0.1, 0.99], axis=1) + 1e-12)
    return (loud - quiet > LEAST_SWING_DB) & (loud > loud.max() + FAINTEST_DB)


def _is_one_voice(powers: Floats) -> bool:
    """Return True if the short-time `powers` (channels, steps) of all active channels rise and fall together.

    Microphones that record one talker grow loud and quiet together, whereas the two sides of a call alternate.
    """
    if not powers.size:
        return True
    envelopes = np.sqrt(powers[_active(powers)])
    return all(np.corrcoef(a, b)[0, 1] > LEAST_CORRELATION for a, b in combinations(envelopes, 2))
