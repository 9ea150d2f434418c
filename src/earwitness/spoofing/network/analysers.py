"""Score a recording step by step as it is decoded: by the network's graph, and by the coherence discriminants."""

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
from earwitness.spoofing.network.coherence import coherence_cues
from earwitness.spoofing.network.discriminant import Discriminants
from earwitness.spoofing.network.grid import CHUNK, CHUNK_STEPS, RATE, STEP, STEP_SECONDS

STRETCH = 5 * CHUNK  # about five seconds, over which coherence is measured
_LOUD_RANGE = 30 * DB


@dataclass(frozen=True, eq=False)
class SynthesisAnalyser:
    """Give four scores for every 80 ms step of samples at `rate`.

    They are the network's logit of bona fide speech, and the three logits of the coherence `discriminants`.
    The recording is cut into stretches of about five seconds, of which the last takes what is left and may be up to
    twice as long. All the steps of a stretch share its coherence, and the network takes it a second at a time.
    """

    graph: bytes = field(repr=False)
    discriminants: Discriminants
    rate: int
    analysis_size = 5

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.graph, self.discriminants, self.rate)

    @cached_property
    def _session(self) -> Any:
        return cpu_session(self.graph)

    def analyse(self, blocks: Iterator[Floats]) -> Iterator[Floats]:
        """Yield each step's log energy and its four scores, (S, 5)."""
        pending: Floats = np.empty(0, np.float32)
        for block in resampled_blocks(blocks, self.rate, RATE):
            pending = np.concatenate([pending, block])
            done = max(len(pending) // STRETCH - 1, 0) * STRETCH
            rows = [self._rows(stretch) for stretch in pending[:done].reshape(-1, STRETCH)]
            yield np.concatenate([np.empty((0, self.analysis_size), np.float32), *rows])
            pending = pending[done:]
        if steps := len(pending) // STEP:
            yield self._rows(pending[: steps * STEP])

    def select(self, rows: Floats, activity: SpeechActivity | None = None) -> Frames:
        """Keep the scores of the steps that have speech or, with no `activity`, of the loud ones."""
        if activity:
            kept = speech_steps(activity, len(rows))
        else:
            kept = rows[:, 0] > np.quantile(rows[:, 0], 0.95) - _LOUD_RANGE if len(rows) else np.empty(0, bool)
        return Frames(rows[kept, 1:], kept, kept, STEP_SECONDS)

    def network_logits(self, samples: Floats) -> Floats:
        """Return the logit (S,) of each whole step. The last chunk reaches back, and too few samples are repeated."""
        logits = np.empty(steps := len(samples) // STEP, np.float32)
        for step in range(0, steps, CHUNK_STEPS):
            first = max(min(step, steps - CHUNK_STEPS), 0)
            chunk = np.resize(samples[first * STEP : first * STEP + CHUNK], (1, CHUNK))
            logits[step : step + CHUNK_STEPS] = self._session.run(None, {"samples": chunk})[0][0, step - first : steps]
        return logits

    def _rows(self, samples: Floats) -> Floats:
        rows = np.empty((len(samples) // STEP, self.analysis_size), np.float32)
        rows[:, 0], rows[:, 1] = np.log(samples.reshape(-1, STEP).var(axis=1) + 1e-20), self.network_logits(samples)
        rows[:, 2:] = self.discriminants(coherence_cues(samples))
        return rows


def speech_steps(activity: SpeechActivity, count: int) -> Flags:
    """Mark which of a recording's steps have speech at their centres."""
    return activity.on_grid(2 * count, STEP_SECONDS / 2)[1::2].copy()
