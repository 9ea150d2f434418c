"""Model the error of an embedding of little speech, as learned from crops. It applies to any extractor.

    S(d) = shape / (d + knee),   for d seconds of speech

The knee lets the error level off for very short speech, as it does for an extractor with a prior. A crop of d seconds
is part of its parent of D seconds, so their difference has covariance S(d) − S(D) and not the sum.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from earwitness.backend.scatter import group_means, shrunk
from earwitness.backend.uncertainty import Scaled
from earwitness.runtime.arrays import Fitted, Floats

_PLAIN_KNEE = 1.0  # seconds; without crops, the data are too noisy to fit it
_LEAST_SIGNIFICANCE = 2  # standard errors


@dataclass(frozen=True, eq=False)
class DurationModel(Fitted):
    """A duration model gives the covariance of an embedding's error from its seconds of speech.

    Attributes:
        shape: The numerator of S(d), with shape (D, D).
        knee: The seconds added to the duration (1,).
        posterior_scale: A factor (1,) for an extractor's posterior covariance. That posterior treats frames as
            independent, which they are not, so it is too narrow as it stands.
    """

    shape: Floats
    knee: Floats
    posterior_scale: Floats

    @classmethod
    def none(cls, size: int) -> Self:
        """Return a model under which every embedding is certain."""
        return cls(np.zeros((size, size)), np.ones(1), np.ones(1))

    def __call__(self, vectors: Floats, seconds: Floats) -> Scaled:
        """Attach to the vectors (N, D) the covariances of their durations (N,)."""
        return Scaled(vectors, self.shape, 1 / (seconds + self.knee))


@dataclass(frozen=True, eq=False)
class Drift(Fitted):
    """Drift is the bias, `direction` (D,) / (d + 1), by which a neural encoder moves all speech of d seconds."""

    direction: Floats

    @classmethod
    def of(cls, errors: Floats, seconds: Floats, parent_seconds: Floats) -> Self:
        """Fit by least squares to `errors` (N, D), each a crop's embedding minus its parent's."""
        shares = 1 / (seconds + _PLAIN_KNEE) - 1 / (parent_seconds + _PLAIN_KNEE)
        return cls(shares @ errors / (shares @ shares))

    def __call__(self, vectors: Floats, seconds: Floats) -> Floats:
        """Subtract the drift from the vectors (N, D), given their durations (N,)."""
        return vectors - (self.direction / (seconds[:, None] + _PLAIN_KNEE)).astype(vectors.dtype)


def train_duration_model(
    errors: Floats, seconds: Floats, parent_seconds: Floats, posterior_gaps: Floats | None = None
) -> DurationModel:
    """Fit a duration model by moments to `errors` (N, D), each a crop's embedding minus its parent's.

    The knee is the one under which the errors' sizes are likeliest. `posterior_gaps` (N,) are the traces of each crop's
    posterior covariance minus its parent's. The shape is shrunk as by a prior worth D crops.
    """
    squares = np.vecdot(errors, errors).astype(np.float64)
    knees = np.geomspace(0.01, 100, 161)[:, None]
    shares = 1 / (seconds + knees) - 1 / (parent_seconds + knees)
    best = (np.log((squares / shares).mean(axis=1)) + np.log(shares).mean(axis=1)).argmin()
    standard = errors / np.sqrt(shares[best])[:, None]
    shape = shrunk(standard.T @ standard / len(errors), errors.shape[1] / sum(errors.shape))
    scale = 1 if posterior_gaps is None or posterior_gaps.sum() <= 0 else squares.sum() / posterior_gaps.sum()
    return DurationModel(shape, knees[best], np.full(1, scale, float))


def infer_duration_model(vectors: Floats, speakers: ArrayLike, seconds: Floats, traces: Floats) -> DurationModel:
    """Fit a duration model without crops, from how much more a speaker's short recordings vary than their long ones.

    The shape is that of the within-speaker scatter. The `traces` (N,) of the extractor's posterior covariances are
    scaled by the same regression, and are left as they are if its slope is not significant.
    """
    _, speaker_index, counts = np.unique(speakers, return_inverse=True, return_counts=True)
    deviations, count = vectors - group_means(vectors, speaker_index, counts)[speaker_index], counts[speaker_index]
    squares = np.vecdot(deviations, deviations)

    def slope(sizes: Floats) -> float:
        """Regress the squared deviations on `sizes` within speakers, and return the slope, or 0 if insignificant.

            E|xᵢ − x̄|² = (1 − 2 / n) vᵢ + v̄ / n,    vᵢ = tr W + slope · sizeᵢ

        Here x̄ and v̄ are means over the speaker's n recordings.
        """
        regressor = (sizes - (np.bincount(speaker_index, sizes) / counts)[speaker_index]) * (1 - 2 / count)
        if (spread := regressor @ regressor) <= 1e-12 * (sizes @ sizes):
            return 0
        response = squares - (np.bincount(speaker_index, squares) / counts)[speaker_index]
        found = regressor @ response / spread
        noise = np.linalg.norm(regressor * (response - found * regressor))
        return float(found) if found * spread > _LEAST_SIGNIFICANCE * noise else 0

    scatter = shrunk(deviations.T @ deviations, vectors.shape[1] / sum(vectors.shape))
    shape = scatter * (slope(1 / (seconds + _PLAIN_KNEE)) / (np.trace(scatter) or 1))
    return DurationModel(shape, np.full(1, _PLAIN_KNEE), np.full(1, slope(traces) or 1.0))
