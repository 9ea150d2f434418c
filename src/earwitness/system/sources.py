"""What a verdict can rest on: audio, or embeddings that were stored."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

import numpy as np

from earwitness.audio.source import Audio, AudioLike
from earwitness.data.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.data.recording import Recording
from earwitness.runtime.errors import DataError, ModelError
from earwitness.runtime.progress import no_progress
from earwitness.system.acceptance import accepted
from earwitness.system.embedding import embed_recordings
from earwitness.system.model import System

SpeechLike: TypeAlias = AudioLike | Embeddings
_ONE_ROW = r"(?is)(.+?\.(?:npz|parquet|ark|scp))#(.+)"


@dataclass(frozen=True)
class Stored:
    """One row of some embeddings."""

    embeddings: Embeddings

    def __str__(self) -> str:
        return f"{self.embeddings.origin}#{self.embeddings.ids[0]}"

    def sha256(self) -> str:
        return hashlib.sha256(self.embeddings.vectors.astype("<f4").tobytes()).hexdigest()


Source: TypeAlias = Audio | Stored


def stored_in(speech: SpeechLike) -> Embeddings | None:
    """The embeddings that it is or names, if any. ``FILE#ID`` names one row of a file."""
    if isinstance(speech, Embeddings) or is_embeddings_file(speech):
        return read_embeddings(speech)
    name = os.fspath(speech) if isinstance(speech, str | os.PathLike) else ""
    return (
        read_embeddings(match[1])[match[2]]
        if (match := re.fullmatch(_ONE_ROW, name)) and not Path(name).exists()
        else None
    )


def one_source(speech: SpeechLike) -> Source:
    if (embeddings := stored_in(speech)) is None:
        return Audio.of(speech)  # type: ignore[arg-type]
    if len(embeddings) > 1:
        raise DataError(
            f"{embeddings.origin}: holds {len(embeddings):,} embeddings; name one, as in FILE#{embeddings.ids[0]}"
        )
    return Stored(embeddings)


def sources_for(name: str, speech: SpeechLike, most: int) -> list[Source]:
    """Of embeddings that have several speakers, this one's."""
    if (embeddings := stored_in(speech)) is None:
        return [one_source(speech)]
    rows = np.arange(len(embeddings))
    if embeddings.speakers is not None and len(set(embeddings.speakers)) > 1:
        rows = np.flatnonzero(embeddings.speakers == name)
        if not len(rows):
            raise DataError(f"{embeddings.origin}: holds several speakers, none of them {name}; name rows as FILE#ID")
    if len(rows) > most:
        raise DataError(f"{embeddings.origin}: a voiceprint takes 1 to {most:,} recordings, not {len(rows):,}")
    return [Stored(embeddings.take(slice(row, row + 1))) for row in rows]


def hear(system: System, sources: Sequence[Source], spoof_check: bool) -> Embeddings:
    """A row for each source."""
    system.check_verifies()
    if not system.calibrators:
        raise ModelError(f"{system.origin}: has no calibration, so it cannot give a verdict; run calibrate")
    recordings = [Recording(str(at), each) for at, each in enumerate(sources) if isinstance(each, Audio)]
    heard = embed_recordings(system, recordings, spoof_check, advance=no_progress) if recordings else None
    if heard and len(heard) == len(sources):
        return heard
    parts = [heard] if heard else []
    for at, each in enumerate(sources):
        if isinstance(each, Stored):
            parts.append(replace(trusted(system, each.embeddings, spoof_check), ids=np.array([at])))
    every = Embeddings.joined(parts)
    return every.take(np.argsort(every.ids.astype(int)))


def trusted(system: System, embeddings: Embeddings, spoof_check: bool) -> Embeddings:
    """With all that a verdict needs. Only the system itself can have made the vectors of its own extractors."""
    count, lacking = len(embeddings), (embeddings.extractor, embeddings.fit, embeddings.narrow, embeddings.seconds)
    if any(stream.components for stream in system.streams.values()) and any(each is None for each in lacking):
        raise ModelError(f"{embeddings.origin}: was not made by {system.origin}; embed the audio with it")
    embeddings = accepted(system, embeddings, system.recipe.scoring, spoof_check and system.detector is not None)
    return replace(
        embeddings,
        fit=np.zeros((count, len(system.streams)), np.float32) if embeddings.fit is None else embeddings.fit,
        narrow=np.zeros(count, bool) if embeddings.narrow is None else embeddings.narrow,
        genuine=embeddings.genuine if system.detector else None,
    )
