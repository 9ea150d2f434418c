"""Define the back end, which combines projection, length normalisation, a choice of scorer, and s-norm."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from earwitness.backend.cohort import LEAST_COHORT, adaptive_s_norm, nearest_moments
from earwitness.backend.decoding import decode, decode_relative, impute
from earwitness.backend.degradation import DegradationModel
from earwitness.backend.duration import Drift, DurationModel
from earwitness.backend.enrolment import STEPS_AN_OCTAVE, enrol_certain, enrol_exactly, enrol_rounded
from earwitness.backend.plda import Plda
from earwitness.backend.projection import Projection, length_normalise
from earwitness.backend.quality import Quality
from earwitness.backend.scaled import ScaledDecoder, ScaledModels, ScaledScoring
from earwitness.backend.scatter import group_means
from earwitness.backend.scoring import (
    FisherScoring,
    Pairs,
    PairwiseScoring,
    Scoring,
    cosine_sides,
    kaldi_normalised,
    plda_sides,
)
from earwitness.backend.uncertainty import Covariances, Propagation, Scaled, Streamed, Uncertain, oracle
from earwitness.runtime.arrays import Fitted, Floats, Integers
from earwitness.runtime.progress import Advance, no_progress
from earwitness.runtime.settings import Settings

type Method = Literal[
    "cosine",
    "fisher",
    "plda",
    "plda-average",
    "plda-kaldi",
    "rs",
    "ud",
    "ud-exact",
    "ud-average",
    "rs-ud",
    "rs-mi",
    "rs-sd",
]

_COHORT_STEPS = 1  # the cohort gives only moments, so its uncertainty may be rounded coarsely


class ScoringSettings(Settings):
    """These settings choose how trials are scored. They are a recipe's `[scoring]` table.

    Attributes:
        method: The scorer. `fisher` is artanh of the cosine. In the other names, `ud` is uncertainty decoding, `rs`
            is relative scoring, `mi` is modified imputation and `sd` is significance decoding.
        uncertainty: Whether a test's covariance comes from the duration model or from the extractor's posterior.
        weight: A factor that multiplies that covariance.
        propagation: How a covariance passes through length normalisation: plainly (`ln`), projected onto the
            sphere's tangent plane (`pln`), or with the vector set to its expected length (`eln`).
        cohort_top: How many of the highest cohort scores adaptive s-norm uses, or 0 for no s-norm.
    """

    method: Method = "plda"
    uncertainty: Literal["duration", "posterior"] = "duration"
    weight: float = Field(default=1, ge=0, le=100)
    propagation: Literal[Propagation, "eln"] = "ln"
    cohort_top: int = Field(default=0, ge=0)

    @property
    def needs_posteriors(self) -> bool:
        """Return True if scoring uses the extractor's posterior covariances."""
        return self.uncertainty == "posterior" and self.method.startswith(("ud", "rs-"))


@dataclass(frozen=True, eq=False)
class UncertainEmbeddings:
    """Embeddings as an extractor gives them, with what is known of their uncertainty.

    Attributes:
        vectors: The embeddings (N, R).
        seconds: The duration of speech behind each embedding (N,).
        posteriors: A function that makes the unscaled posterior covariances of some rows.
        log_likelihoods: The mean log-likelihood (N,) of a frame under the extractor's UBM, where that is known.
        ideal: The embeddings of the whole or clean recordings (N, R), which only a study knows. If they are given,
            the oracle's uncertainty replaces any other.
    """

    vectors: Floats
    seconds: Floats
    posteriors: Covariances | None = None
    ideal: Floats | None = None
    log_likelihoods: Floats | None = None

    def __getitem__(self, rows: Integers) -> Self:
        """Select some of the rows, without making their covariances."""
        covariances = self.posteriors
        posteriors = None if covariances is None else lambda subset: covariances(rows[subset])
        ideal = None if self.ideal is None else self.ideal[rows]
        fits = None if self.log_likelihoods is None else self.log_likelihoods[rows]
        return type(self)(self.vectors[rows], self.seconds[rows], posteriors, ideal, fits)


@dataclass(frozen=True, eq=False)
class Cohort(Fitted):
    """The s-norm cohort holds one embedding a training speaker, as `vectors` (K, R) and `seconds` (K,)."""

    vectors: Floats
    seconds: Floats


type Scorer = Callable[[UncertainEmbeddings, Advance], Scoring]


class EnrolledSpeakers(NamedTuple):
    """This class holds enrolled models, ready to be scored against any tests.

    If s-norm is on, `moments` (2, M) are the mean and deviation of each model's scores against the cohort.
    """

    scorer: Scorer
    settings: ScoringSettings
    moments: Floats | None


