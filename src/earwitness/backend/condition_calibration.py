"""Calibration that knows the conditions of both sides of a trial.

A model that was calibrated on trials in many shared conditions first scores each trial again with a small network.
`Calibrator` then turns the score into a bounded ratio, given the durations. That is multiplied by the familiarity of
both sides, since calibration says nothing of audio that is unlike any that it saw.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from earwitness.backend.calibration import Calibrator, LabelledScores, train_calibrator
from earwitness.backend.condition_network import train_condition_network
from earwitness.backend.perceptron import Perceptron
from earwitness.backend.quality import SCALARS, Quality, QualityRange
from earwitness.backend.scoring import Pairs
from earwitness.runtime.arrays import Flags, Floats
from earwitness.runtime.errors import DataError
from earwitness.runtime.parts import NamedArrays, below, named_arrays, restore
from earwitness.runtime.threads import even_slices

_UNFAMILIAR = 0.5  # the familiarity below which a trial is reported as such
_FAMILIAR_SHARE = 0.05  # of narrow-band recordings, from which a calibration is taken to know them
_MOST_RECORDINGS = 200_000
_TRIALS_AT_A_TIME = 4096


class Conditions(NamedTuple):
    """What calibration knows of N enrolments or N tests: `seconds` (N,), `quality` and `is_narrow_band` (N,)."""

    seconds: Floats
    quality: Quality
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
class ConditionCalibration:
    """The calibration of this module.

    Attributes:
        calibrator: The map from scores to ratios.
        quality_range: The measures of the recordings that it was fitted to.
        network: The network that scores trials again, if it was fitted to trials in many conditions.
        narrow_band_share: The share of narrow-band recordings in its data. Mean normalisation can hide a missing band
            from every other measure, so narrow-band audio is only as familiar as this share makes it.
    """

    calibrator: Calibrator
    quality_range: QualityRange
    network: Perceptron | None
    narrow_band_share: float = 1

    def __call__(self, scores: Floats, pairs: Pairs, models: Conditions, tests: Conditions) -> tuple[Floats, Flags]:
        llrs = self.calibrator(self.rescored(scores, pairs, models, tests), pairs, models.seconds, tests.seconds)
        familiar_models, familiar_tests = self._familiarity(models), self._familiarity(tests)
        if min(familiar_models.min(), familiar_tests.min()) == 1:
            return llrs, np.zeros(len(llrs), bool)
        familiarity = familiar_models[pairs.models] * familiar_tests[pairs.tests]
        return llrs * familiarity, familiarity < _UNFAMILIAR

    def rescored(self, scores: Floats, pairs: Pairs, models: Conditions, tests: Conditions) -> Floats:
        """Return the network's scores of the trials, or the raw scores if there is no network."""
        if not self.network:
            return scores
        enrolled, tested = (self.quality_range(side.quality.scalars)[0] for side in (models, tests))
        agreement, rescored = models.quality.agreement(tests.quality, pairs), np.empty(len(scores))
        for part in even_slices(len(scores), _TRIALS_AT_A_TIME):
            sides = enrolled[pairs.models[part]], tested[pairs.tests[part]]
            rescored[part] = self.network(_inputs(scores[part], *sides, agreement[part]))[:, 0]
        return rescored

    def _familiarity(self, side: Conditions) -> Floats:
        of_narrow_band = min(self.narrow_band_share / _FAMILIAR_SHARE, 1)
        return self.quality_range(side.quality.scalars)[1] * np.where(side.is_narrow_band, of_narrow_band, 1)

    def arrays(self) -> NamedArrays:
        parts = {"calibrator": self.calibrator, "quality": self.quality_range, "conditions": self.network}
        return {**named_arrays(parts), "narrow_band_share": np.array([self.narrow_band_share], np.float64)}

    @classmethod
    def restore(cls, arrays: NamedArrays) -> ConditionCalibration:
        network = restore(Perceptron, arrays, "conditions") if below(arrays, "conditions") else None
        parts = restore(Calibrator, arrays, "calibrator"), restore(QualityRange, arrays, "quality")
        return cls(*parts, network, arrays["narrow_band_share"].item())


def train_calibration(trials: LabelledScores, prior: float, by_condition: bool) -> ConditionCalibration:
    """Fit to trials that have their `quality`. Set `by_condition` only if their sides share many conditions.

    The network is kept only if it tells speakers whom it never met apart better than the score alone does.
    """
    sample = trials.quality[:: 1 + len(trials.scores) // _MOST_RECORDINGS, : 2 * SCALARS].astype(np.float64)
    quality_range = QualityRange.of(sample.reshape(-1, SCALARS))
    if by_condition and trials.speaker_pairs is not None:
        models, tests, agreement = np.hsplit(trials.quality, [SCALARS, 2 * SCALARS])
        inputs = _inputs(trials.scores, quality_range(models)[0], quality_range(tests)[0], agreement)
        speakers = np.column_stack(np.divmod(trials.speaker_pairs, 1 << 31))
        with suppress(DataError):
            network, rows, scores = train_condition_network(
                inputs, trials.is_target, trials.balanced_weights(), speakers
            )
            if _wrong_pairs(scores, trials.is_target[rows]) < _wrong_pairs(trials.scores[rows], trials.is_target[rows]):
                calibrator = train_calibrator(trials.take(rows)._replace(scores=scores), prior, by_stratum=True)
                return ConditionCalibration(calibrator, quality_range, network)
    return ConditionCalibration(train_calibrator(trials, prior), quality_range, None)


def _inputs(scores: Floats, enrolled: Floats, tested: Floats, agreement: Floats) -> Floats:
    return np.concatenate([scores[:, None], enrolled, tested, agreement], axis=1, dtype=np.float32)


def _wrong_pairs(scores: Floats, is_target: Flags) -> int:
    """Count the pairs of a target and a non-target in which the non-target scores higher."""
    return int(np.sort(scores[is_target]).searchsorted(scores[~is_target]).sum())
