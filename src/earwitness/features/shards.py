"""Shards of a corpus, whose features lie in the cache of whichever machine works on them."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness import __version__
from earwitness.audio.source import Audio
from earwitness.data.recording import Recording
from earwitness.features.frames import Frames
from earwitness.features.front_end import FrontEnd
from earwitness.features.segments import Segment
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.cache import Cache
from earwitness.runtime.errors import AudioError, DataError, EarwitnessError
from earwitness.runtime.parts import fingerprint
from earwitness.runtime.progress import Advance, log, no_progress, stage
from earwitness.runtime.threads import check_not_cancelled
from earwitness.runtime.unreadable import report_unreadable
from earwitness.runtime.workers import workers


class Shard(NamedTuple):
    """Recordings whose features are computed together, under front ends that agree on which frames are speech."""

    number: int
    recordings: Sequence[Recording]
    front_ends: Sequence[FrontEnd]
    cache: Cache


class Entry(NamedTuple):
    """Where one recording's features are in its shard's files.

    Attributes:
        start: The number of kept frames before this recording's.
        length: Its number of kept frames, which is 0 if it has no speech or could not be read.
        grid_start: The number of frames before this recording's in the file of speech activity.
        grid_length: Its number of frames in that file.
        is_narrow_band: Whether its speech is narrow-band.
        checksum: A checksum that is equal for recordings of the very same speech.
        error: Why it could not be read, if it could not.
    """

    start: int = 0
    length: int = 0
    grid_start: int = 0
    grid_length: int = 0
    is_narrow_band: bool = False
    checksum: int = 0
    error: str | None = None


@dataclass(frozen=True, eq=False)
class FeatureShard:
    """A shard's frames under one front end, before normalisation.

    `files` is a digest of the audio's bytes and the settings, and names the files. There is one of the `entries` for
    each recording. The rows that methods take count among the `usable` recordings, which are those with speech.
    """

    shard: Shard
    files: str
    entries: Sequence[Entry]
    front_end: FrontEnd

    @property
    def number(self) -> int:
        return self.shard.number

    @property
    def key(self) -> str:
        return f"{self.files}.{self.shard.front_ends.index(self.front_end)}"

    @cached_property
    def places(self) -> Integers:
        """The place of each usable recording among all of the shard's."""
        return np.flatnonzero([entry.length for entry in self.entries])

    @cached_property
    def usable(self) -> list[Recording]:
        return [self.shard.recordings[place] for place in self.places]

    @cached_property
    def lengths(self) -> Integers:
        """The number of frames of each usable recording."""
        return np.array([self.entries[place].length for place in self.places], int)

    def frames(self, rows: Iterable[int]) -> Iterator[Floats]:
        """Yield the frames (T, D) of these rows."""
        with self._frames_file().open("rb") as file:
            for place in self.places[list(rows)]:
                check_not_cancelled()
                frames = np.empty((self.entries[place].length, self.front_end.size), np.float32)
                file.seek(self.entries[place].start * frames[0].nbytes)
                file.readinto(frames.data)
                yield frames

    def segments(self, rows: Sequence[int] | Integers) -> Iterator[Segment]:
        """Yield these rows as segments, with their times and speech activity."""
        for row, values in zip(rows, self.frames(rows), strict=True):
            entry, audio, front_end = self.entries[self.places[row]], self.usable[row].audio, self.front_end
            path = self.shard.cache.folder / f"{self.files}.activity"
            kept, speech = np.fromfile(path, bool, 2 * entry.grid_length, offset=2 * entry.grid_start).reshape(2, -1)
            yield Segment(
                audio, front_end, {front_end: Frames(values, kept, speech, front_end.frame_seconds)}, str(audio)
            )

    def _frames_file(self) -> Path:
        """Return the file of frames. If it is missing or damaged here, the shard's features are computed again."""
        if not _is_cached(self.shard, self.files):
            files, entries = _compute(self.shard, no_progress)
            pairs = zip(entries, self.entries, strict=True)
            if errors := [new.error for new, old in pairs if new.error and not old.error]:
                raise AudioError(f"{errors[0]}; it was read earlier in this run, here or on another machine")
            if files != self.files or [entry[:4] for entry in entries] != [entry[:4] for entry in self.entries]:
                first, last = self.shard.recordings[0].audio, self.shard.recordings[-1].audio
                raise DataError(f"some audio from {first} to {last} has changed, or is not alike on every machine")
        return self.shard.cache.folder / f"{self.key}.frames"


def feature_shards(
    parts: Sequence[Sequence[Recording]], front_ends: Sequence[FrontEnd], cache: Cache
) -> dict[FrontEnd, list[FeatureShard]]:
    """Compute the features of each part of a corpus, and return each front end's shards."""
    distinct = list(dict.fromkeys(front_ends))
    shards = [Shard(number, recordings, distinct, cache.for_workers()) for number, recordings in enumerate(parts)]
    with stage("Features", sum(map(len, parts))) as advance:
        files, entries = zip(*workers().map(_compute, shards, advance=advance), strict=True)
    results = list(zip(shards, files, entries, strict=True))
    return {key: [FeatureShard(*result, front_end=key) for result in results] for key in distinct}


def sample_frames(shards: Sequence[FeatureShard], used: Sequence[Flags], most: int) -> Floats:
    """Return at most `most` normalised frames, evenly spaced through the `used` recordings of each shard."""
    starts = np.cumsum([0, *(shard.lengths[rows].sum() for shard, rows in zip(shards, used, strict=True))])
    positions = np.linspace(0, starts[-1] - 1, min(most, starts[-1])).round().astype(np.int64)
    sample = np.empty((len(positions), shards[0].front_end.size), np.float32)
    edges = positions.searchsorted(starts)
    wanted = [part - start for part, start in zip(np.split(positions, edges[1:-1]), starts, strict=False)]
    with stage("UBM sample", len(shards)) as advance:
        for first, frames in zip(edges, workers().map(_frames_at, shards, used, wanted, advance=advance), strict=False):
            sample[first : first + len(frames)] = frames
    return sample


