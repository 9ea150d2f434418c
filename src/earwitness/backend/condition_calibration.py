"""Calibration that knows the conditions of both sides of a trial.

A condition that both sides share looks like a shared voice, so the same score is weaker evidence there. With m the
standardised measures of `quality`, c its coordinates, and a, b, p and q as in `calibration`:

    z = a(p, q) · exp(α · (mₑ + mₜ)) · score + b(p, q) + ψₑᵀ B ψₜ + (β₀ + β₁ p q) · cₑ · cₜ        ψ = [1 − p, p, m]

z is bounded as in `calibration`. The ratio is then multiplied by the familiarity of both sides, since calibration
says nothing of audio that is unlike any that it saw. Every term is a product of one vector for each side, so a trial
costs a short dot product.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from earwitness.backend.calibration import Calibrator, LabelledScores, end_weights, fit_calibrator
from earwitness.backend.quality import MEASURES, SCALARS, QualityRange
from earwitness.backend.scoring import Pairs, Sides
from earwitness.runtime.arrays import Fitted, Flags, Floats
from earwitness.runtime.parts import NamedArrays, below, named_arrays, restore

_UNFAMILIAR = 0.5  # the familiarity below which a trial is reported as such
_MOST_RECORDINGS = 200_000


class Conditions(NamedTuple):
    """What calibration knows of N enrolments or N tests: `seconds` (N,), `quality` (N, Q) and `is_narrow_band` (N,)."""

    seconds: Floats
    quality: Floats
    is_narrow_band: Flags


class Calibration(Protocol):
    """Anything that turns a model's raw scores into log-likelihood ratios."""

    @property
    def calibrator(self) -> Calibrator:
        """The calibrator that serves ordinary audio, and sets the bounds on a ratio."""

    def __call__(self, scores: Floats, pairs: Pairs, models: Conditions, tests: Conditions) -> tuple[Floats, Flags]:
        """Return the trials' ratios (N,), and which trials (N,) are unlike any that it was fitted to."""

    def arrays(self) -> NamedArrays:
        """Return its arrays under their names in the model file."""


@dataclass(frozen=True, eq=False)
class ConditionWeights(Fitted):
    """`gains` is α (3,), `couplings` is B (5, 5), and `similarity` is β (2,)."""

    gains: Floats
    couplings: Floats
    similarity: Floats


@dataclass(frozen=True, eq=False)
class ConditionCalibration:
    """The calibration of this module. It has no `weights` unless it was fitted to trials in many conditions."""

    calibrator: Calibrator
    quality_range: QualityRange
    weights: ConditionWeights | None

    def __call__(self, scores: Floats, pairs: Pairs, models: Conditions, tests: Conditions) -> tuple[Floats, Flags]:
        enrolled, familiar_models = self.quality_range(models.quality)
        tested, familiar_tests = self.quality_range(tests.quality)
        shifts = None
        if weights := self.weights:
            scores = (
                scores * np.exp(enrolled @ weights.gains)[pairs.models] * np.exp(tested @ weights.gains)[pairs.tests]
            )
            p, q = (
                end_weights(models.seconds, self.calibrator.spans[0]),
                end_weights(tests.seconds, self.calibrator.spans[1]),
            )
            left, right = models.quality[:, SCALARS:], tests.quality[:, SCALARS:]
            always, when_long = weights.similarity
            shifts = Sides(
                np.hstack([np.hstack([p, enrolled]) @ weights.couplings, always * left, when_long * p[:, 1:] * left]),
                np.hstack([q, tested, right, q[:, 1:] * right]),
            ).pairs(pairs)
        llrs = self.calibrator(scores, pairs, models.seconds, tests.seconds, shifts)
        if min(familiar_models.min(), familiar_tests.min()) == 1:
            return llrs, np.zeros(len(llrs), bool)
        familiarity = familiar_models[pairs.models] * familiar_tests[pairs.tests]
        return llrs * familiarity, familiarity < _UNFAMILIAR

    def arrays(self) -> NamedArrays:
        return named_arrays({"calibrator": self.calibrator, "quality": self.quality_range, "conditions": self.weights})

    @classmethod
    def restore(cls, arrays: NamedArrays) -> "ConditionCalibration":
        weights = restore(ConditionWeights, arrays, "conditions") if below(arrays, "conditions") else None
        return cls(restore(Calibrator, arrays, "calibrator"), restore(QualityRange, arrays, "quality"), weights)


def train_calibration(trials: LabelledScores, prior: float, by_condition: bool) -> ConditionCalibration:
    """Fit to trials that have their `quality`. Set `by_condition` only if their sides share many conditions."""
    sample = trials.quality[:: -(-len(trials.scores) // _MOST_RECORDINGS) or 1].astype(np.float64)
    quality_range = QualityRange.of(np.vstack([sample[:, :SCALARS], sample[:, SCALARS:-1]]))

    def terms(chosen: LabelledScores, p: Floats, q: Floats) -> tuple[Floats, Floats]:
        enrolled, tested = (quality_range(chosen.quality[:, start:])[0] for start in (0, SCALARS))
        products = np.hstack([p, enrolled])[:, :, None] * np.hstack([q, tested])[:, None]
        products[:, :2, :2] = 0  # those are the terms of b
        similarity = chosen.quality[:, -1:] * np.column_stack([np.ones(len(p)), p[:, 1] * q[:, 1]])
        return enrolled + tested, np.hstack([products.reshape(len(p), -1), similarity])

    calibrator, gains, shifts = fit_calibrator(trials, prior, terms if by_condition else None)
    weights = ConditionWeights(gains, shifts[:-2].reshape(2 + MEASURES, -1), shifts[-2:]) if by_condition else None
    return ConditionCalibration(calibrator, quality_range, weights)
