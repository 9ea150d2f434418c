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

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from earwitness.extractors.accumulators import Product, Terms
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace
from earwitness.runtime import packed
from earwitness.runtime.arrays import Floats, Integers, indices_by_label
from earwitness.runtime.devices import columns, is_tensor, like, namespace, to_host, total, zeros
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

    `parents` has the parent of each node.
    """

    means: Floats
    slopes: Floats
    covariances: Floats
    parents: Integers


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

    def batches(self, statistics: Statistics, to_train: bool = False) -> Iterator[Statistics]:
        """Yield batches as `Subspace.batches` does. To train, recordings that share a factor stay in one batch."""
        if not (to_train and is_tensor(self.loadings)) or statistics.groups is None:
            yield from super().batches(statistics)
            return
        most, rows = self._recordings_a_batch(), np.zeros(len(statistics), bool)
        for members in indices_by_label(statistics.groups[:, 0]):
            if rows.any() and rows.sum() + len(members) > most:
                yield statistics[rows]
                rows = np.zeros_like(rows)
            rows[members] = True
        yield statistics[rows]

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
            conditionals.append(_Conditional(means, slopes, covariances, parents))
            if level:
                earlier = 0 if is_leaf else _pooled(schur_l[:, :above, :above], parents)
                schur_l = _pooled_products(couplings, slopes, parents)
                schur_l += earlier
                schur_b = _pooled((terms[:, None] @ slopes)[:, 0] + (0 if is_leaf else schur_b[:, :above]), parents)
        return conditionals[::-1], gain

    def _recover(self, conditionals: list[_Conditional]) -> tuple[list[Floats], Floats]:
        """Recover each level's moments and each recording's factors, from the root down.

            E[w] = mean − slope E[a]      cov(w, a) = −slope cov(a)      cov(w) = Q − cov(w, a) slopeᵀ

        Each step passes down the mean and covariance of a node's factor together with its ancestors'.
        """
        moments, ancestors, joint_covariances = [], zeros((1, 0), self.loadings), zeros((1, 0, 0), self.loadings)
        for block, (means, slopes, covariances, parents) in zip(self.blocks, conditionals, strict=True):
            above, (count, rank) = block.start, means.shape
            paths, rows = zeros((count, block.stop), means), zeros((count, rank, block.stop), means)
            below = zeros((count * (block.stop < self.rank), block.stop, block.stop), means)
            for children, ancestor, covariance in _families(parents, ancestors, joint_covariances):
                slope = slopes[children]
                paths[children, :above] = ancestor
                paths[children, block] = means[children] - (slope @ ancestor[..., None])[..., 0]
                stacked = slope if is_tensor(slope) else slope.reshape(len(slope) * rank, above)
                cross = -(stacked @ covariance).reshape(slope.shape)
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


def _families(parents: Integers, *arrays: Floats) -> Iterator[tuple[Any, ...]]:
    """Yield each parent's children with its row of each array. A device gets all at once, with a row for each child."""
    if is_tensor(arrays[0]):
        yield slice(None), *(array[parents] for array in arrays)
    else:
        yield from zip(indices_by_label(parents), *arrays, strict=True)


def _pooled(rows: Floats, nodes: Integers) -> Floats:
    """Return the sum of the rows under each of the nodes 0, 1, ... On a device that is one matrix product."""
    if is_tensor(rows):
        membership = like(np.arange(nodes.max() + 1)[:, None] == nodes, rows)
        return (membership @ rows.reshape(len(rows), -1)).reshape(len(membership), *rows.shape[1:])
    return np.stack([np.sum(rows[members], axis=0) for members in indices_by_label(nodes)])


def _pooled_products(left: Floats, right: Floats, nodes: Integers) -> Floats:
    """Return the sum of `left[i]ᵀ right[i]` under each node (nodes, A, A), for arrays of shape (N, K, A)."""
    if is_tensor(left):
        return _pooled(left.mT @ right, nodes)
    width, groups = left.shape[2], indices_by_label(nodes)
    return np.stack([left[rows].reshape(-1, width).T @ right[rows].reshape(-1, width) for rows in groups])
