"""Apply factor analysis to Baum-Welch statistics: compute the posterior of a latent vector, and EM's update.

A recording's component means are μ꜀ + Σ꜀^½ T꜀ w, with w ~ N(0, I). Given whitened statistics n꜀ and f꜀,

    L = I + Σ꜀ n꜀ T꜀ᵀ T꜀        b = Σ꜀ T꜀ᵀ f꜀        w | recording ~ N(L⁻¹ b, L⁻¹)

Every sum over components or recordings is one matrix product for a whole batch. The arithmetic and its results are
in the type and on the device of the loadings.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from earwitness.extractors.accumulators import Product, SubspaceAccumulators, Terms, component_tasks
from earwitness.extractors.statistics import Statistics
from earwitness.runtime import packed
from earwitness.runtime.arrays import Fitted, Floats
from earwitness.runtime.device_thread import on_device_thread
from earwitness.runtime.devices import (
    CPU,
    batch_size,
    current_device,
    is_tensor,
    like,
    namespace,
    to_device,
    to_host,
    total,
    zeros,
)
from earwitness.runtime.threads import even_slices, for_each, sum_shards


@dataclass(frozen=True, eq=False)
class Posterior:
    """This class holds the Gaussian posteriors of the latent vectors of N recordings.

    Attributes:
        means: The posterior means (N, R), which are the i-vectors.
        covariances: The packed posterior covariances (N, P), or None if they were not asked for.
        gains: ½ bᵀ L⁻¹ b − ½ log|L| (N,), by which the log marginal likelihood exceeds that of the UBM alone.
    """

    means: Floats
    covariances: Floats | None
    gains: Floats


@dataclass(frozen=True, eq=False)
class Subspace(Fitted):
    """A subspace models how a recording's component means differ from the UBM's.

    Attributes:
        loadings: The total variability matrix T (C, D, R), in the UBM's whitened space.
    """

    loadings: Floats

    @property
    def rank(self) -> int:
        """Return R, the number of latent factors."""
        return self.loadings.shape[2]

    @property
    def blocks(self) -> list[slice]:
        """Return the parts of w that have separate priors."""
        return [slice(0, self.rank)]

    @property
    def size(self) -> int:
        """Return how many leading factors make the embedding."""
        return self.rank

    @cached_property
    def gram(self) -> Floats:
        """Return T꜀ᵀ T꜀ for each component, packed (C, P)."""
        gram = zeros((len(self.loadings), packed.packed_size(self.rank)), self.loadings)
        parts = component_tasks(gram, 2 * self.rank**2)
        for_each(lambda part: packed.add_products(gram[part], self.loadings[part]), parts)
        return gram

    @on_device_thread
    def prepared(self, to_train: bool = False) -> Self:
        """Return this subspace on the current device, with its Gram matrices computed.

        Computing them here uses all the cores, and not just whichever threads would first need them.
        """
        subspace = self
        if (device := current_device()) != CPU:
            subspace = self._by_device.get(device) or replace(self, loadings=to_device(self.loadings))
            self._by_device[device] = subspace
        subspace._prepare(to_train)
        return subspace

    def batches(self, statistics: Statistics, to_train: bool = False) -> Iterator[Statistics]:
        """Yield the statistics in batches that suit the memory of this subspace's device, or whole if it has none.

        They keep their order, unless they are `to_train` on and some must stay together.
        """
        if not is_tensor(self.loadings):
            yield statistics
        else:
            yield from (statistics[rows] for rows in even_slices(len(statistics), self._recordings_a_batch()))

    @on_device_thread
    def embed(self, statistics: Statistics, traces: bool = False) -> tuple[Floats, Floats]:
        """Return as NumPy arrays the embeddings (N, size), and the traces (N,) of their covariances or else zeros."""
        subspace, vectors, variances = self.prepared(), [], []
        for batch in subspace.batches(statistics):
            posterior = subspace.posterior(batch, covariances=traces)
            vectors.append(to_host(posterior.means[:, : self.size]))
            matrices = posterior.covariances
            variances.append(np.zeros(len(batch)) if matrices is None else to_host(packed.traces(matrices, self.size)))
        return np.concatenate(vectors), np.concatenate(variances)

    def in_half_precision(self) -> Self:
        """Round the loadings to float16, so that a model file can hold them in half the space with no further loss."""
        return replace(self, loadings=self.loadings.astype(np.float16).astype(self.loadings.dtype))

    def factors(self, counts: Floats) -> Floats:
        """Return the packed Cholesky factors of L (N, P), which depend on the counts (N, C) alone."""
        matrices = like(counts, self.loadings) @ self.gram
        matrices[:, packed.diagonal(matrices)] += 1
        packed.factorise(matrices)
        return matrices

    def covariances(self, counts: Floats) -> Floats:
        """Return the embedding's part of L⁻¹ (N, size, size), on the current device.

        Keeping the counts (N, C) and calling this needs far less memory than keeping the covariances.
        """
        packed.invert(matrices := self.prepared().factors(counts))
        return packed.unpack(matrices, self.size)

    def linear(self, first: Floats) -> Floats:
        """Return b (N, R), given the first-order statistics f (N, C, D)."""
        return like(first, self.loadings).reshape(len(first), -1) @ self.loadings.reshape(-1, self.rank)

    def posterior(self, statistics: Statistics, covariances: bool = False) -> Posterior:
        """Compute the posterior of each recording's latent vector.

        It costs C R² + 2 C D R + R³ / 3 operations a recording, and 2 R³ / 3 more for the covariance.

        Args:
            statistics: The statistics of N recordings.
            covariances: Whether to compute the posterior covariances too.

        Returns:
            The posteriors, whose `means` (N, R) are the i-vectors.
        """
        means, matrices, gains = self._solve(statistics)
        if covariances:
            packed.invert(matrices)
        return Posterior(means, matrices if covariances else None, gains)

    def terms(self, statistics: Statistics) -> Terms:
        """Run the E-step, but leave its largest products for `Terms.add_to`."""
        statistics = statistics.like(self.loadings)
        means, moments, gains = self._solve(statistics)
        packed.invert(moments)
        packed.add_products(moments, means[:, None])
        moment = to_host(like(np.ones((1, len(moments))), moments) @ moments).astype(np.float64)
        weighted = [Product(statistics.counts, moments)]
        return Terms(weighted, statistics.first, means, moment, np.array([len(moments)]), total(gains))

    def accumulate(self, statistics: Statistics) -> SubspaceAccumulators:
        """Run the whole E-step, and return its accumulators."""
        return SubspaceAccumulators.of([self.terms(statistics)])

    def basis(self, loadings: Floats, accumulators: SubspaceAccumulators, weights: Floats) -> Floats:
        """Return the `standard_basis` of every block (R, R), for the loadings that these accumulators gave.

        Where a block's factor w follows the earlier ones a, as w ≈ G a, that part of it is moved to them. Without this,
        EM needs hundreds of steps to clear JFA's V of what belongs in U.
        """
        basis = np.zeros((self.rank, self.rank))
        moments = packed.unpack(accumulators.moment / accumulators.draws[:, None])
        for block, moment in zip(self.blocks, moments, strict=True):
            earlier = slice(0, block.start)
            slope = np.linalg.solve(moment[earlier, earlier], moment[earlier, block]).T
            basis[block, earlier] = slope @ basis[earlier, earlier]
            residual = moment[block, block] - slope @ moment[earlier, block]
            basis[block, block] = standard_basis(loadings[..., block], residual, weights)
        return basis

    def _solve(self, statistics: Statistics) -> tuple[Floats, Floats, Floats]:
        """Return the posterior means (N, R), the packed Cholesky factors of L (N, P), and the gains (N,)."""
        xp, matrices, linear = namespace(self.loadings), self.factors(statistics.counts), self.linear(statistics.first)
        means = xp.asarray(linear, copy=True, device=linear.device)
        packed.solve(matrices, means[:, None])
        return means, matrices, xp.vecdot(means, linear) / 2 - packed.half_log_determinants(matrices)

    def _recordings_a_batch(self) -> int:
        """Return how many recordings fit a batch, each with its statistics and about five matrices (R, R)."""
        return batch_size(2 * self.loadings.shape[0] * self.loadings.shape[1] + 5 * self.rank**2)

    def _prepare(self, to_train: bool) -> None:
        _ = self.gram

    @cached_property
    def _by_device(self) -> dict[str, Self]:
        return {}


def maximise(weighted: Floats, cross: Floats, ridge: float = 0) -> Floats:
    """Run the M-step, T꜀ = cross꜀ (weighted꜀ + ridge I)⁻¹ (C, D, R), for any components of `SubspaceAccumulators`.

    The ridge is the precision of a Gaussian prior on each loading, and is worth that many frames. It shrinks the
    loadings of components that have few frames.
    """
    xp, diagonal = namespace(cross), packed.diagonal(weighted)
    loadings = xp.asarray(cross, copy=True, device=cross.device)

    def solve(part: slice) -> None:
        matrices = xp.asarray(weighted[part], copy=True, device=cross.device)
        matrices[:, diagonal] += ridge + 1e-6 * xp.mean(matrices[:, diagonal], axis=1, keepdims=True) + 1e-12
        packed.factorise(matrices)
        packed.solve(matrices, loadings[part])

    for_each(solve, component_tasks(loadings, 4 * loadings.shape[2] * sum(loadings.shape[1:])))
    return loadings


def rebased(loadings: Floats, basis: Floats) -> Floats:
    """Return T꜀ · basis for each component (C, D, R)."""
    out, basis = namespace(loadings).empty_like(loadings), like(basis, loadings)

    def multiply(part: slice) -> None:
        out[part] = (loadings[part].reshape(-1, len(basis)) @ basis).reshape(loadings[part].shape)

    for_each(multiply, component_tasks(loadings, 2 * loadings.shape[1] * loadings.shape[2]))
    return out


def standard_basis(loadings: Floats, moment: Floats, weights: Floats) -> Floats:
    """Return the one change of basis (R, R) that applies minimum divergence and then orthogonalisation.

    With the average posterior moment K Kᵀ (R, R), T ← T K makes the prior N(0, I) fit the data. A rotation, which
    leaves T Tᵀ as it is, then makes Σ꜀ weights꜀ T꜀ᵀ T꜀ diagonal, with its entries falling.
    """
    scales = like(np.sqrt(weights), loadings)[:, None, None]

    def inner_products(part: slice) -> Floats:
        scaled = (loadings[part] * scales[part]).reshape(-1, loadings.shape[2])
        return to_host(scaled.T @ scaled).astype(np.float64)

    root, parts = np.linalg.cholesky(moment), component_tasks(loadings, 2 * loadings.shape[1] * loadings.shape[2])
    return root @ np.linalg.eigh(root.T @ sum_shards(inner_products, parts) @ root)[1][:, ::-1]
