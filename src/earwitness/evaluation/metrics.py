"""Detection metrics. A trial is accepted when its score is at or above the threshold."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from earwitness.arrays import Floats, Integers
from earwitness.errors import DataError, EarwitnessError

EerConvention: TypeAlias = Literal["hull", "nearest", "interpolated"]


@dataclass(frozen=True)
class Costs:
    """An application: the prior of a target, and what each kind of error costs."""

    prior: float = 0.01
    miss: float = 1.0
    false_alarm: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.prior < 1 and 0 < self.miss < np.inf and 0 < self.false_alarm < np.inf):
            raise EarwitnessError("the prior must lie between 0 and 1, and both costs must be above 0")

    @property
    def threshold(self) -> float:
        """The Bayes threshold on a log-likelihood ratio: log((1 − p) C_fa / (p C_miss))."""
        return float(np.log((1 - self.prior) * self.false_alarm / (self.prior * self.miss)))

    def normalised(self, misses: Floats, false_alarms: Floats) -> Floats:
        """(p C_miss P_miss + (1 − p) C_fa P_fa), over the cost of always giving the cheaper answer."""
        miss_weight, alarm_weight = self.prior * self.miss, (1 - self.prior) * self.false_alarm
        return (miss_weight * misses + alarm_weight * false_alarms) / min(miss_weight, alarm_weight)


DEFAULT_COSTS = Costs()


class Roc:
    """The error rates at every distinct threshold, from which all metrics follow.

    Equal scores are accepted or rejected together, so no metric depends on the order of the trials.
    The cost is one sort, and memory is linear in the trials.

    thresholds             (K,)       the distinct scores, rising
    misses, false_alarms   (K + 1,)   rates at each threshold, and last with everything rejected
    """

    def __init__(self, targets: ArrayLike, nontargets: ArrayLike) -> None:
        self.targets = np.sort(np.asarray(targets, np.float64), axis=None)
        self.nontargets = np.sort(np.asarray(nontargets, np.float64), axis=None)
        for name, scores in (("target", self.targets), ("non-target", self.nontargets)):
            if not len(scores):
                raise DataError(f"there are no {name} trials")
            if not np.isfinite(scores[[0, -1]]).all():
                raise DataError(f"some {name} scores are NaN or infinite")
        merged = np.sort(np.concatenate([self.targets, self.nontargets]), kind="stable")
        below = np.flatnonzero(np.r_[True, merged[1:] != merged[:-1], True])
        self.thresholds = merged[below[:-1]]
        self._targets_below = np.r_[np.searchsorted(self.targets, self.thresholds), len(self.targets)]
        self._nontargets_below = below - self._targets_below
        self.misses = self._targets_below / len(self.targets)
        self.false_alarms = 1 - self._nontargets_below / len(self.nontargets)

    @cached_property
    def hull(self) -> Integers:
        """The corners of the convex hull: the block edges of an isotonic fit of P(target | score)."""
        from scipy.optimize import isotonic_regression

        trials = np.diff(self._targets_below + self._nontargets_below)
        return isotonic_regression(np.diff(self._targets_below) / trials, weights=trials).blocks

    def eer(self, convention: EerConvention = "hull") -> float:
        """The rate at which misses equal false alarms.

        ``hull`` is where the convex hull crosses that line (BOSARIS), ``interpolated`` is where the ROC
        itself does (SASV, VoxSRC), and ``nearest`` is the mean rate at the closest threshold (ASVspoof).
        """
        if convention not in get_args(EerConvention):
            raise EarwitnessError(f"the EER convention {convention!r} is not hull, nearest or interpolated")
        points = self.hull if convention == "hull" else slice(None)
        misses, gap = self.misses[points], (self.misses - self.false_alarms)[points]
        if convention == "nearest":
            closest = np.abs(gap).argmin()
            return float(misses[closest] - gap[closest] / 2)
        return float(np.interp(0, gap, misses))

    def min_dcf(self, costs: Costs = DEFAULT_COSTS) -> float:
        """The normalised cost at the best threshold."""
        return float(costs.normalised(self.misses[self.hull], self.false_alarms[self.hull]).min())

    def act_dcf(self, costs: Costs = DEFAULT_COSTS) -> float:
        """The normalised cost at the Bayes threshold, taking scores as natural-log likelihood ratios."""
        point = np.searchsorted(self.thresholds, costs.threshold)
        return float(costs.normalised(self.misses[point], self.false_alarms[point]))

    def cllr(self) -> float:
        """½ mean log₂(1 + e^−s) over targets + ½ mean log₂(1 + e^s) over non-targets."""
        nats = np.logaddexp(0, -self.targets).mean() + np.logaddexp(0, self.nontargets).mean()
        return float(nats / (2 * np.log(2)))

    def min_cllr(self) -> float:
        """Cllr after the best monotonic recalibration.

        An edge of the hull holds shares t of the targets and n of the non-targets, so its likelihood ratio
        is t / n, and it costs ½ t log₂((t + n) / t) + ½ n log₂((t + n) / n).
        """
        shares = np.stack([np.diff(self.misses[self.hull]), -np.diff(self.false_alarms[self.hull])])
        ratios = np.divide(shares.sum(axis=0), shares, out=np.ones_like(shares), where=shares > 0)
        return float((shares * np.log2(ratios)).sum() / 2)
