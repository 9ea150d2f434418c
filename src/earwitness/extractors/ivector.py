"""The extractor of i-vectors, or of the speaker factors of joint factor analysis (JFA)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from earwitness.extractors.base import EmbeddingBatch, EncoderLike, Extractor, TrainedExtractor, TrainingSet
from earwitness.extractors.gmm import Gmm
from earwitness.extractors.ivector_training import train_ivectors
from earwitness.extractors.jfa import JointSubspace
from earwitness.extractors.settings import ExtractorRecipe, ExtractorSettings
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace
from earwitness.extractors.subspace_training import train_subspace
from earwitness.extractors.ubm import restore_gmm
from earwitness.features.front_end import FrontEnd
from earwitness.features.segments import Segment
from earwitness.runtime.arrays import Floats
from earwitness.runtime.parts import NamedArrays, named_arrays, restore
from earwitness.runtime.threads import even_slices

__all__ = ["ExtractorSettings", "IvectorExtractor", "train_subspace"]

_MOST_STATISTICS_BYTES = 1 << 26  # for each thread


@dataclass(frozen=True, eq=False)
class IvectorExtractor(Extractor):
    """A UBM and a subspace. `pruning` is the least posterior, relative to a frame's best, that it was trained with."""

    front_end: FrontEnd
    ubm: Gmm
    subspace: Subspace
    pruning: float

    kind = "ivector"

    @classmethod
    def train(cls, data: TrainingSet, recipe: ExtractorRecipe) -> TrainedExtractor:
        ubm, subspace, examples = train_ivectors(data, recipe)
        return TrainedExtractor(cls(recipe.features, ubm, subspace, recipe.ubm.pruning), **examples)

    @classmethod
    def restore(cls, arrays: NamedArrays, recipe: ExtractorRecipe, given: EncoderLike | None, model: Path) -> Self:
        ubm, loadings = restore_gmm(arrays, "ubm"), arrays["subspace/loadings"]
        subspace = restore(JointSubspace if recipe.extractor.session_rank else Subspace, arrays, "subspace")
        expected = (len(ubm.weights), recipe.features.size, subspace.blocks[-1].stop)
        if loadings.shape != expected or loadings.dtype != np.float32:
            raise ValueError("the parts of its extractor do not fit one another")
        return cls(recipe.features, ubm, subspace, recipe.ubm.pruning)

    def arrays(self) -> NamedArrays:
        return named_arrays({"ubm": self.ubm, "subspace": self.subspace})

    def describe(self) -> str:
        return (
            f"{self.front_end.size} {self.front_end.kind} features at {self.front_end.sample_rate} Hz, "
            f"{len(self.ubm.weights)} {'full' if self.ubm.full else 'diagonal'} Gaussians, "
            f"{'i-vectors' if len(self.subspace.blocks) == 1 else 'JFA factors'} of {self.size} dimensions"
        )

    @property
    def size(self) -> int:
        return self.subspace.size

    @property
    def uncertainty_size(self) -> int:
        return len(self.ubm.weights)

    @property
    def background_model(self) -> Gmm:
        return self.ubm

    def prepare(self) -> None:
        self.subspace.prepared()

    def embed(self, segments: Sequence[Segment]) -> EmbeddingBatch:
        batches = even_slices(len(segments), max(1, _MOST_STATISTICS_BYTES // (4 * self.ubm.means.size)))
        return EmbeddingBatch.joined([self._embed_batch(segments[batch]) for batch in batches])

    def covariances(self, uncertainty: Floats) -> Floats:
        return self.subspace.covariances(uncertainty)

    def _embed_batch(self, segments: Sequence[Segment]) -> EmbeddingBatch:
        statistics = Statistics.zeros(len(segments), self.ubm)
        frames = (self.front_end.normalised_blocks(segment.frames[self.front_end].values) for segment in segments)
        statistics.fill_rows(enumerate(frames), self.ubm, self.pruning)
        (vectors, _), counts = self.subspace.embed(statistics), statistics.counts
        return EmbeddingBatch(vectors, counts, statistics.log_likelihoods / counts.sum(axis=1))
