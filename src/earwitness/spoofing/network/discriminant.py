"""Two linear discriminants on the coherence cues: of bona fide speech, and of degraded speech.

    z = clip((x − centre) / scales, ±4)        logit = wᵀ (z − (μ₁ + μ₀) / 2)        w = (Σ + λ I)⁻¹ (μ₁ − μ₀)

Σ is the mean of the two classes' covariances. A network on the same cues fits the training attacks better, and
generators that were left out worse.
"""

from dataclasses import dataclass

import numpy as np

from earwitness.runtime.arrays import Fitted, Flags, Floats

_RIDGE, _MOST_DEVIATIONS = 0.3, 4


@dataclass(frozen=True, eq=False)
class Discriminants(Fitted):
    """The cues' `centre` and `scales` (F,), and the `weights` (F, 2) and `offsets` (2,) of the two logits."""

    centre: Floats
    scales: Floats
    weights: Floats
    offsets: Floats

    def __call__(self, cues: Floats) -> Floats:
        """Turn cues (..., F) into the logits (..., 2) of bona fide and of degraded speech."""
        return _standardised(cues, self.centre, self.scales) @ self.weights + self.offsets


def train_discriminants(cues: Floats, is_bona_fide: Flags, is_degraded: Flags) -> Discriminants:
    """Fit to cues (N, F). A codec wipes out coherence much as synthesis does, so only clean rows teach the first."""
    centre, scales = cues.mean(axis=0, dtype=np.float64), cues.std(axis=0, dtype=np.float64).clip(1e-6)
    rows = _standardised(cues, centre, scales)
    classes = [(~is_degraded & is_bona_fide, ~is_degraded & ~is_bona_fide), (is_degraded, ~is_degraded)]
    weights, offsets = zip(*(_discriminant(rows[first], rows[second]) for first, second in classes), strict=True)
    return Discriminants(centre, scales, np.column_stack(weights), np.array(offsets))


def _discriminant(first: Floats, second: Floats) -> tuple[Floats, float]:
    """Return the weights and the offset of the logit of the first class."""
    means, covariance = (first.mean(axis=0), second.mean(axis=0)), (np.cov(first.T) + np.cov(second.T)) / 2
    weights = np.linalg.solve(covariance + _RIDGE * np.eye(len(covariance)), means[0] - means[1])
    return weights, -weights @ (means[0] + means[1]) / 2


def _standardised(cues: Floats, centre: Floats, scales: Floats) -> Floats:
    return np.clip((cues - centre) / scales, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)
