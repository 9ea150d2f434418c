"""From recordings to segments, and from segments to embeddings and countermeasure scores."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from earwitness.audio.source import Audio
from earwitness.data.embeddings import Embeddings, ragged
from earwitness.data.recording import Recording
from earwitness.extractors.base import Extractor, covariances_on_host
from earwitness.features.frames import Analyser
from earwitness.features.front_end import FrontEnd
from earwitness.features.hashes import Hasher
from earwitness.features.repeats import without_repeats
from earwitness.features.segments import Segment
from earwitness.model.model import Model
from earwitness.runtime.arrays import Flags
from earwitness.runtime.errors import AudioError, DataError, ModelError
from earwitness.runtime.progress import Advance, log, stage
from earwitness.runtime.threads import check_not_cancelled, for_each, map_shards, thread_count
from earwitness.runtime.unreadable import report_unreadable
from earwitness.runtime.workers import workers
from earwitness.spoofing.detector import Detector

MOST_COVARIANCE_BYTES = 8 << 30
_RECORDINGS_A_BATCH, _FRAMES_A_BATCH = 128, 1 << 17

type Columns = dict[str, Any]  # arrays with a row for each recording, under their names in `Embeddings`


@dataclass(frozen=True, eq=False)
class Embedder:
    """The parts of a model that read audio, which are all that a cluster's workers need of it.

    A recording with no speech gets zeros in every column. With `skip_unreadable`, so does one that cannot be
    read. With `finds_repeats`, what a recording loops counts once, and its hashes are kept.
    """

    front_end: FrontEnd
    extractors: Sequence[Extractor]
    detector: Detector | None
    skip_unreadable: bool = False
    finds_repeats: bool = False

    @classmethod
    def of(cls, model: Model, detects: bool, skip_unreadable: bool = False, finds_repeats: bool = False) -> Self:
        if not all(extractor.takes_audio for extractor in model.extractors):
            raise ModelError(f"{model.origin}: was trained on embeddings, so it takes embeddings and not audio")
        detector = model.detector if detects else None
        return cls(model.recipe.features, model.extractors, detector, skip_unreadable, finds_repeats)

    @property
    def hasher(self) -> Hasher | None:
        """The analyser that gives hashes, if repeats are sought and the front end takes samples."""
        return Hasher(self.front_end.sample_rate) if self.finds_repeats and not self.front_end.columns else None

    def segment(self, recording: Recording, shared: Flags | None = None) -> Segment:
        """Decode a recording once, and compute the frames that every extractor and the countermeasure need.

        `shared` flags the hashes of stretches that are to be left out, as loops are.
        """
        check_not_cancelled()
        audio, analysers = recording.audio, self.detector.countermeasure.analysers if self.detector else ()
        analysers = (*analysers, hasher) if (hasher := self.hasher) else analysers
        analysers = (*(extractor.front_end for extractor in self.extractors), *analysers)
        keeps_samples = any(extractor.needs_samples for extractor in self.extractors)
        analyse = partial(_analysed, audio, self.front_end, analysers, keeps_samples)
        try:
            segment = analyse()
        except AudioError as error:
            if not self.skip_unreadable:
                raise
            report_unreadable(str(error), analyse)
            log.warning(f"taken as having no speech: {error}")
            return Segment.silent(audio, self.front_end)
        if hasher and segment.seconds:
            segment = without_repeats(segment, hasher, shared)
        return replace(segment, name=recording.id)

    def run(self, recordings: Sequence[Recording], advance: Advance | None = None, label: str = "Embedding") -> Columns:
        """Embed recordings on the current workers. `advance` takes the place of a progress bar."""
        with nullcontext(advance) if advance else stage(label, len(recordings)) as shown:
            batches = [recordings[part] for part in workers().batches(len(recordings))]
            return joined_columns(list(workers().map(self._run_batch, batches, advance=shown)))

    def embed(self, count: int, segment_of: Callable[[int], Segment], advance: Advance) -> Columns:
        """Embed `count` segments. Several threads call `segment_of(row)`, and each holds only a batch of them."""
        columns: Columns = {
            "vectors": np.zeros((count, sum(extractor.size for extractor in self.extractors)), np.float32),
            "counts": np.zeros((count, sum(extractor.uncertainty_size for extractor in self.extractors)), np.float32),
            "fit": np.zeros((count, len(self.extractors)), np.float32),
            "seconds": np.zeros(count),
            "narrow": np.zeros(count, bool),
        } | ({"genuine": np.zeros(count)} if self.detector else {})
        if self.hasher:
            columns["hashes"] = ragged([()] * count)

        def embed_rows(rows: range) -> None:
            batch, frames = dict[int, Segment](), 0
            for row in rows:
                batch[row] = segment_of(row)
                advance(1)
                if (frames := frames + len(batch[row].speech)) >= _FRAMES_A_BATCH or row == rows[-1]:
                    self._fill(columns, {row: segment for row, segment in batch.items() if segment.seconds})
                    batch, frames = {}, 0

        for extractor in self.extractors:
            extractor.prepare()
        # An encoder takes one segment at a time, so a batch would only leave one thread with all the long ones.
        has_batches = not all(extractor.needs_samples for extractor in self.extractors) or not self.extractors
        for_each(embed_rows, _tapering(count, _RECORDINGS_A_BATCH if has_batches else 1))
        return columns

    def _run_batch(self, recordings: Sequence[Recording], advance: Advance) -> Columns:
        return self.embed(len(recordings), lambda row: self.segment(recordings[row]), advance)

    def _fill(self, columns: Columns, batch: dict[int, Segment]) -> None:
        """Write the rows of these segments, all of which have speech."""
        if not batch:
            return
        rows, segments = list(batch), list(batch.values())
        columns["seconds"][rows] = [segment.seconds for segment in segments]
        columns["narrow"][rows] = [segment.is_narrow_band for segment in segments]
        if hasher := self.hasher:
            columns["hashes"][rows] = ragged([segment.frames[hasher].values[:, 0] for segment in segments])
        results = map_shards(lambda extractor: extractor.embed(segments), self.extractors)
        for name, parts in zip(("vectors", "counts", "fit"), zip(*results, strict=True), strict=False):
            columns[name][rows] = np.column_stack(parts)
        if self.detector:
            columns["genuine"][rows] = self.detector.llrs(segments, columns["vectors"][rows], columns["seconds"][rows])


def embed_recordings(
    model: Model,
    recordings: Sequence[Recording],
    detects: bool = False,
    covariances: bool = False,
    skip_unreadable: bool = False,
    advance: Advance | None = None,
    finds_repeats: bool = False,
) -> Embeddings:
    """Embed recordings and keep their labels.

    `detects` adds the ratios of any spoof detector. `finds_repeats` looks for repeats even if the recipe does not.
    """
    model.check_verifies()
    size = sum(extractor.size for extractor in model.extractors)
    if covariances and len(recordings) > (most := MOST_COVARIANCE_BYTES // (4 * size**2)):
        raise DataError(f"covariances of {size} dimensions are limited to {most:,} recordings at a time")
    finds_repeats = finds_repeats or model.recipe.decision.repeats
    columns = Embedder.of(model, detects, skip_unreadable, finds_repeats).run(recordings, advance)
    for name in ("speaker", "session", "gender", "attack"):
        if any(labels := [getattr(recording, name) or "" for recording in recordings]):
            columns[f"{name}s"] = labels
    if covariances and columns["counts"].size:
        columns["covariances"] = _covariances(model.extractors, columns)
    return as_table(model, [recording.id for recording in recordings], columns)


def as_table(model: Model, ids: Sequence[str], columns: Columns) -> Embeddings:
    """Make a table of the model's embeddings, leaving out `counts` if none of its extractors has any."""
    arrays = {name: array for name, array in columns.items() if np.size(array)}
    return Embeddings(ids, **arrays, extractor=model.provenance.extractor, detector=model.provenance.detector)


