"""The examples that the neural countermeasure trains on: chunks of both classes, treated exactly alike."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.augmentation.channels import resampled
from earwitness.augmentation.conditions import Condition
from earwitness.augmentation.degradation import one_of
from earwitness.augmentation.library import SoundLibrary
from earwitness.data.recording import Recording
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.spoofing.network.grid import CHUNK, CHUNK_STEPS, RATE, STEP

_SPEED_CHANCE, _MOST_SPEED_CHANGE = 0.3, 0.12
_SILENCE_CHANCE, _TWIN_CHANCE = 0.15, 0.8


class Batch(NamedTuple):
    """P pairs of a bona fide and a spoofed chunk: their `samples` (P, 2, CHUNK), and their `speech` steps (P, 2, S)."""

    samples: Floats
    speech: Flags


@dataclass(frozen=True, eq=False)
class Batches:
    """The batch of each update, which depends only on its number and the seed.

    Both chunks of a pair get the same speed, silence and condition. The bona fide one is most often from the spoof's
    own session or speaker, at the same time. If the spoof is a copy of it, only the synthesis then differs.

    Attributes:
        path: A file with the samples of N clips, end to end.
        speech: Which steps of that file are speech.
        starts: The step (N + 1,) at which each clip starts, and at which the last ends.
        bona_fide: The rows of the bona fide clips.
        twins: For the row of each spoof, those of the bona fide clips that are most like it.
        library: The recorded sounds for conditions.
        kinds: The kinds of degradation that conditions may have.
        degraded_share: The share of pairs that go through a random condition.
        pairs: The number of pairs in a batch.
        seed: The seed of every choice.
    """

    path: Path
    speech: Flags
    starts: Integers
    bona_fide: Sequence[int]
    twins: Sequence[tuple[int, Sequence[int]]]
    library: SoundLibrary
    kinds: Sequence[str]
    degraded_share: float
    pairs: int
    seed: int

    def __getitem__(self, update: int) -> Batch:
        rng = np.random.default_rng([self.seed, update])
        samples, speech = zip(*(zip(*self._pair(rng), strict=True) for _ in range(self.pairs)), strict=True)
        return Batch(np.array(samples), np.array(speech))

    def _pair(self, rng: np.random.Generator) -> list[tuple[Floats, Flags]]:
        spoof, twins = one_of(rng, self.twins)
        candidates = twins if twins and rng.random() < _TWIN_CHANCE else self.bona_fide
        rows, seed = (one_of(rng, candidates), spoof), rng.integers(1 << 62)
        anchor = int(rng.choice(np.flatnonzero(self._speech_of(spoof))))
        is_degraded = rng.random() < self.degraded_share
        condition = Condition.draw(rng, self.library, self.kinds) if is_degraded else Condition()
        return [self._chunk(row, anchor, condition, np.random.default_rng(seed)) for row in rows]

    def _speech_of(self, row: int) -> Flags:
        return self.speech[self.starts[row] : self.starts[row + 1]]

    def _chunk(self, row: int, anchor: int, condition: Condition, rng: np.random.Generator) -> tuple[Floats, Flags]:
        """Cut a chunk around the step of speech that is nearest to `anchor`. A clip that is too short is repeated.

        Some chunks are played at another speed, and some fall silent at one end, as they do where a recording starts.
        """
        steps = np.flatnonzero(speech := self._speech_of(row))
        clip = np.fromfile(self.path, np.int16, len(speech) * STEP, offset=2 * self.starts[row] * STEP)
        speed = 1 + rng.uniform(-1, 1) * _MOST_SPEED_CHANGE if rng.random() < _SPEED_CHANCE else 1
        length, centre = round(CHUNK * speed) + 2, steps[np.abs(steps - anchor).argmin()] * STEP + STEP // 2
        start = np.clip(centre - rng.integers(length), 0, max(len(clip) - length, 0))
        samples = clip.take(np.arange(start, start + length), mode="wrap") * np.float32(rng.choice([-1, 1]) / 32_768)
        samples = resampled(samples, speed * RATE, RATE)[:CHUNK]
        speech = speech.take((start / STEP + speed * (np.arange(CHUNK_STEPS) + 0.5)).astype(np.intp), mode="wrap")
        if rng.random() < _SILENCE_CHANCE:
            is_kept = np.arange(CHUNK_STEPS)[:: rng.choice([-1, 1])] >= rng.integers(1, CHUNK_STEPS // 2)
            gains = np.interp(np.arange(CHUNK) / STEP - 0.5, np.arange(CHUNK_STEPS), is_kept)
            hiss = rng.standard_normal(CHUNK) * samples.std() * 10 ** rng.uniform(-5, -2)
            samples, speech = (gains * samples + (1 - gains) * hiss).astype(np.float32), speech & is_kept
        return condition(samples, RATE, rng), speech


def twins_of(recordings: Sequence[Recording]) -> list[tuple[int, Sequence[int]]]:
    """Return each spoof's row, with those of the bona fide recordings of its session or else of its speaker."""
    rows = defaultdict[tuple[str | None, ...], list[int]](list)
    for row, recording in enumerate(recordings):
        if recording.attack is None and recording.speaker:
            rows[recording.speaker, recording.session].append(row)
            rows[(recording.speaker,)].append(row)
    spoofs = ((row, recording) for row, recording in enumerate(recordings) if recording.attack)
    return [(row, rows[spoof.speaker, spoof.session] or rows[(spoof.speaker,)]) for row, spoof in spoofs]
