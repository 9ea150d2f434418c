"""Train the whole back end from examples."""

import fnmatch
from dataclasses import replace

import numpy as np
from pydantic import Field

from earwitness.backend.back_end import Backend, Cohort, ScoringSettings, UncertainEmbeddings
from earwitness.backend.degradation import train_degradation_model
from earwitness.backend.duration import Drift, DurationModel, infer_duration_model, train_duration_model
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.plda import Plda, train_plda, train_residual_plda
from earwitness.backend.projection import Projection, damp_channel_directions, length_normalise, train_projection
from earwitness.backend.scatter import Scatter, group_means, shrunk
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import DataError
from earwitness.runtime.settings import Settings

_LEAST_FREEDOM = 10  # within speakers, for W's size to be known
_LEAST_CROPS, _MOST_CROPS = 10, 20_000
_SPREAD_WEIGHT = 0.3  # with no augmentation, the speakers' widest differences stand in for the channels'


class BackendSettings(Settings):
    """These settings choose the projection, the PLDA and the cohort. They are a recipe's `[backend]` table."""

    in_domain: str = "*"
    multi_duration: bool = False
    centre: bool = True
    lda: int = Field(default=0, ge=0)
    wccn: bool = False
    length_normalise: bool = True
    plda_rank: int = Field(default=0, ge=0)
    plda_iterations: int = Field(default=10, ge=0, le=1000)
    prior_speakers: float = Field(default=3000, ge=0)
    residual: bool = True
    cohort: int = Field(default=500, ge=0, le=100_000)
    cohort_augmented: float = Field(default=0, ge=0, le=1)
    degradation_weight: float = Field(default=0, ge=0, le=100)
    channel_weight: float = Field(default=0, ge=0, le=100)


def train_backend(examples: TrainingExamples, settings: BackendSettings, has_posterior: bool = True) -> Backend:
    """Fit the projection, the PLDA models, the duration model and the cohort.

    `has_posterior` says whether the extractor gives a posterior covariance, as i-vectors do. One that does not, such as
    a neural encoder, has no prior either, and is treated differently in three ways:

    - Its embeddings of short speech drift in one direction. That is measured on the crops, and removed.
    - Its errors lie where speakers differ. Their shape is shrunk as B is, or those very directions would be damped.
    - With no augmentation to show the channels' directions, the speakers' widest differences stand in for them.

    Speakers outside `settings.in_domain` go only into the degradation model and the cohort.
    """
    everyone, in_domain = examples, _in_domain(examples, settings.in_domain)
    examples = everyone if in_domain.all() else everyone[in_domain]
    (crops, parents), drift = examples.crops_and_parents(_MOST_CROPS), None
    if not has_posterior and len(crops) >= _LEAST_CROPS:
        vectors, seconds = examples.vectors, examples.seconds
        drift = Drift.of(vectors[crops] - vectors[parents], seconds[crops], seconds[parents])
        everyone = replace(everyone, vectors=drift(everyone.vectors, everyone.seconds))
        examples = everyone if in_domain.all() else everyone[in_domain]
    chosen = examples if settings.multi_duration else examples[examples.is_recording]
    scatter = Scatter.of(chosen.vectors, chosen.speakers)
    duration, spread_weight = _duration_model(examples, crops, parents, scatter.centre), 0.0
    if not has_posterior:
        duration = replace(duration, shape=shrunk(duration.shape, scatter.shrinkage(settings.prior_speakers)))
        spread_weight = _SPREAD_WEIGHT

    projection = train_projection(scatter, settings.lda, settings.wccn, settings.prior_speakers)
    centre = projection.centre
    projection = projection if settings.centre else replace(projection, centre=np.zeros_like(centre))
    if weight := settings.channel_weight:
        changes = _channel_changes(projection, examples[examples.is_recording])
        if not len(changes):
            changes, weight = length_normalise(projection(scatter.means)), weight * spread_weight
        projection = damp_channel_directions(projection, changes, weight)
    projection = _to_unit_length(projection, duration, examples[examples.is_joined & ~examples.is_augmented])
    finish = length_normalise if settings.length_normalise else np.asarray
    scatter = Scatter.of(chosen.vectors, chosen.speakers, lambda vectors: finish(projection(vectors)))
    plda = train_plda(scatter, settings.plda_rank, settings.plda_iterations, settings.prior_speakers)
    del chosen

    members = _cohort_members(examples, settings.cohort, settings.cohort_augmented)
    others = _cohort_members(everyone[~in_domain], settings.cohort - len(members), settings.cohort_augmented)
    members = TrainingExamples.joined([members, others])
    degradation, cohort = None, Cohort(members.vectors, members.seconds)
    if weight := settings.degradation_weight:
        degradation = train_degradation_model(everyone[everyone.is_recording], centre, duration.shape, weight)
    backend = Backend(projection, settings.length_normalise, plda, plda, duration, cohort, drift, degradation)
    if not (settings.residual and duration.shape.any()):
        return backend
    return replace(backend, residual=_residual_plda(backend, examples, settings))


