"""Measure the quality of a recording from its embedding, and how unlike the calibration's recordings that is.

    1 / (d + 1), 1 / (d + 4)     how the measures that follow depend on d seconds of speech
    fit                          the mean log-likelihood of a frame under the UBM, or NaN where that is unknown
    distance                     log |x − centre|, which grows in conditions that the extractor never saw
    degradation                  the error that `DegradationModel` predicts, or 0 if the back end has none

That model also gives two views of the embedding: the shift that its condition gave it, and its direction with that
shift taken out. Two recordings that share a condition agree in the first, and two of one speaker agree in the second.

All of this comes from what an embeddings file or a voiceprint holds, so stored embeddings are calibrated as audio is.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from earwitness.backend.scoring import Pairs, Sides
from earwitness.runtime.arrays import Fitted, Floats, Integers

DURATION_TERMS, MEASURES, VIEWS = 2, 3, 2
SCALARS = DURATION_TERMS + MEASURES
_LEAST_LIMIT = 3.5  # standard deviations
_RAREST = 0.001  # the share of calibration's recordings that may lie beyond each limit


@dataclass(frozen=True, eq=False)
class Quality:
    """The quality of N recordings or enrolments.

    Attributes:
        scalars: The duration terms and the three measures (N, 5).
        views: The two views (N, K), in float32. K is 0 without a degradation model.
    """

    scalars: Floats
    views: Sequence[Floats]

    @classmethod
    def of(cls, seconds: Floats, measures: Sequence[Floats], views: Sequence[Floats]) -> Self:
        """Gather one subsystem's three `measures` (N,) and its `views` (N, K)."""
        scalars = np.column_stack([1 / (seconds + 1), 1 / (seconds + 4), *measures])
        return cls(scalars, [view.astype(np.float32, copy=False) for view in views])

    @classmethod
    def joint(cls, subsystems: Sequence[Self], shares: Floats) -> Self:
        """Average S subsystems, given each one's share (N, S) of each recording.

        The views are set side by side, and scaled so that their dot products are averaged too.
        """
        parts = list(zip(subsystems, shares.T[..., None].astype(np.float32), strict=True))
        scalars = np.sum([np.where(share > 0, part.scalars * share, 0) for part, share in parts], axis=0)
        return cls(
            scalars, [np.hstack([part.views[k] * np.sqrt(share) for part, share in parts]) for k in range(VIEWS)]
        )

    def pooled(self, seconds: Floats, model_index: Integers, count: int) -> Self:
        """Average each of `count` models' recordings by their seconds of speech. A view keeps its mean length."""
        order = np.argsort(model_index, kind="stable")
        weights = (seconds / np.bincount(model_index, seconds)[model_index])[order, None].astype(np.float32)
        models, firsts = np.unique(model_index[order], return_index=True)

        def mean(rows: Floats) -> Floats:
            means = np.zeros((count, rows.shape[1]), rows.dtype)
            means[models] = rows[order] if len(models) == len(rows) else np.add.reduceat(rows[order] * weights, firsts)
            return means

        views = list(map(mean, self.views))
        for view, given in zip(views, self.views, strict=True):
            view *= mean(_lengths(given)) / np.maximum(_lengths(view), 1e-10)
        return type(self)(mean(self.scalars), views)

    def agreement(self, tests: Self, pairs: Pairs) -> Floats:
        """Return the dot products (N, 2) of each view, for the trials of these models against the tests."""
        products = np.zeros((VIEWS, len(pairs.models)), np.float32)
        for view, (enrolled, tested) in enumerate(zip(self.views, tests.views, strict=True)):
            products[view] = Sides(enrolled, tested).pairs(pairs) if enrolled.size else 0
        return products.T

    def of_trials(self, tests: Self, pairs: Pairs) -> Floats:
        """Describe each trial as a float32 row: both sides' scalars, and their agreement."""
        sides = [self.scalars[pairs.models], tests.scalars[pairs.tests]]
        return np.concatenate([*sides, self.agreement(tests, pairs)], axis=1, dtype=np.float32)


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
    def of(cls, scalars: Floats) -> Self:
        """Fit to the `scalars` (N, 5) of some recordings, leaving out a measure that is constant or ever unknown."""
        measures = scalars[:, DURATION_TERMS:]
        measures = np.where(np.isnan(measures).any(axis=0), 0, measures)
        terms = _duration_terms(scalars)
        shrinkage = len(terms) * np.diag([1e-6, 1e-6, 0])  # so that a narrow range of durations gives no steep trend
        trend = np.linalg.solve(terms.T @ terms + shrinkage, terms.T @ measures)
        deviations = (residuals := measures - terms @ trend).std(axis=0)
        precisions = np.divide(1, deviations, out=np.zeros(MEASURES), where=deviations > 1e-6)
        low, high = np.quantile(residuals * precisions, [_RAREST, 1 - _RAREST], axis=0)
        return cls(trend, precisions, np.stack([np.minimum(low, -_LEAST_LIMIT), np.maximum(high, _LEAST_LIMIT)]))

    def widened(self, scalars: Floats) -> Self:
        """Return this range with its limits moved out to take in further recordings."""
        low, high = np.quantile(self._standardised(scalars), [_RAREST, 1 - _RAREST], axis=0)
        return replace(self, limits=np.stack([np.minimum(low, self.limits[0]), np.maximum(high, self.limits[1])]))

    def __call__(self, scalars: Floats) -> tuple[Floats, Floats]:
        """Return the scalars (N, 5), with the measures standardised and held within limits, and the familiarity (N,).

        Familiarity is exp(−e²), where e is how many deviations the measures lie beyond their limits. An unknown
        measure counts as typical.
        """
        standard = self._standardised(scalars)
        within = np.clip(standard, *self.limits)
        return np.hstack([scalars[:, :DURATION_TERMS], within]), np.exp(-((standard - within) ** 2).sum(axis=1))

    def _standardised(self, scalars: Floats) -> Floats:
        residuals = scalars[:, DURATION_TERMS:] - _duration_terms(scalars) @ self.trend
        return np.nan_to_num(residuals * self.precisions)


def _lengths(rows: Floats) -> Floats:
    return np.sqrt(np.vecdot(rows, rows))[:, None]


def _duration_terms(scalars: Floats) -> Floats:
    return np.column_stack([scalars[:, :DURATION_TERMS], np.ones(len(scalars))])
