"""Enrol models from uncertain recordings.

Recordings xᵢ of one speaker, each with covariance W + Sᵢ about the speaker's mean, carry the same information as one
vector x̄ with covariance N:

    N = (Σᵢ (W + Sᵢ)⁻¹)⁻¹        x̄ = N Σᵢ (W + Sᵢ)⁻¹ xᵢ

Models that share N share every factorisation in scoring, so they are kept in groups.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from earwitness.backend.plda import Plda
from earwitness.backend.scatter import diagonalise, group_means
from earwitness.backend.uncertainty import Scaled, Uncertain
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.devices import to_host

STEPS_AN_OCTAVE = 4


@dataclass(frozen=True, eq=False)
class Enrolled:
    """This class holds M models in `groups` (M,), which are counted from 0.

    `pooled(rows)` returns x̄ (K, D) and N (D, D) for K models of one group.
    """

    groups: Integers
    pooled: Callable[[Integers], tuple[Floats, Floats]]

    def posterior(self, rows: Integers, plda: Plda) -> tuple[Floats, Floats]:
        """Return the posterior N(m, P) of the speakers of one group's models, as m (K, D) and P (D, D)."""
        averages, noise = self.pooled(rows)
        gain, spread = speaker_posterior(plda, noise)
        return plda.mean + (averages - plda.mean) @ gain, spread


def speaker_posterior(plda: Plda, noise: Floats) -> tuple[Floats, Floats]:
    """Return the gain (B + N)⁻¹ B and the covariance P of a speaker's posterior N(m, P).

        m = μ + B (B + N)⁻¹ (x̄ − μ)        P = B − B (B + N)⁻¹ B

    This form allows a singular B.
    """
    gain = np.linalg.solve(plda.between + noise, plda.between)
    return gain, plda.between - plda.between @ gain


def enrol_certain(plda: Plda, models: Floats) -> Enrolled:
    """Enrol each model from one vector with no uncertainty, as the paper does."""
    return Enrolled(np.zeros(len(models), int), lambda rows: (models[rows], plda.within))


def enrol_exactly(plda: Plda, recordings: Uncertain, model_index: Integers) -> Enrolled:
    """Enrol each model with its exact N. Every model is then a group, so each trial costs a factorisation."""
    members = indices_by_label(model_index)

    @on_device_thread
    def pooled(rows: Integers) -> tuple[Floats, Floats]:
        precision, weighted = np.zeros_like(plda.within), np.zeros_like(plda.mean)
        for row in members[rows[0]]:
            row_precision = np.linalg.inv(plda.within + to_host(recordings.covariances(np.array([row])))[0])
            precision, weighted = precision + row_precision, weighted + row_precision @ recordings.means[row]
        noise = np.linalg.inv(precision)
        return (noise @ weighted)[None], noise

    return Enrolled(np.arange(len(members)), pooled)


class Pooled(NamedTuple):
    """This class holds each model's x̄ (M, D), and its N as (W + `scales` · shape) / `counts`.

    Models with equal N belong to the same one of the `groups`.
    """

    averages: Floats
    counts: Integers
    scales: Floats
    groups: Integers


def pool(plda: Plda, recordings: Scaled, model_index: Integers, diagonal: tuple[Floats, Floats], steps: int) -> Pooled:
    """Pool each model's recordings into an exact x̄ and a rounded N.

    N's scale is chosen to keep the mean precision, and lies on a grid of `steps` an octave. In the `diagonal` basis,
    where W = I and the shape is diag(λ), a recording's precisions are 1 / (1 + sᵢ λ).
    """
    (spread, basis), counts = diagonal, np.bincount(model_index)
    if counts.max() == 1:
        averages = recordings.means[np.argsort(model_index)]
    else:
        weights = 1 / (1 + recordings.scales[:, None] * spread)
        weighted_means = group_means(weights * (recordings.means @ basis), model_index, counts)
        averages = weighted_means / group_means(weights, model_index, counts) @ basis.T @ plda.within

    typical = max(float(spread.mean()), 1e-300)
    places = np.round(-np.log2(np.bincount(model_index, 1 / (1 + recordings.scales * typical)) / counts) * steps)
    groups = np.unique(places * (counts.max() + 1) + counts, return_inverse=True)[1]
    return Pooled(averages, counts, (2 ** (places / steps) - 1) / typical, groups)


def enrol_rounded(plda: Plda, recordings: Scaled, model_index: Integers, steps: int = STEPS_AN_OCTAVE) -> Enrolled:
    """Enrol the models with N rounded as in `pool`, so that they fall into few groups."""
    diagonal = diagonalise(recordings.shape, plda.within)
    averages, counts, scales, groups = pool(plda, recordings, model_index, diagonal, steps)
    return Enrolled(
        groups, lambda rows: (averages[rows], (plda.within + scales[rows[0]] * recordings.shape) / counts[rows[0]])
    )
