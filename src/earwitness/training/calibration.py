"""Fitting a model's calibrators, to held-out training speakers or to a user's own trials."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from earwitness.backend.back_end import ScoringSettings
from earwitness.backend.calibration import Calibrator, LabelledScores, train_calibrator
from earwitness.evaluation.resampling import number_speaker_pairs
from earwitness.inference.evidence import narrow_band_sides
from earwitness.inference.scoring import TrialData
from earwitness.model.model import Model
from earwitness.runtime.errors import DataError, EarwitnessError

_LEAST_BAND_TRIALS = 30  # of each kind, for narrow-band speech to have a calibrator
# Two people on one kind of telephone line that training never heard can match as no trial here shows.
_NARROW_LOOKALIKES = 0.04


def calibrators_by_band(trials: LabelledScores, prior: float, narrow_band: bool) -> dict[int, Calibrator]:
    """Fit a calibrator for each number of narrow-band sides that has enough trials, or none if the first fails."""
    sides, calibrators = trials.narrow_band_sides, {}
    sides = np.zeros(len(trials.scores), int) if narrow_band or sides is None else sides
    for count in range(3):
        band = trials.take(sides == count)
        if not count or min(band.is_target.sum(), (~band.is_target).sum()) >= _LEAST_BAND_TRIALS:
            with suppress(DataError):
                calibrators[count] = train_calibrator(band, prior, _NARROW_LOOKALIKES * (count == 2))
    return calibrators if 0 in calibrators else {}


def recalibrate(model: Model, data: TrialData, scoring: ScoringSettings | None) -> Model:
    """Fit one calibrator, for every band, to labelled trials. The spoof detector's calibration stays as it is."""
    if scoring is None:
        raise EarwitnessError("gmm-ubm scores cannot be calibrated; choose a method that scores embeddings")
    gallery, embeddings, pairing, has_speech, _ = trials = data.enrolled(model, scoring)
    pairs, is_target = pairing.pairs, data.trials.is_target
    seconds = gallery.seconds[pairs.models], embeddings.seconds[pairing.tests][pairs.tests]
    speaker_pairs = number_speaker_pairs(*pairing.trial_rows(), is_target)[0]
    labelled = LabelledScores(trials.raw_scores(), is_target, *seconds, speaker_pairs).take(has_speech)
    try:
        calibrator = train_calibrator(labelled, model.recipe.calibration.prior)
    except DataError as error:
        raise DataError(f"{data.trials.origin}: {error}") from None
    narrow_band = bool(np.mean(narrow_band_sides(gallery, embeddings, pairing.tests, pairs) == 2) > 0.5)
    facts = model.provenance.model_copy(update={"calibration": labelled.describe("given"), "narrow_band": narrow_band})
    facts = facts.model_copy(update={"ancestors": model.lineage})
    recipe = model.recipe.model_copy(update={"scoring": scoring})
    return replace(model, recipe=recipe, calibrators={0: calibrator}, provenance=facts, sha256=None)
