"""The countermeasure with one Gaussian mixture for bona fide speech and one for spoofs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from earwitness.extractors.gmm import Gmm
from earwitness.extractors.ubm import restore_gmm, train_gmm
from earwitness.features.segments import Segment
from earwitness.features.shards import FeatureShard, sample_frames
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.parts import NamedArrays, named_arrays
from earwitness.runtime.progress import Advance, no_progress
from earwitness.runtime.workers import workers
from earwitness.spoofing import base


@dataclass(frozen=True, eq=False)
class GmmPair(base.Countermeasure):
    """Score a segment by the mean over its frames of log p(x | bona fide) − log p(x | spoof)."""

    bona_fide: Gmm
    spoof: Gmm

    kind = "gmm"

    @classmethod
    def train(cls, data: base.SpoofTrainingSet, recipe: base.CountermeasureRecipe) -> base.TrainedCountermeasure:
        (shards,) = data.features([recipe.features])
        labels = base.SpoofLabels.of([recording for shard in shards for recording in shard.usable])
        labels.check()
        edges = np.cumsum([len(shard.usable) for shard in shards])[:-1]

        def fit(used: Flags) -> GmmPair:
            classes = (np.split(used & rows, edges) for rows in (labels.is_bona_fide, ~labels.is_bona_fide))
            samples = (sample_frames(shards, rows, recipe.ubm.frames) for rows in classes)
            return cls(*(train_gmm(frames, recipe.ubm, recipe.seed) for frames in samples))

        def score(pair: GmmPair, tested: Flags) -> Floats:
            parts = workers().map(pair._score_shard, shards, np.split(tested, edges), advance=no_progress)
            return np.vstack(list(parts))

        return base.TrainedCountermeasure(*labels.cross_validate(fit, score))

    @classmethod
    def restore(cls, arrays: NamedArrays, recipe: base.CountermeasureRecipe) -> Self:
        return cls(restore_gmm(arrays, "bona_fide"), restore_gmm(arrays, "spoof"))

    def arrays(self) -> NamedArrays:
        return named_arrays({"bona_fide": self.bona_fide, "spoof": self.spoof})

    def score(self, segments: Sequence[Segment], embeddings: Floats) -> Floats:
        return np.array([[self._ratio(segment.front_end.normalise(segment.speech.values))] for segment in segments])

    def _score_shard(self, shard: FeatureShard, rows: Flags, _: Advance) -> Floats:
        normalised = map(shard.front_end.normalise, shard.frames(np.flatnonzero(rows)))
        return np.array([self._ratio(frames) for frames in normalised]).reshape(-1, 1)

    def _ratio(self, frames: Floats) -> float:
        return float(np.mean(self.bona_fide.log_likelihoods(frames) - self.spoof.log_likelihoods(frames)))
