"""Predict how far noise, a line or a codec has moved an embedding, as learned from clean and degraded pairs.

Saeidi and Alku's oracle gives a noisy embedding the uncertainty (w − w*)², where w* is the clean recording's. In use
w* is unknown, but the embedding itself shows its condition, so the size of that error can be predicted from it. With u
the embedding's direction from the centre, and c = Uᵀ u its coordinates, from the direction that conditions move most
to that which they move least:

    |u − u*|² ≈ max(0, [c, c², 1 / (d + 1), 1] · weights)        S = shape · (1 / (d + knee) + scale · |u − u*|²)

The error takes the duration model's shape, so every covariance is still a multiple of one matrix and scoring is fast.
"""

from dataclasses import dataclass

import numpy as np

from earwitness.backend.examples import TrainingExamples
from earwitness.backend.projection import length_normalise
from earwitness.runtime.arrays import Fitted, Floats

_LEAST_PAIRS, _MOST_PAIRS = 50, 30_000
_RIDGE = 0.1  # in recordings


@dataclass(frozen=True, eq=False)
class DegradationModel(Fitted):
    """The fitted predictor.

    Attributes:
        centre: The mean embedding (R,).
        directions: U, of shape (R, R).
        weights: The regression's weights (2 R + 2,).
        scale: The factor (1,) that takes |u − u*|² to a multiple of the duration model's shape.
    """

    centre: Floats
    directions: Floats
    weights: Floats
    scale: Floats

    def __call__(self, vectors: Floats, seconds: Floats) -> tuple[Floats, Floats]:
        """Return each embedding's predicted |u − u*|² (N,), and its coordinates c (N, R)."""
        coordinates = length_normalise((vectors - self.centre).astype(np.float32)) @ self.directions
        linear, quadratic, (by_duration, constant) = np.split(self.weights, [len(self.centre), -2])
        errors = coordinates @ linear + coordinates**2 @ quadratic + by_duration / (seconds + 1) + constant
        return np.maximum(errors, 0), coordinates


def train_degradation_model(
    recordings: TrainingExamples, centre: Floats, shape: Floats, weight: float
) -> DegradationModel | None:
    """Fit by ridge regression to augmentations and their originals, or return None if there are too few pairs.

    `shape` is the duration model's, and `weight` multiplies the predicted uncertainty.
    """
    clean, degraded = np.flatnonzero(~recordings.is_augmented), np.flatnonzero(recordings.is_augmented)
    _, in_clean, _ = np.intersect1d(recordings.groups[clean], recordings.groups[degraded], return_indices=True)
    clean = clean[in_clean]
    degraded = degraded[np.isin(recordings.groups[degraded], recordings.groups[clean])]
    if len(degraded) < _LEAST_PAIRS or not shape.any():
        return None
    degraded = np.random.default_rng(0).permutation(degraded)[:_MOST_PAIRS]
    originals = clean[recordings.groups[clean].searchsorted(recordings.groups[degraded])]
    rows = np.concatenate([degraded, np.unique(originals)])
    offsets = recordings.vectors[rows] - centre
    units = length_normalise(offsets)
    changes = units[: len(degraded)] - length_normalise(recordings.vectors[originals] - centre)

    directions = np.linalg.eigh(changes.T @ changes)[1][:, ::-1]
    coordinates = units @ directions
    design = np.column_stack([coordinates, coordinates**2, 1 / (recordings.seconds[rows] + 1), np.ones(len(rows))])
    errors = np.pad(np.vecdot(changes, changes), (0, len(rows) - len(degraded)))
    weights = np.linalg.solve(design.T @ design + _RIDGE * np.eye(design.shape[1]), design.T @ errors)
    scale = weight * np.vecdot(offsets, offsets).mean() / np.trace(shape)
    return DegradationModel(centre, directions.astype(np.float32), weights.astype(np.float32), np.array([scale]))
