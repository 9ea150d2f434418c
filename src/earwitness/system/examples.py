"""From a shard's cached features and statistics to the back end's examples."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from earwitness import packed
from earwitness.arrays import Flags, Floats, Integers
from earwitness.backend.examples import CopySettings, Examples
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.extractors.statistics import Statistics
from earwitness.io.recording import Recording
from earwitness.parallel import even_slices
from earwitness.system.cache import FeatureShard, identity
from earwitness.system.material import class_of, is_plain, session_of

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

    Takes are numbered from ``first_take``. ``halve_sessions`` makes two takes of even a short session.
    A spoof or an altered recording has a channel of its own, so it is a take as it stands, with no copies.
    """
    recordings, frame_seconds = shard.usable, shard.front_end.frame_seconds
    labels = np.array([(class_of(each), each.speaker, session_of(each), each.gender or "") for each in recordings])
    flags = np.array([(each.audio.effect is not None, each.attack is not None) for each in recordings])
    subspace, narrow = extractor.subspace, shard.usable_narrow
    takes = _takes(recordings, shard.usable_lengths, statistics, settings.join_seconds / frame_seconds, halve_sessions)
    sizes = [round(seconds / frame_seconds) for seconds in settings.seconds]

    def examples(own: Statistics, rows: Integers, numbers: Integers, is_take: Flags) -> Examples:
        are_recordings = own is statistics
        posterior = subspace.posterior(own, covariances=not are_recordings)
        return Examples(
            vectors=posterior.means[:, : subspace.size],
            seconds=own.counts.sum(axis=1, dtype=np.float64).round() * frame_seconds,
            speakers=labels[rows, 0],
            people=labels[rows, 1],
            sessions=labels[rows, 2],
            genders=labels[rows, 3],
            takes=numbers,
            is_recording=np.full(len(own), are_recordings),
            is_take=is_take,
            is_altered=flags[rows, 0],
            is_spoof=flags[rows, 1],
            narrow=narrow[rows],
            traces=np.zeros(len(own))
            if posterior.covariances is None
            else packed.traces(posterior.covariances, subspace.size),
        )

    numbered: dict[object, int] = {}
    originals = [numbered.setdefault((class_of(each), identity(each.audio)), len(numbered)) for each in recordings]
    every = examples(
        statistics, np.arange(len(recordings)), -1 - first_take - np.array(originals), flags[:, 0] | flags[:, 1]
    )
    parts, counts = [every], [statistics.counts]
    firsts = np.array([rows[0] for rows in takes])
    for own, numbers, is_take in _takes_and_copies(shard, statistics, extractor, takes, sizes):
        parts.append(examples(own, firsts[numbers], first_take + numbers, is_take))
        counts.append(own.counts)
    return Examples.joined(parts), np.concatenate(counts)


def _takes_and_copies(
    shard: FeatureShard,
    statistics: Statistics,
    extractor: IvectorExtractor,
    takes: Sequence[list[int]],
    sizes: Sequence[int],
) -> Iterator[tuple[Statistics, Integers, Flags]]:
    """Batches of statistics, with each row's take and whether it is all of that take.

    A take's statistics are the sum of its recordings'. A copy is cut from their speech frames before
    normalisation, as a short test would be.
    """
    lengths = shard.usable_lengths
    for batch in even_slices(len(takes), _TAKES_AT_A_TIME):
        plan = [
            (number, cut)
            for number in range(batch.start, batch.stop)
            for cut in (None, *_cuts(int(lengths[takes[number]].sum()), sizes))
        ]
        own = Statistics.zeros(len(plan), extractor.ubm)
        for at, (number, cut) in enumerate(plan):
            if cut is None:
                rows = takes[number]
                speech = np.concatenate(list(shard.speech_frames(rows)))
                own.counts[at] = statistics.counts[rows].sum(axis=0)
                own.first[at] = statistics.first[rows].sum(axis=0)
            else:
                own.fill(at, shard.front_end.normalise(speech[cut]), extractor.ubm, extractor.pruning)
        yield own, np.array([number for number, _ in plan]), np.array([cut is None for _, cut in plan])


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
    """The plain rows that neither repeat an earlier one's speech nor overlap it in the same file."""
    heard, spans = set(), defaultdict[object, list[tuple[float, float]]](list)
    for row, recording in enumerate(recordings):
        audio, signature = recording.audio, statistics.counts[row].tobytes()
        earlier = spans[row if audio.is_in_memory else (audio.source, audio.channel)]
        start, end = audio.start or 0, np.inf if audio.end is None else audio.end
        if (
            is_plain(recording)
            and signature not in heard
            and not any(start < stop and first < end for first, stop in earlier)
        ):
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
