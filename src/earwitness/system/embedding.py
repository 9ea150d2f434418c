"""From recordings to embeddings, a batch at a time."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from earwitness.backend.svm import Svm
from earwitness.data.embeddings import Embeddings
from earwitness.data.recording import Recording
from earwitness.extractors.encoder import Encoder
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.extractors.statistics import Statistics
from earwitness.features.clip import Clip
from earwitness.features.front_end import LEAST_SPEECH_SECONDS, FrontEnd
from earwitness.features.music import movements
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import AudioError, DataError, first_few
from earwitness.runtime.progress import Advance, log, no_progress, stage
from earwitness.runtime.threads import check_not_cancelled, for_each, thread_count
from earwitness.runtime.workers import workers
from earwitness.spoofing.detector import Detector, EmbeddingSvm, ExcitationExperts
from earwitness.system.stream import Embedder

if TYPE_CHECKING:
    from earwitness.system.model import System

MOST_COVARIANCE_BYTES = 8 << 30
_RECORDINGS_A_THREAD = 128
_MOST_STATISTICS_BYTES = 1 << 30


class Reader(NamedTuple):
    """Call it on a recording for its clip. The first front end is the recipe's own.

    What the ``gate`` takes for music has no speech. ``keeps_samples`` is for an encoder, and ``summarises`` for
    the excitation detector.
    """

    front_ends: Sequence[FrontEnd]
    gate: Svm | None = None
    keeps_samples: bool = False
    summarises: bool = False
    skip_unreadable: bool = False

    def __call__(self, recording: Recording) -> Clip:
        check_not_cancelled()
        try:
            clip = Clip.of(recording.audio, self.front_ends, self.keeps_samples, self.summarises)
        except AudioError as error:
            if not self.skip_unreadable:
                raise
            log.warning(f"taken as having no speech: {error}")
            return Clip.empty(self.front_ends)
        own = self.front_ends[0]
        if self.gate and clip.seconds and self.gate(movements(clip.frames[own], own)).mean() < 0:
            return Clip.empty(self.front_ends)
        return clip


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
    if covariances and len(recordings) > (most := MOST_COVARIANCE_BYTES // (4 * system.size**2)):
        raise DataError(f"covariances of {system.size} dimensions are limited to {most:,} recordings at a time")
    keeps_samples = any(isinstance(each.extractor, Encoder) for each in embedders)
    reader = Reader(front_ends_of(embedders), system.gate, keeps_samples, hears_excitation(detector), skip_unreadable)
    with nullcontext(advance) if advance else stage("Embedding", len(recordings)) as shown:
        batches = [recordings[part] for part in workers().batches(len(recordings))]
        parts = workers().map(partial(_embed_batch, embedders, reader, detector, covariances), batches, advance=shown)
        embeddings = Embeddings.joined(list(parts))
    names = ("speaker", "session", "gender", "attack")
    labels = {f"{name}s": [getattr(each, name) or "" for each in recordings] for name in names}
    known: dict[str, Any] = {name: values for name, values in labels.items() if any(values)}
    return replace(embeddings, **known) if known else embeddings


def _embed_batch(
    embedders: Sequence[Embedder],
    reader: Reader,
    detector: Detector | None,
    covariances: bool,
    recordings: Sequence[Recording],
    advance: Advance,
) -> Embeddings:
    ids = [recording.id for recording in recordings]
    return embed_clips(embedders, ids, lambda row: reader(recordings[row]), detector, covariances, advance)


def front_ends_of(embedders: Sequence[Embedder]) -> list[FrontEnd]:
    return list(dict.fromkeys(embedder.front_end for embedder in embedders))


def embed_clips(
    embedders: Sequence[Embedder],
    ids: Sequence[str],
    clip_of: Callable[[int], Clip],
    detector: Detector | None = None,
    covariances: bool = False,
    advance: Advance = no_progress,
) -> Embeddings:
    """Several threads call ``clip_of(row)``. An encoder has no counts, fit or covariance."""
    edges = np.cumsum([0, *(embedder.extractor.size for embedder in embedders)])
    count, size, columns = len(ids), int(edges[-1]), list(map(slice, edges, edges[1:]))
    extractors = {
        at: each.extractor for at, each in enumerate(embedders) if isinstance(each.extractor, IvectorExtractor)
    }
    vectors, seconds, narrow = np.zeros((count, size), np.float32), np.zeros(count), np.zeros(count, bool)
    spreads = np.zeros((count, size, size), np.float32) if covariances and extractors else None
    fit = np.zeros((count, len(embedders)), np.float32)
    counts = {at: np.empty((count, len(each.ubm.weights)), np.float32) for at, each in extractors.items()}
    judged: Floats = np.zeros((count, detector.columns if detector else 0))

    def embed(rows: slice) -> None:
        statistics = {at: Statistics.zeros(rows.stop - rows.start, each.ubm) for at, each in extractors.items()}
        for row in range(rows.start, rows.stop):
            clip = clip_of(row)
            seconds[row], narrow[row] = clip.seconds, clip.is_narrow
            if detector:
                judged[row] = listen(detector, clip)
            for at, (front_end, extractor) in enumerate(embedders):
                if isinstance(extractor, IvectorExtractor):
                    blocks = front_end.normalised_blocks(clip.frames[front_end])
                    statistics[at].fill(row - rows.start, blocks, extractor.ubm, extractor.pruning)
                elif clip.audio:
                    vectors[row, columns[at]] = extractor.embed(clip.audio, front_end, ids[row])
            advance(1)
            del clip  # or it would stay while the next is made
        for_each(lambda at: extract(rows, at, statistics[at]), extractors)

    def extract(rows: slice, at: int, own: Statistics) -> None:
        vectors[rows, columns[at]], spread = extractors[at].extract(own, covariances)
        counts[at][rows] = own.counts
        fit[rows, at] = own.log_likelihoods / np.maximum(own.counts.sum(axis=1), 1)
        if spreads is not None:
            spreads[rows, columns[at], columns[at]] = spread

    for each in extractors.values():
        each.subspace.prepared()
    for_each(embed, _tapering(count, sum(4 * each.ubm.means.size for each in extractors.values())))
    if detector and isinstance(detector.experts, EmbeddingSvm):
        judged = detector.experts(vectors)
    return Embeddings(
        np.array(ids),
        vectors,
        seconds,
        covariances=spreads,
        counts=np.hstack(list(counts.values())) if counts else None,
        fit=fit,
        narrow=narrow,
        genuine=detector.llrs(judged, seconds) if detector else None,
    )


def _tapering(count: int, row_bytes: int) -> list[slice]:
    """A large batch reads the subspace once for many recordings. The last are small, so the threads end together."""
    threads, batches = thread_count(), [slice(0, 0)]
    most = min(_RECORDINGS_A_THREAD, _MOST_STATISTICS_BYTES // threads // max(row_bytes, 1))
    while (start := batches[-1].stop) < count:
        batches.append(slice(start, start + max(1, min(most, (count - start) // (2 * threads - 1)))))
    return batches[1:]


def hears_excitation(detector: Detector | None) -> bool:
    return detector is not None and isinstance(detector.experts, ExcitationExperts)


def listen(detector: Detector, clip: Clip) -> Floats:
    """The raw scores of a detector that hears audio, and not embeddings."""
    if isinstance(detector.experts, EmbeddingSvm) or not clip.seconds:
        return np.zeros(detector.columns)
    return detector.experts.listen(clip)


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
