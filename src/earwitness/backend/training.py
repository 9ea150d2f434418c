"""Training the whole back end from examples."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from earwitness.backend.back_end import Backend, Cohort, ScoringSettings, UncertainEmbeddings
from earwitness.backend.duration import Drift, DurationModel, infer_duration_model, train_duration_model
from earwitness.backend.examples import TrainingExamples
from earwitness.backend.plda import Plda, train_plda, train_residual_plda
from earwitness.backend.projection import Projection, damp_channel_directions, length_normalise, train_projection
from earwitness.backend.scatter import Scatter, group_means, shrunk
from earwitness.runtime.arrays import Floats
from earwitness.runtime.settings import Settings

_LEAST_FREEDOM = 10  # within speakers, for W's size to be known
_LEAST_COPIES, _MOST_COPIES = 10, 20_000
_SPREAD_WEIGHT = 0.3  # with no versions through channels, the speakers' widest differences stand in for those


class BackendSettings(Settings):
    multi_duration: bool = False
    lda: int = Field(default=0, ge=0)
    wccn: bool = False
    length_normalise: bool = True
    plda_rank: int = Field(default=0, ge=0)
    plda_iterations: int = Field(default=10, ge=0, le=1000)
    prior_speakers: float = Field(default=3000, ge=0)
    residual: bool = True
    cohort: int = Field(default=500, ge=0, le=100_000)
    channel_weight: float = Field(default=0, ge=0, le=100)


def train_backend(examples: TrainingExamples, settings: BackendSettings) -> Backend:
    """An extractor that gives no posterior has no prior either. Its errors then drift, and lie where voices differ.

    Their shape is shrunk as the voices' is, or else those very directions would be damped.
    """
    is_bare, drift = not examples.traces.any(), None
    if is_bare and examples.is_crop.sum() >= _LEAST_COPIES:
        copies, wholes = examples.crops_and_parents(_MOST_COPIES)
        drift = Drift.of(copies.vectors - wholes.vectors, copies.seconds, wholes.seconds)
        examples = replace(examples, vectors=drift(examples.vectors, examples.seconds))
    chosen = examples if settings.multi_duration else examples[examples.is_recording]
    scatter = Scatter.of(chosen.vectors, chosen.speakers)
    projection = train_projection(scatter, settings.lda, settings.wccn, settings.prior_speakers)
    if settings.channel_weight:
        changes, weight = _channel_changes(projection, examples[examples.is_recording]), settings.channel_weight
        if is_bare and not len(changes):
            changes, weight = length_normalise(projection(scatter.means)), weight * _SPREAD_WEIGHT
        projection = damp_channel_directions(projection, changes, weight)
    duration = _duration_model(examples, projection.centre)
    if is_bare:
        duration = replace(duration, shape=shrunk(duration.shape, scatter.shrinkage(settings.prior_speakers)))
    projection = _to_unit_length(projection, duration, examples[examples.is_joined & ~examples.is_augmented])
    finish = length_normalise if settings.length_normalise else np.asarray
    scatter = Scatter.of(chosen.vectors, chosen.speakers, lambda vectors: finish(projection(vectors)))
    plda = train_plda(scatter, settings.plda_rank, settings.plda_iterations, settings.prior_speakers)
    del chosen

    members = examples.longest_joined(examples.speakers)
    members = members[np.linspace(0, len(members) - 1, min(len(members), settings.cohort)).round().astype(int)]
    cohort = Cohort(members.vectors, members.seconds)
    backend = Backend(projection, settings.length_normalise, plda, plda, duration, cohort, drift)
    if not (settings.residual and duration.shape.any()):
        return backend
    return replace(backend, residual=_residual_plda(backend, examples, settings))


def _channel_changes(projection: Projection, recordings: TrainingExamples) -> Floats:
    """How each version of a recording differs in direction from the mean of its versions, where it has several."""
    _, originals, counts = np.unique(recordings.groups, return_inverse=True, return_counts=True)
    directions = length_normalise(projection(recordings.vectors))
    changes = directions - group_means(directions, originals, counts)[originals]
    return changes[np.isin(originals, originals[recordings.is_augmented]) & (counts[originals] > 1)]


def _to_unit_length(projection: Projection, duration: DurationModel, takes: TrainingExamples) -> Projection:
    """Scale it so that a vector with no uncertainty has a mean square length of 1."""
    uncertain = duration(takes.vectors, takes.seconds).through(projection.matrix, projection.centre)
    squares, noise = (
        np.vecdot(uncertain.means, uncertain.means).mean(),
        uncertain.scales.mean() * np.trace(uncertain.shape),
    )
    return replace(projection, matrix=projection.matrix / np.sqrt(max(squares - noise, squares / 10)))


def _duration_model(examples: TrainingExamples, centre: Floats) -> DurationModel:
    """A copy also shrinks toward the centre. That keeps its direction, so it is no part of the error."""
    copies, wholes = examples.crops_and_parents(_MOST_COPIES)
    if len(copies) < _LEAST_COPIES:
        plain = examples[examples.is_recording & ~examples.is_augmented]
        return infer_duration_model(plain.vectors, plain.speakers, plain.seconds, plain.traces)
    errors, gaps = copies.vectors - wholes.vectors, copies.traces - wholes.traces
    directions = length_normalise(wholes.vectors - centre)
    errors = errors - np.vecdot(errors, directions)[:, None] * directions
    if not errors.any():
        return DurationModel.none(len(centre))
    return train_duration_model(errors, copies.seconds, wholes.seconds, gaps)


def _residual_plda(backend: Backend, examples: TrainingExamples, settings: BackendSettings) -> Plda:
    """W should be what changes between sessions, so train on a take of each if there are enough of them."""
    chosen = examples.longest_joined(examples.sessions)
    for rows in (examples.is_joined, np.arange(len(examples))):
        if len(chosen) - len(np.unique(chosen.speakers)) < _LEAST_FREEDOM:
            chosen = examples[rows]
    uncertain = backend.by_duration(
        UncertainEmbeddings(chosen.vectors, chosen.seconds), ScoringSettings(propagation="eln")
    )
    return train_residual_plda(uncertain, chosen.speakers, settings.plda_rank, settings.prior_speakers)
