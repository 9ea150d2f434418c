"""Features and statistics of training shards, kept on disk so that memory does not grow with the corpus.

Files are named by a digest of what they were made from: the audio's bytes, the settings, and the UBM.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from earwitness import __version__
from earwitness.arrays import Floats, Integers
from earwitness.errors import AudioError
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.statistics import Statistics
from earwitness.features.front_end import FrontEnd
from earwitness.io.atomic import PathLike, atomic_write
from earwitness.io.recording import Recording
from earwitness.parallel import check_not_abandoned
from earwitness.progress import Advance
from earwitness.system.stream import fingerprint


@dataclass(frozen=True, eq=False)
class FeatureShard:
    """The speech frames of some recordings, end to end in one file and not yet normalised.

    A recording's entry in ``lengths`` is 0 if it has no speech or could not be read; ``errors`` says which.
    ``narrow`` counts the narrow-band recordings.
    """

    path: Path
    front_end: FrontEnd
    recordings: Sequence[Recording]
    lengths: list[int]
    errors: list[str | None]
    narrow: int

    @property
    def usable(self) -> list[Recording]:
        return [recording for recording, length in zip(self.recordings, self.lengths, strict=True) if length]

    @property
    def usable_lengths(self) -> Integers:
        return np.array([length for length in self.lengths if length])

    def frames(self) -> Iterator[Floats]:
        """Each usable recording's normalised frames."""
        return map(self.front_end.normalise, self.speech_frames())

    def speech_frames(self) -> Iterator[Floats]:
        with self.path.open("rb") as file:
            for length in filter(None, self.lengths):
                check_not_abandoned()
                frames = np.empty((length, self.front_end.size), np.float32)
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
    """``lasting`` is false for a folder that will be deleted, where hashing the audio would be wasted."""

    folder: Path
    lasting: bool

    def features(self, recordings: Sequence[Recording], front_end: FrontEnd, advance: Advance) -> FeatureShard:
        content = cache(_file_digest) if self.lasting else str
        sources = [
            (
                content(audio.source) if isinstance(audio.source, Path) else _memory_digest(audio.source),
                audio.start,
                audio.end,
                audio.channel,
            )
            for audio in (recording.audio for recording in recordings)
        ]
        path = self.folder / f"{fingerprint(__version__, front_end, sources)}.frames"
        index = path.with_suffix(".json")
        if path.exists() and index.exists():
            advance(len(recordings))
            return FeatureShard(path, front_end, recordings, *json.loads(index.read_bytes()))

        lengths, narrow = [0] * len(recordings), 0
        errors: list[str | None] = [None] * len(recordings)
        with atomic_write(index) as index_file, atomic_write(path) as file:
            for row, recording in enumerate(recordings):
                check_not_abandoned()
                try:
                    frames = front_end.speech_frames(recording.audio)
                except AudioError as error:
                    errors[row] = str(error)
                else:
                    file.write(np.ascontiguousarray(frames).data)
                    lengths[row] = len(frames)
                    narrow += front_end.is_narrow(frames)
                advance(1)
            index_file.write(json.dumps([lengths, errors, narrow]).encode())
        return FeatureShard(path, front_end, recordings, lengths, errors, narrow)


@contextmanager
def open_cache(folder: PathLike | None) -> Iterator[Cache]:
    """Use the given folder and keep it, or else a temporary one. A new folder is private to its owner."""
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="earwitness-") as temporary:
            yield Cache(Path(temporary), lasting=False)
    else:
        Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        yield Cache(Path(folder), lasting=True)


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        return str(error)


def _memory_digest(source: bytes | tuple[np.ndarray, int]) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    samples, rate = source
    return f"{hashlib.sha256(samples.tobytes()).hexdigest()} {samples.dtype} {samples.shape} {rate}"
