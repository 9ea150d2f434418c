"""Compute detection metrics. A trial is accepted when its score is at or above the threshold."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
from numpy.typing import ArrayLike

from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import DataError, EarwitnessError

type EerConvention = Literal["hull", "nearest", "interpolated"]


@dataclass(frozen=True)
class Costs:
    """Costs describe an application by the prior of a target and the cost of each kind of error.

    Attributes:
        prior: The prior probability p that a trial is a target.
        miss: The cost C_miss of rejecting a target.
        false_alarm: The cost C_fa of accepting a non-target.

    Raises:
        EarwitnessError: If the prior is not strictly between 0 and 1, or a cost is not positive and finite.
    """

    prior: float = 0.01
    miss: float = 1.0
    false_alarm: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.prior < 1 and 0 < self.miss < np.inf and 0 < self.false_alarm < np.inf):
            raise EarwitnessError("the prior must lie between 0 and 1, and both costs must be above 0")

    @property
    def threshold(self) -> float:
        """Return the Bayes threshold on a log-likelihood ratio, log((1 − p) C_fa / (p C_miss))."""
        return float(np.log((1 - self.prior) * self.false_alarm / (self.prior * self.miss)))

    def normalised(self, misses: Floats, false_alarms: Floats) -> Floats:
        """Compute the normalised detection cost of given error rates.

            (p C_miss P_miss + (1 − p) C_fa P_fa) / min(p C_miss, (1 − p) C_fa)

        Args:
            misses: The miss rates P_miss.
            false_alarms: The false-alarm rates P_fa, of the same shape.

        Returns:
            The costs, on a scale where always giving the cheaper answer costs 1.
        """
        miss_weight, alarm_weight = self.prior * self.miss, (1 - self.prior) * self.false_alarm
        return (miss_weight * misses + alarm_weight * false_alarms) / min(miss_weight, alarm_weight)


DEFAULT_COSTS = Costs()


@dataclass(frozen=True)
class OperatingPoint:
    """An operating point is a threshold, with the errors of accepting the trials that score at or above it.

    Attributes:
        threshold: The least score that is accepted.
        false_accept_rate: The share of the non-targets that are accepted.
        false_reject_rate: The share of the targets that are not accepted.
        false_accepts: The number of those non-targets.
        false_rejects: The number of those targets.
    """

    threshold: float
    false_accept_rate: float
    false_reject_rate: float
    false_accepts: int
    false_rejects: int


@dataclass(frozen=True)
class ChosenThreshold(OperatingPoint):
    """This is the operating point that was chosen to keep within a false-accept rate.

    Attributes:
        requested_rate: The rate that `false_accept_rate` does not exceed.
        nontargets_needed: The number of non-target trials that it takes to show that rate, which is 3 / rate. With
            fewer, even no false accepts at all would not bound the true rate by it with 95% confidence.
        too_few_trials: Whether there were fewer than that.
    """

    requested_rate: float
    nontargets_needed: int
    too_few_trials: bool


def checked_threshold(threshold: float) -> float:
    """Return a threshold as a float, or raise `EarwitnessError` if it is not finite."""
    if not math.isfinite(threshold):
        raise EarwitnessError(f"the threshold must be a finite number, not {threshold}")
    return float(threshold)


class Curve:
    """A curve holds the error rates at every threshold between K bins of scores.

    It is built from the weights of the targets (K,) and of the non-targets (K,) in bins of ascending score.
    `misses` and `false_alarms` (K + 1,) run from accepting every trial to rejecting every trial.
    """

    def __init__(self, targets: Floats | Integers, nontargets: Floats | Integers) -> None:
        below = np.zeros((2, len(targets) + 1))
        np.cumsum(targets, out=below[0, 1:])
        np.cumsum(nontargets, out=below[1, 1:])
        self.misses, self.false_alarms = below[0] / below[0, -1], 1 - below[1] / below[1, -1]
        self._targets, self._trials = targets, targets + nontargets

    @cached_property
    def hull(self) -> Integers:
        """Return the indices of the convex hull's corners: the block edges of an isotonic fit of P(target | score)."""
        from scipy.optimize import isotonic_regression

        # No corner lies inside a run of bins that have no targets, so each such run is fitted as one.
        filled = np.flatnonzero(self._trials)
        has_targets = self._targets[filled] > 0
        starts = filled[np.r_[True, has_targets[1:] | has_targets[:-1]]]
        targets, trials = (np.add.reduceat(weights, starts) for weights in (self._targets, self._trials))
        return np.append(starts, len(self._trials))[isotonic_regression(targets / trials, weights=trials).blocks]

    def eer(self, convention: EerConvention = "hull") -> float:
        """Compute the equal error rate, at which misses are as frequent as false alarms.

        Args:
            convention: `"hull"` finds that point on the ROC's convex hull, as BOSARIS does. `"interpolated"` finds
                it on the ROC itself, as SASV and VoxSRC do. `"nearest"` averages the two rates at the threshold
                where they are closest, as ASVspoof does.

        Returns:
            The rate, as a fraction.

        Raises:
            EarwitnessError: If the convention is unknown.
        """
        if convention not in get_args(EerConvention.__value__):
            raise EarwitnessError(f"the EER convention {convention!r} is not hull, nearest or interpolated")
        points = self.hull if convention == "hull" else slice(None)
        misses, gap = self.misses[points], (self.misses - self.false_alarms)[points]
        if convention == "nearest":
            closest = np.abs(gap).argmin()
            return float(misses[closest] - gap[closest] / 2)
        return float(np.interp(0, gap, misses))

    def min_dcf(self, costs: Costs = DEFAULT_COSTS) -> float:
        """Compute minDCF, the normalised detection cost at the best threshold.

        Args:
            costs: The prior and the costs of errors.

        Returns:
            The cost, from 0 to 1.
        """
        return float(costs.normalised(self.misses[self.hull], self.false_alarms[self.hull]).min())

    def min_cllr(self) -> float:
        """Compute minCllr, which is Cllr after the best monotonic recalibration.

        An edge of the hull holds shares t of the targets and n of the non-targets, so its likelihood ratio
        is t / n, and it costs

            ½ t log₂((t + n) / t) + ½ n log₂((t + n) / n)

        Returns:
            The sum of those costs in bits, from 0 to 1.
        """
        shares = np.stack([np.diff(self.misses[self.hull]), -np.diff(self.false_alarms[self.hull])])
        ratios = np.divide(shares.sum(axis=0), shares, out=np.ones_like(shares), where=shares > 0)
        return float((shares * np.log2(ratios)).sum() / 2)


