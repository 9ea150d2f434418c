"""The countermeasure that is a support vector machine (SVM) on the verifier's embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from earwitness.backend.projection import Projection, length_normalise
from earwitness.backend.svm import Svm, train_svm
from earwitness.features.segments import Segment
from earwitness.runtime.arrays import Floats
from earwitness.runtime.parts import NamedArrays, named_arrays, restore
from earwitness.spoofing import base


@dataclass(frozen=True, eq=False)
class EmbeddingSvm(base.Countermeasure):
    """Score the first subsystem's embeddings, once they are projected and length-normalised."""

    projection: Projection
    svm: Svm

    kind = "svm"
    reads_embeddings = True

    @classmethod
    def train(cls, data: base.SpoofTrainingSet, recipe: base.CountermeasureRecipe) -> base.TrainedCountermeasure:
        """Train on the centred embeddings, or in a joint system on those that its LDA gives."""
        examples, backend = data.verifier[0]
        recordings = examples[examples.is_recording]
        labels = base.SpoofLabels(~recordings.is_spoof, np.unique(recordings.people, return_inverse=True)[1])
        labels.check()
        chosen = labels.sample(recipe.spoofing.recordings, recipe.seed)
        vectors, labels = recordings.vectors[chosen], labels.take(chosen)
        centring = Projection(vectors.mean(axis=0, dtype=np.float64), np.eye(vectors.shape[1]))
        projection = backend.projection if recipe.spoofing.verifier == "joint" else centring
        inputs = length_normalise(projection(vectors))
        held_out = labels.cross_validate(
            lambda used: cls(projection, train_svm(inputs[used], labels.is_bona_fide[used])),
            lambda countermeasure, tested: countermeasure.score([], vectors[tested]),
        )
        return base.TrainedCountermeasure(*held_out)

    @classmethod
    def restore(cls, arrays: NamedArrays, recipe: base.CountermeasureRecipe) -> Self:
        return cls(restore(Projection, arrays, "projection"), restore(Svm, arrays, "svm"))

    def arrays(self) -> NamedArrays:
        return named_arrays({"projection": self.projection, "svm": self.svm})

    def score(self, segments: Sequence[Segment], embeddings: Floats) -> Floats:
        return self.svm(length_normalise(self.projection(embeddings[:, : len(self.projection.centre)])))[:, None]
