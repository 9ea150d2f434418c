"""From recordings to embeddings, a batch at a time."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from earwitness.arrays import Floats
from earwitness.errors import AudioError, DataError, first_few
from earwitness.extractors.statistics import Statistics
from earwitness.features.front_end import LEAST_SPEECH_SECONDS, FrontEnd
from earwitness.io.embeddings import Embeddings
from earwitness.io.recording import Recording
from earwitness.parallel import check_not_abandoned, even_slices, for_each, thread_count
from earwitness.progress import Advance, log, stage, unwatched
from earwitness.system.stream import Embedder

MOST_COVARIANCE_BYTES = 8 << 30
_RECORDINGS_A_THREAD = 256
_MOST_STATISTICS_BYTES = 1 << 30


def embed_recordings(
    embedders: Sequence[Embedder],
    recordings: Sequence[Recording],
    extractor: str | None,
    covariances: bool = False,
    skip_unreadable: bool = False,
) -> Embeddings:
    """A recording with no speech gets the prior: a vector of zeros, and 0 seconds."""
    with stage("Embedding", len(recordings)) as advance:
        embeddings = embed_frames(
            embedders,
            [recording.id for recording in recordings],
            lambda row, front_end: read_frames(front_end, recordings[row], skip_unreadable),
            covariances,
            advance,
        )
    labels = {
        f"{name}s": [getattr(each, name) or "" for each in recordings] for name in ("speaker", "session", "gender")
    }
    known: dict[str, Any] = {name: values for name, values in labels.items() if any(values)}
    return replace(embeddings, **known, extractor=extractor)


def embed_frames(
    embedders: Sequence[Embedder],
    ids: Sequence[str],
    frames_of: Callable[[int, FrontEnd], Floats],
    covariances: bool = False,
    advance: Advance = unwatched,
) -> Embeddings:
    """``frames_of(row, front_end)`` gives a row's speech frames, not yet normalised. Several threads call it."""
    edges = np.cumsum([0, *(embedder.extractor.size for embedder in embedders)])
    count, size = len(ids), int(edges[-1])
    if covariances and 4 * count * size**2 > MOST_COVARIANCE_BYTES:
        most = MOST_COVARIANCE_BYTES // (4 * size**2)
        raise DataError(f"covariances of {size} dimensions are limited to {most:,} recordings at a time")
    vectors, seconds = np.empty((count, size), np.float32), np.zeros(count)
    spreads = np.zeros((count, size, size), np.float32) if covariances else None
    narrow = np.zeros(count, bool)
    fit = np.empty((count, len(embedders)), np.float32)
    counts = [np.empty((count, len(embedder.extractor.ubm.weights)), np.float32) for embedder in embedders]
    front_ends = list(dict.fromkeys(embedder.front_end for embedder in embedders))

    # Statistics are gathered a few recordings at a time, which evens out their lengths among the threads.
    # Extraction then takes large batches, which read the subspace once for many recordings.
    threads, row_bytes = thread_count(), sum(4 * embedder.extractor.ubm.means.size for embedder in embedders)
    batches = even_slices(count, max(1, min(_RECORDINGS_A_THREAD * threads, _MOST_STATISTICS_BYTES // row_bytes)))
    statistics = [Statistics.zeros(-(-count // len(batches)), embedder.extractor.ubm) for embedder in embedders]

    def gather(batch: slice, part: slice) -> None:
        for row in range(part.start, part.stop):
            frames = {each: frames_of(batch.start + row, each) for each in front_ends}
            seconds[batch.start + row] = min(len(frames[each]) * each.frame_seconds for each in front_ends)
            narrow[batch.start + row] = any(each.is_narrow(frames[each]) for each in front_ends)
            frames = {each: each.normalise(frames[each]) for each in front_ends}
            for embedder, own in zip(embedders, statistics, strict=True):
                own.fill(row, frames[embedder.front_end], embedder.extractor.ubm, embedder.extractor.pruning)
            advance(1)

    def extract(batch: slice, part: slice) -> None:
        for at, embedder in enumerate(embedders):
            columns, own = slice(edges[at], edges[at + 1]), statistics[at][part]
            vectors[batch][part, columns], spread = embedder.extractor.extract(own, covariances)
            counts[at][batch][part] = own.counts
            fit[batch][part, at] = own.log_likelihoods / np.maximum(own.counts.sum(axis=1), 1)
            if spreads is not None:
                spreads[batch][part, columns, columns] = spread

    for embedder in embedders:
        embedder.extractor.subspace.prepared()
    for batch in batches:
        rows = batch.stop - batch.start
        for_each(partial(gather, batch), even_slices(rows, rows, multiple=32 * threads))
        for_each(partial(extract, batch), even_slices(rows, rows, multiple=threads))
    return Embeddings(
        np.array(ids), vectors, seconds, covariances=spreads, counts=np.hstack(counts), fit=fit, narrow=narrow
    )


def read_frames(front_end: FrontEnd, recording: Recording, skip_unreadable: bool) -> Floats:
    check_not_abandoned()
    try:
        return front_end.speech_frames(recording.audio)
    except AudioError as error:
        if not skip_unreadable:
            raise
        log.warning(f"taken as having no speech: {error}")
        return np.empty((0, front_end.size), np.float32)


def no_speech_in(recordings: Sequence[Recording | str]) -> str:
    names = [_name(recording) for recording in recordings]
    return f"no speech, or less than the least of {LEAST_SPEECH_SECONDS:g} s, in {first_few(names, 20)}"


def note_no_speech(recordings: Sequence[Recording | str], consequence: str) -> None:
    if recordings:
        log.warning(f"{no_speech_in(recordings)}: {consequence}")


def _name(recording: Recording | str) -> str:
    if isinstance(recording, str):
        return recording
    audio = str(recording.audio)
    return audio if audio.endswith(recording.id) else f"{recording.id} [{audio}]"
