"""Weigh a window's cues of synthesis by how degraded it is, against two families of attack.

    z_j = (1 − d) · w₀ⱼᵀ [s, 1] + d · w₁ⱼᵀ [s, 1]        z = −log(e^−z₁ + e^−z₂)

s holds the scores of the SVM, the network and coherence, and d is the probability that the window is degraded. A line, a
codec or a room hides the traces of synthesis and leaves traces of its own, so the same scores mean less there. No weight
of a score is below zero. Classical vocoders and neural ones show in different cues, so one sum would dilute each.
"""

from dataclasses import dataclass

import numpy as np

from earwitness.runtime.arrays import Fitted, Flags, Floats, Integers

_RIDGE = 0.0003


@dataclass(frozen=True, eq=False)
class CueFusion(Fitted):
    """The `weights` (columns, 2, 2, C) of each column and family: w₀ for clean speech, and w₁ for degraded."""

    weights: Floats

    def __call__(self, cues: Floats) -> Floats:
        """Turn cues (N, C), of which the last is the logit of being degraded, into scores (N, columns)."""
        families = np.einsum("nt,cft->ncf", _terms(cues), self.weights.reshape(len(self.weights), 2, -1))
        return -np.logaddexp.reduce(-families, axis=2)


def train_fusion(cues: Floats, is_bona_fide: Flags, corpora: Integers, used: Flags) -> CueFusion:
    """Fit each column by its cross-entropy on the rows that it uses (N, columns). One with no spoofs is constant.

    The classes weigh the same, and so do the corpora (N,) within a class. The first family starts from the SVM's score,
    and the second from the others.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    places = np.tile(np.arange(count := cues.shape[1]), 2)
    scales = np.tile(np.r_[cues[:, :-1].std(axis=0).clip(1e-6), 1], 2)
    start = np.array([places == 0, (places > 0) & (places < count - 1)], float)
    bounds = 2 * [(0 if place < count - 1 else None, None) for place in places]

    def fit(rows: Flags) -> Floats:
        design, labels, groups = _terms(cues[rows]) / scales, is_bona_fide[rows], 2 * corpora[rows] + is_bona_fide[rows]
        shares = 1 / np.bincount(groups)[groups]
        shares /= 2 * np.bincount(labels, shares)[labels.astype(np.intp)]

        def objective(weights: Floats) -> tuple[float, Floats]:
            odds = -np.logaddexp.reduce(-(families := weights.reshape(2, -1) @ design.T))
            loss = shares @ (np.logaddexp(0, odds) - labels * odds) + _RIDGE * weights @ weights / 2
            gradient = (shares * (expit(odds) - labels) * np.exp(odds - families)) @ design
            return loss, gradient.ravel() + _RIDGE * weights

        return minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", bounds=bounds).x.reshape(2, -1) / scales

    columns = [0 * start if is_bona_fide[rows].all() else fit(rows) for rows in used.T]
    return CueFusion(np.reshape(columns, (len(columns), 2, 2, count)))


def _terms(cues: Floats) -> Floats:
    """Return (1 − d) [s, 1] and d [s, 1] side by side, (N, 2 C)."""
    degraded, scores = np.exp(-np.logaddexp(0, -cues[:, -1:])), np.column_stack([cues[:, :-1], np.ones(len(cues))])
    return np.hstack([(1 - degraded) * scores, degraded * scores])
