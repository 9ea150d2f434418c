"""Shards of a corpus, whose features and statistics lie in the cache of whichever machine works on them."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from earwitness import __version__
from earwitness.audio.source import Audio
from earwitness.data.recording import Recording
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.statistics import Statistics
from earwitness.features.clip import Clip
from earwitness.features.front_end import FrontEnd
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.cache import Cache
from earwitness.runtime.errors import AudioError, DataError, EarwitnessError
from earwitness.runtime.progress import Advance, no_progress
from earwitness.runtime.threads import check_not_cancelled
from earwitness.runtime.workers import workers
from earwitness.system.stream import fingerprint


class Batch(NamedTuple):
    """Recordings whose features are made together, under every front end. Those must agree on what is speech."""

    number: int
    recordings: Sequence[Recording]
    front_ends: Sequence[FrontEnd]
    cache: Cache


class Index(NamedTuple):
    """Of a batch's features. ``key`` is a digest of the audio's bytes and the settings, and names the files.

    A recording has ``lengths`` frames from the one at ``starts``. It has none if it has no speech or could not be
    read; ``errors`` says which. Recordings of the very same speech have equal ``checksums``.
    """

    key: str
    starts: list[int]
    lengths: list[int]
    errors: list[str | None]
    narrow: list[bool]
    checksums: list[int]


@dataclass(frozen=True, eq=False)
class FeatureShard:
    """A batch's speech frames under one front end, not yet normalised. Rows count among its ``usable`` recordings."""

    batch: Batch
    index: Index
    front_end: FrontEnd

    @property
    def number(self) -> int:
        return self.batch.number

    @property
    def key(self) -> str:
        return f"{self.index.key}.{self.batch.front_ends.index(self.front_end)}"

    @cached_property
    def places(self) -> Integers:
        """Where each usable recording is among them all."""
        return np.flatnonzero(self.index.lengths)

    @cached_property
    def usable(self) -> list[Recording]:
        return [self.batch.recordings[place] for place in self.places]

    @property
    def usable_lengths(self) -> Integers:
        return np.array(self.index.lengths)[self.places]

    @property
    def usable_narrow(self) -> Flags:
        return np.array(self.index.narrow)[self.places]

    def frames(self, rows: Iterable[int] | None = None) -> Iterator[Floats]:
        """The normalised frames of these rows, or of all."""
        return map(self.front_end.normalise, self.speech_frames(rows))

    def speech_frames(self, rows: Iterable[int] | None = None) -> Iterator[Floats]:
        with self._path().open("rb") as file:
            for place in self.places if rows is None else self.places[list(rows)]:
                check_not_cancelled()
                frames = np.empty((self.index.lengths[place], self.front_end.size), np.float32)
                file.seek(self.index.starts[place] * frames[0].nbytes)
                file.readinto(frames.data)
                yield frames

    def statistics(self, ubm: Gmm, pruning: float, advance: Advance = no_progress) -> Statistics:
        """Of the usable recordings, from the cache if they are there."""
        name, count = f"{fingerprint(self.key, pruning, models=[ubm])}.statistics", len(self.usable)
        statistics, path = Statistics.zeros(count, ubm), self.batch.cache.folder / name
        arrays = statistics.counts, statistics.first, statistics.log_likelihoods
        if _size(path) == sum(array.nbytes for array in arrays):
            with path.open("rb") as file:
                for array in arrays:
                    file.readinto(array.data)
            advance(count)
            return statistics
        for row, frames in enumerate(self.frames()):
            statistics.fill(row, frames, ubm, pruning)
            advance(1)
        with self.batch.cache.writing(name) as (file,):
            file.writelines(array.data for array in arrays)
        return statistics

    def _path(self) -> Path:
        """A machine that lacks the frames makes them again."""
        path = self.batch.cache.folder / f"{self.key}.frames"
        if _size(path) != _frame_bytes(self.index, self.front_end):
            again = _index(self.batch, no_progress)
            if (again.key, again.lengths) != (self.index.key, self.index.lengths):
                first, last = self.batch.recordings[0].audio, self.batch.recordings[-1].audio
                raise DataError(f"some audio from {first} to {last} has changed, or is not alike on every machine")
        return path


