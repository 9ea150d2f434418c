"""How far an embedding of little speech strays, learned from truncated copies. It serves any extractor.

    S(d) = shape / (d + knee),   for d seconds of speech

The knee lets the error level off for very short speech, as it does for an extractor with a prior. A copy is
part of its whole, so their difference has covariance S(d) − S(D) and not the sum.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from earwitness.backend.scatter import group_means, shrunk
from earwitness.backend.uncertainty import Scaled
from earwitness.runtime.arrays import Fitted, Floats

_PLAIN_KNEE = 1.0  # seconds; speakers' own recordings are too noisy a guide to fit it by
_LEAST_SURE = 2  # standard errors


@dataclass(frozen=True, eq=False)
class DurationModel(Fitted):
    """``shape`` (D, D) and ``knee`` (1,) as above. ``posterior_scale`` (1,) multiplies a posterior covariance.

    An extractor's posterior takes frames as independent, which they are not, so it is too narrow as it stands.
    """

    shape: Floats
    knee: Floats
    posterior_scale: Floats

    @classmethod
    def none(cls, size: int) -> Self:
        return cls(np.zeros((size, size)), np.ones(1), np.ones(1))

    def __call__(self, vectors: Floats, seconds: Floats) -> Scaled:
        return Scaled(vectors, self.shape, 1 / (seconds + self.knee))


@dataclass(frozen=True, eq=False)
class Drift(Fitted):
    """A neural encoder also moves all short speech one way, by ``direction`` (D,) / (d + 1). Call it to undo that."""

    direction: Floats

    @classmethod
    def of(cls, errors: Floats, seconds: Floats, whole_seconds: Floats) -> Self:
        """By least squares on ``errors`` (N, D), each a copy's embedding less its whole's."""
        shares = 1 / (seconds + _PLAIN_KNEE) - 1 / (whole_seconds + _PLAIN_KNEE)
        return cls(shares @ errors / (shares @ shares))

    def __call__(self, vectors: Floats, seconds: Floats) -> Floats:
        return vectors - (self.direction / (seconds[:, None] + _PLAIN_KNEE)).astype(vectors.dtype)


def train_duration_model(
    errors: Floats, seconds: Floats, whole_seconds: Floats, posterior_gaps: Floats | None = None
) -> DurationModel:
    """Fit by moments to ``errors`` (N, D), each a copy's embedding less its whole's.

    The knee is the one under which the errors' sizes are likeliest. ``posterior_gaps`` (N,) are the traces of
    each copy's posterior covariance less its whole's. The shape is shrunk as by a prior worth D copies.
    """
    squares = np.vecdot(errors, errors).astype(np.float64)
    knees = np.geomspace(0.01, 100, 161)[:, None]
    shares = 1 / (seconds + knees) - 1 / (whole_seconds + knees)
    best = (np.log((squares / shares).mean(axis=1)) + np.log(shares).mean(axis=1)).argmin()
    standard = errors / np.sqrt(shares[best])[:, None]
    shape = shrunk(standard.T @ standard / len(errors), errors.shape[1] / sum(errors.shape))
    scale = 1 if posterior_gaps is None or posterior_gaps.sum() <= 0 else squares.sum() / posterior_gaps.sum()
    return DurationModel(shape, knees[best], np.full(1, scale, float))


def infer_duration_model(vectors: Floats, speakers: ArrayLike, seconds: Floats, traces: Floats) -> DurationModel:
    """With no copies, from how much further a speaker's shorter recordings stray than their longer ones.

    The shape is that of the scatter within speakers. ``traces`` (N,) of the extractor's own covariances are scaled
    by the same reasoning, and are left as they are if it shows nothing.
    """
    _, model_index, counts = np.unique(speakers, return_inverse=True, return_counts=True)
    deviations, count = vectors - group_means(vectors, model_index, counts)[model_index], counts[model_index]
    squares = np.vecdot(deviations, deviations)

    def slope(sizes: Floats) -> float:
        """E|xᵢ − x̄|² = (1 − 2 / n) vᵢ + v̄ / n, where vᵢ = tr W + slope · sizeᵢ, fitted about each speaker's mean."""
        own = (sizes - (np.bincount(model_index, sizes) / counts)[model_index]) * (1 - 2 / count)
        if (spread := own @ own) <= 1e-12 * (sizes @ sizes):
            return 0
        about = squares - (np.bincount(model_index, squares) / counts)[model_index]
        found = own @ about / spread
        return float(found) if found * spread > _LEAST_SURE * np.linalg.norm(own * (about - found * own)) else 0

    scatter = shrunk(deviations.T @ deviations, vectors.shape[1] / sum(vectors.shape))
    shape = scatter * (slope(1 / (seconds + _PLAIN_KNEE)) / (np.trace(scatter) or 1))
    return DurationModel(shape, np.full(1, _PLAIN_KNEE), np.full(1, slope(traces) or 1.0))
