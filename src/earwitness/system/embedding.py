"""From recordings to embeddings, a batch at a time."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np

from earwitness.arrays import Floats
from earwitness.errors import AudioError, DataError, first_few
from earwitness.extractors.statistics import Statistics
from earwitness.features.front_end import LEAST_SPEECH_SECONDS, Clip, FrontEnd
from earwitness.features.speech_check import movements
from earwitness.io.embeddings import Embeddings
from earwitness.io.recording import Recording
from earwitness.parallel import check_not_abandoned, even_slices, for_each, thread_count
from earwitness.progress import Advance, log, stage, unwatched
from earwitness.spoofing.detector import Detector, EmbeddingSvm, ExcitationExperts
from earwitness.system.stream import Embedder

if TYPE_CHECKING:
    from earwitness.system.model import System

MOST_COVARIANCE_BYTES = 8 << 30
_RECORDINGS_A_THREAD = 256
_MOST_STATISTICS_BYTES = 1 << 30


def embed_recordings(
    system: "System",
    recordings: Sequence[Recording],
    detects: bool = False,
    covariances: bool = False,
    skip_unreadable: bool = False,
    advance: Advance | None = None,
) -> Embeddings:
    """A recording with no speech gets the prior: a vector of zeros, and 0 seconds.

    ``detects`` adds the ratios of the system's spoof detector. ``advance`` replaces the progress bar.
    """
    embedders, detector = system.embedders, system.detector if detects else None
    front_ends, ids = front_ends_of(embedders), [recording.id for recording in recordings]
    with nullcontext(advance) if advance else stage("Embedding", len(recordings)) as shown:
        embeddings = embed_clips(
            embedders,
            ids,
            lambda row: read_clip(system, front_ends, recordings[row], detects, skip_unreadable),
            detector,
            covariances,
            shown,
        )
    names = ("speaker", "session", "gender", "attack")
    labels = {f"{name}s": [getattr(each, name) or "" for each in recordings] for name in names}
    known: dict[str, Any] = {name: values for name, values in labels.items() if any(values)}
    return replace(embeddings, **known) if known else embeddings


def front_ends_of(embedders: Sequence[Embedder]) -> list[FrontEnd]:
    return list(dict.fromkeys(embedder.front_end for embedder in embedders))


def embed_clips(
    embedders: Sequence[Embedder],
    ids: Sequence[str],
    clip_of: Callable[[int], Clip],
    detector: Detector | None = None,
    covariances: bool = False,
    advance: Advance = unwatched,
) -> Embeddings:
    """Several threads call ``clip_of(row)``."""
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
    judged: Floats = np.zeros((count, detector.columns if detector else 0))

    # Statistics are gathered a few recordings at a time, which evens out their lengths among the threads.
    # Extraction then takes large batches, which read the subspace once for many recordings.
    threads, row_bytes = thread_count(), sum(4 * embedder.extractor.ubm.means.size for embedder in embedders)
    batches = even_slices(count, max(1, min(_RECORDINGS_A_THREAD * threads, _MOST_STATISTICS_BYTES // row_bytes)))
    statistics = [Statistics.zeros(-(-count // len(batches)), embedder.extractor.ubm) for embedder in embedders]

    def gather(batch: slice, part: slice) -> None:
        for row in range(part.start, part.stop):
            at = batch.start + row
            clip = clip_of(at)
            seconds[at], narrow[at] = clip.seconds, clip.is_narrow
            if detector:
                judged[at] = listen(detector, clip)
            for embedder, own in zip(embedders, statistics, strict=True):
                blocks = embedder.front_end.normalised_blocks(clip.frames[embedder.front_end])
                own.fill(row, blocks, embedder.extractor.ubm, embedder.extractor.pruning)
            del clip, blocks  # or a long recording would stay while the next is read
            advance(1)

    def extract(batch: slice, task: tuple[slice, int]) -> None:
        part, at = task
        columns, own = slice(edges[at], edges[at + 1]), statistics[at][part]
        vectors[batch][part, columns], spread = embedders[at].extractor.extract(own, covariances)
        counts[at][batch][part] = own.counts
        fit[batch][part, at] = own.log_likelihoods / np.maximum(own.counts.sum(axis=1), 1)
        if spreads is not None:
            spreads[batch][part, columns, columns] = spread

    for embedder in embedders:
        embedder.extractor.subspace.prepared()
    for batch in batches:
        rows = batch.stop - batch.start
        for_each(partial(gather, batch), even_slices(rows, rows, multiple=32 * threads))
        parts = even_slices(rows, rows, multiple=-(-threads // len(embedders)))
        for_each(partial(extract, batch), list(product(parts, range(len(embedders)))))
    if detector and isinstance(detector.experts, EmbeddingSvm):
        judged = detector.experts(vectors)
    return Embeddings(
        np.array(ids),
        vectors,
        seconds,
        covariances=spreads,
        counts=np.hstack(counts),
        fit=fit,
        narrow=narrow,
        genuine=detector.llrs(judged, seconds) if detector else None,
    )


def listen(detector: Detector, clip: Clip) -> Floats:
    """The raw scores of a detector that hears audio, and not embeddings."""
    if isinstance(detector.experts, EmbeddingSvm) or not clip.seconds:
        return np.zeros(detector.columns)
    return detector.experts.listen(clip)


def read_clip(
    system: "System", front_ends: Sequence[FrontEnd], recording: Recording, detects: bool, skip_unreadable: bool
) -> Clip:
    """The first front end is the recipe's own. What the system's gate takes for music has no speech."""
    check_not_abandoned()
    try:
        rereads = detects and system.detector is not None and isinstance(system.detector.experts, ExcitationExperts)
        clip = Clip.of(recording.audio, front_ends, rereads)
    except AudioError as error:
        if not skip_unreadable:
            raise
        log.warning(f"taken as having no speech: {error}")
        return Clip.empty(front_ends)
    if system.gate and clip.seconds and system.gate(movements(clip.frames[front_ends[0]], front_ends[0])).mean() < 0:
        return Clip.empty(front_ends)
    return clip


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
