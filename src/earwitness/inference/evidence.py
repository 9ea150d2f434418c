"""Calibrating raw scores into log-likelihood ratios: of the speaker, of the speech being bona fide, and of both."""

from typing import NamedTuple

import numpy as np

from earwitness.backend.scoring import Pairs
from earwitness.inference.gallery import Gallery
from earwitness.inference.preparation import PreparedEmbeddings
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.progress import Advance, no_progress
from earwitness.spoofing.detector import log_probabilities
from earwitness.spoofing.joint import mixture_llr, trial_countermeasure_llr


class Evidence(NamedTuple):
    """The evidence in N trials.

    Attributes:
        speaker_llrs: The ratios of this speaker against someone else.
        countermeasure_llrs: The ratios of bona fide against spoof, or None if there is no spoof check.
        is_capped: Which trials are held below 0, because the model has no calibration for them.
        both_narrow_band: Which trials are narrow-band on both sides.
    """

    speaker_llrs: Floats
    countermeasure_llrs: Floats | None
    is_capped: Flags
    both_narrow_band: Flags

    def joint_llrs(self, spoof_share: float) -> Floats:
        """Return the ratios of this speaker, bona fide, against someone else or a spoof."""
        if self.countermeasure_llrs is None:
            return self.speaker_llrs
        return mixture_llr(self.speaker_llrs, self.countermeasure_llrs, spoof_share)


def narrow_band_sides(gallery: Gallery, embeddings: PreparedEmbeddings, tests: Integers, pairs: Pairs) -> Integers:
    """Count how many of each trial's two sides are narrow-band."""
    enrolled, tested = gallery.is_narrow_band.astype(np.int8), embeddings.is_narrow_band[tests]
    if not (enrolled.any() or tested.any()):
        return np.zeros(len(pairs.models), np.int8)
    return enrolled[pairs.models] + tested[pairs.tests]


def evidence_of(
    gallery: Gallery, embeddings: PreparedEmbeddings, tests: Integers, pairs: Pairs, advance: Advance = no_progress
) -> Evidence:
    """Score and calibrate trials. There is a spoof check if both sides were prepared with one."""
    model, sides = gallery.model, narrow_band_sides(gallery, embeddings, tests, pairs)
    scores, seconds = gallery.scores(embeddings, tests, pairs, advance), (gallery.seconds, embeddings.seconds[tests])
    llrs = model.calibrators[0](scores, pairs, *seconds)
    for count in set(model.calibrators) - {0}:
        if (trials := sides == count).any():
            llrs[trials] = model.calibrators[count](scores[trials], pairs.take(trials), *seconds)
    # To a model that has no calibration for them, any two narrow-band recordings sound alike. They keep their order.
    is_capped = (sides == 2) & (2 not in model.calibrators and not model.provenance.narrow_band)
    llrs[is_capped] = log_probabilities(llrs[is_capped] / 2)

    enrolled, tested, bona_fide = gallery.countermeasure_llrs, embeddings.countermeasure_llrs, None
    if model.checks_spoofs and enrolled is not None and tested is not None:
        bona_fide = trial_countermeasure_llr(enrolled[pairs.models], tested[tests][pairs.tests])
    return Evidence(llrs, bona_fide, is_capped, sides == 2)
