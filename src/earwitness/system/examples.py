"""From a shard's cached features and statistics to the back end's examples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path

import numpy as np

from earwitness import packed
from earwitness.arrays import Floats, Integers
from earwitness.backend.examples import CopySettings, Examples
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.extractors.statistics import Statistics
from earwitness.io.recording import Recording
from earwitness.parallel import even_slices
from earwitness.system.cache import FeatureShard

_SHORTEST_WHOLE = 1.5  # times a copy's length; a copy that is nearly its whole shows little
_TAKES_AT_A_TIME = 32


def shard_examples(
    shard: FeatureShard,
    statistics: Statistics,
    extractor: IvectorExtractor,
    settings: CopySettings,
    first_take: int,
    halve_sessions: bool,
) -> tuple[Examples, Floats]:
    """Examples of every recording, take and copy, and their counts, from which posteriors can be made again.

    A take's statistics are the sum of its recordings'. A copy is cut from their speech frames before
    normalisation, as a short test would be. Takes are numbered from ``first_take``.
    """
    recordings, front_end = shard.usable, shard.front_end
    lengths = shard.usable_lengths
    takes = _takes(
        recordings, lengths, statistics, settings.join_seconds / front_end.frame_seconds, halve_sessions
    )
    sizes = [round(seconds / front_end.frame_seconds) for seconds in settings.seconds]

    def examples(
        own: Statistics,
        rows: Sequence[int],
        numbers: Sequence[int],
        is_recording: bool,
        is_take: Sequence[bool],
    ) -> Examples:
        posterior = extractor.subspace.posterior(own, covariances=not is_recording)
        traces = np.zeros(len(own)) if posterior.covariances is None else packed.traces(posterior.covariances)
        labels = np.array(
            [
                (recordings[row].speaker, session_of(recordings[row]), recordings[row].gender or "")
                for row in rows
            ]
        ).T
        seconds = own.counts.sum(axis=1, dtype=np.float64).round() * front_end.frame_seconds
        flags = np.full(len(own), is_recording), np.array(is_take)
        return Examples(
            posterior.means,
            seconds,
            labels[0],
            labels[1],
            labels[2],
            first_take + np.array(numbers),
            *flags,
            traces,
        )

    parts = [
        examples(statistics, range(len(recordings)), [0] * len(recordings), True, [False] * len(recordings))
    ]
    counts, frames = [statistics.counts], enumerate(shard.speech_frames())
    for batch in even_slices(len(takes), _TAKES_AT_A_TIME):
        plan = [
            (number, cut)
            for number in range(batch.start, batch.stop)
            for cut in (None, *_cuts(int(lengths[takes[number]].sum()), sizes))
        ]
        own = Statistics.zeros(len(plan), extractor.ubm)
        for at, (number, cut) in enumerate(plan):
            rows = takes[number]
            if cut is None:
                speech = np.concatenate(list(islice((each for row, each in frames if row in rows), len(rows))))
                own.counts[at], own.first[at] = (
                    statistics.counts[rows].sum(axis=0),
                    statistics.first[rows].sum(axis=0),
                )
            else:
                own.fill(at, front_end.normalise(speech[cut]), extractor.ubm, extractor.pruning)
        numbers = [number for number, _ in plan]
        parts.append(
            examples(
                own, [takes[number][0] for number in numbers], numbers, False, [cut is None for _, cut in plan]
            )
        )
        counts.append(own.counts)
    return Examples.joined(parts), np.concatenate(counts)


def session_of(recording: Recording) -> str:
    """With no session label, each file is taken as a session."""
    source = recording.audio.source
    return f"{recording.speaker}/{recording.session or (source if isinstance(source, Path) else recording.id)}"


def _takes(
    recordings: Sequence[Recording], lengths: Integers, statistics: Statistics, frames: float, halve: bool
) -> list[list[int]]:
    """Join each session's recordings, in order, until they reach ``frames``, or half the session if asked."""
    takes: list[list[int]] = []
    for _, group in groupby(_original(recordings, statistics), key=lambda row: session_of(recordings[row])):
        rows = list(group)
        enough = min(frames, lengths[rows].sum() / 2) if halve else frames
        takes.append([rows[0]])
        for row in rows[1:]:
            if lengths[takes[-1]].sum() >= enough or (halve and row == rows[-1] and takes[-1][0] == rows[0]):
                takes.append([])
            takes[-1].append(row)
    return takes


def _original(recordings: Sequence[Recording], statistics: Statistics) -> Iterator[int]:
    """The rows that neither repeat an earlier one's speech nor overlap it in the same file."""
    heard, spans = set(), defaultdict[object, list[tuple[float, float]]](list)
    for row, recording in enumerate(recordings):
        audio, signature = recording.audio, statistics.counts[row].tobytes()
        earlier = spans[(audio.source, audio.channel) if isinstance(audio.source, Path) else row]
        start, end = audio.start or 0, np.inf if audio.end is None else audio.end
        if signature not in heard and not any(start < stop and first < end for first, stop in earlier):
            heard.add(signature)
            earlier.append((start, end))
            yield row


def _cuts(length: int, sizes: Sequence[int]) -> Iterator[slice]:
    """A stretch of each size that the take can bear: one after another while they fit, then from the start."""
    start = 0
    for size in sizes:
        if size * _SHORTEST_WHOLE <= length:
            start = start if start + size <= length else 0
            yield slice(start, start + size)
            start += size
