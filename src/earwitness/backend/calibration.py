"""Calibrate scores to log-likelihood ratios, given the seconds of speech on both sides.

    z = a(p, q) · score + b(p, q)        llr = log(ε + (1 − ε) eᶻ) − log(1 − δ + δ eᶻ)

p and q place the enrolment and the test between the shortest (0) and the longest (1) that the fit saw, on a scale of
1 / (seconds + KNEE); nothing is extrapolated. a and b are bilinear, so each is fixed by its four corners. The corners
of a are kept from going below zero, so a higher score never means less.

ε is the share of targets that sound like someone else, and δ that of non-targets that sound like the speaker. They
bound the ratio between ε and 1 / δ, since no amount of speech rules those cases out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pydantic import Field, field_validator

from earwitness.backend.scoring import Pairs
from earwitness.runtime.arrays import Fitted, Flags, Floats, Integers
from earwitness.runtime.errors import DataError
from earwitness.runtime.settings import Settings

KNEE_SECONDS = 4.0
LEAST_TRIALS = 10  # of each kind
_MOST_TRIALS = 200_000  # of each kind; more would only slow the fit of ten numbers
_LEAST_SLOPE = 0.1  # in nats for one standard deviation of the scores
_MOST_OUTLIERS = 0.2
_BINS = 5  # of length, on each side
_CORNER_PULL = 1e-4  # draws the corners together where the trials do not tell them apart
_SHARE_PULL = 0.01  # does the same for the subsystems' weights


class CalibrationSettings(Settings):
    """These settings choose the trials that calibration is trained on. They are a recipe's `[calibration]` table."""

    folds: int = Field(default=2, ge=0, le=20)
    retrain: bool = False
    iterations: int = Field(default=0, ge=0, le=1000)
    strangers: bool = False
    by_corpus: bool = False
    conditions: int = Field(default=0, ge=0, le=10_000)
    side_seconds: float = Field(default=20, ge=2, le=600)
    crops: int = Field(default=3, ge=0, le=20)
    weigh_streams: bool = False
    prior: float = Field(default=0.5, gt=0, lt=1)

    @field_validator("folds")
    @classmethod
    def _not_one(cls, folds: int) -> int:
        """Refuse a single fold."""
        if folds == 1:
            raise ValueError("one fold leaves nobody to train on; use 2 or more, or 0 for none")
        return folds


class LabelledScores(NamedTuple):
    """This class holds the trials that calibration is fitted to. Each field has shape (N,).

    `speaker_pairs` numbers each trial's pair of speakers, where those are known. `quality` has a row for each trial:
    what `Quality.of_trials` gives, where that is known. Trials of one of the `strata` were drawn in the same way.
    """

    scores: Floats
    is_target: Flags
    enrolment_seconds: Floats
    test_seconds: Floats
    speaker_pairs: Integers | None = None
    quality: Any = None
    strata: Any = None

    @classmethod
    def joined(cls, parts: Sequence[LabelledScores]) -> LabelledScores:
        """Concatenate several sets of trials."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: Flags | Integers) -> LabelledScores:
        """Select some of the trials."""
        fields: list[Any] = [None if field is None else field[rows] for field in self]
        return LabelledScores(*fields)

    def balanced_weights(self) -> Floats:
        """Return weights (N,) under which neither a trial's durations nor its stratum says whether it is a target."""
        spans = np.array([np.quantile(side, [0.01, 0.99]) for side in (self.enrolment_seconds, self.test_seconds)])
        cells = _duration_cells(self.enrolment_seconds, self.test_seconds, spans)
        return _balancing_weights(cells + _BINS**2 * self.strata, self.is_target)

    def describe(self, kind: str) -> str:
        """Return a phrase that counts the target and non-target trials."""
        return f"{self.is_target.sum():,} target and {(~self.is_target).sum():,} non-target {kind} trials"


