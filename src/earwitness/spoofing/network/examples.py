"""The examples that the neural countermeasure trains on: chunks of both classes, treated exactly alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.audio.source import Audio
from earwitness.augmentation.channels import resampled
from earwitness.augmentation.conditions import KINDS, Condition
from earwitness.augmentation.library import SoundLibrary
from earwitness.features.frames import SpeechActivity, analyse_together
from earwitness.features.speech_activity import HOP, SpeechLogOdds, speech_flags
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import AudioError
from earwitness.spoofing.network.settings import CHUNK, CHUNK_STEPS, RATE, STEP, STEP_SECONDS

CLIP_SECONDS = 8  # that are used of each recording
_LEAST_STEPS = 4  # of speech
_SPEED_CHANCE, _MOST_SPEED_CHANGE = 0.3, 0.12


class Clip(NamedTuple):
    """The opening of a recording: 16-bit `samples` (S STEP,), and which of its steps (S,) are `speech`."""

    samples: Integers
    speech: Flags


def read_clip(audio: Audio) -> Clip | str:
    """Return a recording's opening from its first step of speech to its last, or else why it cannot be used.

    Trimming both classes so leaves the length of their silences no clue.
    """
    try:
        samples = audio.head(RATE, CLIP_SECONDS)
    except AudioError as error:
        return str(error)
    flags = speech_flags(analyse_together(iter([samples]), [SpeechLogOdds(RATE)])[0])
    speech = SpeechActivity(flags, HOP / RATE).on_grid(2 * (len(samples) // STEP), STEP_SECONDS / 2)[1::2]
    if len(steps := np.flatnonzero(speech)) < _LEAST_STEPS:
        return f"{audio}: has no speech"
    samples = samples[steps[0] * STEP : (steps[-1] + 1) * STEP]
    return Clip((samples * (32_767 / np.abs(samples).max())).round().astype(np.int16), speech[steps[0] : steps[-1] + 1])


class Batch(NamedTuple):
    """B chunks of `samples` (B, CHUNK), which of their steps (B, S) are `speech`, and the `rows` (B,) they are from."""

    samples: Floats
    speech: Flags
    rows: Integers


@dataclass(frozen=True, eq=False)
class Batches:
    """The batch of each update, which depends only on its number and the seed. Half of a batch is bona fide.

    Attributes:
        path: A file with the samples of N clips, end to end.
        speech: Which steps of that file are speech.
        starts: The step (N + 1,) at which each clip starts, and at which the last ends.
        is_bona_fide: The class (N,) of each clip.
        library: The recorded sounds for conditions.
        kinds: The kinds of degradation that conditions may have.
        degraded_share: The share of chunks that go through a random condition.
        size: The number of chunks in a batch.
        seed: The seed of every choice.
    """

    path: Path
    speech: Flags
    starts: Integers
    is_bona_fide: Flags
    library: SoundLibrary
    degraded_share: float
    size: int
    seed: int
    kinds: Sequence[str] = KINDS

    def __getitem__(self, update: int) -> Batch:
        rng, classes = np.random.default_rng([self.seed, update]), self._classes
        rows = np.array([rng.choice(classes[at % 2]) for at in range(self.size)])
        samples, speech = zip(*(self._chunk(row, rng) for row in rows), strict=True)
        return Batch(np.stack(samples), np.stack(speech), rows)

    @cached_property
    def _classes(self) -> tuple[Integers, Integers]:
        return np.flatnonzero(self.is_bona_fide), np.flatnonzero(~self.is_bona_fide)

    def _chunk(self, row: int, rng: np.random.Generator) -> tuple[Floats, Flags]:
        """Cut a chunk around a step of speech. A clip that is too short is repeated."""
        first, stop = self.starts[row : row + 2]
        clip = np.fromfile(self.path, np.int16, (stop - first) * STEP, offset=2 * first * STEP)
        speech = self.speech[first:stop]
        speed = 1 + rng.uniform(-1, 1) * _MOST_SPEED_CHANGE if rng.random() < _SPEED_CHANCE else 1
        length, anchor = round(CHUNK * speed) + 2, rng.choice(np.flatnonzero(speech)) * STEP + STEP // 2
        start = np.clip(anchor - rng.integers(length), 0, max(len(clip) - length, 0))
        samples = clip.take(np.arange(start, start + length), mode="wrap") * np.float32(rng.choice([-1, 1]) / 32_768)
        samples = resampled(samples, speed * RATE, RATE)[:CHUNK]
        if rng.random() < self.degraded_share:
            samples = Condition.draw(rng, self.library, self.kinds)(samples, RATE, rng)
        steps = (start / STEP + speed * (np.arange(CHUNK_STEPS) + 0.5)).astype(np.intp)
        return samples.astype(np.float32), speech.take(steps, mode="wrap")
