"""Define joint factor analysis (JFA), in which recordings share factors that are nested to any depth.

    two subspaces     M = M₀ + V y(class) + U x(recording)
    three             M = M₀ + V y(speaker) + A z(speaker, attack) + U x(recording)

Side by side, T = [V A U] is an i-vector subspace, so one recording's posterior and the M-step are the i-vector's. Only
the E-step differs. A speaker's factors form a tree, whose posterior precision would be as wide as all the recordings
together. Instead each node's factor w is eliminated in favour of its ancestors' a, from the leaves up, and then
recovered from the root down, at a cost linear in the recordings:

    w | a ~ N(Q (b − L_wa a), Q),    Q = (I + L_ww)⁻¹
    L_aa ← L_aa − L_aw Q L_wa,       b_a ← b_a − L_aw Q b        (the Schur complement)
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from earwitness.extractors.accumulators import Product, Terms
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace
from earwitness.runtime import packed
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.devices import columns, like, namespace, to_host, total, zeros
from earwitness.runtime.errors import DataError


class JointPosterior(NamedTuple):
    """This class holds the posterior of the factors, given all of each speaker's recordings.

    Attributes:
        nodes: For each level from the root down, each recording's node at that level (N,).
        moments: For each level, E[w [aᵀ wᵀ]] (nodes, rank, width), with a the factors of the node's ancestors.
        means: All the factors of each recording (N, R).
        gain: The total gain, as defined in `Posterior`.
    """

    nodes: list[Integers]
    moments: list[Floats]
    means: Floats
    gain: float


class _Conditional(NamedTuple):
    """This class holds w | a ~ N(mean − slope · a, covariance) for each node of a level.

    `siblings` lists the nodes under each parent.
    """

    means: Floats
    slopes: Floats
    covariances: Floats
    siblings: list[Integers]


class _Rows(NamedTuple):
    """This class locates a level's rows in a packed matrix.

    `columns` are their distinct packed positions. `spread` indexes those to rebuild the rows, and `gather` indexes the
    flattened rows to give those.
    """

    columns: Integers
    spread: Integers
    gather: Integers


@dataclass(frozen=True, eq=False)
class JointSubspace(Subspace):
    """A joint subspace holds JFA's subspaces side by side in `loadings`, with widths `ranks`.

    The last is the session subspace U, whose factor is not part of the embedding.
    """

    ranks: Integers

    @property
    def blocks(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise([0, *np.cumsum(self.ranks).tolist()])]

    @property
    def size(self) -> int:
        return self.blocks[-1].start

    def joint_posterior(self, statistics: Statistics) -> JointPosterior:
        """Compute the joint posterior of all the recordings' factors.

        `statistics.groups` (N, levels − 1) labels the recordings that share each factor but the last.
        """
        groups, levels = statistics.groups, len(self.ranks)
        if groups is None or groups.shape != (len(statistics), levels - 1):
            raise DataError(f"JFA with {levels} subspaces needs groups of shape ({len(statistics)}, {levels - 1})")
        shared = (np.unique(groups[:, :depth], axis=0, return_inverse=True)[1].ravel() for depth in range(1, levels))
        nodes: list[Integers] = [*shared, np.arange(len(statistics))]
        conditionals, gain = self._eliminate(statistics, nodes)
        return JointPosterior(nodes, *self._recover(conditionals), gain)

    def terms(self, statistics: Statistics) -> Terms:
        """Run the E-step. Recordings that share a factor add their counts first, so its moment is weighted once."""
        statistics = statistics.like(self.loadings)
        posterior = self.joint_posterior(statistics)
        levels = list(zip(self.blocks, self._rows, posterior.nodes, posterior.moments, strict=True))
        weighted, moment = [], np.zeros((len(levels), self.rank, self.rank))
        for level, (block, rows, nodes, moments) in enumerate(levels):
            flat = moments.reshape(len(moments), -1)
            weighted.append(Product(_pooled(statistics.counts, nodes), columns(flat, rows.gather), rows.columns))
            for lower, descendants in enumerate(posterior.nodes[level:], level):
                repeats = np.bincount(nodes[np.unique(descendants, return_index=True)[1]])
                moment[lower, block, : block.stop] = to_host(like(repeats, flat) @ flat).reshape(moments.shape[1:])
        draws = np.array([len(moments) for moments in posterior.moments])
        return Terms(weighted, statistics.first, posterior.means, packed.pack(moment.mT), draws, posterior.gain)

    def _eliminate(self, statistics: Statistics, nodes: list[Integers]) -> tuple[list[_Conditional], float]:
        """Eliminate the factors from the leaves up, and return each level's conditional and the total gain.

        `schur_l` and `schur_b` are what a node's descendants subtract from its L and b.
        """
        xp, linear = namespace(self.loadings), self.linear(statistics.first)
        counts, conditionals, gain = like(statistics.counts, linear), [], 0.0
        schur_l = schur_b = zeros((0,), linear)
        for level, block in reversed(list(enumerate(self.blocks))):
            above, is_leaf = block.start, level == len(nodes) - 1
            precisions = columns(_pooled(counts, nodes[level]) @ self._grams[level], self._rows[level].spread)
            terms = _pooled(linear[:, block], nodes[level])
            if not is_leaf:
                precisions -= schur_l[:, block]
                terms -= schur_b[:, block]

            matrices = packed.pack(precisions[:, :, block])
            matrices[:, packed.diagonal(matrices)] += 1
            packed.factorise(matrices)
            gain -= total(packed.half_log_determinants(matrices))
            packed.invert(matrices)
            covariances, couplings = packed.unpack(matrices), precisions[:, :, :above]
            means, slopes = (covariances @ terms[..., None])[..., 0], covariances @ couplings
            gain += total(xp.vecdot(means, terms)) / 2

            parents = np.zeros(len(means), np.intp)
            parents[nodes[level]] = nodes[level - 1] if level else 0
            conditionals.append(_Conditional(means, slopes, covariances, siblings := indices_by_label(parents)))
            if level:
                earlier = 0 if is_leaf else _pooled(schur_l[:, :above, :above], parents)
                products = (couplings[rows].reshape(-1, above).T @ slopes[rows].reshape(-1, above) for rows in siblings)
                schur_l = xp.stack(list(products))
                schur_l += earlier
                schur_b = _pooled((terms[:, None] @ slopes)[:, 0] + (0 if is_leaf else schur_b[:, :above]), parents)
        return conditionals[::-1], gain

    def _recover(self, conditionals: list[_Conditional]) -> tuple[list[Floats], Floats]:
        """Recover each level's moments and each recording's factors, from the root down.

            E[w] = mean − slope E[a]      cov(w, a) = −slope cov(a)      cov(w) = Q − cov(w, a) slopeᵀ

        Each step passes down the mean and covariance of a node's factor together with its ancestors'.
        """
        moments, ancestors, joint_covariances = [], zeros((1, 0), self.loadings), zeros((1, 0, 0), self.loadings)
        for block, (means, slopes, covariances, siblings) in zip(self.blocks, conditionals, strict=True):
            above, (count, rank) = block.start, means.shape
            paths, rows = zeros((count, block.stop), means), zeros((count, rank, block.stop), means)
            below = zeros((count * (block.stop < self.rank), block.stop, block.stop), means)
            for children, ancestor, covariance in zip(siblings, ancestors, joint_covariances, strict=True):
                slope = slopes[children]
                paths[children, :above], paths[children, block] = ancestor, means[children] - slope @ ancestor
                cross = -(slope.reshape(len(slope) * rank, above) @ covariance).reshape(slope.shape)
                rows[children, :, :above], rows[children, :, block] = (cross, covariances[children] - cross @ slope.mT)
                if len(below):
                    below[children, :above, :above], below[children, :above, block] = covariance, cross.mT
                    below[children, block] = rows[children]
            rows += paths[:, block, None] * paths[:, None]
            moments.append(rows)
            ancestors, joint_covariances = paths, below
        return moments, ancestors

    def _prepare(self, to_train: bool) -> None:
        _ = self._grams if to_train else self.gram

    @cached_property
    def _rows(self) -> list[_Rows]:
        """Return where each level's rows lie in a packed matrix."""
        rows = []
        for block in self.blocks:
            places = packed.positions(self.rank)[block, : block.stop]
            distinct, gather, spread = np.unique(places, return_index=True, return_inverse=True)
            rows.append(_Rows(distinct, spread.reshape(places.shape), gather))
        return rows

    @cached_property
    def _grams(self) -> list[Floats]:
        """Return each level's rows of T꜀ᵀ T꜀."""
        gram = Subspace(self.loadings).gram
        return [columns(gram, rows.columns) for rows in self._rows]


def _pooled(rows: Floats, nodes: Integers) -> Floats:
    """Return the sum of the rows under each of the nodes 0, 1, ..."""
    xp = namespace(rows)
    return xp.stack([xp.sum(rows[members], axis=0) for members in indices_by_label(nodes)])
