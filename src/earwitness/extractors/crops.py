"""Laying a shard out as the examples that a back end trains on.

The examples are the shard's recordings, and then each joined segment followed by its crops. A joined segment is some
recordings of one session end to end, which makes long speech out of short files. A crop is a stretch of it, which
shows how an embedding changes when there is less speech. Every subsystem uses the same layout, whatever its
extractor, so that their examples match row for row.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from earwitness.augmentation.labels import is_original, session_of
from earwitness.extractors.settings import CropSettings
from earwitness.features.shards import FeatureShard

SHORTEST_PARENT = 1.5  # times a crop's length; a crop that is nearly all of its parent shows little


class JoinedSegment(NamedTuple):
    """The `rows` of a shard that are joined, and the slices of their speech frames that are its `crops`."""

    rows: list[int]
    crops: list[slice]


def lay_out(shards: Sequence[FeatureShard], settings: CropSettings) -> list[list[JoinedSegment]]:
    """Return each shard's joined segments. If nobody has two sessions, each is halved to give target trials."""
    originals = [recording for shard in shards for recording in shard.usable if is_original(recording)]
    halves_sessions = len(set(map(session_of, originals))) == len({recording.speaker for recording in originals})
    return [_join(shard, settings, halves_sessions) for shard in shards]


def _join(shard: FeatureShard, settings: CropSettings, halves_sessions: bool) -> list[JoinedSegment]:
    """Join each session's recordings, in order, until they are long enough or are half of the session.

    A spoof or an augmentation has a channel that no other recording shares, so it is never joined or cropped.
    """
    lengths, frame_seconds, joined = shard.lengths, shard.front_end.frame_seconds, list[list[int]]()
    for _, session in groupby(_distinct_originals(shard), key=lambda row: session_of(shard.usable[row])):
        rows, frames = list(session), settings.join_seconds / frame_seconds
        enough = min(frames, lengths[rows].sum() / 2) if halves_sessions else frames
        joined.append([rows[0]])
        for row in rows[1:]:
            is_last_chance = halves_sessions and row == rows[-1] and joined[-1][0] == rows[0]
            if lengths[joined[-1]].sum() >= enough or is_last_chance:
                joined.append([])
            joined[-1].append(row)
    sizes = [round(seconds / frame_seconds) for seconds in settings.seconds]
    return [JoinedSegment(rows, list(_crops(int(lengths[rows].sum()), sizes))) for rows in joined]


def _distinct_originals(shard: FeatureShard) -> Iterator[int]:
    """Yield the original rows that neither repeat an earlier row's speech nor overlap it in the same file."""
    seen, spans = set(), defaultdict[object, list[tuple[float, float]]](list)
    for row, (place, recording) in enumerate(zip(shard.places, shard.usable, strict=True)):
        audio, content = recording.audio, (shard.entries[place].length, shard.entries[place].checksum)
        earlier = spans[row if audio.is_in_memory else (audio.source, audio.channel)]
        start, end = audio.start or 0, np.inf if audio.end is None else audio.end
        overlaps = any(start < stop and first < end for first, stop in earlier)
        if is_original(recording) and content not in seen and not overlaps:
            seen.add(content)
            earlier.append((start, end))
            yield row


def _crops(length: int, sizes: Sequence[int]) -> Iterator[slice]:
    """Yield a crop of each size that is short enough: one after another while they fit, then from the start."""
    start = 0
    for size in sizes:
        if size * SHORTEST_PARENT <= length:
            start = start if start + size <= length else 0
            yield slice(start, start + size)
            start += size