def _in_domain(examples: TrainingExamples, pattern: str) -> Flags:
    """Flag the rows of the people whose names match a shell pattern."""
    people = np.unique(examples.people).tolist()
    matches = [name for name in people if fnmatch.fnmatchcase(name, pattern)]
    if len(matches) < min(2, len(people)):
        raise DataError(f"backend.in_domain is {pattern!r}, which matches fewer than two speakers' names")
    return np.isin(examples.people, matches)


def _cohort_members(examples: TrainingExamples, size: int, augmented_share: float) -> TrainingExamples:
    """Choose the longest segment of evenly spaced speakers, and for a share of the cohort their longest augmentation.

    A degraded recording's nearest members are then those in a condition like its own, so s-norm takes away much of
    what that condition adds to its scores.
    """
    augmented, parts = examples[examples.is_augmented & examples.is_recording], []
    count = min(round(size * augmented_share), len(np.unique(augmented.speakers)))
    for rows, most in [(examples, size - count), (augmented, count)]:
        members = rows.longest_joined(rows.speakers)
        parts.append(members[np.linspace(0, len(members) - 1, min(len(members), most)).round().astype(int)])
    return TrainingExamples.joined(parts)


def _channel_changes(projection: Projection, recordings: TrainingExamples) -> Floats:
    """Return how each recording's direction differs from the mean over its original and augmentations.

    Recordings that have no augmentation are left out.
    """
    _, originals, counts = np.unique(recordings.groups, return_inverse=True, return_counts=True)
    directions = length_normalise(projection(recordings.vectors))
    changes = directions - group_means(directions, originals, counts)[originals]
    return changes[np.isin(originals, originals[recordings.is_augmented]) & (counts[originals] > 1)]


def _to_unit_length(projection: Projection, duration: DurationModel, segments: TrainingExamples) -> Projection:
    """Scale the projection so that vectors with no uncertainty have a mean square length of 1."""
    uncertain = duration(segments.vectors, segments.seconds).through(projection.matrix, projection.centre)
    squares = np.vecdot(uncertain.means, uncertain.means).mean()
    noise = uncertain.scales.mean() * np.trace(uncertain.shape)
    return replace(projection, matrix=projection.matrix / np.sqrt(max(squares - noise, squares / 10)))


def _duration_model(examples: TrainingExamples, crops: Integers, parents: Integers, centre: Floats) -> DurationModel:
    """Fit the duration model to the rows `crops` and their `parents`, or to the recordings if crops are too few.

    A crop's embedding also shrinks toward the centre. That keeps its direction, so it is not counted as error.
    """
    if len(crops) < _LEAST_CROPS:
        plain = examples[examples.is_recording & ~examples.is_augmented]
        return infer_duration_model(plain.vectors, plain.speakers, plain.seconds, plain.traces)
    errors = examples.vectors[crops] - examples.vectors[parents]
    gaps = examples.traces[crops] - examples.traces[parents]
    directions = length_normalise(examples.vectors[parents] - centre)
    errors = errors - np.vecdot(errors, directions)[:, None] * directions
    if not errors.any():
        return DurationModel.none(len(centre))
    return train_duration_model(errors, examples.seconds[crops], examples.seconds[parents], gaps)


def _residual_plda(backend: Backend, examples: TrainingExamples, settings: BackendSettings) -> Plda:
    """Fit the PLDA whose W leaves out the duration model's uncertainty.

    W should be what changes between sessions, so it trains on one joined segment of each if there are enough.
    """
    chosen = examples.longest_joined(examples.sessions)
    for rows in (examples.is_joined, np.arange(len(examples))):
        if len(chosen) - len(np.unique(chosen.speakers)) < _LEAST_FREEDOM:
            chosen = examples[rows]
    embeddings = UncertainEmbeddings(chosen.vectors, chosen.seconds)
    uncertain = backend.by_duration(embeddings, ScoringSettings(propagation="eln"))
    return train_residual_plda(uncertain, chosen.speakers, settings.plda_rank, settings.prior_speakers)
