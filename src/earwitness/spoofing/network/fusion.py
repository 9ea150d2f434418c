"""Weigh a window's cues of synthesis by how degraded it is, against each of three families of attack.

    z = (1 − d) · w₀ᵀ [s, 1] + d · w₁ᵀ [s, 1]        known = mix(z_vocoded, z_other; ½)        unseen = z_held_out

s holds the scores of the SVM, the network and coherence, and d is the probability that the window is degraded. A line,
a codec or a room hides the traces of synthesis and leaves traces of its own, so the same scores mean less there. No
weight of a score is below zero.

The first family is the classical vocoders of training, injected as they are. They are so plain that one fit to them and
to the other training attacks would throw away most of the evidence against them. Theirs leaves out coherence, which
spans five seconds, so that real speech around a short fake does not speak for it.
"""

from dataclasses import dataclass

import numpy as np

from earwitness.runtime.arrays import Fitted, Floats, Integers
from earwitness.spoofing.joint import mixture_llr

BONA_FIDE, VOCODED, OTHER, HELD_OUT = range(-1, 3)  # the family of a stretch
_LOCAL_SCORES = 2  # the first ones, which depend on the window alone
_RIDGE = 0.00003


@dataclass(frozen=True, eq=False)
class CueFusion(Fitted):
    """The `weights` (3, 2, C) of each family: w₀ for clean speech, and w₁ for degraded."""

    weights: Floats

    def __call__(self, cues: Floats) -> Floats:
        """Turn cues (N, C), of which the last is the logit of being degraded, into known and unseen scores (N, 2)."""
        vocoded, other, held_out = self.weights.reshape(3, -1) @ _terms(cues).T
        return np.column_stack([mixture_llr(vocoded, other, 0.5), held_out])


def train_fusion(cues: Floats, families: Integers, corpora: Integers) -> CueFusion:
    """Fit each family against all the bona fide stretches by logistic regression. One with no spoofs scores 0.

    The classes weigh the same, and so do the corpora (N,) within a class.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    scales = np.tile(np.r_[cues[:, :-1].std(axis=0).clip(1e-6), 1], 2)

    def fit(family: int) -> Floats:
        rows = np.isin(families, [BONA_FIDE, family])
        if (labels := families[rows] == BONA_FIDE).all():
            return np.zeros(len(scales))
        design, groups = _terms(cues[rows]) / scales, 2 * corpora[rows] + labels
        shares = 1 / np.bincount(groups)[groups]
        shares /= 2 * np.bincount(labels, shares)[labels.astype(np.intp)]

        def objective(weights: Floats) -> tuple[float, Floats]:
            odds = design @ weights
            loss = shares @ (np.logaddexp(0, odds) - labels * odds) + _RIDGE * weights @ weights / 2
            return loss, (shares * (expit(odds) - labels)) @ design + _RIDGE * weights

        limits = [(0, 0 if family == VOCODED and at >= _LOCAL_SCORES else None) for at in range(cues.shape[1] - 1)]
        bounds = 2 * [*limits, (None, None)]
        return minimize(objective, np.zeros(len(scales)), jac=True, method="L-BFGS-B", bounds=bounds).x / scales

    return CueFusion(np.reshape([fit(family) for family in (VOCODED, OTHER, HELD_OUT)], (3, 2, -1)))


def _terms(cues: Floats) -> Floats:
    """Return (1 − d) [s, 1] and d [s, 1] side by side, (N, 2 C)."""
    degraded, scores = np.exp(-np.logaddexp(0, -cues[:, -1:])), np.column_stack([cues[:, :-1], np.ones(len(cues))])
    return np.hstack([(1 - degraded) * scores, degraded * scores])
