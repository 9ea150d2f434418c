"""From a shard to the back end's examples: its recordings, then each take with its truncated copies.

Every stream lays a shard out alike, whatever its extractor, so that their examples match row for row.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from earwitness.augmentation.corpus import speed_of
from earwitness.backend.examples import SHORTEST_PARENT, CropSettings, TrainingExamples
from earwitness.extractors.encoder import Encoder, pooled
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.extractors.statistics import Statistics
from earwitness.features.spoken import Spoken, spoken_pieces
from earwitness.runtime import packed
from earwitness.runtime.arrays import Floats
from earwitness.runtime.devices import to_host
from earwitness.runtime.progress import Advance
from earwitness.runtime.threads import even_slices
from earwitness.system.material import class_of, is_plain, session_of
from earwitness.system.shards import FeatureShard, identity, versions

_TAKES_AT_A_TIME = 32


class Take(NamedTuple):
    """Some ``rows`` of one session joined, and the ``cuts`` of their speech frames that are its copies."""

    rows: list[int]
    cuts: list[slice]


def lay_out(shard: FeatureShard, settings: CropSettings, halve_sessions: bool) -> list[Take]:
    """Join each session's recordings, in order, until they are long enough, or half the session if asked.

    A spoof or an altered recording has a channel of its own, so it is a take as it stands, with no copies.
    """
    lengths, frame_seconds, takes = shard.usable_lengths, shard.front_end.frame_seconds, list[list[int]]()
    for _, group in groupby(_original(shard), key=lambda row: session_of(shard.usable[row])):
        rows, frames = list(group), settings.join_seconds / frame_seconds
        enough = min(frames, lengths[rows].sum() / 2) if halve_sessions else frames
        takes.append([rows[0]])
        for row in rows[1:]:
            if lengths[takes[-1]].sum() >= enough or (halve_sessions and row == rows[-1] and takes[-1][0] == rows[0]):
                takes.append([])
            takes[-1].append(row)
    sizes = [round(seconds / frame_seconds) for seconds in settings.seconds]
    return [Take(rows, list(_cuts(int(lengths[rows].sum()), sizes))) for rows in takes]


def labelled(
    shard: FeatureShard, takes: Sequence[Take], first_take: int, vectors: Floats, traces: Floats
) -> TrainingExamples:
    """Takes are numbered from ``first_take``."""
    recordings, lengths, numbered = shard.usable, shard.usable_lengths, dict[object, int]()
    originals = [numbered.setdefault((class_of(each), identity(each.audio)), len(numbered)) for each in recordings]
    plan = [
        (row, -1 - first_take - originals[row], lengths[row], not is_plain(each)) for row, each in enumerate(recordings)
    ]
    for number, (own, cuts) in enumerate(takes, first_take):
        plan += [(own[0], number, lengths[own].sum(), True)]
        plan += [(own[0], number, cut.stop - cut.start, False) for cut in cuts]
    rows, numbers, frames, is_joined = map(np.array, zip(*plan, strict=True))
    labels = [(class_of(each), each.speaker, session_of(each), each.gender or "") for each in recordings]
    speakers, people, sessions, genders = (np.array(column)[rows] for column in zip(*labels, strict=True))
    return TrainingExamples(
        vectors=vectors,
        seconds=frames * shard.front_end.frame_seconds,
        speakers=speakers,
        people=people,
        sessions=sessions,
        genders=genders,
        groups=numbers,
        is_recording=np.arange(len(plan)) < len(recordings),
        is_joined=is_joined,
        is_augmented=np.array([each.audio.effect is not None for each in recordings])[rows],
        is_spoof=np.array([each.attack is not None for each in recordings])[rows],
        is_narrow_band=shard.usable_narrow[rows],
        traces=traces,
    )


def factors(
    shard: FeatureShard, takes: Sequence[Take], statistics: Statistics, extractor: IvectorExtractor
) -> dict[str, Floats]:
    """The examples' ``vectors``, ``counts`` and posterior ``traces``, which only takes and copies need."""
    subspace = extractor.subspace.prepared()
    vectors, counts = [extractor.extract(statistics)[0]], [statistics.counts]
    traces: list[Floats] = [np.zeros(len(statistics))]
    for batch in even_slices(len(takes), _TAKES_AT_A_TIME):
        own = _statistics(shard, takes[batch], statistics, extractor)
        posterior = subspace.posterior(own, covariances=True)
        assert posterior.covariances is not None
        vectors.append(to_host(posterior.means[:, : subspace.size]))
        traces.append(to_host(packed.traces(posterior.covariances, subspace.size)))
        counts.append(own.counts)
    return {"vectors": np.concatenate(vectors), "counts": np.concatenate(counts), "traces": np.concatenate(traces)}


