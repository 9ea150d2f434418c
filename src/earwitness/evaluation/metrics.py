"""Detection metrics. A trial is accepted when its score is at or above the threshold."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from earwitness.runtime.arrays import Floats, Integers
from earwitness.runtime.errors import DataError, EarwitnessError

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


class Curve:
    """Error rates at each threshold, given the weight of targets (K,) and non-targets (K,) in rising bins.

    ``misses`` and ``false_alarms`` (K + 1,) run from everything accepted to everything rejected.
    """

    def __init__(self, targets: Floats | Integers, nontargets: Floats | Integers) -> None:
        below = np.zeros((2, len(targets) + 1))
        np.cumsum(targets, out=below[0, 1:])
        np.cumsum(nontargets, out=below[1, 1:])
        self.misses, self.false_alarms = below[0] / below[0, -1], 1 - below[1] / below[1, -1]
        self._targets, self._trials = targets, targets + nontargets

    @cached_property
    def hull(self) -> Integers:
        """The corners of the convex hull: the block edges of an isotonic fit of P(target | score)."""
        from scipy.optimize import isotonic_regression

        # No corner lies inside a run of bins that have no targets, so each such run is fitted as one.
        filled = np.flatnonzero(self._trials)
        has_targets = self._targets[filled] > 0
        starts = filled[np.r_[True, has_targets[1:] | has_targets[:-1]]]
        targets, trials = (np.add.reduceat(weights, starts) for weights in (self._targets, self._trials))
        return np.append(starts, len(self._trials))[isotonic_regression(targets / trials, weights=trials).blocks]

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

    def min_cllr(self) -> float:
        """Cllr after the best monotonic recalibration.

        An edge of the hull holds shares t of the targets and n of the non-targets, so its likelihood ratio
        is t / n, and it costs ½ t log₂((t + n) / t) + ½ n log₂((t + n) / n).
        """
        shares = np.stack([np.diff(self.misses[self.hull]), -np.diff(self.false_alarms[self.hull])])
        ratios = np.divide(shares.sum(axis=0), shares, out=np.ones_like(shares), where=shares > 0)
        return float((shares * np.log2(ratios)).sum() / 2)


class Roc(Curve):
    """The curve of two sets of scores, with a bin for each of the distinct scores in ``thresholds``.

    Equal scores are accepted or rejected together, so no metric depends on the order of the trials.
    The cost is one sort, and memory is linear in the trials.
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
        """The normalised cost at the Bayes threshold, taking scores as natural-log likelihood ratios."""
        point = np.searchsorted(self.thresholds, costs.threshold)
        return float(costs.normalised(self.misses[point], self.false_alarms[point]))

    def cllr(self) -> float:
        """½ mean log₂(1 + e^−s) over targets + ½ mean log₂(1 + e^s) over non-targets."""
        nats = np.logaddexp(0, -self.targets).mean() + np.logaddexp(0, self.nontargets).mean()
        return float(nats / (2 * np.log(2)))
