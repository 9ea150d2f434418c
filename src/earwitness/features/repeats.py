"""Find the stretches of speech that two recordings share, or that one repeats, from their hashes.

The search seeds and then extends, as sequence alignment does. A table from some of a hash's bits to the first frame of
the reference that has them proposes a lag. Around that seed, frames at this lag that differ in d of their 31 bits gain

    g(d) = 9 − d − max(0, d − 12)

and the best run of frames is a repeat if its gains add up to `_LEAST_GAIN`. Agreement counts only where both frames are
foreground, and disagreement wherever either is, so different speech over one background is no repeat. Each frame makes
three look-ups, so time and memory are linear. It is all NumPy, since scoring stored embeddings does not load Numba.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from earwitness.features.front_end import LEAST_SPEECH_SECONDS
from earwitness.features.hashes import BITS, Hasher, Hashes
from earwitness.features.segments import Segment
from earwitness.runtime.arrays import Flags, Integers

_LEAST_GAIN = 80
_GAINS = (9 - np.arange(BITS + 1) - np.maximum(0, np.arange(BITS + 1) - 12)).astype(np.int16)
_KEY_ROTATIONS = np.array([[0], [10], [21]])
_LEAST_KEY_BITS, _MOST_KEY_BITS = 14, 22
_MOST_SEED_ERRORS = 4
_NEIGHBOURS, _MOST_NEIGHBOUR_ERRORS = np.array([[-5], [-3], [3], [5]]), 44  # chance gives 62, so few seeds are false
_TILE, _MARGIN = 64, 48  # a seed's window is its tile of the test's frames, with a margin on each side
_WINDOW = _TILE + 2 * _MARGIN
_PADDING = np.zeros(_WINDOW + _TILE, np.uint32)
_LEAST_LAG = 10  # frames, since nearer ones are alike anyway
_LEAST_LOOPED = 35  # frames
_LONGEST_GAP = 25  # frames between two repeats that are left out with them
_WINDOWS_AT_A_TIME = 2048


class _Windows(NamedTuple):
    """K windows to compare: the test (K,) of each, and where it starts (K,) in that test and in the reference."""

    tests: Integers
    starts: Integers
    reference_starts: Integers

    def select(self, rows: Integers | Flags) -> _Windows:
        return _Windows(*(column[rows] for column in self))


class _Search:
    """A search for each of several tests in its reference. No result depends on the other tests or references.

    All hashes lie end to end in one array, with enough zeros between recordings that no window reaches into two.
    """

    def __init__(self, references: Sequence[Hashes], tests: Sequence[Hashes], reference_of: Integers) -> None:
        recordings = [*references, *tests]
        self.hashes = np.concatenate([_PADDING, *(part for hashes in recordings for part in (hashes, _PADDING))])
        self.lengths = np.array([len(hashes) for hashes in recordings])
        self.starts = np.cumsum(self.lengths + len(_PADDING)) - self.lengths
        self.references, self.reference_of = len(references), reference_of

    def seeds(self, only_earlier: bool = False) -> _Windows:
        """Return the distinct windows around frames that are nearly equal, those with the most such frames first."""
        frames = np.flatnonzero((self.hashes & 1).astype(bool))
        counts = frames.searchsorted(self.starts + self.lengths) - frames.searchsorted(self.starts)
        split, codes = counts[: self.references].sum(), (self.hashes[frames] >> 1).astype(np.int64)
        sizes = 1 << np.clip(np.frexp(self.lengths[: self.references])[1] + 3, _LEAST_KEY_BITS, _MOST_KEY_BITS)
        tables = np.concatenate([np.arange(self.references), self.reference_of])
        slots = (codes | codes << BITS) >> _KEY_ROTATIONS
        slots &= (sizes - 1)[tables].repeat(counts)
        slots += (np.cumsum(sizes) - sizes)[tables].repeat(counts)

        firsts = np.full(sizes.sum(), nowhere := len(self.hashes) - 1, np.int32)
        for keys in slots:
            np.minimum.at(firsts, keys[:split], frames[:split].astype(np.int32))
        found = firsts.take(slots[:, split:])
        is_close = np.bitwise_count(self.hashes.take(found) ^ self.hashes[frames[split:]]) <= _MOST_SEED_ERRORS
        is_close &= found <= frames[:split] - _LEAST_LAG if only_earlier else found < nowhere
        hits = np.flatnonzero(is_close)
        frames, found = frames[split:].take(hits, mode="wrap"), found.take(hits)
        nearby = self.hashes.take(frames + _NEIGHBOURS) ^ self.hashes.take(found + _NEIGHBOURS)
        if not len(hits := np.flatnonzero(np.bitwise_count(nearby).sum(axis=0) <= _MOST_NEIGHBOUR_ERRORS)):
            return _Windows(hits, hits, hits)
        frames, found = frames[hits], found[hits]
        shifts = (frames - self.starts[self.starts.searchsorted(frames, "right") - 1]) % _TILE
        pairs, votes = np.unique((frames - shifts) << 32 | (found - shifts), return_counts=True)
        tiles, reference_tiles = np.divmod(pairs[np.argsort(-votes)], 1 << 32)
        tests = self.starts[self.references :].searchsorted(tiles, "right") - 1
        return _Windows(tests, tiles - _MARGIN, reference_tiles - _MARGIN)

    def are_repeats(self, windows: _Windows) -> Flags:
        """Mark the windows in which the foreground is the same for long enough."""
        return self._best_runs(windows, foreground_only=True)[0] >= _LEAST_GAIN

    def repeated_frames(self, only_earlier: bool = False) -> Flags:
        """Mark the frames of the one test that repeat its reference, following each repeat to its ends."""
        marked, windows = np.zeros(len(self.hashes), bool), self.seeds(only_earlier)
        done = np.zeros(len(self.hashes), bool)
        while len(windows.tests) and len((windows := windows.select(self.are_repeats(windows))).tests):
            _, firsts, stops = self._best_runs(windows, foreground_only=False)
            for first, stop in zip((windows.starts + firsts).tolist(), (windows.starts + stops).tolist(), strict=True):
                marked[first:stop] = True
            done[windows.starts] = True
            windows = windows.select(np.unique(windows.starts, return_index=True)[1].repeat(2))
            steps = np.resize([-_TILE, _TILE], len(windows.tests))
            windows = _Windows(windows.tests, windows.starts + steps, windows.reference_starts + steps)
            windows = windows.select(~done[windows.starts])
        marked = marked[self.starts[-1] : -len(_PADDING)]
        for stop, first in runs(marked).ravel()[1:-1].reshape(-1, 2).tolist() if done.any() else ():
            marked[stop:first] = first - stop <= _LONGEST_GAP
        return marked

    def _best_runs(self, windows: _Windows, foreground_only: bool) -> Integers:
        """Return the gain of the best run of frames in each window, its first frame and one past its last (3, K)."""
        view, best = sliding_window_view(self.hashes, _WINDOW), np.zeros((3, len(windows.tests)), np.intp)
        for at in range(0, len(windows.tests), _WINDOWS_AT_A_TIME):
            part = slice(at, at + _WINDOWS_AT_A_TIME)
            test, reference = view[windows.starts[part]], view[windows.reference_starts[part]]
            gains = _GAINS.take(np.bitwise_count((test ^ reference) >> 1))
            counts_for = (test & reference & 1 if foreground_only else np.minimum(test, reference)) > 0
            counts_against = (test | reference) & 1 > 0
            totals = np.zeros((len(gains), _WINDOW + 1), np.int16)
            np.cumsum(gains * (counts_for | counts_against & (gains < 0)), axis=1, out=totals[:, 1:])
            rises = totals - np.minimum.accumulate(totals, axis=1)
            best[0, part], best[2, part] = rises.max(axis=1), rises.argmax(axis=1)
            if not foreground_only:
                best[1, part] = (
                    (rises == 0) * (places := np.arange(_WINDOW + 1)) * (places <= best[2, part, None])
                ).max(1)
        return best


def shared_frames(test: Hashes, reference: Hashes) -> Flags:
    """Mark the frames of `test` that are also in `reference`."""
    return _Search([reference], [test], np.zeros(1, np.intp)).repeated_frames()


def looped_frames(hashes: Hashes) -> Flags:
    """Mark the frames that repeat earlier ones of the same recording. The first occurrence is not marked.

    None is marked if they come to under 0.7 s in all, which adds next to nothing to the speech.
    """
    looped = _Search([hashes], [hashes], np.zeros(1, np.intp)).repeated_frames(only_earlier=True)
    return looped & (np.count_nonzero(looped) >= _LEAST_LOOPED)


def have_shared_audio(references: Sequence[Hashes], tests: Sequence[Hashes], reference_of: Integers) -> Flags:
    """Mark each test i that shares any stretch with `references[reference_of[i]]`.

    One window is enough to tell, so each test's likeliest is tried before the rest.
    """
    search, shares = _Search(references, tests, reference_of), np.zeros(len(tests), bool)
    windows = search.seeds()
    likeliest = np.zeros(len(windows.tests), bool)
    likeliest[np.unique(windows.tests, return_index=True)[1]] = True
    for rows in (likeliest, ~likeliest):
        tried = windows.select(rows & ~shares[windows.tests])
        shares[tried.tests[search.are_repeats(tried)]] = True
    return shares


def runs(flags: Flags) -> Integers:
    """Return the first index and one past the last (R, 2) of each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)


def speech_hashes(segment: Segment, hasher: Hasher) -> Hashes:
    """Return the hashes of a whole recording, with 0 wherever its front end keeps no frame."""
    frames = segment.frames[hasher]
    return np.asarray(frames.values[:, 0] * frames.resampled(segment.speech.kept, segment.speech), np.uint32)


def without_repeats(segment: Segment, hasher: Hasher, shared: Flags | None = None) -> Segment:
    """Leave the loops, and any `shared` frames, out of a recording's speech. Its hashes still cover them."""
    hashes, grid = speech_hashes(segment, hasher), segment.frames[hasher]
    repeated = looped_frames(hashes) if shared is None else looped_frames(hashes) | shared
    frames = dict(segment.frames)
    if repeated.any():
        frames = {analyser: whole.without(whole.resampled(repeated, grid)) for analyser, whole in frames.items()}
    segment = replace(segment, frames=frames | {hasher: replace(grid, values=hashes[:, None])})  # type: ignore[arg-type]
    if segment.seconds >= LEAST_SPEECH_SECONDS and all(segment.frames.values()):
        return segment
    return Segment.silent(segment.audio, segment.front_end)
