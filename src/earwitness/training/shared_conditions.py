"""Examples of held-out speakers in which everyone shares one condition, for calibration to learn from.

Each condition takes a few speakers of one gender from one held-out cluster. A speaker gives two sides: two sessions
or, if they have only one, two halves of its recordings. A side is embedded whole, and as crops of random lengths.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from earwitness.audio.source import Audio
from earwitness.augmentation.conditions import Condition
from earwitness.augmentation.labels import session_of
from earwitness.augmentation.library import SoundLibrary
from earwitness.backend.calibration import CalibrationSettings
from earwitness.backend.examples import TrainingExamples
from earwitness.data.recording import Recording
from earwitness.extractors.base import Extractor
from earwitness.features.segments import Segment
from earwitness.inference.embedding import Columns, Embedder, column_slices
from earwitness.model.recipe import Recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.cache import Cache
from earwitness.runtime.checkpoint import NO_CHECKPOINT
from earwitness.runtime.parts import fingerprint
from earwitness.runtime.progress import Advance, no_progress, stage
from earwitness.runtime.workers import workers

_SPEAKERS = 5  # in each condition
_SHORTEST_CROP = 1.0
_CLEAN_SHARE = 0.15


class CalibrationSpeech(NamedTuple):
    """The audio that calibration may use. Training on stored embeddings has none.

    Attributes:
        recordings: The bona fide recordings that have speech.
        held_out: The speakers of each corpus that no extractor learns from, if any were given.
        corpora: The speakers of each corpus.
        cache: Where each condition's embeddings are kept, so that interrupted training can resume.
        digest: A digest of the recordings' content.
    """

    recordings: Sequence[Recording] = ()
    held_out: Sequence[Collection[str]] = ()
    corpora: Sequence[Collection[str]] = ()
    cache: Cache | None = None
    digest: str = ""


class _Task(NamedTuple):
    """One condition, and its sides. A side is a list of one speaker's recordings."""

    condition: Condition
    sides: list[list[Recording]]
    seed: int

    def describe(self) -> tuple[object, ...]:
        """Return what identifies the task among those on one corpus."""
        return self.condition, [[recording.id for recording in side] for side in self.sides], self.seed


