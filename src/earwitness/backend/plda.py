"""Define Gaussian PLDA, and train it by EM.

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
    """A PLDA model describes vectors as x = μ + Φ y + ε, with y for the speaker and ε for the recording.

    Attributes:
        mean: μ, with shape (D,).
        loadings: Φ, with shape (D, K).
        within: W, the covariance of ε, with shape (D, D).
    """

    mean: Floats
    loadings: Floats
    within: Floats

    @cached_property
    def between(self) -> Floats:
        """Return the between-speaker covariance B = Φ Φᵀ, with shape (D, D)."""
        return self.loadings @ self.loadings.T

    @cached_property
    def diagonal(self) -> tuple[Floats, Floats]:
        """Return ψ (K,) and A (D, K), such that u = Aᵀ (x − μ) has B = diag(ψ) and W = I.

        The other D − K directions say nothing about the speaker.
        """
        spread, basis = diagonalise(self.between, self.within)
        rank = self.loadings.shape[1]
        return spread[:rank], basis[:, :rank]

    def sample(self, counts: Integers, rng: np.random.Generator) -> tuple[Floats, Integers]:
        """Draw vectors from the model.

        Args:
            counts: How many vectors to draw for each speaker (S,).
            rng: The source of randomness.

        Returns:
            The vectors (N, D), and the index of each one's speaker (N,).
        """
        speakers = np.repeat(np.arange(len(counts)), counts)
        offsets = rng.standard_normal((len(counts), self.loadings.shape[1])) @ self.loadings.T
        return offsets[speakers] + rng.multivariate_normal(self.mean, self.within, len(speakers)), speakers


def train_plda(scatter: Scatter, rank: int = 0, iterations: int = 10, prior_speakers: float = 0) -> Plda:
    """Fit a PLDA model by EM, then shrink B and W toward multiples of the identity.

    With few speakers, B and W mostly reflect sampling noise and the training channels. The shrinkage is that of a
    prior, so it fades as the corpus grows.

    Args:
        scatter: The statistics of the training vectors.
        rank: The number of speaker factors. 0 gives the two-covariance model.
        iterations: The number of EM steps.
        prior_speakers: How many speakers the prior is worth. 0 turns shrinkage off.

    Returns:
        The fitted model.
    """
    size = scatter.means.shape[1]
    rank = min(rank or size, size)
    plda = of_rank(scatter.centre, scatter.between, shrunk(scatter.within, 0), rank)
    for _ in range(iterations):
        plda = em_step(plda, scatter)
    weight = scatter.shrinkage(prior_speakers)
    return of_rank(plda.mean, shrunk(plda.between, weight), shrunk(plda.within, weight), rank)


def em_step(plda: Plda, scatter: Scatter) -> Plda:
    """Run one step of EM with minimum divergence, in O(S D² + D³) operations.

    Speaker s has nₛ recordings that sum to fₛ about μ. Rotating y so that Φᵀ W⁻¹ Φ = diag(ψ) makes every posterior
    diagonal:

        cov yₛ = (I + nₛ diag ψ)⁻¹            ŷₛ = (cov yₛ) Φᵀ W⁻¹ fₛ             (S, K)
        Φ ← (Σ fₛ ŷₛᵀ) (Σ nₛ E[yₛ yₛᵀ])⁻¹     W ← (Σ x xᵀ − Φ Σ ŷₛ fₛᵀ) / N
        Φ ← Φ chol(mean E[yₛ yₛᵀ])
    """
    counts, offsets = scatter.counts[:, None], scatter.means - plda.mean
    sums = counts * offsets
    spread, basis = plda.diagonal
    variances = 1 / (1 + counts * spread)
    factors = variances * (sums @ basis) * np.sqrt(spread)

    cross = sums.T @ factors
    moment = factors.T @ (counts * factors) + np.diag((counts * variances).sum(axis=0))
    loadings = np.linalg.solve(moment, cross.T).T
    within = (scatter.residual + sums.T @ offsets - loadings @ cross.T) / counts.sum()

    prior = (factors.T @ factors + np.diag(variances.sum(axis=0))) / len(factors)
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
    within = _floored_difference(shrunk(scatter.within, within_weight), shrunk(in_within, within_weight))
    in_between = np.mean(1 / counts) * within + np.mean(scales / counts) * vectors.shape
    between = _floored_difference(shrunk(scatter.between, weight), shrunk(in_between, weight))
    return of_rank(scatter.centre, between, within, min(rank or len(within), len(within)))


def _floored_difference(covariance: Floats, part: Floats) -> Floats:
    """Subtract `part` from `covariance`, but leave at least a tenth of the covariance in every direction."""
    shares, basis = diagonalise(part, covariance)
    root = covariance @ basis
    return root * np.maximum(1 - shares, 0.1) @ root.T


def of_rank(mean: Floats, between: Floats, within: Floats, rank: int) -> Plda:
    """Make a PLDA model from the `rank` directions where B is largest against W: Φ = W A diag(ψ)^½."""
    spread, basis = diagonalise(between, within)
    return Plda(mean, within @ basis[:, :rank] * np.sqrt(spread[:rank]), within)
