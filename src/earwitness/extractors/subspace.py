"""Factor analysis of Baum-Welch statistics: the posterior of a latent vector, and EM's update.

A recording's component means are μ꜀ + Σ꜀^½ T꜀ w, with w ~ N(0, I). Given whitened statistics n꜀ and f꜀,

    L = I + Σ꜀ n꜀ T꜀ᵀ T꜀        b = Σ꜀ T꜀ᵀ f꜀        w | recording ~ N(L⁻¹ b, L⁻¹)

Every sum over components or recordings is one matrix product for a whole batch. The arithmetic, and what it gives,
are in the type and on the device of the loadings.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from earwitness.extractors.accumulators import Product, SubspaceAccumulators, Terms, component_tasks
from earwitness.extractors.statistics import Statistics
from earwitness.runtime import packed
from earwitness.runtime.arrays import Fitted, Floats
from earwitness.runtime.devices import CPU, current_device, like, namespace, to_device, to_host, total, zeros
from earwitness.runtime.threads import for_each, sum_shards


@dataclass(frozen=True, eq=False)
class Posterior:
    """Of N recordings: ``means`` (N, R), packed ``covariances`` (N, P) if asked for, and ``gains`` (N,).

    A gain is ½ bᵀ L⁻¹ b − ½ log|L|, by which the log marginal likelihood exceeds the UBM's alone.
    """

    means: Floats
    covariances: Floats | None
    gains: Floats


@dataclass(frozen=True, eq=False)
class Subspace(Fitted):
    """``loadings`` is T (C, D, R), in the UBM's whitened space."""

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
        gram = zeros((len(self.loadings), packed.packed_size(self.rank)), self.loadings)
        for_each(lambda part: packed.add_products(gram[part], self.loadings[part]), component_tasks(gram))
        return gram

    def prepared(self, to_train: bool = False) -> Self:
        """On the current device, with ``gram`` made now on all cores and not in whichever threads first need it."""
        own = self
        if (device := current_device()) != CPU:
            own = self._copies.get(device) or replace(self, loadings=to_device(self.loadings))
            self._copies[device] = own
        own._prepare(to_train)
        return own

    def in_half_precision(self) -> Self:
        """Rounded so that a model file can hold it in half the room, with no loss."""
        return replace(self, loadings=self.loadings.astype(np.float16).astype(self.loadings.dtype))

    def factors(self, counts: Floats) -> Floats:
        """The packed Cholesky factors of L (N, P), which depend on the counts (N, C) alone."""
        matrices = like(counts, self.loadings) @ self.gram
        matrices[:, packed.diagonal(matrices)] += 1
        packed.factorise(matrices)
        return matrices

    def covariances(self, counts: Floats) -> Floats:
        """The embedding's part of L⁻¹ (N, size, size), on the current device. Counts take far less room to keep."""
        packed.invert(matrices := self.prepared().factors(counts))
        return packed.unpack(matrices, self.size)

    def linear(self, first: Floats) -> Floats:
        """b (N, R), from the statistics f (N, C, D)."""
        return like(first, self.loadings).reshape(len(first), -1) @ self.loadings.reshape(-1, self.rank)

    def posterior(self, statistics: Statistics, covariances: bool = False) -> Posterior:
        """Costs C R² + 2 C D R + R³ / 3 operations a recording, and 2 R³ / 3 more for the covariance."""
        xp, matrices, linear = namespace(self.loadings), self.factors(statistics.counts), self.linear(statistics.first)
        means = xp.asarray(linear, copy=True, device=linear.device)
        packed.solve(matrices, means[:, None])
        gains = xp.vecdot(means, linear) / 2 - packed.log_roots(matrices)
        if covariances:
            packed.invert(matrices)
        return Posterior(means, matrices if covariances else None, gains)

    def terms(self, statistics: Statistics) -> Terms:
        """The E-step, short of its largest products."""
        statistics = statistics.like(self.loadings)
        posterior = self.posterior(statistics, covariances=True)
        moments = posterior.covariances
        assert moments is not None
        packed.add_products(moments, posterior.means[:, None])
        moment = to_host(like(np.ones((1, len(moments))), moments) @ moments).astype(np.float64)
        weighted = [Product(statistics.counts, moments)]
        return Terms(
            weighted, statistics.first, posterior.means, moment, np.array([len(moments)]), total(posterior.gains)
        )

    def sums(self, statistics: Statistics) -> SubspaceAccumulators:
        """The E-step."""
        return SubspaceAccumulators.of([self.terms(statistics)])

    def basis(self, loadings: Floats, sums: SubspaceAccumulators, weights: Floats) -> Floats:
        """The ``standard_basis`` of every block, for the loadings that these sums gave: (R, R).

        Where a block's factor w follows the earlier ones a, as w ≈ G a, that part of it is handed to them.
        Without this, EM takes hundreds of steps to clear JFA's V of what belongs in U.
        """
        basis = np.zeros((self.rank, self.rank))
        for block, moment in zip(self.blocks, packed.unpack(sums.moment / sums.draws[:, None]), strict=True):
            earlier = slice(0, block.start)
            slope = np.linalg.solve(moment[earlier, earlier], moment[earlier, block]).T
            basis[block, earlier] = slope @ basis[earlier, earlier]
            residual = moment[block, block] - slope @ moment[earlier, block]
            basis[block, block] = standard_basis(loadings[..., block], residual, weights)
        return basis

    def _prepare(self, to_train: bool) -> None:
        _ = self.gram

    @cached_property
    def _copies(self) -> dict[str, Self]:
        return {}


