"""Factor analysis of Baum-Welch statistics: the posterior of a latent vector, and EM's update.

A recording's component means are μ꜀ + Σ꜀^½ T꜀ w, with w ~ N(0, I). Given whitened statistics n꜀ and f꜀,

    L = I + Σ꜀ n꜀ T꜀ᵀ T꜀        b = Σ꜀ T꜀ᵀ f꜀        w | recording ~ N(L⁻¹ b, L⁻¹)

Every sum over components or recordings is one matrix product for a whole batch.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from earwitness import packed
from earwitness.arrays import Fitted, Floats, Integers, Sums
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
    moment     (blocks, P) Σ M over the draws of each block's factor, as far as that block
    draws      (blocks,)   how many there are: recordings, or in JFA the groups that share a factor
    """

    weighted: Floats
    cross: Floats
    moment: Floats
    draws: Integers
    gain: float


@dataclass(frozen=True, eq=False)
class Subspace(Fitted):
    """``loadings`` is T (C, D, R), in the UBM's whitened space. The arithmetic follows its type."""

    loadings: Floats

    @property
    def rank(self) -> int:
        return self.loadings.shape[2]

    @property
    def blocks(self) -> list[slice]:
        """The parts of w that have priors of their own."""
        return [slice(0, self.rank)]

    @property
    def size(self) -> int:
        """How many leading factors make the embedding."""
        return self.rank

    @cached_property
    def gram(self) -> Floats:
        """T꜀ᵀ T꜀, packed: (C, P)."""
        gram = np.zeros((len(self.loadings), packed.packed_size(self.rank)), self.loadings.dtype)
        parts = even_slices(len(gram), _COMPONENTS_A_TASK)
        for_each(lambda part: packed.add_products(gram[part], self.loadings[part]), parts)
        return gram

    def prepared(self, to_train: bool = False) -> Self:
        """Make ``gram`` now, on all cores, rather than in whichever threads first need it."""
        _ = self.gram
        return self

    def in_half_precision(self) -> Self:
        """Rounded so that a model file can hold it in half the room, with no loss."""
        return replace(self, loadings=self.loadings.astype(np.float16).astype(self.loadings.dtype))

    def factors(self, counts: Floats) -> Floats:
        """The packed Cholesky factors of L (N, P), which depend on the counts (N, C) alone."""
        matrices = counts.astype(self.loadings.dtype, copy=False) @ self.gram
        matrices[:, packed.diagonal(matrices)] += 1
        packed.factorise(matrices)
        return matrices

    def covariances(self, counts: Floats) -> Floats:
        """The embedding's part of L⁻¹ (N, size, size). Embeddings keep counts, which take far less room."""
        packed.invert(matrices := self.factors(counts))
        return packed.unpack(matrices, self.size)

    def linear(self, statistics: Statistics) -> Floats:
        """b (N, R)."""
        return _flat(statistics.first, self.loadings.dtype) @ self.loadings.reshape(-1, self.rank)

    def cross(self, statistics: Statistics, means: Floats) -> Floats:
        """Σᵢ fᵢ꜀ E[w]ᵀ (C, D, R)."""
        return (_flat(statistics.first, self.loadings.dtype).T @ means).reshape(self.loadings.shape)

    def posterior(self, statistics: Statistics, covariances: bool = False) -> Posterior:
        """Costs C R² + 2 C D R + R³ / 3 operations a recording, and 2 R³ / 3 more for the covariance."""
        matrices, linear = self.factors(statistics.counts), self.linear(statistics)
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
            cross=self.cross(statistics, posterior.means),
            moment=(np.ones((1, len(moments)), dtype) @ moments).astype(np.float64),
            draws=np.array([len(statistics)]),
            gain=float(posterior.gains.sum(dtype=np.float64)),
        )

    def basis(self, loadings: Floats, sums: SubspaceSums, weights: Floats) -> Floats:
        """The ``standard_basis`` of every block, for the loadings that these sums gave: (R, R).

        Where a block's factor w follows the earlier ones a, as w ≈ G a, that part of it is handed to them.
        Without this, EM takes hundreds of steps to clear JFA's V of what belongs in U.
        """
        basis = np.zeros((self.rank, self.rank), loadings.dtype)
        for block, moment in zip(self.blocks, packed.unpack(sums.moment / sums.draws[:, None]), strict=True):
            earlier = slice(0, block.start)
            slope = np.linalg.solve(moment[earlier, earlier], moment[earlier, block]).T
            basis[block, earlier] = slope @ basis[earlier, earlier]
            residual = moment[block, block] - slope @ moment[earlier, block]
            basis[block, block] = standard_basis(loadings[..., block], residual, weights)
        return basis

    def rebased(self, loadings: Floats, basis: Floats) -> Self:
        """A subspace of this kind, with loadings꜀ · basis."""
        out = np.empty_like(loadings)
        for_each(
            lambda part: np.matmul(loadings[part].reshape(-1, self.rank), basis, out=out[part].reshape(-1, self.rank)),
            even_slices(len(loadings), _COMPONENTS_A_TASK),
        )
        return replace(self, loadings=out)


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


def _flat(first: Floats, dtype: np.dtype) -> Floats:
    return first.reshape(len(first), -1).astype(dtype, copy=False)
