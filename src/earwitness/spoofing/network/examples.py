"""The examples that the neural countermeasure trains on: chunks of both classes, treated exactly alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness.audio.source import Audio
from earwitness.augmentation.channels import resampled
from earwitness.augmentation.conditions import Condition
from earwitness.augmentation.library import SoundLibrary
from earwitness.features.frames import SpeechActivity, analyse_together
from earwitness.features.speech_activity import HOP, SpeechLogOdds, speech_flags
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import AudioError
from earwitness.spoofing.network.analyser import speech_steps
from earwitness.spoofing.network.settings import CHUNK, CHUNK_STEPS, RATE, STEP

CLIP_SECONDS = 8  # that are used of each recording
_LEAST_STEPS = 4  # of speech
_SPEED_CHANCE, _MOST_SPEED_CHANGE = 0.3, 0.12
_SILENCE_CHANCE = 0.2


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
    speech = speech_steps(SpeechActivity(flags, HOP / RATE), len(samples) // STEP)
    if len(steps := np.flatnonzero(speech)) < _LEAST_STEPS:
        return f"{audio}: has no speech"
    samples = samples[steps[0] * STEP : (steps[-1] + 1) * STEP]
    return Clip((samples * (32_767 / np.abs(samples).max())).round().astype(np.int16), speech[steps[0] : steps[-1] + 1])


class Batch(NamedTuple):
    """B chunks of `samples` (B, CHUNK), which of their steps (B, S) are `speech`, and their labels (B,)."""

    samples: Floats
    speech: Flags
    is_bona_fide: Flags
    is_degraded: Flags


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
    kinds: Sequence[str]
    degraded_share: float
    size: int
    seed: int

    def __getitem__(self, update: int) -> Batch:
        rng = np.random.default_rng([self.seed, update])
        rows = [rng.choice(self._classes[at % 2]) for at in range(self.size)]
        is_degraded = rng.random(self.size) < self.degraded_share
        chunks = [self.chunk(row, degrades, rng) for row, degrades in zip(rows, is_degraded, strict=True)]
        samples, speech = map(np.stack, zip(*chunks, strict=True))
        return Batch(samples, speech, self.is_bona_fide[rows], is_degraded)

    @cached_property
    def _classes(self) -> tuple[Integers, Integers]:
        return np.flatnonzero(self.is_bona_fide), np.flatnonzero(~self.is_bona_fide)

    def chunk(self, row: int, is_degraded: bool, rng: np.random.Generator) -> tuple[Floats, Flags]:
        """Cut a chunk around a step of speech. A clip that is too short is repeated.

        Some chunks are played at another speed, and some fall silent at one end, as they do where a recording starts.
        """
        first, stop = self.starts[row : row + 2]
        clip = np.fromfile(self.path, np.int16, (stop - first) * STEP, offset=2 * first * STEP)
        speech = self.speech[first:stop]
        speed = 1 + rng.uniform(-1, 1) * _MOST_SPEED_CHANGE if rng.random() < _SPEED_CHANCE else 1
        length, anchor = round(CHUNK * speed) + 2, rng.choice(np.flatnonzero(speech)) * STEP + STEP // 2
        start = np.clip(anchor - rng.integers(length), 0, max(len(clip) - length, 0))
        samples = clip.take(np.arange(start, start + length), mode="wrap") * np.float32(rng.choice([-1, 1]) / 32_768)
        samples = resampled(samples, speed * RATE, RATE)[:CHUNK]
        speech = speech.take((start / STEP + speed * (np.arange(CHUNK_STEPS) + 0.5)).astype(np.intp), mode="wrap")
        if rng.random() < _SILENCE_CHANCE:
            is_kept = np.arange(CHUNK_STEPS)[:: rng.choice([-1, 1])] >= rng.integers(1, CHUNK_STEPS // 2)
            gains = np.interp(np.arange(CHUNK) / STEP - 0.5, np.arange(CHUNK_STEPS), is_kept)
            hiss = rng.standard_normal(CHUNK) * samples.std() * 10 ** rng.uniform(-5, -2)
            samples, speech = (gains * samples + (1 - gains) * hiss).astype(np.float32), speech & is_kept
        return Condition.draw(rng, self.library, self.kinds)(samples, RATE, rng) if is_degraded else samples, speech
