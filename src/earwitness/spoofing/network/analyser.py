"""Run the neural countermeasure's graph along a recording, with ONNX Runtime."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from earwitness.audio.source import resampled_blocks
from earwitness.extractors.sessions import cpu_session
from earwitness.features.frames import Frames, SpeechActivity
from earwitness.features.speech import DB
from earwitness.runtime.arrays import Flags, Floats
from earwitness.spoofing.network.settings import CHUNK, CHUNK_STEPS, RATE, STEP, STEP_SECONDS

_LOUD_RANGE = 30 * DB


@dataclass(frozen=True, eq=False)
class NetworkAnalyser:
    """Give the logits of every 80 ms step of samples at `rate`: for each branch, bona fide and then degraded.

    The network takes two seconds at a time, as it did in training. The last chunk reaches back into the one before, and
    a recording shorter than a chunk is repeated.
    """

    graph: bytes = field(repr=False)
    branches: int
    rate: int

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.graph, self.branches, self.rate)

    @property
    def analysis_size(self) -> int:
        return 1 + 2 * self.branches

    @cached_property
    def _session(self) -> Any:
        return cpu_session(self.graph)

    def analyse(self, blocks: Iterator[Floats]) -> Iterator[Floats]:
        """Yield each step's log energy and its logits, (S, 1 + 2 branches)."""
        samples, done = np.empty(0, np.float32), 0  # the first `done` of these samples have been scored
        for block in resampled_blocks(blocks, self.rate, RATE):
            samples = np.concatenate([samples[max(done - CHUNK, 0) :], block])
            starts = range(done := min(done, CHUNK), len(samples) - CHUNK + 1, CHUNK)
            done += CHUNK * len(starts)
            rows = [self._rows(samples[start : start + CHUNK]) for start in starts]
            yield np.concatenate([np.empty((0, self.analysis_size), np.float32), *rows])
        if steps := (len(samples) - done) // STEP:
            end = done + steps * STEP
            yield self._rows(samples[end - CHUNK : end])[-steps:] if done else self._rows(samples[:end])[:steps]

    def select(self, rows: Floats, activity: SpeechActivity | None = None) -> Frames:
        """Keep the logits of the steps that have speech or, with no `activity`, of the loud ones."""
        if activity:
            kept = speech_steps(activity, len(rows))
        else:
            kept = rows[:, 0] > np.quantile(rows[:, 0], 0.95) - _LOUD_RANGE if len(rows) else np.empty(0, bool)
        return Frames(rows[kept, 1:], kept, kept, STEP_SECONDS)

    def _rows(self, samples: Floats) -> Floats:
        chunk = np.resize(samples, (1, CHUNK))
        energies = np.log(chunk.reshape(CHUNK_STEPS, STEP).var(axis=1) + 1e-20)
        return np.column_stack([energies, self._session.run(None, {"samples": chunk})[0].reshape(CHUNK_STEPS, -1)])


def speech_steps(activity: SpeechActivity, count: int) -> Flags:
    """Mark which of a recording's steps have speech at their centres."""
    return activity.on_grid(2 * count, STEP_SECONDS / 2)[1::2].copy()
