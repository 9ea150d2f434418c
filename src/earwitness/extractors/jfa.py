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
from typing import NamedTuple, Self

import numpy as np

from earwitness import packed
from earwitness.arrays import Floats, Integers, runs
from earwitness.errors import DataError
from earwitness.extractors.statistics import Statistics
from earwitness.extractors.subspace import Subspace, SubspaceSums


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

    def prepared(self, to_train: bool = False) -> Self:
        _ = self._grams if to_train else self.gram
        return self

    def joint_posterior(self, statistics: Statistics) -> JointPosterior:
        """``statistics.groups`` (N, levels) label the recordings that share each factor but the last."""
        groups, levels = statistics.groups, len(self.ranks)
        if groups is None or groups.shape != (len(statistics), levels - 1):
            raise DataError(f"JFA with {levels} subspaces needs groups of shape ({len(statistics)}, {levels - 1})")
        shared = (np.unique(groups[:, :depth], axis=0, return_inverse=True)[1].ravel() for depth in range(1, levels))
        nodes: list[Integers] = [*shared, np.arange(len(statistics))]
        conditionals, gain = self._eliminate(statistics, nodes)
        return JointPosterior(nodes, *self._recover(conditionals), gain)

    def sums(self, statistics: Statistics) -> SubspaceSums:
        """The E-step. Recordings that share a factor add their counts first, so its moment is weighted once."""
        posterior, counts = self.joint_posterior(statistics), statistics.counts.astype(self.loadings.dtype)
        levels = list(zip(self.blocks, self._rows, posterior.nodes, posterior.moments, strict=True))
        weighted, moment = [], np.zeros((len(levels), self.rank, self.rank))
        for level, (block, rows, nodes, moments) in enumerate(levels):
            flat = moments.reshape(len(moments), -1)
            weighted.append(_pooled(counts, nodes).T @ flat.take(rows.gather, axis=1))
            for lower, descendants in enumerate(posterior.nodes[level:], level):
                repeats = np.bincount(nodes[np.unique(descendants, return_index=True)[1]]).astype(flat.dtype)
                moment[lower, block, : block.stop] = (repeats @ flat).reshape(moments.shape[1:])
        order = np.argsort(np.concatenate([rows.columns for rows in self._rows]))
        return SubspaceSums(
            weighted=np.hstack(weighted).take(order, axis=1),
            cross=self.cross(statistics, posterior.means),
            moment=packed.pack(np.tril(moment) + np.tril(moment, -1).mT),
            draws=np.array([len(moments) for moments in posterior.moments]),
            gain=posterior.gain,
        )

    def _eliminate(self, statistics: Statistics, nodes: list[Integers]) -> tuple[list[_Conditional], float]:
        """From the leaves up. ``lost`` and ``pulled`` are what the descendants take from each node's L and b."""
        dtype, linear = self.loadings.dtype, self.linear(statistics)
        conditionals, gain = [], 0.0
        lost = pulled = np.empty(0, dtype)
        for level, block in reversed(list(enumerate(self.blocks))):
            above, is_leaf = block.start, level == len(nodes) - 1
            precisions = _pooled(statistics.counts.astype(dtype), nodes[level]) @ self._grams[level]
            precisions = precisions.take(self._rows[level].spread, axis=1)
            terms = _pooled(linear[:, block], nodes[level])
            if not is_leaf:
                precisions -= lost[:, block]
                terms -= pulled[:, block]

            own = packed.pack(precisions[:, :, block])
            own[:, packed.diagonal(own)] += 1
            packed.factorise(own)
            gain -= float(np.log(own[:, packed.diagonal(own)]).sum(dtype=np.float64))
            packed.invert(own)
            covariances, couplings = packed.unpack(own), precisions[:, :, :above]
            means, slopes = (covariances @ terms[..., None])[..., 0], covariances @ couplings
            gain += float(np.vecdot(means, terms).sum(dtype=np.float64)) / 2

            parents = np.zeros(len(means), np.intp)
            parents[nodes[level]] = nodes[level - 1] if level else 0
            conditionals.append(_Conditional(means, slopes, covariances, families := runs(parents)))
            if level:
                earlier = 0 if is_leaf else _pooled(lost[:, :above, :above], parents)
                lost = np.stack([couplings[f].reshape(-1, above).T @ slopes[f].reshape(-1, above) for f in families])
                lost += earlier
                pulled = _pooled((terms[:, None] @ slopes)[:, 0] + (0 if is_leaf else pulled[:, :above]), parents)
        return conditionals[::-1], gain

    def _recover(self, conditionals: list[_Conditional]) -> tuple[list[Floats], Floats]:
        """From the root down, carrying the mean and covariance of each node's factor with its ancestors'.

        E[w] = mean − slope E[a]      cov(w, a) = −slope cov(a)      cov(w) = Q − cov(w, a) slopeᵀ
        """
        dtype, moments = self.loadings.dtype, []
        ancestors, spreads = np.empty((1, 0), dtype), np.empty((1, 0, 0), dtype)
        for block, (means, slopes, covariances, families) in zip(self.blocks, conditionals, strict=True):
            above, rank = block.start, means.shape[1]
            paths, rows = np.empty((len(means), block.stop), dtype), np.empty((len(means), rank, block.stop), dtype)
            below = np.empty((len(means) * (block.stop < self.rank), block.stop, block.stop), dtype)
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

    @cached_property
    def _rows(self) -> list[_Rows]:
        rows = []
        for block in self.blocks:
            places = packed.positions(self.rank)[block, : block.stop]
            columns, gather, spread = np.unique(places, return_index=True, return_inverse=True)
            rows.append(_Rows(columns, spread.reshape(places.shape), gather))
        return rows

    @cached_property
    def _grams(self) -> list[Floats]:
        """Each level's rows of T꜀ᵀ T꜀."""
        gram = Subspace(self.loadings).gram
        return [gram.take(rows.columns, axis=1) for rows in self._rows]


def _pooled(rows: Floats, nodes: Integers) -> Floats:
    """The sum of the rows under each of the nodes 0, 1, ..."""
    return np.stack([rows[members].sum(axis=0) for members in runs(nodes)])