def encodings(encoder: Encoder, shard: FeatureShard, takes: Sequence[Take], advance: Advance) -> Floats:
    """The examples' vectors. A take's is pooled from its recordings', and a copy is cut from their samples.

    Versions at other speeds are there to train an extractor on, so they are left as zeros.
    """
    recordings, front_end, lengths = shard.usable, shard.front_end, shard.usable_lengths
    vectors = np.zeros((len(recordings), encoder.size), np.float32)
    for rows in versions(recordings):
        original = recordings[rows[0]].audio.original.held(front_end.sample_rate)
        for row in (row for row in rows if speed_of(recordings[row]) == 1):
            audio = replace(original, effect=recordings[row].audio.effect).held(front_end.sample_rate)
            vectors[row] = encoder.embed(audio, front_end, recordings[row].audio)
        advance(len(rows))

    further = []
    for rows, cuts in takes:
        further.append(pooled(zip(vectors[rows], lengths[rows], strict=True)))
        if cuts:
            spoken = _start_of(shard, rows, max(cut.stop for cut in cuts) * front_end.hop)
            spans = (spoken.speech_between(cut.start * front_end.hop, cut.stop * front_end.hop) for cut in cuts)
            further += [encoder(samples, recordings[rows[0]].audio) for samples in spans]
    return np.vstack([vectors, *further])


def _statistics(
    shard: FeatureShard, takes: Sequence[Take], statistics: Statistics, extractor: IvectorExtractor
) -> Statistics:
    """A take's are the sum of its recordings'. A copy is cut before normalisation, as a short test would be."""
    own, at = Statistics.zeros(sum(1 + len(cuts) for _, cuts in takes), extractor.ubm), 0
    for rows, cuts in takes:
        own.counts[at], own.first[at] = statistics.counts[rows].sum(axis=0), statistics.first[rows].sum(axis=0)
        speech = np.concatenate(list(shard.speech_frames(rows)))
        for row, cut in enumerate(cuts, at + 1):
            own.fill(row, shard.front_end.normalise(speech[cut]), extractor.ubm, extractor.pruning)
        at += 1 + len(cuts)
    return own


def _start_of(shard: FeatureShard, rows: Sequence[int], speech_samples: int) -> Spoken:
    """These recordings joined, as far as that much speech."""
    front_end, parts = shard.front_end, []
    for row in rows:
        for piece in spoken_pieces(shard.usable[row].audio.held(front_end.sample_rate), front_end, 60):
            parts.append(piece)
            if (speech_samples := speech_samples - int(piece.speech.sum())) <= 0:
                return Spoken.joined(parts)
    return Spoken.joined(parts)


def _original(shard: FeatureShard) -> Iterator[int]:
    """The plain rows that neither repeat an earlier one's speech nor overlap it in the same file."""
    heard, spans = set(), defaultdict[object, list[tuple[float, float]]](list)
    for row, (place, recording) in enumerate(zip(shard.places, shard.usable, strict=True)):
        audio, checksum = recording.audio, (shard.index.lengths[place], shard.index.checksums[place])
        earlier = spans[row if audio.is_in_memory else (audio.source, audio.channel)]
        start, end = audio.start or 0, np.inf if audio.end is None else audio.end
        overlaps = any(start < stop and first < end for first, stop in earlier)
        if is_plain(recording) and checksum not in heard and not overlaps:
            heard.add(checksum)
            earlier.append((start, end))
            yield row


def _cuts(length: int, sizes: Sequence[int]) -> Iterator[slice]:
    """A stretch of each size that the take can bear: one after another while they fit, then from the start."""
    start = 0
    for size in sizes:
        if size * SHORTEST_PARENT <= length:
            start = start if start + size <= length else 0
            yield slice(start, start + size)
            start += size
