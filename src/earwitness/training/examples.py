"""A subsystem's embeddings of the training data, with the labels that its back end needs."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from earwitness.augmentation.labels import class_of, is_original, session_of
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.uncertainty import Covariances
from earwitness.extractors.base import Extractor, TrainedExtractor, TrainingSet
from earwitness.extractors.crops import JoinedSegment
from earwitness.features.shards import FeatureShard, identity
from earwitness.inference.preparation import on_rows_of
from earwitness.runtime.arrays import Flags, Floats


class Extraction(NamedTuple):
    """An extractor, its examples, and the `uncertainty` (N, U) of each, which has no columns if it is not needed.

    `has_posterior` is True if the embeddings come with posterior covariances.
    """

    extractor: Extractor
    examples: TrainingExamples
    uncertainty: Floats
    has_posterior: bool

    @classmethod
    def of(cls, trained: TrainedExtractor, data: TrainingSet) -> Extraction:
        """Label an extractor's embeddings of the examples. Those that it left as zeros are dropped."""
        firsts = np.cumsum([0, *(len(shard.usable) for shard in data.shards)]).tolist()
        labels = TrainingExamples.joined(list(map(_labels, data.shards, data.joined, firsts[:-1], strict=True)))
        examples = replace(
            labels, vectors=trained.vectors, log_likelihoods=trained.log_likelihoods, traces=trained.traces
        )
        extraction = cls(trained.extractor, examples, trained.uncertainty, trained.extractor.uncertainty_size > 0)
        return extraction.take(np.asarray(trained.vectors.any(axis=1)))

    @property
    def posteriors(self) -> Covariances | None:
        return on_rows_of(self.uncertainty, self.extractor.covariances) if self.has_posterior else None

    def take(self, rows: Flags) -> Extraction:
        return self if rows.all() else self._replace(examples=self.examples[rows], uncertainty=self.uncertainty[rows])


def _labels(shard: FeatureShard, joined: Sequence[JoinedSegment], first_group: int) -> TrainingExamples:
    """Label a shard's examples, which have no vectors yet.

    The groups of its joined segments count up from `first_group`, and those of its recordings count down from below 0.
    """
    recordings, lengths, originals = shard.usable, shard.lengths, dict[object, int]()
    layout = []
    for row, recording in enumerate(recordings):
        original = originals.setdefault((class_of(recording), identity(recording.audio)), len(originals))
        layout.append((row, -1 - first_group - original, lengths[row], not is_original(recording)))
    for group, (members, crops) in enumerate(joined, first_group):
        layout.append((members[0], group, lengths[members].sum(), True))
        layout += [(members[0], group, crop.stop - crop.start, False) for crop in crops]
    rows, groups, frames, is_joined = map(np.array, zip(*layout, strict=True))
    labels = [(class_of(r), r.speaker, session_of(r), r.gender or "") for r in recordings]
    speakers, people, sessions, genders = (np.array(column)[rows] for column in zip(*labels, strict=True))
    return TrainingExamples(
        vectors=np.empty((len(rows), 0)),
        seconds=frames * shard.front_end.frame_seconds,
        speakers=speakers,
        people=people,
        sessions=sessions,
        genders=genders,
        groups=groups,
        is_recording=np.arange(len(rows)) < len(recordings),
        is_joined=is_joined,
        is_augmented=np.array([recording.audio.effect is not None for recording in recordings])[rows],
        is_spoof=np.array([recording.attack is not None for recording in recordings])[rows],
        log_likelihoods=np.zeros(len(rows)),
        traces=np.zeros(len(rows)),
    )
