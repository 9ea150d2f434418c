"""Combine a verifier's log-likelihood ratio and a spoof countermeasure's into one.

The joint ratio tests the claimed speaker's bona fide speech against a mixture of another speaker and a spoof:

    llr = −log((1 − s) e^−speaker + s e^−countermeasure)

Here s is the prior share of spoofs among the trials that should be rejected. The formula assumes that a spoof
sounds like its target, which is the worst case, and that other speakers are bona fide. It is a soft minimum, so a
high value of one ratio cannot make up for a low value of the other.
"""

import math

import numpy as np

from earwitness.runtime.arrays import Floats

_ENROLMENT_ODDS = 0.01  # the odds of a spoofed enrolment against a spoofed test


def mixture_llr(first: Floats, second: Floats, share: float) -> Floats:
    """Return the log-likelihood ratio against a mixture of two alternatives, given the ratio against each.

    `share` is the prior weight of the second alternative.
    """
    return -np.logaddexp(np.log1p(-share) - first, np.log(share) - second)


def least_llr(mixture: float, other: float, share: float) -> float:
    """Return the ratio against one alternative, of prior weight `share`, with which the `mixture` is just reached.

        llr = ln share − log(e^−mixture − (1 − share) e^−other)

    It is infinite if the ratio against the `other` alternative rules that out.
    """
    room = -math.expm1(min(0, math.log1p(-share) + mixture - other)) if share < 1 else 1
    return math.log(share) + mixture - math.log(room) if room else math.inf


def trial_countermeasure_llr(enrolment: Floats, test: Floats) -> Floats:
    """Return a trial's countermeasure score, which follows the test's unless the enrolment is clearly a spoof."""
    return -np.logaddexp(-test, np.log(_ENROLMENT_ODDS) - enrolment)
