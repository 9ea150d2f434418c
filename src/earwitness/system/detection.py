"""Scoring recordings as bona fide or spoofed."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from earwitness.data.corpus import CorpusLike, read_corpus
from earwitness.data.embeddings import Embeddings, is_embeddings_file, read_embeddings
from earwitness.data.labels import labels_of
from earwitness.data.recording import Recording
from earwitness.data.scores import Scores
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError, ModelError
from earwitness.runtime.progress import Advance, stage
from earwitness.runtime.threads import map_recordings
from earwitness.runtime.workers import workers
from earwitness.spoofing.detector import Detector, EmbeddingSvm
from earwitness.system.acceptance import accepted
from earwitness.system.embedding import Reader, embed_recordings, hears_excitation, listen, no_speech_in, note_no_speech
from earwitness.system.model import System


def detect(system: System, data: CorpusLike | Embeddings, channel: int | None, skip_unreadable: bool) -> Scores:
    if (detector := system.detector) is None:
        raise ModelError(f"{system.origin}: has no spoof detector; train it on data with an attack column")
    names: list[Recording] | list[str]
    if isinstance(data, Embeddings) or is_embeddings_file(data):
        system.check_verifies()
        embeddings = accepted(system, read_embeddings(data), system.recipe.scoring, spoof_check=True)
        names, seconds, llrs = embeddings.ids.tolist(), embeddings.seconds, embeddings.genuine
        table = labels_of(embeddings.ids.tolist(), [] if embeddings.attacks is None else embeddings.attacks.tolist())
    else:
        names = recordings = read_corpus(data, channel)
        table = labels_of([each.id for each in recordings], [each.attack for each in recordings])
        if isinstance(detector.experts, EmbeddingSvm):
            embeddings = embed_recordings(system, recordings, True, skip_unreadable=skip_unreadable)
            seconds, llrs = embeddings.seconds, embeddings.genuine
        else:
            reader = Reader([system.recipe.features], system.gate, False, hears_excitation(detector), skip_unreadable)
            batches = [recordings[part] for part in workers().batches(len(recordings))]
            with stage("Detecting", len(recordings)) as advance:
                rows = np.concatenate(list(workers().map(partial(_judge, reader, detector), batches, advance=advance)))
            seconds, llrs = rows[:, 0], detector.llrs(rows[:, 1:], rows[:, 0])
    assert seconds is not None
    silent = [name for name, own in zip(names, seconds, strict=True) if not own]
    if len(silent) == len(names):
        raise DataError(no_speech_in(silent))
    note_no_speech(silent, "scored 0")
    return Scores(table.with_columns(score=pl.Series(llrs, dtype=pl.Float64)))


def _judge(reader: Reader, detector: Detector, recordings: Sequence[Recording], advance: Advance) -> Floats:
    """Each recording's seconds of speech, and then its raw scores."""

    def judge(recording: Recording) -> Floats:
        clip = reader(recording)
        advance(1)
        return np.r_[clip.seconds, listen(detector, clip)]

    return np.stack(list(map_recordings(judge, recordings)))
