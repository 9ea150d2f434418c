"""Gaussian PLDA: the model, and its training by EM.

    x = μ + Φ y + ε,    y ~ N(0, I) once a speaker,    ε ~ N(0, W) once a recording

B = Φ Φᵀ is the between-speaker covariance. With a square Φ this is the two-covariance model.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from earwitness.backend.scatter import Scatter, diagonalise, shrunk
from earwitness.backend.uncertainty import Scaled
from earwitness.runtime.arrays import Fitted, Floats, Integers


@dataclass(frozen=True, eq=False)
class Plda(Fitted):
    """``mean`` is μ (D,), ``loadings`` is Φ (D, K) and ``within`` is W (D, D)."""

    mean: Floats
    loadings: Floats
    within: Floats

    @cached_property
    def between(self) -> Floats:
        return self.loadings @ self.loadings.T

    @cached_property
    def diagonal(self) -> tuple[Floats, Floats]:
        """ψ (K,) and A (D, K), such that u = Aᵀ (x − μ) has B = diag(ψ) and W = I.

        The other D − K directions say nothing about the speaker.
        """
        spread, basis = diagonalise(self.between, self.within)
        rank = self.loadings.shape[1]
        return spread[:rank], basis[:, :rank]

    def sample(self, counts: Integers, rng: np.random.Generator) -> tuple[Floats, Integers]:
        """Draw ``counts[s]`` vectors for each speaker s. Returns the vectors and their speakers."""
        speakers = np.repeat(np.arange(len(counts)), counts)
        voices = rng.standard_normal((len(counts), self.loadings.shape[1])) @ self.loadings.T
        return voices[speakers] + rng.multivariate_normal(self.mean, self.within, len(speakers)), speakers


def train_plda(scatter: Scatter, rank: int = 0, iterations: int = 10, prior_speakers: float = 0) -> Plda:
    """Fit by EM, then shrink B and W toward multiples of the identity. Rank 0 gives the two-covariance model.

    With few speakers, B and W are mostly sampling noise and the training channels. The shrinkage is that of
    a prior worth ``prior_speakers`` speakers, so it fades as the corpus grows.
    """
    size = scatter.means.shape[1]
    rank = min(rank or size, size)
    plda = of_rank(scatter.centre, scatter.between, shrunk(scatter.within, 0), rank)
    for _ in range(iterations):
        plda = em_step(plda, scatter)
    weight = scatter.shrinkage(prior_speakers)
    return of_rank(plda.mean, shrunk(plda.between, weight), shrunk(plda.within, weight), rank)


def em_step(plda: Plda, scatter: Scatter) -> Plda:
    """One step of EM with minimum divergence, in O(S D² + D³).

    Speaker s has nₛ recordings that sum to fₛ about μ. Rotating y so that Φᵀ W⁻¹ Φ = diag(ψ) makes
    every posterior diagonal:

        cov yₛ = (I + nₛ diag ψ)⁻¹            ŷₛ = (cov yₛ) Φᵀ W⁻¹ fₛ             (S, K)
        Φ ← (Σ fₛ ŷₛᵀ) (Σ nₛ E[yₛ yₛᵀ])⁻¹     W ← (Σ x xᵀ − Φ Σ ŷₛ fₛᵀ) / N
        Φ ← Φ chol(mean E[yₛ yₛᵀ])
    """
    counts, offsets = scatter.counts[:, None], scatter.means - plda.mean
    sums = counts * offsets
    spread, basis = plda.diagonal
    variances = 1 / (1 + counts * spread)
    voices = variances * (sums @ basis) * np.sqrt(spread)

    cross = sums.T @ voices
    moment = voices.T @ (counts * voices) + np.diag((counts * variances).sum(axis=0))
    loadings = np.linalg.solve(moment, cross.T).T
    within = (scatter.residual + sums.T @ offsets - loadings @ cross.T) / counts.sum()

    prior = (voices.T @ voices + np.diag(variances.sum(axis=0))) / len(voices)
    return Plda(plda.mean, loadings @ np.linalg.cholesky(prior), shrunk((within + within.T) / 2, 0))


def train_residual_plda(vectors: Scaled, speakers: ArrayLike, rank: int = 0, prior_speakers: float = 0) -> Plda:
    """Fit the model whose residual is W + Sᵢ, for vectors with known errors Sᵢ, by moments.

        scatter within speakers   =  W + the mean Sᵢ of the vectors that have partners
        scatter of their means    =  B + the mean over speakers of (W + their mean Sᵢ) / nₛ

    Unlike EM's, these estimates keep their size when few speakers have a second vector. Only those
    speakers count in W's shrinkage.
    """
    scatter = Scatter.of(vectors.means, speakers)
    counts, weight = scatter.counts, scatter.shrinkage(prior_speakers)
    within_weight = prior_speakers / (prior_speakers + np.count_nonzero(counts > 1))
    scales = np.bincount(np.unique(speakers, return_inverse=True)[1], vectors.scales) / counts
    in_within = np.average(scales, weights=counts - 1) * vectors.shape
    within = _less(shrunk(scatter.within, within_weight), shrunk(in_within, within_weight))
    in_between = np.mean(1 / counts) * within + np.mean(scales / counts) * vectors.shape
    between = _less(shrunk(scatter.between, weight), shrunk(in_between, weight))
    return of_rank(scatter.centre, between, within, min(rank or len(within), len(within)))


def _less(covariance: Floats, part: Floats) -> Floats:
    """The difference, but with at least a tenth of the covariance left in every direction."""
    shares, basis = diagonalise(part, covariance)
    root = covariance @ basis
    return root * np.maximum(1 - shares, 0.1) @ root.T


def of_rank(mean: Floats, between: Floats, within: Floats, rank: int) -> Plda:
    """Keep the directions where B is largest against W: Φ = W A diag(ψ)^½."""
    spread, basis = diagonalise(between, within)
    return Plda(mean, within @ basis[:, :rank] * np.sqrt(spread[:rank]), within)
