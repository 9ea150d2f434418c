"""Training the whole back end from examples."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from earwitness.backend.chain import Backend, Cohort
from earwitness.backend.duration import DurationModel, train_duration_model
from earwitness.backend.examples import Examples
from earwitness.backend.plda import Plda, train_plda, without_uncertainty
from earwitness.backend.projection import length_normalise, train_projection
from earwitness.backend.scatter import Scatter, shrunk
from earwitness.settings import Settings

_LEAST_FREEDOM = 10  # within speakers, for W's size to be known
_LEAST_COPIES = 10


class BackendSettings(Settings):
    multi_duration: bool = False
    lda: int = Field(default=0, ge=0)
    wccn: bool = False
    length_normalise: bool = True
    plda_rank: int = Field(default=0, ge=0)
    plda_iterations: int = Field(default=10, ge=0, le=1000)
    prior_speakers: float = Field(default=3000, ge=0)
    residual: bool = True
    duration_shrinkage: float = Field(default=0, ge=0, le=1)
    cohort: int = Field(default=500, ge=0, le=100_000)


def train_backend(examples: Examples, settings: BackendSettings) -> Backend:
    chosen = examples if settings.multi_duration else examples[examples.is_recording]
    scatter = Scatter.of(chosen.vectors, chosen.speakers)
    projection = train_projection(scatter, settings.lda, settings.wccn, settings.prior_speakers)
    projected = projection(chosen.vectors)
    plda = _plda(
        Scatter.of(length_normalise(projected) if settings.length_normalise else projected, chosen.speakers),
        settings,
    )

    members = examples.longest_takes(examples.speakers)
    members = members[np.linspace(0, len(members) - 1, min(len(members), settings.cohort)).round().astype(int)]
    duration, cohort = _duration_model(examples, settings), Cohort(members.vectors, members.seconds)
    backend = Backend(projection, settings.length_normalise, plda, plda, duration, cohort)
    if not (settings.residual and duration.shape.any()):
        return backend
    return replace(backend, residual=_residual_plda(backend, examples, settings))


def _plda(scatter: Scatter, settings: BackendSettings) -> Plda:
    return train_plda(scatter, settings.plda_rank, settings.plda_iterations, settings.prior_speakers)


def _duration_model(examples: Examples, settings: BackendSettings) -> DurationModel:
    copies, wholes = examples[examples.is_copy], examples.wholes(examples.is_copy)
    if len(copies) < _LEAST_COPIES:
        return DurationModel.none(examples.vectors.shape[1])
    errors, gaps = copies.vectors - wholes.vectors, copies.traces - wholes.traces
    return train_duration_model(errors, copies.seconds, wholes.seconds, gaps, settings.duration_shrinkage)


def _residual_plda(backend: Backend, examples: Examples, settings: BackendSettings) -> Plda:
    """W should be what changes between sessions, so train on a take of each if there are enough of them."""
    for chosen in (examples.longest_takes(examples.sessions), examples[examples.is_take], examples):
        if len(chosen) - len(np.unique(chosen.speakers)) >= _LEAST_FREEDOM:
            break
    uncertain = backend.by_duration(chosen.vectors, chosen.seconds)
    scatter = Scatter.of(uncertain.means, chosen.speakers)
    shape = shrunk(uncertain.shape, scatter.shrinkage(settings.prior_speakers))
    return without_uncertainty(_plda(scatter, settings), shape, uncertain.scales, chosen.speakers)