def joined_columns(parts: Sequence[Columns]) -> Columns:
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def column_slices(sizes: Sequence[int]) -> list[slice]:
    """Return where blocks of these widths lie when they are set side by side."""
    return [slice(end - size, end) for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


def _analysed(audio: Audio, front_end: FrontEnd, analysers: Sequence[Analyser], keeps_samples: bool) -> Segment:
    return Segment.of(audio.held(front_end.sample_rate) if keeps_samples else audio, front_end, analysers)


def _covariances(extractors: Sequence[Extractor], columns: Columns) -> Any:
    """Return block-diagonal covariances (N, D, D). An extractor with no posterior has a block of zeros."""
    covariances = np.zeros((*columns["vectors"].shape, columns["vectors"].shape[1]), np.float32)
    blocks = column_slices([extractor.size for extractor in extractors])
    counts = column_slices([extractor.uncertainty_size for extractor in extractors])

    def fill(rows: range) -> None:
        for extractor, block, part in zip(extractors, blocks, counts, strict=True):
            if extractor.uncertainty_size:
                covariances[rows, block, block] = covariances_on_host(extractor, columns["counts"][rows, part])

    for_each(fill, _tapering(len(covariances)))
    return covariances


def _tapering(count: int, most: int = _RECORDINGS_A_BATCH) -> list[range]:
    """Cut rows into batches. Large ones use an extractor best, and small ones at the end let threads end together."""
    threads, batches = thread_count(), [range(0)]
    while (start := batches[-1].stop) < count:
        batches.append(range(start, start + max(1, min(most, (count - start) // (2 * threads - 1)))))
    return batches[1:]
