"""Calibrating raw scores into log-likelihood ratios: of the speaker, of the speech being bona fide, and of both."""

from typing import NamedTuple

from earwitness.backend.scoring import Pairs
from earwitness.inference.gallery import Gallery, conditions_of
from earwitness.inference.preparation import PreparedEmbeddings
from earwitness.runtime.arrays import Flags, Floats, Integers
from earwitness.runtime.errors import ModelError
from earwitness.runtime.progress import Advance, no_progress
from earwitness.spoofing.joint import mixture_llr, trial_countermeasure_llr


class Evidence(NamedTuple):
    """The evidence in N trials.

    Attributes:
        speaker_llrs: The ratios of this speaker against someone else.
        countermeasure_llrs: The ratios of bona fide against spoof, or None if there is no spoof check.
        is_unfamiliar: Which trials have audio unlike any that the model was calibrated on.
    """

    speaker_llrs: Floats
    countermeasure_llrs: Floats | None
    is_unfamiliar: Flags

    def joint_llrs(self, spoof_share: float) -> Floats:
        """Return the ratios of this speaker, bona fide, against someone else or a spoof."""
        if self.countermeasure_llrs is None:
            return self.speaker_llrs
        return mixture_llr(self.speaker_llrs, self.countermeasure_llrs, spoof_share)


def evidence_of(
    gallery: Gallery, embeddings: PreparedEmbeddings, tests: Integers, pairs: Pairs, advance: Advance = no_progress
) -> Evidence:
    """Score and calibrate trials. There is a spoof check if both sides were prepared with one."""
    if (calibration := (model := gallery.model).calibration) is None:
        raise ModelError(f"{model.origin}: has no calibration, so it cannot give a verdict; run calibrate")
    scores = gallery.scores(embeddings, tests, pairs, advance)
    llrs, is_unfamiliar = calibration(scores, pairs, gallery.conditions, conditions_of(model, embeddings, tests))
    enrolled, tested, bona_fide = gallery.countermeasure_llrs, embeddings.countermeasure_llrs, None
    if model.checks_spoofs and enrolled is not None and tested is not None:
        bona_fide = trial_countermeasure_llr(enrolled[pairs.models], tested[tests][pairs.tests])
    return Evidence(llrs, bona_fide, is_unfamiliar)