def note_unreadable(errors: Sequence[str], among: int) -> None:
    """Log the first errors of the recordings that training skips, and their number."""
    for error in errors[:20]:
        log.warning(f"skipped {error}")
    if errors:
        log.warning(f"skipped {len(errors):,} of {among:,} recordings, which could not be read")


def identity(audio: Audio) -> tuple[object, ...]:
    """Return a key that is equal for the same stretch of the same source, whatever augmentation it has."""
    return id(audio.source) if audio.is_in_memory else audio.source, audio.start, audio.end, audio.channel, audio.raw


def rows_by_original(recordings: Sequence[Recording]) -> list[list[int]]:
    """Group the rows of each recording and its augmentations, so that it is decoded once. The original is first."""
    rows = defaultdict(list)
    for row in sorted(range(len(recordings)), key=lambda row: recordings[row].audio.effect is not None):
        rows[identity(recordings[row].audio)].append(row)
    return list(rows.values())


def _frames_at(shard: FeatureShard, used: Flags, positions: Integers, advance: Advance) -> Floats:
    sample, start = np.empty((len(positions), shard.front_end.size), np.float32), 0
    for frames in map(shard.front_end.normalise, shard.frames(np.flatnonzero(used))):
        rows = slice(*np.searchsorted(positions, [start, start + len(frames)]))
        sample[rows] = frames[positions[rows] - start]
        start += len(frames)
    advance(1)
    return sample


def _compute(shard: Shard, advance: Advance) -> tuple[str, list[Entry]]:
    """Put a shard's features in this machine's cache unless they are there. Returns the files' name and the entries."""
    recordings, front_ends = shard.recordings, shard.front_ends
    sources = {identity(recording.audio)[0]: recording.audio for recording in recordings}
    digests = {source: _content_digest(audio) for source, audio in sources.items()}
    contents = [(digests[identity(r.audio)[0]], *identity(r.audio)[1:], r.audio.effect) for r in recordings]
    files = fingerprint(__version__, Entry._fields, front_ends, contents)
    if (stored := shard.cache.read(f"{files}.index")) and _is_cached(shard, files):
        entries = [Entry(*entry) for entry in json.loads(stored)]
        if _still_unreadable(shard, entries):
            advance(len(recordings))
            return files, entries

    entries, start, grid_start = [Entry()] * len(recordings), 0, 0
    with shard.cache.writing(f"{files}.index", *_file_names(shard, files)) as (index, activity, *frame_files):
        for rows in rows_by_original(recordings):
            check_not_cancelled()
            analyse = partial(_segments, [recordings[row].audio for row in rows], front_ends)
            try:
                segments = analyse()
            except AudioError as error:
                report_unreadable(str(error), analyse)
                segments = []
                for row in rows:
                    entries[row] = Entry(error=str(error))
            for row, segment in zip(rows, segments, strict=False):
                if frames := segment.speech:
                    activity.write(frames.kept.data, frames.speech.data)
                    for file, front_end in zip(frame_files, front_ends, strict=True):
                        file.write(np.ascontiguousarray(segment.frames[front_end].values).data)
                    place = start, len(frames), grid_start, len(frames.kept)
                    entries[row] = Entry(*place, segment.is_narrow_band, zlib.crc32(frames.values[::8].tobytes()))
                    start, grid_start = start + len(frames), grid_start + len(frames.kept)
            advance(len(rows))
        index.write(json.dumps(entries).encode())
    return files, entries


def _segments(audio: Sequence[Audio], front_ends: Sequence[FrontEnd]) -> list[Segment]:
    """Analyse a recording and its augmentations. If the original has no speech, there are no segments."""
    original, segments = audio[0].original, []
    original = original.held(front_ends[0].sample_rate) if len(audio) > 1 else original
    for effect in (augmented.effect for augmented in audio):
        segments.append(Segment.of(replace(original, effect=effect), front_ends[0], front_ends))
        if not (segments[-1].seconds or effect):
            return []
    return segments


def _still_unreadable(shard: Shard, entries: Sequence[Entry]) -> bool:
    """Return True if every recording that has a cached error fails again. The fault may have been the machine's."""
    failed = [recording for recording, entry in zip(shard.recordings, entries, strict=True) if entry.error]
    for rows in rows_by_original(failed):
        analyse = partial(_segments, [failed[row].audio for row in rows], shard.front_ends)
        try:
            analyse()
            return False
        except AudioError as error:
            report_unreadable(str(error), analyse)
    return True


def _file_names(shard: Shard, files: str) -> list[str]:
    """Return the name of the file of speech activity, and then of each front end's frames."""
    return [f"{files}.activity", *(f"{files}.{at}.frames" for at in range(len(shard.front_ends)))]


def _is_cached(shard: Shard, files: str) -> bool:
    return all(map(shard.cache.holds, _file_names(shard, files)))


def _content_digest(audio: Audio) -> str:
    """Identify a source by its content, the layout of samples in memory included, or by why it cannot be read."""
    source = audio.source
    try:
        return f"{audio.sha256()} {(source[0].dtype, source[0].shape, source[1]) if isinstance(source, tuple) else ''}"
    except (OSError, EarwitnessError) as error:
        return str(error)
