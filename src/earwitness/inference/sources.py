"""What a verdict can rest on: audio, or embeddings that were stored."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from earwitness.audio.source import Audio, AudioLike
from earwitness.data.embeddings import Embeddings, as_embeddings, read_embeddings
from earwitness.data.recording import Recording
from earwitness.inference.embedding import embed_recordings
from earwitness.inference.preparation import prepare
from earwitness.model.model import Model
from earwitness.runtime.errors import DataError, ModelError
from earwitness.runtime.progress import captured_notes, log, no_progress

type SpeechLike = AudioLike | Embeddings
_ONE_ROW = r"(?is)(.+?\.(?:npz|parquet|ark|scp))#(.+)"


@dataclass(frozen=True)
class StoredEmbedding:
    """A `table` of one embedding, which stands in for a recording."""

    table: Embeddings

    def __str__(self) -> str:
        return f"{self.table.origin}#{self.table.ids[0]}"

    def sha256(self) -> str:
        return hashlib.sha256(self.table.vectors.astype("<f4").tobytes()).hexdigest()


type Source = Audio | StoredEmbedding


@dataclass(frozen=True)
class Span:
    """A span records which part of a file a verdict rests on, and how it was read.

    Attributes:
        start: The start in seconds, or None for the start of the recording.
        end: The end in seconds, or None for the end of the recording.
        channel: The channel, counting from 1, or None if none was chosen.
        raw: The format that was given for a file with no header, or None.
    """

    start: float | None = None
    end: float | None = None
    channel: int | None = None
    raw: str | None = None


def span_of(source: Source) -> Span:
    """Return the span of a recording in plain numbers, as JSON takes them. A stored embedding has none."""
    if isinstance(source, StoredEmbedding):
        return Span()
    start, end = (None if time is None else float(time) for time in (source.start, source.end))
    return Span(start, end, None if source.channel is None else int(source.channel), source.raw)


def stored_in(speech: SpeechLike) -> Embeddings | None:
    """Return the embeddings that `speech` is or names, or None if it is audio. `FILE#ID` names one row of a file."""
    name = os.fspath(speech) if isinstance(speech, str | os.PathLike) else ""
    if (match := re.fullmatch(_ONE_ROW, name)) and not Path(name).exists():
        return read_embeddings(match[1])[match[2]]
    return as_embeddings(speech)


def one_source(speech: SpeechLike) -> Source:
    """Return one recording or one embedding. A table of several is an error."""
    if (table := stored_in(speech)) is None:
        return Audio.of(speech)
    if len(table) > 1:
        raise DataError(f"{table.origin}: holds {len(table):,} embeddings; name one, as in FILE#{table.ids[0]}")
    return StoredEmbedding(table)


def sources_for(speaker: str, speech: SpeechLike, most: int) -> list[Source]:
    """Return a recording, or a table's rows. Of a table with several speakers, select those of `speaker`."""
    if (table := stored_in(speech)) is None:
        return [one_source(speech)]
    speakers = table.labels("speakers")
    rows = np.flatnonzero((speakers == speaker) | (len(set(speakers)) == 1))
    if not len(rows):
        raise DataError(f"{table.origin}: holds several speakers, none of them {speaker}; name rows as FILE#ID")
    if len(rows) > most:
        raise DataError(f"{table.origin}: a voiceprint takes 1 to {most:,} recordings, not {len(rows):,}")
    return [StoredEmbedding(table.take(slice(row, row + 1))) for row in rows]


def embed_sources(model: Model, sources: Sequence[Source], spoof_check: bool) -> Embeddings:
    """Return a table with a row for each source, in order, and with every array that a verdict needs.

    Audio is hashed and its loops are left out, whatever the recipe says.
    """
    model.check_verifies()
    if model.calibration is None:
        raise ModelError(f"{model.origin}: has no calibration, so it cannot give a verdict; run calibrate")
    recordings = [Recording(str(at), source) for at, source in enumerate(sources) if isinstance(source, Audio)]
    parts = []
    if recordings:
        parts.append(embed_recordings(model, recordings, spoof_check, advance=no_progress, finds_repeats=True))
    with captured_notes() as notes:
        for at, source in enumerate(sources):
            if isinstance(source, StoredEmbedding):
                parts.append(completed(model, source.table, spoof_check).replace(ids=[at]))
    for note in dict.fromkeys(notes):  # rows of one file give the same notes
        log.warning(note)
    table = Embeddings.joined(parts)
    return table if len(parts) == 1 else table.take(np.argsort(table.ids.astype(int)))


def completed(model: Model, table: Embeddings, spoof_check: bool) -> Embeddings:
    """Fill in the arrays that a verdict needs. Only the model itself can have made the vectors of its own UBMs."""
    is_complete = table.extractor and {"fit", "narrow", "seconds"} <= table.arrays.keys()
    if any(extractor.background_model for extractor in model.extractors) and not is_complete:
        raise ModelError(f"{table.origin}: was not made by {model.origin}; embed the audio with it")
    ready = prepare(model, table, spoof_check=spoof_check, needs_posteriors=model.recipe.scoring.needs_posteriors)
    table = table.replace(seconds=ready.seconds, fit=ready.log_likelihoods, detector=model.provenance.detector)
    return table.replace(narrow=ready.is_narrow_band, genuine=ready.countermeasure_llrs)
