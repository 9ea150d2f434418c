"""The back end as one object: projection, length normalisation, a choice of scorer, and s-norm."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
from pydantic import Field

from earwitness.backend.cohort import LEAST_COHORT, adaptive_s_norm, nearest_moments
from earwitness.backend.decoding import decode, decode_relative, impute
from earwitness.backend.duration import Drift, DurationModel
from earwitness.backend.enrolment import STEPS_AN_OCTAVE, enrol_certain, enrol_exactly, enrol_rounded
from earwitness.backend.plda import Plda
from earwitness.backend.projection import Projection, length_normalise
from earwitness.backend.scaled import ScaledDecoder, ScaledModels
from earwitness.backend.scatter import group_means
from earwitness.backend.scoring import Block, Pairs, cosine_sides, kaldi_normalised, plda_sides
from earwitness.backend.uncertainty import Covariances, Propagation, Scaled, Streamed, Uncertain, oracle
from earwitness.runtime.arrays import Fitted, Floats, Integers
from earwitness.runtime.progress import Advance, no_progress
from earwitness.runtime.settings import Settings

Method: TypeAlias = Literal[
    "cosine", "plda", "plda-average", "plda-kaldi", "rs", "ud", "ud-exact", "ud-average", "rs-ud", "rs-mi", "rs-sd"
]

_COHORT_STEPS = 1  # the cohort gives only moments, so its uncertainty may be rounded coarsely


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
class UncertainEmbeddings:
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


Scoring: TypeAlias = Callable[[Pairs | Block], Floats]
Scorer: TypeAlias = Callable[[UncertainEmbeddings, Advance], Scoring]


class EnrolledSpeakers(NamedTuple):
    """Enrolled speakers, ready for any tests. ``moments`` (2, M) are theirs against the cohort, if s-norm is on."""

    scorer: Scorer
    settings: ScoringSettings
    moments: Floats | None


@dataclass(frozen=True, eq=False)
class Backend:
    """Takes embeddings as the extractor gives them; callers never transform them first.

    ``plda`` serves the methods with no uncertainty, so its W holds the training speech's. ``residual`` serves
    the others, and has had that taken out so that it does not count twice. The cohort has had any ``drift``
    taken out already.
    """

    projection: Projection
    normalises_length: bool
    plda: Plda
    residual: Plda
    duration: DurationModel
    cohort: Cohort
    drift: Drift | None = None
    _cohort_scorers: dict[ScoringSettings, Scorer] = field(default_factory=dict, init=False, repr=False)

    def without_drift(self, heard: UncertainEmbeddings) -> UncertainEmbeddings:
        return replace(heard, vectors=self.drift(heard.vectors, heard.seconds)) if self.drift else heard

    def transform(self, vectors: Floats) -> Floats:
        return self._normalised(self.projection(vectors))

    def propagate(self, heard: UncertainEmbeddings, settings: ScoringSettings) -> Uncertain:
        """The transformed embeddings, with the uncertainty that the settings choose.

        Noise takes up part of a unit vector's length, so after LN or PLN a short test's voice is too small.
        ELN sets the length to what is expected instead, √(1 + tr S), with S from the duration model. The
        projection has been scaled so that a certain vector's is 1.
        """
        step, scale = self.projection, settings.weight * self.duration.posterior_scale.item()
        by_duration = self._projected_duration(step(heard.vectors), heard.seconds)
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
        enrolment: UncertainEmbeddings,
        model_index: Integers,
        tests: UncertainEmbeddings,
        pairs: Pairs,
        settings: ScoringSettings,
        advance: Advance = no_progress,
    ) -> Floats:
        """Score trials. Row i of ``enrolment`` belongs to the model ``model_index[i]``, counted from 0."""
        return self.test(self.enrol(enrolment, model_index, settings), tests, pairs, advance)

    def enrol(
        self,
        enrolment: UncertainEmbeddings,
        model_index: Integers,
        settings: ScoringSettings,
        moments: Floats | None = None,
    ) -> EnrolledSpeakers:
        """The models' half of the work. ``moments`` from an earlier call spare scoring the cohort again."""
        scorer, size = self._scorer(self.without_drift(enrolment), model_index, settings), len(self.cohort.vectors)
        if not settings.cohort_top or size < LEAST_COHORT:
            return EnrolledSpeakers(scorer, settings, None)
        if moments is None:
            score = scorer(UncertainEmbeddings(self.cohort.vectors, self.cohort.seconds), no_progress)
            count, top = model_index.max() + 1, settings.cohort_top
            moments = nearest_moments(lambda rows, members: score(Block(rows, members)), count, size, top)
        return EnrolledSpeakers(scorer, settings, moments)

    def test(
        self, models: EnrolledSpeakers, tests: UncertainEmbeddings, pairs: Pairs, advance: Advance = no_progress
    ) -> Floats:
        tests = self.without_drift(tests)
        scores, settings, size = models.scorer(tests, advance)(pairs), models.settings, len(self.cohort.vectors)
        if models.moments is None:
            return scores
        if settings not in self._cohort_scorers:
            cohort = UncertainEmbeddings(self.cohort.vectors, self.cohort.seconds)
            self._cohort_scorers[settings] = self._scorer(cohort, np.arange(size), settings, _COHORT_STEPS)
        score, count = self._cohort_scorers[settings](tests, no_progress), len(tests.vectors)
        moments = nearest_moments(lambda rows, members: score(Block(members, rows)).T, count, size, settings.cohort_top)
        return adaptive_s_norm(scores, pairs, models.moments, moments)

    def _scorer(
        self,
        enrolment: UncertainEmbeddings,
        model_index: Integers,
        settings: ScoringSettings,
        steps: int = STEPS_AN_OCTAVE,
    ) -> Scorer:
        if settings.method == "ud" and settings.uncertainty == "duration" and settings.propagation != "pln":
            voices = ScaledModels.enrol(self._decoder, self.by_duration(enrolment, settings), model_index, steps)

            def scaled(tests: UncertainEmbeddings, advance: Advance) -> Scoring:
                if tests.ideal is None:
                    return partial(voices.scores, self.by_duration(tests, settings), advance=advance)
                return self._general_scorer(enrolment, model_index, settings, steps)(tests, advance)

            return scaled
        return self._general_scorer(enrolment, model_index, settings, steps)

    def _general_scorer(
        self, enrolment: UncertainEmbeddings, model_index: Integers, settings: ScoringSettings, steps: int
    ) -> Scorer:
        counts, method, plda = np.bincount(model_index), settings.method, self.residual
        means = group_means(self.transform(enrolment.vectors), model_index, counts)
        averages = self._normalised(means)
        scorer: Callable[..., Floats]
        match method:
            case "cosine":
                return lambda tests, _: cosine_sides(means, self.transform(tests.vectors)).pairs
            case "plda":
                return lambda tests, _: plda_sides(self.plda, means, self.transform(tests.vectors), counts).pairs
            case "plda-average":
                return lambda tests, _: plda_sides(self.plda, averages, self.transform(tests.vectors)).pairs
            case "plda-kaldi":
                models = kaldi_normalised(
                    self.plda, self.transform(group_means(enrolment.vectors, model_index, counts)), counts
                )
                return lambda tests, _: (
                    plda_sides(
                        self.plda, models, kaldi_normalised(self.plda, self.transform(tests.vectors)), counts
                    ).pairs
                )
            case "rs":
                relative = partial(decode_relative, self.plda, averages)
                return lambda tests, _: _listing(partial(relative, Scaled.certain(self.transform(tests.vectors))))
            case "rs-ud":
                scorer = partial(decode_relative, plda, averages)
            case "rs-mi" | "rs-sd":
                scorer = partial(impute, plda, averages, significance=method == "rs-sd")
            case "ud-average":
                scorer = partial(decode, plda, enrol_certain(plda, averages))
            case "ud-exact":
                scorer = partial(decode, plda, enrol_exactly(plda, self.propagate(enrolment, settings), model_index))
            case "ud":
                scorer = partial(
                    decode, plda, enrol_rounded(plda, self.by_duration(enrolment, settings), model_index, steps)
                )
        return lambda tests, advance: _listing(partial(scorer, self.propagate(tests, settings), advance=advance))

    def by_duration(self, heard: UncertainEmbeddings, settings: ScoringSettings) -> Scaled:
        """As ``propagate``, but always from the duration model, and with LN in place of PLN."""
        propagation = "ln" if settings.propagation == "pln" else settings.propagation
        scaled = self.propagate(
            UncertainEmbeddings(heard.vectors, heard.seconds), settings.model_copy(update={"propagation": propagation})
        )
        assert isinstance(scaled, Scaled)
        return scaled

    @cached_property
    def _projected_duration(self) -> DurationModel:
        return replace(self.duration, shape=self.projection.matrix.T @ self.duration.shape @ self.projection.matrix)

    @cached_property
    def _decoder(self) -> ScaledDecoder:
        return ScaledDecoder(self.residual, self._projected_duration.shape)

    def _normalised(self, vectors: Floats) -> Floats:
        return length_normalise(vectors) if self.normalises_length else vectors


def _listing(score: Callable[[Pairs], Floats]) -> Scoring:
    return lambda asked: asked.scored(score) if isinstance(asked, Block) else score(asked)
