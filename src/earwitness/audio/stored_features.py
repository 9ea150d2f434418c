"""Features that another tool made, standing in for a recording's audio."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from earwitness.audio import htk
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import AudioError, FormatError
from earwitness.runtime.files import AUDIO_SUFFIXES

if TYPE_CHECKING:
    from earwitness.data.kaldi.archives import Entry


@dataclass(frozen=True)
class StoredFeatures:
    """An HTK file or a Kaldi matrix, and perhaps Kaldi's decisions on which of its frames are speech."""

    place: "Path | Entry"
    decisions: "Entry | None" = None

    def __str__(self) -> str:
        return str(self.place)

    @property
    def header(self) -> htk.Header | None:
        return htk.read_header(self.place) if isinstance(self.place, Path) else None

    def read(self) -> tuple[Floats, Flags]:
        """The frames (T, D) in float32, and which are speech."""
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
    """A file that is not named as audio holds features if it is named so, or has HTK's header."""
    suffix = path.suffix.lower()
    return (
        StoredFeatures(path)
        if suffix not in AUDIO_SUFFIXES and (suffix in htk.SUFFIXES or htk.read_header(path))
        else path
    )
