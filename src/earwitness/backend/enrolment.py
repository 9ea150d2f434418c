"""Enrolment from uncertain recordings.

Recordings xᵢ of one speaker, each with covariance W + Sᵢ about the voice, say what one vector x̄ with
covariance N does:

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
from earwitness.runtime.devices import to_host

STEPS_AN_OCTAVE = 4


@dataclass(frozen=True, eq=False)
class Enrolled:
    """M models in ``groups`` (M,), counted from 0. ``pooled(rows)`` gives one group's x̄ (K, D) and N (D, D)."""

    groups: Integers
    pooled: Callable[[Integers], tuple[Floats, Floats]]

    def posterior(self, rows: Integers, plda: Plda) -> tuple[Floats, Floats]:
        """The voices of one group's models are N(m, P)."""
        averages, noise = self.pooled(rows)
        gain, spread = voice_posterior(plda, noise)
        return plda.mean + (averages - plda.mean) @ gain, spread


def voice_posterior(plda: Plda, noise: Floats) -> tuple[Floats, Floats]:
    """The gain (B + N)⁻¹ B, and P. This form allows a singular B.

    m = μ + B (B + N)⁻¹ (x̄ − μ)        P = B − B (B + N)⁻¹ B
    """
    gain = np.linalg.solve(plda.between + noise, plda.between)
    return gain, plda.between - plda.between @ gain


def enrol_certain(plda: Plda, models: Floats) -> Enrolled:
    """Each model is one certain vector, as in the paper."""
    return Enrolled(np.zeros(len(models), int), lambda rows: (models[rows], plda.within))


def enrol_exactly(plda: Plda, recordings: Uncertain, model_index: Integers) -> Enrolled:
    """Each model is a group of its own, so scoring costs a factorisation a trial."""
    members = indices_by_label(model_index)

    def pooled(rows: Integers) -> tuple[Floats, Floats]:
        precision, weighted = np.zeros_like(plda.within), np.zeros_like(plda.mean)
        for row in members[rows[0]]:
            own = np.linalg.inv(plda.within + to_host(recordings.covariances(np.array([row])))[0])
            precision, weighted = precision + own, weighted + own @ recordings.means[row]
        noise = np.linalg.inv(precision)
        return (noise @ weighted)[None], noise

    return Enrolled(np.arange(len(members)), pooled)


class Pooled(NamedTuple):
    """Each model's x̄ (M, D), and its N as (W + ``scales`` · shape) / ``counts``. Equal N make one of the ``groups``."""

    averages: Floats
    counts: Integers
    scales: Floats
    groups: Integers


def pool(plda: Plda, recordings: Scaled, model_index: Integers, diagonal: tuple[Floats, Floats], steps: int) -> Pooled:
    """x̄ is exact. N's scale is on a grid of ``steps`` an octave, and chosen to keep the mean precision.

    In the ``diagonal`` basis, where W = I and the shape is diag(λ), a recording's precisions are 1 / (1 + sᵢ λ).
    """
    (spread, basis), counts = diagonal, np.bincount(model_index)
    if counts.max() == 1:
        averages = recordings.means[np.argsort(model_index)]
    else:
        weights = 1 / (1 + recordings.scales[:, None] * spread)
        averages = group_means(weights * (recordings.means @ basis), model_index, counts) / group_means(
            weights, model_index, counts
        )
        averages = averages @ basis.T @ plda.within

    typical = max(spread.mean(), 1e-300)
    places = np.round(-np.log2(np.bincount(model_index, 1 / (1 + recordings.scales * typical)) / counts) * steps)
    groups = np.unique(places * (counts.max() + 1) + counts, return_inverse=True)[1]
    return Pooled(averages, counts, (2 ** (places / steps) - 1) / typical, groups)


def enrol_rounded(plda: Plda, recordings: Scaled, model_index: Integers, steps: int = STEPS_AN_OCTAVE) -> Enrolled:
    diagonal = diagonalise(recordings.shape, plda.within)
    averages, counts, scales, groups = pool(plda, recordings, model_index, diagonal, steps)
    return Enrolled(
        groups, lambda rows: (averages[rows], (plda.within + scales[rows[0]] * recordings.shape) / counts[rows[0]])
    )
