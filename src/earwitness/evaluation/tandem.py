"""Compute detection costs for three kinds of trial: targets, non-targets and spoofs."""

from dataclasses import dataclass

import numpy as np

from earwitness.evaluation.metrics import Costs, Roc
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError, EarwitnessError


@dataclass(frozen=True)
class SpoofCosts:
    """These costs describe an application under spoofing attack. The defaults are from ASVspoof 2019, 2021 and 5.

    Attributes:
        target: The prior probability of a target trial.
        nontarget: The prior probability of a bona fide non-target trial.
        spoof: The prior probability of a spoofed trial.
        miss: The cost of rejecting a target.
        false_alarm: The cost of accepting a non-target.
        spoof_alarm: The cost of accepting a spoof.

    Raises:
        EarwitnessError: If a value is not positive and finite, or the three priors do not add up to 1.
    """

    target: float = 0.9405
    nontarget: float = 0.0095
    spoof: float = 0.05
    miss: float = 1.0
    false_alarm: float = 10.0
    spoof_alarm: float = 10.0

    def __post_init__(self) -> None:
        if not all(0 < value < np.inf for value in vars(self).values()):
            raise EarwitnessError("the priors and the costs of the three kinds of trial must all be above 0")
        if abs(self.target + self.nontarget + self.spoof - 1) > 1e-6:
            raise EarwitnessError("the priors of a target, a non-target and a spoof must add up to 1")

    @property
    def weights(self) -> tuple[float, float, float]:
        """Return the prior times the cost of an error, for targets, non-targets and spoofs."""
        return self.target * self.miss, self.nontarget * self.false_alarm, self.spoof * self.spoof_alarm

    @property
    def detector(self) -> Costs:
        """Return the costs for a spoof detector that is used alone, as in ASVspoof 5's minDCF."""
        return Costs(1 - self.spoof, self.miss, self.spoof_alarm)


ASVSPOOF_COSTS = SpoofCosts()


def min_adcf(targets: Floats, nontargets: Floats, spoofs: Floats, costs: SpoofCosts = ASVSPOOF_COSTS) -> float:
    """Compute the minimum normalised a-DCF, given the scores of each kind of trial in ascending order.

        (w_tar P_miss + w_non P_fa + w_spoof P_spoof) / min(w_tar, w_non + w_spoof)

    Each w is a prior times a cost. Raising the threshold as far as the next target costs nothing, so only the
    targets' scores are tried as thresholds.
    """
    miss, alarm, spoof = costs.weights
    thresholds = np.append(targets, np.inf)
    misses = targets.searchsorted(thresholds) / len(targets)
    false_alarms, spoof_alarms = (1 - scores.searchsorted(thresholds) / len(scores) for scores in (nontargets, spoofs))
    return float((miss * misses + alarm * false_alarms + spoof * spoof_alarms).min() / min(miss, alarm + spoof))


def min_tdcf(detector: Roc, verifier: Roc, spoofs: Floats, costs: SpoofCosts = ASVSPOOF_COSTS) -> tuple[float, float]:
    """Compute the minimum normalised t-DCF of a detector in tandem with a verifier, in the 2019 and 2021 forms.

    `spoofs` are the verifier's scores of spoofs. The verifier's error rates at its EER threshold give

        C₀ = π_tar C_miss P_miss + π_non C_fa P_fa
        C₁ = π_tar C_miss − C₀
        C₂ = π_spoof C_spoof P_spoof

    With t = min (C₁ P_miss + C₂ P_fa) over the detector's thresholds, the two forms are

        t / min(C₁, C₂)    and    (C₀ + t) / (C₀ + min(C₁, C₂))

    As in ASVspoof's code, the verifier's threshold is the highest score that is rejected at the EER, and that score
    is then accepted.
    """
    miss, alarm, spoof = costs.weights
    point = max(np.abs(verifier.misses - verifier.false_alarms).argmin() - 1, 0)
    floor = miss * verifier.misses[point] + alarm * verifier.false_alarms[point]
    rejecting, accepting = miss - floor, spoof * np.mean(spoofs >= verifier.thresholds[point])
    if rejecting <= 0:
        raise DataError("t-DCF is undefined, since the verifier does worse than rejecting everyone")
    least, idle = (rejecting * detector.misses + accepting * detector.false_alarms).min(), min(rejecting, accepting)
    return float(least / idle) if idle else np.nan, float((floor + least) / (floor + idle)) if floor + idle else np.nan
