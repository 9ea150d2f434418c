"""Factor analysis of Baum-Welch statistics: the posterior of a latent vector, and EM's update.

A recording's component means are μ꜀ + Σ꜀^½ T꜀ w, with w ~ N(0, I). Given whitened statistics n꜀ and f꜀,

    L = I + Σ꜀ n꜀ T꜀ᵀ T꜀        b = Σ꜀ T꜀ᵀ f꜀        w | recording ~ N(L⁻¹ b, L⁻¹)

Every sum over components or recordings is one matrix product for a whole batch.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from earwitness import packed
from earwitness.arrays import Fitted, Floats, Sums
from earwitness.extractors.statistics import Statistics
from earwitness.parallel import even_slices, for_each, sum_shards

_COMPONENTS_A_TASK = 32


@dataclass(frozen=True, eq=False)
class Posterior:
    """Of N recordings: ``means`` (N, R), packed ``covariances`` (N, P) if asked for, and ``gains`` (N,).

    A gain is ½ bᵀ L⁻¹ b − ½ log|L|, by which the log marginal likelihood exceeds the UBM's alone.
    """

    means: Floats
    covariances: Floats | None
    gains: Floats


@dataclass(frozen=True, eq=False)
class SubspaceSums(Sums):
    """Sums over recordings i, with Mᵢ = E[w wᵀ] packed.

    weighted   (C, P)      Σᵢ nᵢ꜀ Mᵢ
    cross      (C, D, R)   Σᵢ fᵢ꜀ E[w]ᵀ
    moment     (P,)        Σᵢ Mᵢ
    """

    weighted: Floats
    cross: Floats
    moment: Floats
    recordings: int
    gain: float


@dataclass(frozen=True, eq=False)
class Subspace(Fitted):
    """``loadings`` is T (C, D, R), in the UBM's whitened space. The arithmetic follows its type."""

    loadings: Floats

    @property
    def rank(self) -> int:
        return self.loadings.shape[2]

    @cached_property
    def gram(self) -> Floats:
        """T꜀ᵀ T꜀, packed: (C, P)."""
        gram = np.zeros((len(self.loadings), packed.packed_size(self.rank)), self.loadings.dtype)
        parts = even_slices(len(gram), _COMPONENTS_A_TASK)
        for_each(lambda part: packed.add_products(gram[part], self.loadings[part]), parts)
        return gram

    def prepared(self) -> Self:
        """Make ``gram`` now, on all cores, rather than in whichever threads first need it."""
        _ = self.gram
        return self

    def factors(self, counts: Floats) -> Floats:
        """The packed Cholesky factors of L (N, P), which depend on the counts (N, C) alone."""
        matrices = counts.astype(self.loadings.dtype, copy=False) @ self.gram
        matrices[:, packed.diagonal(matrices)] += 1
        packed.factorise(matrices)
        return matrices

    def covariances(self, counts: Floats) -> Floats:
        """L⁻¹ (N, R, R). Counts take far less room than covariances, so they are what embeddings keep."""
        packed.invert(matrices := self.factors(counts))
        return packed.unpack(matrices)

    def posterior(self, statistics: Statistics, covariances: bool = False) -> Posterior:
        """Costs C R² + 2 C D R + R³ / 3 operations a recording, and 2 R³ / 3 more for the covariance."""
        dtype = self.loadings.dtype
        matrices = self.factors(statistics.counts)
        linear = _flat(statistics.first, dtype) @ self.loadings.reshape(-1, self.rank)
        means = linear.copy()
        packed.solve(matrices, means[:, None])
        gains = np.vecdot(means, linear) / 2 - np.log(matrices[:, packed.diagonal(matrices)]).sum(axis=1)
        if covariances:
            packed.invert(matrices)
        return Posterior(means, matrices if covariances else None, gains)

    def sums(self, statistics: Statistics) -> SubspaceSums:
        """The E-step."""
        posterior, dtype = self.posterior(statistics, covariances=True), self.loadings.dtype
        moments = posterior.covariances
        assert moments is not None
        packed.add_products(moments, posterior.means[:, None])
        return SubspaceSums(
            weighted=statistics.counts.astype(dtype, copy=False).T @ moments,
            cross=(_flat(statistics.first, dtype).T @ posterior.means).reshape(self.loadings.shape),
            moment=(np.ones(len(moments), dtype) @ moments).astype(np.float64),
            recordings=len(statistics),
            gain=float(posterior.gains.sum(dtype=np.float64)),
        )


def maximise(sums: SubspaceSums, ridge: float = 0) -> Floats:
    """T꜀ = cross꜀ (weighted꜀ + ridge I)⁻¹: (C, D, R).

    The ridge is the precision of a Gaussian prior on each loading, and is worth that many frames. It holds
    back the components that few frames visit.
    """
    loadings = sums.cross.copy()

    def solve(part: slice) -> None:
        matrices = sums.weighted[part].copy()
        diagonal = packed.diagonal(matrices)
        matrices[:, diagonal] += ridge + 1e-6 * matrices[:, diagonal].mean(axis=1, keepdims=True) + 1e-12
        packed.factorise(matrices)
        packed.solve(matrices, loadings[part])

    for_each(solve, even_slices(len(loadings), _COMPONENTS_A_TASK))
    return loadings


def standard_basis(loadings: Floats, moment: Floats, weights: Floats) -> Floats:
    """Minimum divergence, then orthogonalisation, as one change of basis (R, R).

    With the average posterior moment K Kᵀ (R, R), T ← T K makes the prior N(0, I) fit the data. A rotation,
    which leaves T Tᵀ as it is, then makes Σ꜀ weights꜀ T꜀ᵀ T꜀ diagonal, with its entries falling.
    """
    parts, rank = even_slices(len(loadings), _COMPONENTS_A_TASK), loadings.shape[2]
    scales = np.sqrt(weights).astype(loadings.dtype)[:, None, None]

    def inner_products(part: slice) -> Floats:
        scaled = (loadings[part] * scales[part]).reshape(-1, rank)
        return (scaled.T @ scaled).astype(np.float64)

    root = np.linalg.cholesky(moment)
    rotation = np.linalg.eigh(root.T @ sum_shards(inner_products, parts) @ root)[1][:, ::-1]
    return (root @ rotation).astype(loadings.dtype)


def rebased(loadings: Floats, basis: Floats) -> Subspace:
    """T꜀ · basis."""
    out, rank = np.empty_like(loadings), len(basis)
    for_each(
        lambda part: np.matmul(loadings[part].reshape(-1, rank), basis, out=out[part].reshape(-1, rank)),
        even_slices(len(loadings), _COMPONENTS_A_TASK),
    )
    return Subspace(out)


def _flat(first: Floats, dtype: np.dtype) -> Floats:
    return first.reshape(len(first), -1).astype(dtype, copy=False)
