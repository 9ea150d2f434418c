"""One likelihood ratio: this speaker, bona fide, against a mixture of someone else and a spoof.

    llr = −log((1 − s) e^−speaker + s e^−genuine)

``speaker`` is a verifier's log-likelihood ratio and ``genuine`` a detector's. s is the prior share of spoofs among
the attempts that should be rejected. The form takes it that a spoof sounds like its target, which is the worst
case, and that other people are bona fide. It is a soft minimum, so neither ratio can make up for the other.
"""

import numpy as np

from earwitness.runtime.arrays import Floats

_ENROLMENT_ODDS = 0.01  # of a spoofed enrolment, against a spoofed test


def against_mixture(first: Floats, second: Floats, share: float) -> Floats:
    """The ratio against a mixture of two alternatives, from the ratio against each. ``share`` is the second's."""
    return -np.logaddexp(np.log1p(-share) - first, np.log(share) - second)


def trial_countermeasure_llr(enrolment: Floats, test: Floats) -> Floats:
    """A trial's ``genuine``. It is the test's, unless the enrolment is plainly a spoof."""
    return -np.logaddexp(-test, np.log(_ENROLMENT_ODDS) - enrolment)