def feature_shards(
    parts: Sequence[Sequence[Recording]], front_ends: Sequence[FrontEnd], cache: Cache, advance: Advance
) -> list[list[FeatureShard]]:
    """For each front end, a shard of each part."""
    batches = [Batch(at, own, list(dict.fromkeys(front_ends)), cache.for_workers()) for at, own in enumerate(parts)]
    indexes = list(workers().map(_index, batches, advance=advance))
    return [list(map(partial(FeatureShard, front_end=each), batches, indexes)) for each in front_ends]


def identity(audio: Audio) -> tuple[object, ...]:
    """What its original shares with no other audio."""
    return id(audio.source) if audio.is_in_memory else audio.source, audio.start, audio.end, audio.channel


def versions(recordings: Sequence[Recording]) -> list[list[int]]:
    """The rows that share an original, which is decoded once. It comes first: if it has no speech, they have none."""
    rows = defaultdict(list)
    for row in sorted(range(len(recordings)), key=lambda row: recordings[row].audio.effect is not None):
        rows[identity(recordings[row].audio)].append(row)
    return list(rows.values())


def _index(batch: Batch, advance: Advance) -> Index:
    """Put the batch's features in this machine's cache, unless they are there and whole."""
    digests: dict[object, str] = {}
    for audio in (recording.audio for recording in batch.recordings):
        if (name := identity(audio)[0]) not in digests:
            digests[name] = _content(audio)
    sources = [(digests[identity(r.audio)[0]], *identity(r.audio)[1:], r.audio.effect) for r in batch.recordings]
    key = fingerprint(__version__, batch.front_ends, sources)
    names, folder = [f"{key}.index", *(f"{key}.{at}.frames" for at in range(len(batch.front_ends)))], batch.cache.folder
    with suppress(FileNotFoundError, ValueError):
        index = Index(*json.loads((folder / names[0]).read_bytes()))
        if [_size(folder / name) for name in names[1:]] == [_frame_bytes(index, each) for each in batch.front_ends]:
            advance(len(sources))
            return index

    count, written, (recordings, front_ends) = len(sources), 0, batch[1:3]
    index = Index(key, [0] * count, [0] * count, [None] * count, [False] * count, [0] * count)
    with batch.cache.writing(*names) as (index_file, *files):
        for rows in versions(recordings):
            check_not_cancelled()
            try:
                clips = _clips([recordings[row].audio for row in rows], front_ends)
            except AudioError as error:
                clips = []
                for row in rows:
                    index.errors[row] = str(error)
            for row, clip in zip(rows, clips, strict=False):
                for file, front_end in zip(files, front_ends, strict=True):
                    file.write(np.ascontiguousarray(clip.frames[front_end]).data)
                frames = clip.frames[front_ends[0]]
                index.starts[row], index.lengths[row], index.narrow[row] = written, len(frames), clip.is_narrow
                index.checksums[row], written = zlib.crc32(frames[::8].tobytes()), written + len(frames)
            advance(len(rows))
        index_file.write(json.dumps(index).encode())
    return index


def _clips(audio: Sequence[Audio], front_ends: Sequence[FrontEnd]) -> list[Clip]:
    """Of the versions of one recording, or of none if the original has no speech."""
    original, clips = audio[0].original, []
    original = original.held(front_ends[0].sample_rate) if len(audio) > 1 else original
    for each in audio:
        clips.append(Clip.of(replace(original, effect=each.effect), front_ends))
        if not (clips[-1].seconds or each.effect):
            return []
    return clips


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None


def _frame_bytes(index: Index, front_end: FrontEnd) -> int:
    return 4 * sum(index.lengths) * front_end.size


def _content(audio: Audio) -> str:
    """The layout of samples in memory counts too. What cannot be read is known by why not."""
    source = audio.source
    try:
        return f"{audio.sha256()} {(source[0].dtype, source[0].shape, source[1]) if isinstance(source, tuple) else ''}"
    except (OSError, EarwitnessError) as error:
        return str(error)
