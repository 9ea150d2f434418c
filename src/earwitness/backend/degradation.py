"""Predict how noise, a line or a codec has moved an embedding, as learned from clean and degraded pairs.

Saeidi and Alku's oracle gives a noisy embedding the uncertainty (w − w*)², where w* is the clean recording's. In use
w* is unknown, but the embedding itself shows its condition. With u the embedding's direction from the centre, and u*
the clean recording's, a `Perceptron` learns from u both the shift and the size of the whole error:

    Δ ≈ u − u*        e ≈ |u − u*|²        S = shape · (1 / (d + knee) + scale · e)

The error takes the duration model's shape, so every covariance is still a multiple of one matrix and scoring is fast.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from earwitness.backend.examples import TrainingExamples
from earwitness.backend.perceptron import BATCH, Perceptron, train_perceptron
from earwitness.backend.projection import length_normalise
from earwitness.runtime.arrays import Floats

_LEAST_PAIRS, _MOST_PAIRS = 50, 100_000
_EPOCHS, _LEAST_STEPS, _MOST_STEPS = 30, 100, 1500
_UNITS_A_DIMENSION, _RATE, _DECAY, _NOISE = 1.5, 0.003, 0.7, 0.3
_ERROR_WEIGHT = 4  # which makes the error count in the loss as much as 16 dimensions of the shift do


class Degradations(NamedTuple):
    """The predictions for N embeddings: `errors` e (N,), `shifts` Δ (N, R), and u − Δ at unit length as `restored`."""

    errors: Floats
    shifts: Floats
    restored: Floats


@dataclass(frozen=True, eq=False)
class DegradationModel(Perceptron):
    """The fitted predictor, which is a network from u to [Δ, e].

    Attributes:
        centre: The mean embedding (R,).
        scale: The factor (1,) that takes e to a multiple of the duration model's shape.
    """

    centre: Floats
    scale: Floats

    def predict(self, vectors: Floats) -> Degradations:
        """Predict what has happened to the embeddings (N, R)."""
        directions = length_normalise((vectors - self.centre).astype(np.float32))
        shifts, errors = np.hsplit(self(directions), [-1])
        return Degradations(np.maximum(errors[:, 0], 0), shifts, length_normalise(directions - shifts))


def train_degradation_model(
    recordings: TrainingExamples, centre: Floats, shape: Floats, weight: float
) -> DegradationModel | None:
    """Fit to augmentations and their originals, or return None if there are too few pairs.

    A recording counts by its seconds of speech. `shape` is the duration model's, and `weight` multiplies the predicted
    uncertainty.
    """
    recordings = recordings[recordings.speakers == recordings.people]  # a change of speed is no degradation
    clean, degraded = np.flatnonzero(~recordings.is_augmented), np.flatnonzero(recordings.is_augmented)
    _, in_clean, _ = np.intersect1d(recordings.groups[clean], recordings.groups[degraded], return_indices=True)
    clean, rng = clean[in_clean], np.random.default_rng(0)
    degraded = degraded[np.isin(recordings.groups[degraded], recordings.groups[clean])]
    if len(degraded) < _LEAST_PAIRS or not shape.any():
        return None
    degraded = np.sort(rng.permutation(degraded)[:_MOST_PAIRS])
    originals = clean[recordings.groups[clean].searchsorted(recordings.groups[degraded])]
    unchanged, firsts = np.unique(originals, return_index=True)
    offsets = recordings.vectors[np.r_[degraded, unchanged]] - centre
    directions, size = length_normalise(offsets), len(centre)
    shifts = directions - length_normalise(recordings.vectors[np.r_[originals, unchanged]] - centre)

    seconds = recordings.seconds[np.r_[degraded, degraded[firsts]]]
    steps = np.clip(_EPOCHS * len(seconds) // BATCH, _LEAST_STEPS, _MOST_STEPS)
    batches = rng.choice(len(seconds), (steps, BATCH), p=seconds / seconds.sum())
    gains = np.array([np.sqrt(size)] * size + [_ERROR_WEIGHT], np.float32)  # which give u's terms unit variance
    inputs, targets = directions * gains[:-1], np.column_stack([shifts, np.vecdot(shifts, shifts)]) * gains
    units = round(_UNITS_A_DIMENSION * size)
    fit = train_perceptron(inputs, targets, batches, rng, units=units, rate=_RATE, decay=_DECAY, noise=_NOISE)
    scale = np.array([weight * np.vecdot(offsets, offsets).mean() / np.trace(shape)])
    return DegradationModel(fit.hidden * gains[0], fit.biases, fit.output / gains, fit.offsets / gains, centre, scale)
