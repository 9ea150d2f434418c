"""Frames that keep their times and their speech activity, and the pass over samples that computes them."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple, Protocol, Self

import numpy as np

from earwitness.runtime.arrays import Flags, Floats, Integers


@dataclass(frozen=True, eq=False)
class Frames:
    """The features of T frames that were kept out of a regular grid of F.

    Attributes:
        values: The features (T, D) of the kept frames.
        kept: Which frames of the grid (F,) have values. They are the speech, unless a recipe keeps every frame.
        speech: Which frames of the grid (F,) hold speech.
        frame_seconds: The time from one frame of the grid to the next.
        start: The time of the grid's first frame, in seconds from the start of the recording.
    """

    values: Floats
    kept: Flags
    speech: Flags
    frame_seconds: float
    start: float = 0

    @classmethod
    def empty(cls, size: int, frame_seconds: float) -> Self:
        return cls(np.empty((0, size), np.float32), np.empty(0, bool), np.empty(0, bool), frame_seconds)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """Put the frames of several recordings end to end."""
        arrays = zip(*((part.values, part.kept, part.speech) for part in parts), strict=True)
        values, kept, speech = map(np.concatenate, arrays)
        return cls(values, kept, speech, parts[0].frame_seconds)

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def positions(self) -> Integers:
        """The place (T,) of each kept frame on the grid."""
        return np.flatnonzero(self.kept)

    @property
    def end(self) -> float:
        return self.start + len(self.kept) * self.frame_seconds

    def span_of(self, rows: slice) -> tuple[float, float]:
        """Return the time at which the first of these kept frames starts, and at which the last gives way."""
        first, last = self.positions[rows][[0, -1]].tolist()
        return self.start + first * self.frame_seconds, self.start + (last + 1) * self.frame_seconds

    def between(self, start: float, end: float) -> Self:
        """Select the frames that start at `start` seconds or later, and before `end`. No values are copied."""
        first, stop = (max(0, math.ceil((time - self.start) / self.frame_seconds - 1e-6)) for time in (start, end))
        values, grid = self.values[slice(*self.positions.searchsorted([first, stop]))], slice(first, stop)
        start = self.start + first * self.frame_seconds
        return replace(self, values=values, kept=self.kept[grid], speech=self.speech[grid], start=start)

    def resampled(self, flags: Flags, grid: Frames) -> Flags:
        """Move `flags` from another `grid` of the same recording to this one (F,), by the nearest frame."""
        step, offset = self.frame_seconds / grid.frame_seconds, (self.start - grid.start) / grid.frame_seconds
        return flags.take(((np.arange(len(self.kept)) + 0.5) * step + offset).astype(np.intp), mode="clip")

    def without(self, dropped: Flags) -> Self:
        """Drop the frames that are flagged on the grid (F,), which then count as holding no speech."""
        values = self.values[~dropped[self.kept]]
        return replace(self, values=values, kept=self.kept & ~dropped, speech=self.speech & ~dropped)


class SpeechActivity(NamedTuple):
    """Which frames (F,) of a recording are `speech`, on a grid of `frame_seconds`."""

    speech: Flags
    frame_seconds: float

    def on_grid(self, count: int, frame_seconds: float) -> Flags:
        """Return the flags of `count` frames on another grid."""
        places = (np.arange(count) * (frame_seconds / self.frame_seconds) + 0.5).astype(np.intp)
        return np.append(self.speech, self.speech[-1:].any()).take(places, mode="clip")


class RowSource(Protocol):
    """Anything that turns samples into rows on a regular grid."""

    @property
    def analysis_size(self) -> int:
        """The number of columns in the rows that `analyse` yields."""

    def analyse(self, blocks: Iterator[Floats]) -> Iterator[Floats]:
        """Yield a float32 row for every frame of the grid, a block of samples at a time."""


class Analyser(RowSource, Protocol):
    """Anything that turns samples into frames, such as a front end. It must be hashable."""

    def select(self, rows: Floats, activity: SpeechActivity | None = None, /) -> Frames:
        """Given all of a recording's rows, return the frames to keep, which lie within any `activity`."""


def analyse_together(blocks: Iterator[Floats], analysers: Sequence[RowSource]) -> list[Floats]:
    """Return the rows that each analyser makes of the same samples, which are decoded once.

    The analysers advance in step, since `itertools.tee` frees its blocks only in groups of an hour's samples.
    """
    queues = [deque[Floats]() for _ in analysers]

    def feed(waiting: deque[Floats]) -> Iterator[Floats]:
        while waiting or (block := next(blocks, None)) is not None:
            if not waiting:
                for queue in queues:
                    queue.append(block)  # type: ignore[arg-type]
            yield waiting.popleft()

    # A buffer grows in place and goes back to the system whole, which a list of small arrays does not.
    buffers = [bytearray() for _ in analysers]
    for step in zip_longest(*(analyser.analyse(feed(queues[at])) for at, analyser in enumerate(analysers))):
        for buffer, rows in zip(buffers, step, strict=True):
            if rows is not None and len(rows):
                buffer.extend(rows.data.cast("B"))
    sizes = [analyser.analysis_size for analyser in analysers]
    return [np.frombuffer(buffer, np.float32).reshape(-1, size) for buffer, size in zip(buffers, sizes, strict=True)]
