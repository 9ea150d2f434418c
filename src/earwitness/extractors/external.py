"""The stand-in for another toolkit's extractor, in a model that was trained on stored embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from earwitness.extractors.base import EmbeddingBatch, EncoderLike, Extractor
from earwitness.extractors.settings import ExtractorRecipe
from earwitness.features.front_end import FrontEnd
from earwitness.features.segments import Segment
from earwitness.runtime.errors import ModelError
from earwitness.runtime.parts import NamedArrays


@dataclass(frozen=True, eq=False)
class ExternalExtractor(Extractor):
    """An extractor of which only the number of `dimensions` is known. The back end's arrays give that."""

    front_end: FrontEnd
    dimensions: int

    kind = "external"
    takes_audio = False

    @classmethod
    def restore(cls, arrays: NamedArrays, recipe: ExtractorRecipe, given: EncoderLike | None, model: Path) -> Self:
        return cls(recipe.features, len(arrays["projection/centre"]))

    def arrays(self) -> NamedArrays:
        return {}

    @property
    def size(self) -> int:
        return self.dimensions

    def embed(self, segments: Sequence[Segment]) -> EmbeddingBatch:
        raise ModelError("the model was trained on embeddings, so it takes embeddings and not audio")
