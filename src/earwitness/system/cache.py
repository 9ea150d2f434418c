"""Features and statistics of training shards, kept on disk so that memory does not grow with the corpus.

Files are named by a digest of what they were made from: the audio's bytes, the settings, and the UBM.
"""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from earwitness import __version__
from earwitness.arrays import Flags, Floats, Integers
from earwitness.errors import AudioError
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.statistics import Statistics
from earwitness.features.front_end import Clip, FrontEnd
from earwitness.io.atomic import PathLike, atomic_write
from earwitness.io.audio import Audio
from earwitness.io.recording import Recording
from earwitness.parallel import check_not_abandoned
from earwitness.progress import Advance
from earwitness.system.stream import fingerprint

Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class FeatureShard:
    """The speech frames of some recordings, in one file and not yet normalised.

    A recording has ``lengths`` frames from the one at ``starts``. It has none if it has no speech or could not be
    read; ``errors`` says which. Rows are counted among the ``usable`` recordings, which are the rest.
    """

    path: Path
    front_end: FrontEnd
    recordings: Sequence[Recording]
    starts: list[int]
    lengths: list[int]
    errors: list[str | None]
    narrow: list[bool]

    @cached_property
    def places(self) -> Integers:
        """Where each usable recording is among them all."""
        return np.flatnonzero(self.lengths)

    @cached_property
    def usable(self) -> list[Recording]:
        return [self.recordings[place] for place in self.places]

    @property
    def usable_lengths(self) -> Integers:
        return np.array(self.lengths)[self.places]

    @property
    def usable_narrow(self) -> Flags:
        return np.array(self.narrow)[self.places]

    def frames(self, rows: Iterable[int] | None = None) -> Iterator[Floats]:
        """The normalised frames of these rows, or of all."""
        return map(self.front_end.normalise, self.speech_frames(rows))

    def speech_frames(self, rows: Iterable[int] | None = None) -> Iterator[Floats]:
        with self.path.open("rb") as file:
            for place in self.places if rows is None else self.places[list(rows)]:
                check_not_abandoned()
                frames = np.empty((self.lengths[place], self.front_end.size), np.float32)
                file.seek(self.starts[place] * frames[0].nbytes)
                if file.readinto(frames.data) != frames.nbytes:
                    raise OSError(f"{self.path}: is cut short; empty the cache")
                yield frames

    def statistics(self, ubm: Gmm, pruning: float, advance: Advance) -> Callable[[], Statistics]:
        """Put the usable recordings' statistics on disk, and return a function that loads them."""
        key = fingerprint(self.path.name, pruning, models=[ubm])
        path = self.path.with_name(f"{key}.statistics")
        if path.exists():
            advance(len(self.usable))
        else:
            statistics = Statistics.zeros(len(self.usable), ubm)
            for row, frames in enumerate(self.frames()):
                statistics.fill(row, frames, ubm, pruning)
                advance(1)
            with atomic_write(path) as file:
                for array in (statistics.counts, statistics.first, statistics.log_likelihoods):
                    np.save(file, array)
        return partial(_load_statistics, path)


def _load_statistics(path: Path) -> Statistics:
    with path.open("rb") as file:
        try:
            return Statistics(*(np.load(file) for _ in range(3)))
        except (EOFError, ValueError) as error:
            raise OSError(f"{path}: is damaged; empty the cache") from error


@dataclass(frozen=True)
class Cache:
    """``lasting`` is false for a folder that will be deleted, where hashing the audio would be wasted.

    A study gives it a ``memory``, so that its systems share their UBM and extractors as well.
    """

    folder: Path
    lasting: bool
    memory: dict[str, Any] | None = None

    def remembered(self, key: str, make: Callable[[], Result]) -> Result:
        if self.memory is None:
            return make()
        if key not in self.memory:
            self.memory[key] = make()
        return self.memory[key]

    def features(
        self, recordings: Sequence[Recording], front_ends: Sequence[FrontEnd], advance: Advance
    ) -> list[FeatureShard]:
        """A shard for each front end. They must agree on which frames are speech."""
        digests: dict[object, str] = {}
        for audio in (recording.audio for recording in recordings):
            if (name := identity(audio)[0]) not in digests:
                digests[name] = _content(audio) if self.lasting or audio.is_in_memory else repr(name)
        sources = [
            (digests[identity(each.audio)[0]], *identity(each.audio)[1:], each.audio.effect) for each in recordings
        ]
        index = self.folder / f"{fingerprint(__version__, front_ends, sources)}.json"
        paths = [index.with_suffix(f".{number}.frames") for number in range(len(front_ends))]
        if all(path.exists() for path in (index, *paths)):
            advance(len(recordings))
        else:
            _write_features(recordings, front_ends, paths, index, advance)
        rows = json.loads(index.read_bytes())
        return [FeatureShard(path, each, recordings, *rows) for path, each in zip(paths, front_ends, strict=True)]


def _write_features(
    recordings: Sequence[Recording], front_ends: Sequence[FrontEnd], paths: list[Path], index: Path, advance: Advance
) -> None:
    starts, lengths, narrow, written = [0] * len(recordings), [0] * len(recordings), [False] * len(recordings), 0
    errors: list[str | None] = [None] * len(recordings)
    with ExitStack() as stack:
        index_file, *files = (stack.enter_context(atomic_write(path)) for path in (index, *paths))
        for rows in _versions(recordings):
            check_not_abandoned()
            original = recordings[rows[0]].audio.original
            try:
                original = original.held(front_ends[0].sample_rate) if len(rows) > 1 else original
                for row in rows:
                    clip = Clip.of(replace(original, effect=recordings[row].audio.effect), front_ends)
                    for file, front_end in zip(files, front_ends, strict=True):
                        file.write(np.ascontiguousarray(clip.frames[front_end]).data)
                    starts[row], lengths[row], narrow[row] = written, len(clip.frames[front_ends[0]]), clip.is_narrow
                    written += lengths[row]
                    if not (lengths[row] or recordings[row].audio.effect):
                        break
            except AudioError as error:
                for row in rows:
                    lengths[row], errors[row] = 0, str(error)
            advance(len(rows))
        index_file.write(json.dumps([starts, lengths, errors, narrow]).encode())


def _versions(recordings: Sequence[Recording]) -> list[list[int]]:
    """The rows that share an original, which is decoded once. It comes first: if it has no speech, they have none."""
    rows = defaultdict(list)
    for row in sorted(range(len(recordings)), key=lambda row: recordings[row].audio.effect is not None):
        rows[identity(recordings[row].audio)].append(row)
    return list(rows.values())


def identity(audio: Audio) -> tuple[object, ...]:
    """What its original shares with no other audio."""
    return id(audio.source) if audio.is_in_memory else audio.source, audio.start, audio.end, audio.channel


@contextmanager
def open_cache(folder: PathLike | None) -> Iterator[Cache]:
    """Use the given folder and keep it, or else a temporary one. A new folder is private to its owner."""
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="earwitness-") as temporary:
            yield Cache(Path(temporary), lasting=False)
    else:
        Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        yield Cache(Path(folder), lasting=True)


def _content(audio: Audio) -> str:
    try:
        layout = (
            (audio.source[0].dtype, audio.source[0].shape, audio.source[1]) if isinstance(audio.source, tuple) else ""
        )
        return f"{audio.sha256()} {layout}"
    except (OSError, AudioError) as error:
        return str(error)
