"""Measure the quality of a recording from its embedding, and how unlike the calibration's recordings that is.

A recording's quality is a row of numbers, so that an enrolment's is the mean of its recordings' rows:

    1 / (d + 1), 1 / (d + 4)     how the measures that follow depend on d seconds of speech
    fit                          the mean log-likelihood of a frame under the UBM, or NaN where that is unknown
    distance                     log |x − centre|, which grows in conditions that the extractor never saw
    degradation                  the predicted error of `DegradationModel`, or 0 if the back end has none
    coordinates                  that model's c, which is alike for two recordings that share a condition

All of them come from what an embeddings file or a voiceprint holds, so stored embeddings are calibrated as audio is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from earwitness.backend.scoring import Pairs, Sides
from earwitness.runtime.arrays import Fitted, Floats, Integers

DURATION_TERMS, MEASURES = 2, 3
SCALARS = DURATION_TERMS + MEASURES  # the columns before the coordinates
_LEAST_LIMIT = 3.5  # standard deviations
_RAREST = 0.001  # the share of calibration's recordings that may lie beyond each limit


def pooled_quality(quality: Floats, seconds: Floats, model_index: Integers, count: int) -> Floats:
    """Average the rows (N, Q) of each of `count` models' recordings, weighted by their seconds of speech."""
    totals = np.zeros((count, quality.shape[1]))
    np.add.at(totals, model_index, quality * seconds[:, None])
    return totals / np.maximum(np.bincount(model_index, seconds, count), 1e-9)[:, None]


def trial_quality(models: Floats, tests: Floats, pairs: Pairs) -> Floats:
    """Return the `quality` of `LabelledScores`, in float32, from the rows of the models and of the tests."""
    similarities = Sides(models[:, SCALARS:], tests[:, SCALARS:]).pairs(pairs).astype(np.float32)
    sides = [rows[:, :SCALARS].astype(np.float32)[index] for rows, index in zip((models, tests), pairs, strict=True)]
    return np.column_stack([*sides, similarities])


def joint_quality(subsystems: Sequence[Floats], shares: Floats) -> Floats:
    """Combine S subsystems' rows, given each one's share (N, S) of each recording.

    The measures are averaged. The coordinates are set side by side, and scaled so that their dot products average.
    """
    parts = [(rows, share[:, None]) for rows, share in zip(subsystems, shares.T, strict=True)]
    scalars = sum(np.where(share > 0, rows[:, :SCALARS] * share, 0) for rows, share in parts)
    return np.column_stack([scalars, *(rows[:, SCALARS:] * np.sqrt(share) for rows, share in parts)])


@dataclass(frozen=True, eq=False)
class QualityRange(Fitted):
    """The distribution of the measures among the recordings that a model was calibrated on.

    Attributes:
        trend: The regression (3, 3) of the measures on the two duration terms and a constant.
        precisions: One over each measure's deviation about that trend (3,), or 0 if it told nothing.
        limits: The lowest and the highest familiar value (2, 3) of each standardised measure.
    """

    trend: Floats
    precisions: Floats
    limits: Floats

    @classmethod
    def of(cls, quality: Floats) -> Self:
        """Fit to rows of quality (N, Q). A measure that is constant, or unknown for any row, is left out."""
        measures = np.where(
            np.isnan(quality[:, DURATION_TERMS:SCALARS]).any(axis=0), 0, quality[:, DURATION_TERMS:SCALARS]
        )
        terms = _duration_terms(quality)
        shrinkage = len(terms) * np.diag([1e-6, 1e-6, 0])  # so that a narrow range of durations gives no steep trend
        trend = np.linalg.solve(terms.T @ terms + shrinkage, terms.T @ measures)
        deviations = (residuals := measures - terms @ trend).std(axis=0)
        precisions = np.divide(1, deviations, out=np.zeros(MEASURES), where=deviations > 1e-6)
        low, high = np.quantile(residuals * precisions, [_RAREST, 1 - _RAREST], axis=0)
        return cls(trend, precisions, np.stack([np.minimum(low, -_LEAST_LIMIT), np.maximum(high, _LEAST_LIMIT)]))

    def __call__(self, quality: Floats) -> tuple[Floats, Floats]:
        """Return the standardised measures (N, 3), held within the limits, and each recording's familiarity (N,).

        Familiarity is exp(−e²), where e is how many deviations the measures lie beyond their limits. An unknown
        measure counts as typical.
        """
        residuals = quality[:, DURATION_TERMS:SCALARS] - _duration_terms(quality) @ self.trend
        standard = np.nan_to_num(residuals * self.precisions)
        within = np.clip(standard, *self.limits)
        return within, np.exp(-((standard - within) ** 2).sum(axis=1))


def _duration_terms(quality: Floats) -> Floats:
    return np.column_stack([quality[:, :DURATION_TERMS], np.ones(len(quality))])