def maximise(weighted: Floats, cross: Floats, ridge: float = 0) -> Floats:
    """T꜀ = cross꜀ (weighted꜀ + ridge I)⁻¹ (C, D, R), for any of the components of ``SubspaceAccumulators``.

    The ridge is the precision of a Gaussian prior on each loading, and is worth that many frames. It holds
    back the components that few frames visit.
    """
    xp, diagonal = namespace(cross), packed.diagonal(weighted)
    loadings = xp.asarray(cross, copy=True, device=cross.device)

    def solve(part: slice) -> None:
        matrices = xp.asarray(weighted[part], copy=True, device=cross.device)
        matrices[:, diagonal] += ridge + 1e-6 * xp.mean(matrices[:, diagonal], axis=1, keepdims=True) + 1e-12
        packed.factorise(matrices)
        packed.solve(matrices, loadings[part])

    for_each(solve, component_tasks(loadings))
    return loadings


def rebased(loadings: Floats, basis: Floats) -> Floats:
    """Each T꜀ · basis: (C, D, R)."""
    out, basis = namespace(loadings).empty_like(loadings), like(basis, loadings)

    def turn(part: slice) -> None:
        out[part] = (loadings[part].reshape(-1, len(basis)) @ basis).reshape(loadings[part].shape)

    for_each(turn, component_tasks(loadings))
    return out


def standard_basis(loadings: Floats, moment: Floats, weights: Floats) -> Floats:
    """Minimum divergence, then orthogonalisation, as one change of basis (R, R).

    With the average posterior moment K Kᵀ (R, R), T ← T K makes the prior N(0, I) fit the data. A rotation,
    which leaves T Tᵀ as it is, then makes Σ꜀ weights꜀ T꜀ᵀ T꜀ diagonal, with its entries falling.
    """
    scales = like(np.sqrt(weights), loadings)[:, None, None]

    def inner_products(part: slice) -> Floats:
        scaled = (loadings[part] * scales[part]).reshape(-1, loadings.shape[2])
        return to_host(scaled.T @ scaled).astype(np.float64)

    root = np.linalg.cholesky(moment)
    return root @ np.linalg.eigh(root.T @ sum_shards(inner_products, component_tasks(loadings)) @ root)[1][:, ::-1]
