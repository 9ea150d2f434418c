"""Read features that another tool computed, in place of a recording's audio."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from earwitness.audio import htk
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import AudioError, FormatError
from earwitness.runtime.files import AUDIO_SUFFIXES


class StoredArray(Protocol):
    """An array in a file of another tool, such as an entry of a Kaldi archive."""

    def read(self) -> Floats:
        """Read the array, or raise `FormatError`."""


@dataclass(frozen=True)
class StoredFeatures:
    """Stored features are an HTK file or a Kaldi matrix, optionally with Kaldi's speech decision for each frame."""

    place: Path | StoredArray
    decisions: StoredArray | None = None

    def __str__(self) -> str:
        return str(self.place)

    @property
    def header(self) -> htk.Header | None:
        """Return the HTK header, or None if the features are not in a valid HTK file."""
        return htk.read_header(self.place) if isinstance(self.place, Path) else None

    def read(self) -> tuple[Floats, Flags]:
        """Return the frames (T, D) in float32, and a flag (T,) that is true for each speech frame."""
        try:
            frames = htk.read_htk(self.place) if isinstance(self.place, Path) else self.place.read()
            speech = self.decisions.read() != 0 if self.decisions else np.ones(len(frames), bool)
        except FormatError as error:
            raise AudioError(str(error)) from error
        if frames.size and (frames.ndim != 2 or not np.abs(frames).max() < 1e10):
            raise AudioError(f"{self}: is not a matrix of finite features")
        if speech.shape != (len(frames),):
            raise AudioError(f"{self}: has {len(frames):,} frames, but vad.scp has {speech.size:,} decisions for it")
        return frames.astype(np.float32), speech


def source_of(path: Path) -> Path | StoredFeatures:
    """Return `StoredFeatures` if the file holds HTK features, and otherwise the path itself.

    A file holds features if it lacks an audio suffix, and has either an HTK suffix or an HTK header.
    """
    suffix = path.suffix.lower()
    holds_features = suffix not in AUDIO_SUFFIXES and (suffix in htk.SUFFIXES or htk.read_header(path))
    return StoredFeatures(path) if holds_features else path
