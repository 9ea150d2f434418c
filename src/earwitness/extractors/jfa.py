"""Joint factor analysis: factors that recordings share, nested to any depth.

    two subspaces     M = M₀ + V y(class) + U x(recording)
    three             M = M₀ + V y(speaker) + A z(speaker, attack) + U x(recording)

Side by side, T = [V A U] is an i-vector subspace, so one recording's posterior and the M-step are the
i-vector's. Only the E-step differs. A speaker's factors form a tree, whose posterior precision would be as wide as
all the recordings together. Instead each node's factor w is eliminated in favour of its ancestors' a, from the
leaves up, and then recovered from the root down, at a cost linear in the recordings:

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
    """Given all of a speaker's recordings, for each level from the root down:

    nodes     (N,)                    each recording's node at that level
    moments   (nodes, rank, width)    E[w [aᵀ wᵀ]], with a the node's ancestors' factors

    ``means`` (N, R) are all the factors of each recording, and ``gain`` is as in ``Posterior``, in total.
    """

    nodes: list[Integers]
    moments: list[Floats]
    means: Floats
    gain: float


class _Conditional(NamedTuple):
    """w | a ~ N(mean − slope · a, covariance) for each node of a level, and the nodes under each parent."""

    means: Floats
    slopes: Floats
    covariances: Floats
    families: list[Integers]


class _Rows(NamedTuple):
    """A level's rows of a packed matrix: their distinct ``columns``, and how to ``spread`` and ``gather`` those."""

    columns: Integers
    spread: Integers
    gather: Integers


@dataclass(frozen=True, eq=False)
class JointSubspace(Subspace):
    """``ranks`` are the widths of the subspaces in ``loadings``. The last is U, whose factor no embedding keeps."""

    ranks: Integers

    @property
    def blocks(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise([0, *np.cumsum(self.ranks).tolist()])]

    @property
    def size(self) -> int:
        return self.blocks[-1].start

    def joint_posterior(self, statistics: Statistics) -> JointPosterior:
        """``statistics.groups`` (N, levels) label the recordings that share each factor but the last."""
        groups, levels = statistics.groups, len(self.ranks)
        if groups is None or groups.shape != (len(statistics), levels - 1):
            raise DataError(f"JFA with {levels} subspaces needs groups of shape ({len(statistics)}, {levels - 1})")
        shared = (np.unique(groups[:, :depth], axis=0, return_inverse=True)[1].ravel() for depth in range(1, levels))
        nodes: list[Integers] = [*shared, np.arange(len(statistics))]
        conditionals, gain = self._eliminate(statistics, nodes)
        return JointPosterior(nodes, *self._recover(conditionals), gain)

    def terms(self, statistics: Statistics) -> Terms:
        """The E-step. Recordings that share a factor add their counts first, so its moment is weighted once."""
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
        """From the leaves up. ``lost`` and ``pulled`` are what the descendants take from each node's L and b."""
        xp, linear = namespace(self.loadings), self.linear(statistics.first)
        counts, conditionals, gain = like(statistics.counts, linear), [], 0.0
        lost = pulled = zeros((0,), linear)
        for level, block in reversed(list(enumerate(self.blocks))):
            above, is_leaf = block.start, level == len(nodes) - 1
            precisions = columns(_pooled(counts, nodes[level]) @ self._grams[level], self._rows[level].spread)
            terms = _pooled(linear[:, block], nodes[level])
            if not is_leaf:
                precisions -= lost[:, block]
                terms -= pulled[:, block]

            own = packed.pack(precisions[:, :, block])
            own[:, packed.diagonal(own)] += 1
            packed.factorise(own)
            gain -= total(packed.log_roots(own))
            packed.invert(own)
            covariances, couplings = packed.unpack(own), precisions[:, :, :above]
            means, slopes = (covariances @ terms[..., None])[..., 0], covariances @ couplings
            gain += total(xp.vecdot(means, terms)) / 2

            parents = np.zeros(len(means), np.intp)
            parents[nodes[level]] = nodes[level - 1] if level else 0
            conditionals.append(_Conditional(means, slopes, covariances, families := indices_by_label(parents)))
            if level:
                earlier = 0 if is_leaf else _pooled(lost[:, :above, :above], parents)
                lost = xp.stack([couplings[f].reshape(-1, above).T @ slopes[f].reshape(-1, above) for f in families])
                lost += earlier
                pulled = _pooled((terms[:, None] @ slopes)[:, 0] + (0 if is_leaf else pulled[:, :above]), parents)
        return conditionals[::-1], gain

    def _recover(self, conditionals: list[_Conditional]) -> tuple[list[Floats], Floats]:
        """From the root down, carrying the mean and covariance of each node's factor with its ancestors'.

        E[w] = mean − slope E[a]      cov(w, a) = −slope cov(a)      cov(w) = Q − cov(w, a) slopeᵀ
        """
        moments, ancestors, spreads = [], zeros((1, 0), self.loadings), zeros((1, 0, 0), self.loadings)
        for block, (means, slopes, covariances, families) in zip(self.blocks, conditionals, strict=True):
            above, (count, rank) = block.start, means.shape
            paths, rows = zeros((count, block.stop), means), zeros((count, rank, block.stop), means)
            below = zeros((count * (block.stop < self.rank), block.stop, block.stop), means)
            for family, ancestor, spread in zip(families, ancestors, spreads, strict=True):
                own = slopes[family]
                paths[family, :above], paths[family, block] = ancestor, means[family] - own @ ancestor
                cross = -(own.reshape(len(own) * rank, above) @ spread).reshape(own.shape)
                rows[family, :, :above], rows[family, :, block] = cross, covariances[family] - cross @ own.mT
                if len(below):
                    below[family, :above, :above], below[family, :above, block] = spread, cross.mT
                    below[family, block] = rows[family]
            rows += paths[:, block, None] * paths[:, None]
            moments.append(rows)
            ancestors, spreads = paths, below
        return moments, ancestors

    def _prepare(self, to_train: bool) -> None:
        _ = self._grams if to_train else self.gram

    @cached_property
    def _rows(self) -> list[_Rows]:
        rows = []
        for block in self.blocks:
            places = packed.positions(self.rank)[block, : block.stop]
            distinct, gather, spread = np.unique(places, return_index=True, return_inverse=True)
            rows.append(_Rows(distinct, spread.reshape(places.shape), gather))
        return rows

    @cached_property
    def _grams(self) -> list[Floats]:
        """Each level's rows of T꜀ᵀ T꜀."""
        gram = Subspace(self.loadings).gram
        return [columns(gram, rows.columns) for rows in self._rows]


def _pooled(rows: Floats, nodes: Integers) -> Floats:
    """The sum of the rows under each of the nodes 0, 1, ..."""
    xp = namespace(rows)
    return xp.stack([xp.sum(rows[members], axis=0) for members in indices_by_label(nodes)])