@dataclass(frozen=True, eq=False)
class Backend:
    """A back end scores embeddings as the extractor gives them, so callers never transform them first.

    Attributes:
        projection: The affine map that centres and projects the embeddings.
        normalises_length: Whether length normalisation follows the projection.
        plda: The PLDA for methods that use no uncertainty. Its W includes the uncertainty of the training speech.
        residual: The PLDA for the other methods. That uncertainty is removed from it, so as not to count twice.
        duration: The model of an embedding's error, given its duration.
        cohort: The s-norm cohort, with any drift already removed.
        drift: The bias of short recordings' embeddings, if the extractor has one.
        degradation: The model of an embedding's error, given its condition, if training had augmentations to fit it.
    """

    projection: Projection
    normalises_length: bool
    plda: Plda
    residual: Plda
    duration: DurationModel
    cohort: Cohort
    drift: Drift | None = None
    degradation: DegradationModel | None = None
    _cohort_scorers: dict[ScoringSettings, Scorer] = field(default_factory=dict, init=False, repr=False)

    def without_drift(self, embeddings: UncertainEmbeddings) -> UncertainEmbeddings:
        """Remove the duration-dependent bias from the embeddings, if this back end models one."""
        if not self.drift:
            return embeddings
        return replace(embeddings, vectors=self.drift(embeddings.vectors, embeddings.seconds))

    @cached_property
    def mean(self) -> Floats:
        """The mean embedding (R,). An imported back end may keep part of it in the PLDA, as Kaldi's does."""
        if self.normalises_length:
            return self.projection.centre
        return self.projection.centre + self.plda.mean @ np.linalg.pinv(self.projection.matrix)

    def quality(self, embeddings: UncertainEmbeddings) -> Quality:
        """Measure the embeddings' quality. A log-likelihood of 0 is an unknown one."""
        vectors, seconds = self.without_drift(embeddings).vectors, embeddings.seconds
        fits = np.zeros(len(seconds)) if embeddings.log_likelihoods is None else embeddings.log_likelihoods
        centre = self.degradation.centre if self.degradation else self.mean  # the first does not move in adaptation
        distances = np.log(np.linalg.norm(vectors - centre.astype(np.float32), axis=1) + 1e-30)
        errors, *views = self.degradation.predict(vectors) if self.degradation else (0 * seconds, *[vectors[:, :0]] * 2)
        return Quality.of(seconds, [np.where(fits == 0, np.nan, fits), distances, errors], views)

    def transform(self, vectors: Floats) -> Floats:
        """Project the vectors (N, R), and normalise their length if this back end does so."""
        return self._normalised(self.projection(vectors))

    def propagate(self, embeddings: UncertainEmbeddings, settings: ScoringSettings) -> Uncertain:
        """Transform the embeddings together with the uncertainty that the settings choose."""
        by_duration = self.by_duration(embeddings, settings)
        if embeddings.ideal is not None:
            uncertain = oracle(embeddings.vectors, embeddings.ideal)
        elif settings.uncertainty == "posterior" and (posteriors := embeddings.posteriors):
            scale = settings.weight * self.duration.posterior_scale.item()
            uncertain = Streamed(embeddings.vectors, lambda rows: scale * posteriors(rows))
        elif settings.propagation == "pln" and self.normalises_length:
            # The vectors have been through LN already, which does not change the result of PLN.
            return Streamed(by_duration.means, by_duration.covariances).length_normalised("pln")
        else:
            return by_duration

        projected = uncertain.through(self.projection.matrix, self.projection.centre)
        if settings.propagation == "eln" or not self.normalises_length:
            return replace(projected, means=by_duration.means)
        return projected.length_normalised(settings.propagation)

    def by_duration(self, embeddings: UncertainEmbeddings, settings: ScoringSettings) -> Scaled:
        """Transform the embeddings, with the uncertainty of their duration and condition, and LN in place of PLN.

        Noise takes up part of a unit vector's length, so after LN or PLN the speaker's part of a short test is too
        small. ELN sets the length to what is expected instead, √(1 + tr S). The projection has been scaled so that a
        vector with no uncertainty has length 1.
        """
        projected = self._projected_duration(self.projection(embeddings.vectors), embeddings.seconds)
        scales = projected.scales
        if self.degradation:
            scales = scales + self.degradation.scale * self.degradation.predict(embeddings.vectors).errors
        weighted = replace(projected, scales=settings.weight * scales)
        if not self.normalises_length:
            return weighted
        if settings.propagation == "eln":
            lengths = np.sqrt(1 + projected.scales * np.trace(projected.shape))
            return replace(weighted, means=length_normalise(projected.means) * lengths[:, None])
        return weighted.length_normalised()

    def score(
        self,
        enrolment: UncertainEmbeddings,
        model_index: Integers,
        tests: UncertainEmbeddings,
        pairs: Pairs,
        settings: ScoringSettings,
        advance: Advance = no_progress,
    ) -> Floats:
        """Return the scores of the trials. Row i of `enrolment` belongs to model `model_index[i]`, counted from 0."""
        return self.test(self.enrol(enrolment, model_index, settings), tests, pairs, advance)

    def enrol(
        self,
        enrolment: UncertainEmbeddings,
        model_index: Integers,
        settings: ScoringSettings,
        moments: Floats | None = None,
    ) -> EnrolledSpeakers:
        """Prepare the models for scoring. Pass the `moments` of an earlier call to skip scoring the cohort again."""
        scorer, size = self._scorer(self.without_drift(enrolment), model_index, settings), len(self.cohort.vectors)
        if not settings.cohort_top or size < LEAST_COHORT:
            return EnrolledSpeakers(scorer, settings, None)
        if moments is None:
            scoring = scorer(UncertainEmbeddings(self.cohort.vectors, self.cohort.seconds), no_progress)
            moments = nearest_moments(scoring.block, model_index.max() + 1, size, settings.cohort_top)
        return EnrolledSpeakers(scorer, settings, moments)

    def test(
        self, models: EnrolledSpeakers, tests: UncertainEmbeddings, pairs: Pairs, advance: Advance = no_progress
    ) -> Floats:
        """Return the scores of the trials for enrolled models, with adaptive s-norm if it is on."""
        tests = self.without_drift(tests)
        scores, settings, size = models.scorer(tests, advance).pairs(pairs), models.settings, len(self.cohort.vectors)
        if models.moments is None:
            return scores
        if settings not in self._cohort_scorers:
            cohort = UncertainEmbeddings(self.cohort.vectors, self.cohort.seconds)
            self._cohort_scorers[settings] = self._scorer(cohort, np.arange(size), settings, _COHORT_STEPS)
        scoring, count = self._cohort_scorers[settings](tests, no_progress), len(tests.vectors)
        moments = nearest_moments(lambda rows, cohort: scoring.block(cohort, rows).T, count, size, settings.cohort_top)
        return adaptive_s_norm(scores, pairs, models.moments, moments)

    def _scorer(
        self,
        enrolment: UncertainEmbeddings,
        model_index: Integers,
        settings: ScoringSettings,
        steps: int = STEPS_AN_OCTAVE,
    ) -> Scorer:
        """Enrol the models, using the fast decoder if every covariance is a multiple of the duration model's shape."""
        if settings.method == "ud" and settings.uncertainty == "duration" and settings.propagation != "pln":
            models = ScaledModels.enrol(self._decoder, self.by_duration(enrolment, settings), model_index, steps)

            def scaled(tests: UncertainEmbeddings, advance: Advance) -> Scoring:
                if tests.ideal is None:
                    return ScaledScoring(models, self.by_duration(tests, settings), advance)
                return self._general_scorer(enrolment, model_index, settings, steps)(tests, advance)

            return scaled
        return self._general_scorer(enrolment, model_index, settings, steps)

    def _general_scorer(
        self, enrolment: UncertainEmbeddings, model_index: Integers, settings: ScoringSettings, steps: int
    ) -> Scorer:
        """Enrol the models for any method and any kind of uncertainty."""
        counts, method, plda = np.bincount(model_index), settings.method, self.residual
        means = group_means(self.transform(enrolment.vectors), model_index, counts)
        averages = self._normalised(means)
        scorer: Callable[..., Floats]
        match method:
            case "cosine":
                return lambda tests, _: cosine_sides(means, self.transform(tests.vectors))
            case "fisher":
                return lambda tests, _: FisherScoring(cosine_sides(means, self.transform(tests.vectors)))
            case "plda":
                return lambda tests, _: plda_sides(self.plda, means, self.transform(tests.vectors), counts)
            case "plda-average":
                return lambda tests, _: plda_sides(self.plda, averages, self.transform(tests.vectors))
            case "plda-kaldi":
                normalised = partial(kaldi_normalised, self.plda)
                models = normalised(self.transform(group_means(enrolment.vectors, model_index, counts)), counts)
                return lambda tests, _: plda_sides(self.plda, models, normalised(self.transform(tests.vectors)), counts)
            case "rs":
                rs = partial(decode_relative, self.plda, averages)
                return lambda tests, _: PairwiseScoring(partial(rs, Scaled.certain(self.transform(tests.vectors))))
            case "rs-ud":
                scorer = partial(decode_relative, plda, averages)
            case "rs-mi" | "rs-sd":
                scorer = partial(impute, plda, averages, significance=method == "rs-sd")
            case "ud-average":
                scorer = partial(decode, plda, enrol_certain(plda, averages))
            case "ud-exact":
                scorer = partial(decode, plda, enrol_exactly(plda, self.propagate(enrolment, settings), model_index))
            case "ud":
                recordings = self.by_duration(enrolment, settings)
                scorer = partial(decode, plda, enrol_rounded(plda, recordings, model_index, steps))
        return lambda tests, advance: PairwiseScoring(partial(scorer, self.propagate(tests, settings), advance=advance))

    @cached_property
    def _projected_duration(self) -> DurationModel:
        return replace(self.duration, shape=self.projection.matrix.T @ self.duration.shape @ self.projection.matrix)

    @cached_property
    def _decoder(self) -> ScaledDecoder:
        return ScaledDecoder(self.residual, self._projected_duration.shape)

    def _normalised(self, vectors: Floats) -> Floats:
        return length_normalise(vectors) if self.normalises_length else vectors
