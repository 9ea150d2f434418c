"""Weigh a window's cues of synthesis by how degraded it is.

    z = (1 − d) · w₀ᵀ [s, 1] + d · w₁ᵀ [s, 1]        d = σ(the logit that the window is degraded)

s holds the scores of the SVM, the network and coherence. A line, a codec or a room hides the traces of synthesis and
leaves traces of its own, so the same scores mean less there. No weight of a score is below zero.
"""

from dataclasses import dataclass

import numpy as np

from earwitness.runtime.arrays import Fitted, Flags, Floats, Integers

_RIDGE = 0.003


@dataclass(frozen=True, eq=False)
class CueFusion(Fitted):
    """The `weights` (columns, 2, C) of each column: w₀ for clean speech, and w₁ for degraded."""

    weights: Floats

    def __call__(self, cues: Floats) -> Floats:
        """Turn cues (N, C), of which the last is the logit of being degraded, into scores (N, columns)."""
        return _terms(cues) @ self.weights.reshape(len(self.weights), -1).T


def train_fusion(cues: Floats, is_bona_fide: Flags, corpora: Integers, used: Flags) -> CueFusion:
    """Fit each column by logistic regression on the rows that it uses (N, columns). One with no spoofs scores 0.

    The classes weigh the same, and so do the corpora (N,) within a class.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    is_score = np.tile(np.arange(cues.shape[1]) < cues.shape[1] - 1, 2)
    scales = np.tile(np.r_[cues[:, :-1].std(axis=0).clip(1e-6), 1], 2)

    def fit(rows: Flags) -> Floats:
        design, labels, groups = _terms(cues[rows]) / scales, is_bona_fide[rows], 2 * corpora[rows] + is_bona_fide[rows]
        shares = 1 / np.bincount(groups)[groups]
        shares /= 2 * np.bincount(labels, shares)[labels.astype(np.intp)]

        def objective(weights: Floats) -> tuple[float, Floats]:
            odds = design @ weights
            loss = shares @ (np.logaddexp(0, odds) - labels * odds) + _RIDGE * weights @ weights / 2
            return loss, (shares * (expit(odds) - labels)) @ design + _RIDGE * weights

        bounds = [(0 if flag else None, None) for flag in is_score]
        return minimize(objective, np.zeros(len(scales)), jac=True, method="L-BFGS-B", bounds=bounds).x / scales

    columns = [np.zeros(len(scales)) if is_bona_fide[rows].all() else fit(rows) for rows in used.T]
    return CueFusion(np.reshape(columns, (len(columns), 2, -1)))


def _terms(cues: Floats) -> Floats:
    """Return (1 − d) [s, 1] and d [s, 1] side by side, (N, 2 C)."""
    degraded, scores = np.exp(-np.logaddexp(0, -cues[:, -1:])), np.column_stack([cues[:, :-1], np.ones(len(cues))])
    return np.hstack([(1 - degraded) * scores, degraded * scores])