def shared_condition_examples(
    extractors: Sequence[Extractor], speech: CalibrationSpeech, clusters: Sequence[Collection[str]], recipe: Recipe
) -> list[list[TrainingExamples]]:
    """Return each condition's examples, under each of the extractors.

    There are `calibration.conditions` conditions, or one for each held-out speaker if that is fewer. The first cluster
    gets half of them, since it has the speakers whose targets cross sessions.
    """
    sessions = defaultdict[str, dict[str, list[Recording]]](lambda: defaultdict(list))
    for recording in speech.recordings:
        sessions[str(recording.speaker)][session_of(recording)].append(recording)
    members = [
        [list(sessions[speaker].values()) for speaker in sorted(cluster) if speaker in sessions] for cluster in clusters
    ]
    if not (count := min(recipe.calibration.conditions, sum(map(len, members)))):
        return []
    library, tasks = SoundLibrary.of(recipe.augmentation.sounds_from, speech.recordings), []
    for number, rng in enumerate(np.random.default_rng([recipe.seed, count]).spawn(count)):
        cluster = members[1 + number // 2 % (len(members) - 1) if number % 2 and len(members) > 1 else 0]
        is_clean = rng.random() < _CLEAN_SHARE
        condition = Condition() if is_clean else Condition.draw(rng, library, recipe.augmentation.kinds)
        tasks.append(_Task(condition, _draw_sides(cluster, rng), int(rng.integers(1 << 31))))
    embedded = _embed_conditions(Embedder(recipe.features, extractors, None), tasks, speech, recipe.calibration)
    return [
        _examples(extractors, task, columns)
        for task, columns in zip(tasks, embedded, strict=True)
        if len(columns["sides"]) > 1
    ]


def _embed_conditions(
    embedder: Embedder, tasks: Sequence[_Task], speech: CalibrationSpeech, settings: CalibrationSettings
) -> list[Columns]:
    """Embed each task's sides and crops, unless a checkpoint has them."""
    arrays = [array for extractor in embedder.extractors for array in extractor.arrays().values()]
    common = fingerprint(speech.digest, settings.side_seconds, settings.crops, arrays=arrays)
    keys = [fingerprint(common, task.describe()) for task in tasks]
    checkpoints = [speech.cache.checkpoint(key) if speech.cache else NO_CHECKPOINT for key in keys]
    embedded = [checkpoint.load() for checkpoint in checkpoints]
    missing = [at for at, columns in enumerate(embedded) if not columns]
    with stage("Embedding shared conditions", len(missing)) as advance:
        embed = partial(_embed_condition, embedder, settings)
        for at, columns in zip(
            missing, workers().map(embed, [tasks[at] for at in missing], advance=advance), strict=True
        ):
            embedded[at] = columns
            checkpoints[at].save(**columns)
    return embedded


def _draw_sides(speakers: list[list[list[Recording]]], rng: np.random.Generator) -> list[list[Recording]]:
    """Choose speakers of one gender, preferring those who have two recordings, and return their sides."""
    shuffled = [speakers[at] for at in rng.permutation(len(speakers))]
    shuffled.sort(key=lambda sessions: sum(map(len, sessions)) < 2)
    sides = []
    for sessions in [sessions for sessions in shuffled if sessions[0][0].gender == shuffled[0][0][0].gender][
        :_SPEAKERS
    ]:
        chosen = [sessions[at] for at in rng.permutation(len(sessions))[:2]]
        chosen = [[session[at] for at in rng.permutation(len(session))] for session in chosen]
        sides += chosen if len(chosen) == 2 else [chosen[0][::2], chosen[0][1::2]]
    return list(filter(None, sides))


def _embed_condition(embedder: Embedder, settings: CalibrationSettings, task: _Task, advance: Advance) -> Columns:
    """Embed the sides that have speech and their crops. The column `sides` says which side each row is of."""
    rng, rate = np.random.default_rng(task.seed), embedder.front_end.sample_rate
    segments, sides = list[Segment](), list[int]()
    for number, side in enumerate(task.sides):
        samples = task.condition.for_speaker(side[0].speaker)(_joined(side, rate, settings.side_seconds), rate, rng)
        whole = embedder.segment(replace(side[0], audio=Audio((samples, rate))))
        if whole.seconds:
            segments += [whole, *_crops(whole, settings.crops, rng)]
            sides += [number] * (len(segments) - len(sides))
    columns = embedder.embed(len(segments), segments.__getitem__, no_progress)
    advance(1)
    return {name: columns[name] for name in ("vectors", "seconds", "fit")} | {"sides": np.array(sides, int)}


def _examples(extractors: Sequence[Extractor], task: _Task, columns: Columns) -> list[TrainingExamples]:
    """Label a condition's embeddings, and split them by extractor."""
    sides = columns["sides"]
    speakers = [str(task.sides[side][0].speaker) for side in sides]
    examples = TrainingExamples.of(columns["vectors"], speakers, columns["seconds"], sessions=sides)
    examples = replace(
        examples, groups=sides, is_recording=np.zeros(len(sides), bool), is_joined=np.diff(sides, prepend=-1) > 0
    )
    blocks = column_slices([extractor.size for extractor in extractors])
    fits = columns["fit"].T
    return [
        replace(examples, vectors=examples.vectors[:, block], log_likelihoods=fit)
        for block, fit in zip(blocks, fits, strict=True)
    ]


def _joined(side: Sequence[Recording], rate: int, seconds: float) -> Floats:
    samples = np.empty(0, np.float32)
    for recording in side:
        if (missing := seconds - len(samples) / rate) < 1:
            break
        samples = np.concatenate([samples, recording.audio.head(rate, missing)])
    return samples


def _crops(whole: Segment, count: int, rng: np.random.Generator) -> list[Segment]:
    """Cut crops whose seconds of speech are uniform on a log scale, from `_SHORTEST_CROP` to all of it."""
    frames, crops = whole.speech, []
    for seconds in _SHORTEST_CROP * (whole.seconds / _SHORTEST_CROP) ** rng.random(
        count * (whole.seconds > 2 * _SHORTEST_CROP)
    ):
        start = rng.integers(len(frames) - (length := round(seconds / frames.frame_seconds)) + 1)
        crops.append(whole.between(*frames.span_of(slice(start, start + length))))
    return crops
