"""From raw scores to log-likelihood ratios: of the speaker, of the speech being real, and of both."""

from typing import NamedTuple

import numpy as np

from earwitness.backend.scoring import Pairs
from earwitness.data.embeddings import Embeddings
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.spoofing.detector import log_probabilities
from earwitness.spoofing.joint import against_mixture, trial_countermeasure_llr
from earwitness.system.routing import Gallery


class Evidence(NamedTuple):
    """Of N trials. ``genuine`` is None with no spoof check. The model cannot vouch for those ``held_down``."""

    speaker: Floats
    genuine: Floats | None
    held_down: Flags
    both_narrow: Flags

    def joint(self, spoof_share: float) -> Floats:
        return self.speaker if self.genuine is None else against_mixture(self.speaker, self.genuine, spoof_share)


def narrow_band_sides(gallery: Gallery, embeddings: Embeddings, tests: Integers, pairs: Pairs) -> Integers:
    """How many of each trial's two sides are narrow-band."""
    tested = (
        np.zeros(len(tests), np.int8) if embeddings.narrow is None else (embeddings.narrow[tests] > 0).astype(np.int8)
    )
    if not (tested.any() or gallery.narrow.any()):
        return np.zeros(len(pairs.models), np.int8)
    return gallery.narrow[pairs.models] + tested[pairs.tests]


def weigh(
    gallery: Gallery, embeddings: Embeddings, tests: Integers, pairs: Pairs, scores: Floats, spoof_check: bool = True
) -> Evidence:
    """``scores`` are the gallery's, by the recipe's own settings. The system must be calibrated."""
    system, sides = gallery.system, narrow_band_sides(gallery, embeddings, tests, pairs)
    assert embeddings.seconds is not None
    seconds = gallery.seconds, embeddings.seconds[tests]
    speaker = system.calibrators[0](scores, pairs, *seconds)
    for count in set(system.calibrators) - {0}:
        if (own := sides == count).any():
            speaker[own] = system.calibrators[count](scores[own], pairs.take(own), *seconds)
    # To a model that has no calibration for them, any two narrow-band recordings sound alike. They keep their order.
    held_down = (sides == 2) & (2 not in system.calibrators and not system.provenance.narrow_band)
    speaker[held_down] = log_probabilities(speaker[held_down] / 2)

    if not (spoof_check and system.checks_spoofs):
        return Evidence(speaker, None, held_down, sides == 2)
    assert gallery.genuine is not None and embeddings.genuine is not None
    genuine = trial_countermeasure_llr(gallery.genuine[pairs.models], embeddings.genuine[tests][pairs.tests])
    return Evidence(speaker, genuine, held_down, sides == 2)
