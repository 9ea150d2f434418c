"""Training the gate that turns music and other sounds away, on the corpus's speech against simulated sounds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from earwitness.augmentation.sounds import some_sounds
from earwitness.backend.svm import Svm, train_svm
from earwitness.features.front_end import FrontEnd
from earwitness.features.music import STRETCH_SECONDS, movement
from earwitness.features.shards import FeatureShard
from earwitness.runtime.arrays import Floats
from earwitness.runtime.progress import Advance, stage
from earwitness.runtime.workers import workers

_SOUNDS_A_TASK = 8
_RATE = 16_000
_MARGIN = 1.0  # above the SVM's boundary, since real music is more like speech than the simulated is
_MOST_TURNED_AWAY = 0.05  # of held-out stretches, the shortest and noisiest among them; it lowers the margin


def train_music_gate(shards: Sequence[FeatureShard], most_sounds: int, seed: int) -> Svm | None:
    """Train an SVM under which speech scores above 0. Both classes are cut to random lengths."""
    front_end, recordings = shards[0].front_end, sum(len(shard.usable) for shard in shards)

    tasks = range(-(-min(most_sounds, recordings) // _SOUNDS_A_TASK))
    counts = [-(-3 * most_sounds * len(shard.usable) // recordings) for shard in shards]
    with stage("Speech against other sounds", len(shards) + len(tasks)) as advance:
        speech = workers().map(partial(_speech, seed), shards, range(len(shards)), counts, advance=advance)
        voices = [row for part in speech for row in part]
        sounds = workers().map(partial(_sounds, front_end, seed), tasks, advance=advance)
        others = [row for part in sounds for row in part]
    if min(len(voices), len(others)) < _SOUNDS_A_TASK:
        return None
    vectors, is_speech = np.stack(voices + others), np.arange(len(voices + others)) < len(voices)
    half = np.concatenate([np.arange(len(kind)) * 4 // len(kind) % 2 == 0 for kind in (voices, others)])
    held_out = [train_svm(vectors[~fold], is_speech[~fold])(vectors[fold & is_speech]) for fold in (half, ~half)]
    gate = train_svm(vectors, is_speech)
    return replace(gate, offset=gate.offset - min(_MARGIN, np.quantile(np.concatenate(held_out), _MOST_TURNED_AWAY)))


def _speech(seed: int, shard: FeatureShard, at: int, count: int, advance: Advance) -> list[Floats]:
    rng = np.random.default_rng([seed, 0, at])
    rows = np.sort(rng.permutation(len(shard.usable))[:count])
    advance(1)
    return [_cut(frames, shard.front_end, rng) for frames in shard.frames(rows)]


def _sounds(front_end: FrontEnd, seed: int, task: int, advance: Advance) -> list[Floats]:
    rng = np.random.default_rng([seed, 1, task])
    sounds = [front_end.frames((samples, _RATE)).values for samples in some_sounds(_SOUNDS_A_TASK, _RATE, rng)]
    advance(1)
    return [_cut(frames, front_end, rng) for frames in sounds if len(frames)]


def _cut(frames: Floats, front_end: FrontEnd, rng: np.random.Generator) -> Floats:
    length = min(len(frames), max(2, round(rng.uniform(0.2, 1) * STRETCH_SECONDS / front_end.frame_seconds)))
    start = rng.integers(len(frames) - length + 1)
    return movement(frames[start : start + length], front_end)