class Roc(Curve):
    """This class computes the ROC curve of target and non-target scores, and the metrics that follow from it.

    Equal scores are accepted or rejected together, so no metric depends on the order of the trials.
    The cost is one sort, and memory is linear in the number of trials.

    Args:
        targets: The scores of the target trials.
        nontargets: The scores of the non-target trials.

    Attributes:
        targets: The target scores in ascending order.
        nontargets: The non-target scores in ascending order.
        thresholds: The K distinct scores in ascending order.
        misses: The miss rate at each threshold, and then with every trial rejected, of shape (K + 1,).
        false_alarms: The false-alarm rates at the same points.

    Raises:
        DataError: If either set is empty, or a score is NaN or at least 1e100 in size.
    """

    def __init__(self, targets: ArrayLike, nontargets: ArrayLike) -> None:
        self.targets = np.sort(np.asarray(targets, np.float64), axis=None)
        self.nontargets = np.sort(np.asarray(nontargets, np.float64), axis=None)
        for name, scores in (("target", self.targets), ("non-target", self.nontargets)):
            if not len(scores):
                raise DataError(f"there are no {name} trials")
            if not (np.abs(scores[[0, -1]]) < 1e100).all():
                raise DataError(f"some {name} scores are NaN, infinite or absurdly large")
        self.thresholds, trials = np.unique(np.concatenate([self.targets, self.nontargets]), return_counts=True)
        hits = np.bincount(np.searchsorted(self.thresholds, self.targets), minlength=len(trials))
        super().__init__(hits, trials - hits)

    def act_dcf(self, costs: Costs = DEFAULT_COSTS) -> float:
        """Compute actDCF, the normalised cost at the Bayes threshold, reading scores as natural-log likelihood ratios.

        Args:
            costs: The prior and the costs of errors, which set the threshold.

        Returns:
            The cost. It can exceed 1 if the scores are badly calibrated.
        """
        point = np.searchsorted(self.thresholds, costs.threshold)
        return float(costs.normalised(self.misses[point], self.false_alarms[point]))

    def at_threshold(self, threshold: float) -> OperatingPoint:
        """Count the errors at a threshold.

        Args:
            threshold: The least score that is accepted.

        Returns:
            The threshold, with the rates and the numbers of both kinds of error.

        Raises:
            EarwitnessError: If the threshold is not finite.
        """
        threshold, targets, nontargets = checked_threshold(threshold), len(self.targets), len(self.nontargets)
        rejects = int(self.targets.searchsorted(threshold))
        accepts = nontargets - int(self.nontargets.searchsorted(threshold))
        return OperatingPoint(threshold, accepts / nontargets, rejects / targets, accepts, rejects)

    def at_false_accept_rate(self, rate: float) -> ChosenThreshold:
        """Find the lowest score that, as a threshold, accepts at most a given share of the non-targets.

        Equal scores fall on the same side, so the rate achieved may be lower. If even the highest score accepts too
        many, the threshold is the next whole number above it.

        Args:
            rate: The highest false-accept rate to allow, as a fraction.

        Returns:
            The threshold, its errors, and whether the trials are too few to show such a rate.

        Raises:
            EarwitnessError: If the rate is not at least 1e-12 and below 1.
        """
        if not 1e-12 <= rate < 1:
            raise EarwitnessError(f"the false-accept rate is a fraction between 0 and 1, such as 0.01, not {rate:g}")
        count, highest, needed = len(self.nontargets), self.thresholds[-1], math.ceil(3 / rate)
        allowed = self.thresholds[(count - self.nontargets.searchsorted(self.thresholds)) / count <= rate]
        threshold = allowed[0] if len(allowed) else max(np.floor(highest) + 1, np.nextafter(highest, np.inf))
        point = vars(self.at_threshold(threshold))
        return ChosenThreshold(**point, requested_rate=rate, nontargets_needed=needed, too_few_trials=count < needed)

    def cllr(self) -> float:
        """Compute Cllr, the cost of the scores s as natural-log likelihood ratios.

            ½ mean log₂(1 + e^−s) over targets + ½ mean log₂(1 + e^s) over non-targets

        Returns:
            The cost in bits. Scores that are always 0 cost 1.
        """
        nats = np.logaddexp(0, -self.targets).mean() + np.logaddexp(0, self.nontargets).mean()
        return float(nats / (2 * np.log(2)))
