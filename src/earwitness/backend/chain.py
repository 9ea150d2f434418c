"""The back end as one object: projection, length normalisation, a choice of scorer, and s-norm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self, TypeAlias

import numpy as np
from pydantic import Field

from earwitness.arrays import Fitted, Floats, Integers
from earwitness.backend.cohort import LEAST_COHORT, adaptive_s_norm, nearest_moments
from earwitness.backend.decoding import decode, decode_relative, impute
from earwitness.backend.duration import DurationModel
from earwitness.backend.enrolment import enrol_certain, enrol_exactly, enrol_rounded
from earwitness.backend.plda import Plda
from earwitness.backend.projection import Projection, length_normalise
from earwitness.backend.scatter import group_means
from earwitness.backend.scoring import Pairs, cosine_sides, plda_sides
from earwitness.backend.uncertainty import Covariances, Propagation, Scaled, Streamed, Uncertain, oracle
from earwitness.progress import Advance, unwatched
from earwitness.settings import Settings

Method: TypeAlias = Literal[
    "cosine", "plda", "plda-average", "rs", "ud", "ud-exact", "ud-average", "rs-ud", "rs-mi", "rs-sd"
]


class ScoringSettings(Settings):
    method: Method = "plda"
    uncertainty: Literal["duration", "posterior"] = "duration"
    weight: float = Field(default=1, ge=0, le=100)
    propagation: Literal[Propagation, "eln"] = "ln"
    cohort_top: int = Field(default=0, ge=0)

    @property
    def needs_posteriors(self) -> bool:
        return self.uncertainty == "posterior" and self.method.startswith(("ud", "rs-"))


@dataclass(frozen=True, eq=False)
class Heard:
    """Embeddings as an extractor gives them: ``vectors`` (N, R) of ``seconds`` (N,) of speech.

    ``posteriors`` makes their unscaled posterior covariances. ``ideal`` (N, R), which only a study knows,
    gives them the oracle's uncertainty in place of any other.
    """

    vectors: Floats
    seconds: Floats
    posteriors: Covariances | None = None
    ideal: Floats | None = None

    def __getitem__(self, rows: Integers) -> Self:
        every = self.posteriors
        posteriors = None if every is None else lambda some: every(rows[some])
        ideal = None if self.ideal is None else self.ideal[rows]
        return type(self)(self.vectors[rows], self.seconds[rows], posteriors, ideal)


@dataclass(frozen=True, eq=False)
class Cohort(Fitted):
    """One embedding of each of some training speakers: ``vectors`` (K, R) and ``seconds`` (K,)."""

    vectors: Floats
    seconds: Floats


@dataclass(frozen=True, eq=False)
class Backend:
    """Takes embeddings as the extractor gives them; callers never transform them first.

    ``plda`` serves the methods with no uncertainty, so its W holds the training speech's. ``residual`` serves
    the others, and has had that taken out so that it does not count twice.
    """

    projection: Projection
    normalises_length: bool
    plda: Plda
    residual: Plda
    duration: DurationModel
    cohort: Cohort

    def transform(self, vectors: Floats) -> Floats:
        return self._normalised(self.projection(vectors))

    def propagate(self, heard: Heard, settings: ScoringSettings) -> Uncertain:
        """The transformed embeddings, with the uncertainty that the settings choose.

        Noise takes up part of a unit vector's length, so after LN or PLN a short test's voice is too small.
        ELN sets the length to what is expected instead, √(1 + tr S), with S from the duration model. The
        projection has been scaled so that a certain vector's is 1.
        """
        step, scale = self.projection, settings.weight * self.duration.posterior_scale.item()
        by_duration = self.duration(heard.vectors, heard.seconds).through(step.matrix, step.centre)
        vectors: Uncertain = replace(by_duration, scales=settings.weight * by_duration.scales)
        if heard.ideal is not None:
            vectors = oracle(heard.vectors, heard.ideal).through(step.matrix, step.centre)
        elif settings.uncertainty == "posterior" and (posteriors := heard.posteriors):
            vectors = Streamed(heard.vectors, lambda rows: scale * posteriors(rows)).through(step.matrix, step.centre)

        if not self.normalises_length:
            return vectors
        if settings.propagation == "eln":
            lengths = np.sqrt(1 + by_duration.scales * np.trace(by_duration.shape))
            return replace(vectors, means=length_normalise(vectors.means) * lengths[:, None])
        return vectors.length_normalised(settings.propagation)

    def score(
        self,
        enrolment: Heard,
        owners: Integers,
        tests: Heard,
        pairs: Pairs,
        settings: ScoringSettings,
        advance: Advance = unwatched,
    ) -> Floats:
        """Score trials. Row i of ``enrolment`` belongs to the model ``owners[i]``, counted from 0."""
        scores = self._scorer(enrolment, owners, tests, settings, advance)(pairs)
        size = len(self.cohort.vectors)
        if not settings.cohort_top or size < LEAST_COHORT:
            return scores
        cohort, top = Heard(self.cohort.vectors, self.cohort.seconds), max(settings.cohort_top, LEAST_COHORT)
        as_tests = self._scorer(enrolment, owners, cohort, settings)
        as_models = self._scorer(cohort, np.arange(size), tests, settings)
        of_models = nearest_moments(lambda rows, members: as_tests(Pairs(rows, members)), owners.max() + 1, size, top)
        of_tests = nearest_moments(lambda rows, members: as_models(Pairs(members, rows)), len(tests.vectors), size, top)
        return adaptive_s_norm(scores, pairs, of_models, of_tests)

    def _scorer(
        self, enrolment: Heard, owners: Integers, tests: Heard, settings: ScoringSettings, advance: Advance = unwatched
    ) -> Callable[[Pairs], Floats]:
        counts, method, plda = np.bincount(owners), settings.method, self.residual
        means = group_means(self.transform(enrolment.vectors), owners, counts)
        averages = self._normalised(means)
        match method:
            case "cosine":
                return cosine_sides(means, self.transform(tests.vectors)).pairs
            case "plda":
                return plda_sides(self.plda, means, self.transform(tests.vectors), counts).pairs
            case "plda-average":
                return plda_sides(self.plda, averages, self.transform(tests.vectors)).pairs
            case "rs":
                return partial(decode_relative, self.plda, averages, Scaled.certain(self.transform(tests.vectors)))
            case "rs-ud":
                return partial(decode_relative, plda, averages, self.propagate(tests, settings), advance=advance)
            case "rs-mi" | "rs-sd":
                uncertain = self.propagate(tests, settings)
                return partial(impute, plda, averages, uncertain, significance=method == "rs-sd", advance=advance)
            case "ud-average":
                models = enrol_certain(plda, averages)
            case "ud-exact":
                models = enrol_exactly(plda, self.propagate(enrolment, settings), owners)
            case "ud":
                models = enrol_rounded(plda, self.by_duration(enrolment, settings), owners)
        return partial(decode, plda, models, self.propagate(tests, settings), advance=advance)

    def by_duration(self, heard: Heard, settings: ScoringSettings) -> Scaled:
        """As ``propagate``, but always from the duration model, and with LN in place of PLN."""
        propagation = "ln" if settings.propagation == "pln" else settings.propagation
        scaled = self.propagate(
            Heard(heard.vectors, heard.seconds), settings.model_copy(update={"propagation": propagation})
        )
        assert isinstance(scaled, Scaled)
        return scaled

    def _normalised(self, vectors: Floats) -> Floats:
        return length_normalise(vectors) if self.normalises_length else vectors