@dataclass(frozen=True, eq=False)
class Calibrator(Fitted):
    """A calibrator maps scores to bounded log-likelihood ratios, by the equations of this module.

    Attributes:
        slopes: The corners of a (2, 2), indexed by enrolment and then by test.
        offsets: The corners of b (2, 2), indexed likewise.
        spans: The shortest and longest seconds (2, 2), of enrolments and then of tests.
        outliers: ε and δ (2,).
    """

    slopes: Floats
    offsets: Floats
    spans: Floats
    outliers: Floats

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest ratio that it can give: log(ε / (1 − δ)) and log((1 − ε) / δ)."""
        low, high = np.log(self.outliers / (1 - self.outliers[::-1])).tolist()
        return low, -high

    def __call__(self, scores: Floats, pairs: Pairs, enrolment_seconds: Floats, test_seconds: Floats) -> Floats:
        """Calibrate the trials (N,), given each model's seconds (M,) and each test's (T,)."""
        models, tests = _end_weights(enrolment_seconds, self.spans[0]), _end_weights(test_seconds, self.spans[1])
        slopes, offsets, llrs = models @ self.slopes, models @ self.offsets, np.empty(len(scores))
        for at in range(0, len(scores), 1 << 14):
            part = slice(at, at + (1 << 14))
            model, place = pairs.models[part].astype(np.intp), tests[:, 1].take(pairs.tests[part])
            short, long = (slopes[:, end].take(model) * scores[part] + offsets[:, end].take(model) for end in (0, 1))
            logs = short + place * (long - short)
            llrs[part] = np.log(np.divide(*_likelihoods(logs, self.outliers)[1:]))
        return llrs


def train_calibrator(trials: LabelledScores, prior: float = 0.5, by_stratum: bool = False) -> Calibrator:
    """Fit a calibrator by logistic regression, weighted so that targets have the given prior at every duration.

    Labels are softened by one trial's worth (Platt's rule), so that trials with no errors give finite ratios. For the
    same reason, outliers are taken to be no rarer than one among the trials. Trials of one pair of speakers all go
    wrong together, so for δ each pair counts once.

    With `by_stratum`, the prior holds within each stratum too, so that a large one's easy non-targets do not outweigh
    the hard ones of the others.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    kinds = [np.flatnonzero(trials.is_target), np.flatnonzero(~trials.is_target)]
    if min(map(len, kinds)) < LEAST_TRIALS:
        raise DataError(f"calibration needs {LEAST_TRIALS} target and {LEAST_TRIALS} non-target trials with speech")
    kinds = [np.random.default_rng(0).permutation(rows)[:_MOST_TRIALS] for rows in kinds]
    sample = trials._replace(quality=None).take(np.concatenate(kinds))
    scores, is_target, enrolled, tested, speaker_pairs, _, strata = sample
    counts = np.where(is_target, *map(len, kinds))
    labels = (counts * is_target + 1) / (counts + 2)

    spans = np.array([np.quantile(side, [0.01, 0.99]) for side in (enrolled, tested)])
    corners = (_end_weights(enrolled, spans[0])[:, :, None] * _end_weights(tested, spans[1])[:, None]).reshape(-1, 4)
    cells = _duration_cells(enrolled, tested, spans) + (_BINS**2 * strata if by_stratum else 0)
    weights = np.where(is_target, prior, 1 - prior) * _balancing_weights(cells, is_target)
    centre, scale = scores.mean(), scores.std() or 1
    design = np.hstack([corners * ((scores - centre) / scale)[:, None], corners])

    def objective(parameters: Floats) -> tuple[float, Floats]:
        """Return the penalised cross-entropy and its gradient, for the 8 corners and log ε and log δ."""
        linear, outliers = parameters[:8], np.exp(parameters[8:])
        ratio, same, other = _likelihoods(design @ linear, outliers)
        odds = np.log(same / other) + np.log(prior / (1 - prior))
        apart = (linear.reshape(2, 4) - linear.reshape(2, 4).mean(axis=1, keepdims=True)).ravel()
        loss = weights @ (np.logaddexp(0, odds) - labels * odds) + _CORNER_PULL * apart @ apart / 2
        errors = weights * (expit(odds) - labels)
        by_linear = (errors * ratio * ((1 - outliers[0]) / same - outliers[1] / other)) @ design
        by_outliers = outliers * [errors @ ((1 - ratio) / same), errors @ ((1 - ratio) / other)]
        return loss, np.concatenate([by_linear + _CORNER_PULL * apart, by_outliers])

    impostors = len(kinds[1]) if speaker_pairs is None else len(np.unique(speaker_pairs[~is_target]))
    rarest = np.log(np.minimum(1 / (np.array([len(kinds[0]), impostors]) + 2), _MOST_OUTLIERS))
    bounds = [(0, None)] * 4 + [(None, None)] * 4 + [(least, np.log(_MOST_OUTLIERS)) for least in rarest]
    start = np.r_[np.repeat([2.0, 0.0], 4), np.maximum(rarest, np.log(0.01))]
    fit = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-10, "gtol": 1e-7})
    slopes, offsets = fit.x[:8].reshape(2, 2, 2)
    if (corners @ slopes.ravel()).mean() < _LEAST_SLOPE:
        raise DataError("the targets score no higher than the non-targets, so there is nothing to calibrate")
    return Calibrator(slopes / scale, offsets - slopes * centre / scale, spans, np.exp(fit.x[8:]))


