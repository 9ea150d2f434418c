"""The back end as one object: projection, length normalisation, and a choice of scorer."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from earwitness.arrays import Floats, Integers
from earwitness.backend.plda import Plda, train_plda
from earwitness.backend.projection import Projection, length_normalise, train_projection
from earwitness.backend.scatter import Scatter, group_means
from earwitness.backend.scoring import Sides, cosine_sides, plda_sides
from earwitness.settings import Settings

Method: TypeAlias = Literal["plda", "plda-average", "cosine"]


class BackendSettings(Settings):
    method: Method = "plda"
    lda: int = Field(default=0, ge=0)
    wccn: bool = False
    length_normalise: bool = True
    plda_rank: int = Field(default=0, ge=0)
    plda_iterations: int = Field(default=10, ge=0, le=1000)
    prior_speakers: float = Field(default=3000, ge=0)


@dataclass(frozen=True, eq=False)
class Backend:
    """Takes embeddings as the extractor gives them; callers never transform them first."""

    settings: BackendSettings
    projection: Projection
    plda: Plda

    def transform(self, vectors: Floats) -> Floats:
        return _normalised(self.projection(vectors), self.settings)

    def sides(self, enrolment: Floats, owners: Integers, tests: Floats, method: Method | None = None) -> Sides:
        """Prepare models and tests. Row i of ``enrolment`` belongs to the model ``owners[i]``, counted from 0.

        ``plda`` weighs a model's recordings exactly. The other methods take their average as one recording.
        """
        counts = np.bincount(owners)
        models, tests = group_means(self.transform(enrolment), owners, counts), self.transform(tests)
        match method or self.settings.method:
            case "plda":
                return plda_sides(self.plda, models, tests, counts)
            case "plda-average":
                return plda_sides(self.plda, _normalised(models, self.settings), tests)
            case "cosine":
                return cosine_sides(models, tests)


def train_backend(vectors: Floats, speakers: ArrayLike, settings: BackendSettings) -> Backend:
    projection = train_projection(
        Scatter.of(vectors, speakers), settings.lda, settings.wccn, settings.prior_speakers
    )
    scatter = Scatter.of(_normalised(projection(vectors), settings), speakers)
    plda = train_plda(scatter, settings.plda_rank, settings.plda_iterations, settings.prior_speakers)
    return Backend(settings, projection, plda)


def _normalised(vectors: Floats, settings: BackendSettings) -> Floats:
    return length_normalise(vectors) if settings.length_normalise else vectors
