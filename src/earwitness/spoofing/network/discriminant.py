"""Linear discriminants on the coherence cues: of degraded speech, of synthesis in general, and of each known attack.

    z = clip((x − centre) / scales, ±4)        logit = wᵀ (z − (μ₁ + μ₀) / 2)        w = (Σ + λ I)⁻¹ (μ₁ − μ₀)

Σ is the mean of the two classes' covariances. A network on the same cues fits the training attacks better, and
generators that were left out worse.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from earwitness.runtime.arrays import Fitted, Flags, Floats

_GENERAL_RIDGE, _ATTACK_RIDGE, _MOST_DEVIATIONS = 0.3, 0.1, 4
_LEAST_ROWS = 10  # of an attack that gets a discriminant of its own


@dataclass(frozen=True, eq=False)
class Discriminants(Fitted):
    """The cues' `centre` and `scales` (F,), and the `weights` (F, 1 + A + 1) and `offsets` of the logits.

    The logits are of bona fide speech against any spoof, then against each of A attacks, and last of degraded speech.
    """

    centre: Floats
    scales: Floats
    weights: Floats
    offsets: Floats

    def __call__(self, cues: Floats) -> Floats:
        """Turn cues (..., F) into three logits: against any spoof, against the attacks' mixture, and of degradation."""
        logits = _standardised(cues, self.centre, self.scales) @ self.weights + self.offsets
        known = np.log((attacks := logits[..., 1:-1]).shape[-1]) - np.logaddexp.reduce(-attacks, axis=-1)
        return np.stack([logits[..., 0], known, logits[..., -1]], axis=-1)


def train_discriminants(cues: Floats, attacks: NDArray[np.str_], is_degraded: Flags) -> Discriminants:
    """Fit to cues (N, F), whose `attacks` are empty for bona fide speech.

    A codec wipes out coherence much as synthesis does, so only clean rows teach the discriminant against any spoof.
    """
    centre, scales = cues.mean(axis=0, dtype=np.float64), cues.std(axis=0, dtype=np.float64).clip(1e-6)
    rows, is_real = _standardised(cues, centre, scales), attacks == ""
    known = [flags for name in np.unique(attacks[~is_real]) if (flags := attacks == name).sum() >= _LEAST_ROWS]
    fits = [
        _discriminant(rows[~is_degraded & is_real], rows[~is_degraded & ~is_real], _GENERAL_RIDGE),
        *(_discriminant(rows[is_real], rows[flags], _ATTACK_RIDGE) for flags in known or [~is_real]),
        _discriminant(rows[is_degraded], rows[~is_degraded], _GENERAL_RIDGE),
    ]
    weights, offsets = zip(*fits, strict=True)
    return Discriminants(centre, scales, np.column_stack(weights), np.array(offsets))


def _discriminant(first: Floats, second: Floats, ridge: float) -> tuple[Floats, float]:
    """Return the weights and the offset of the logit of the first class."""
    means, covariance = (first.mean(axis=0), second.mean(axis=0)), (np.cov(first.T) + np.cov(second.T)) / 2
    weights = np.linalg.solve(covariance + ridge * np.eye(len(covariance)), means[0] - means[1])
    return weights, float(-weights @ (means[0] + means[1]) / 2)


def _standardised(cues: Floats, centre: Floats, scales: Floats) -> Floats:
    return np.clip((cues - centre) / scales, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