def subsystem_shares(trials: LabelledScores) -> Floats:
    """Return the weights (S,) under which the subsystems' `scores` (N, S) best separate targets from non-targets.

    The fit is logistic regression on scores in units of their deviation among non-targets. No weight is below zero, and
    they add up to 1.
    """
    from scipy.optimize import minimize
    from scipy.special import expit

    count, is_target = trials.scores.shape[1], trials.is_target
    if min(targets := is_target.sum(), len(is_target) - targets) < LEAST_TRIALS:
        return np.full(count, 1 / count)
    scales = np.maximum(trials.scores[~is_target].std(axis=0), 1e-12)
    design = np.column_stack([(trials.scores - trials.scores.mean(axis=0)) / scales, np.ones(len(is_target))])
    weights = 0.5 / np.where(is_target, targets, len(is_target) - targets)

    def objective(parameters: Floats) -> tuple[float, Floats]:
        """Return the penalised cross-entropy and its gradient, for the S weights and an offset."""
        odds, apart = design @ parameters, np.r_[parameters[:-1] - parameters[:-1].mean(), 0]
        loss = weights @ (np.logaddexp(0, odds) - is_target * odds) + _SHARE_PULL * apart @ apart / 2
        return loss, (weights * (expit(odds) - is_target)) @ design + _SHARE_PULL * apart

    bounds = [(1e-6, None)] * count + [(None, None)]
    shares = minimize(objective, np.ones(count + 1), jac=True, method="L-BFGS-B", bounds=bounds).x[:-1] / scales
    return shares / shares.sum()


def _duration_cells(enrolled: Floats, tested: Floats, spans: Floats) -> Integers:
    """Return each trial's cell in a grid of enrolment and test durations."""
    rows = (_end_weights(enrolled, spans[0])[:, 1] * (_BINS - 1)).round()
    columns = (_end_weights(tested, spans[1])[:, 1] * (_BINS - 1)).round()
    return (rows * _BINS + columns).astype(np.intp)


def _balancing_weights(cells: Integers, is_target: Flags) -> Floats:
    """Return weights that add up to 1 in each kind of trial, and spread both kinds over the cells alike.

    Otherwise the fit would learn that trials of some durations tend to be targets, which is no evidence about a
    speaker. A cell's weight is the square root of its share, so that the rare long trials are not left to
    extrapolation.
    """
    counts = np.stack([np.bincount(cells[is_target == kind], minlength=cells.max() + 1) for kind in (False, True)])
    shares = np.sqrt((counts / counts.sum(axis=1, keepdims=True)).min(axis=0))
    if not shares.any():
        raise DataError("no targets and non-targets have similar lengths of speech")
    return (shares / shares.sum())[cells] / counts[is_target.astype(np.intp), cells]


def _likelihoods(logs: Floats, outliers: Floats) -> tuple[Floats, Floats, Floats]:
    """Return eᶻ, and the numerator and denominator of the bounded ratio."""
    ratio = np.exp(np.clip(logs, -200, 200))
    return ratio, outliers[0] + (1 - outliers[0]) * ratio, 1 - outliers[1] + outliers[1] * ratio


def _end_weights(seconds: Floats, span: Floats) -> Floats:
    """Return the interpolation weights (N, 2) of the shortest and the longest end of the span."""
    shortest, longest = 1 / (span + KNEE_SECONDS)
    place = np.clip((shortest - 1 / (seconds + KNEE_SECONDS)) / max(shortest - longest, 1e-3), 0, 1)
    return np.column_stack([1 - place, place])
