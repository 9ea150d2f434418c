"""Fitting a model's calibration to a user's own trials."""

import logging
from dataclasses import replace

from earwitness.backend.back_end import ScoringSettings
from earwitness.backend.calibration import LabelledScores, train_calibrator
from earwitness.backend.condition_calibration import ConditionCalibration
from earwitness.backend.quality import QualityRange
from earwitness.evaluation.metrics import DEFAULT_COSTS
from earwitness.evaluation.resampling import number_speaker_pairs
from earwitness.inference.gallery import conditions_of
from earwitness.inference.scoring import TrialData
from earwitness.model.model import Model
from earwitness.runtime.errors import DataError, EarwitnessError
from earwitness.runtime.progress import log


def recalibrate(model: Model, data: TrialData, scoring: ScoringSettings | None) -> Model:
    """Fit the calibration to labelled trials. The spoof detector's calibration stays as it is.

    A calibration network is kept if the scoring settings are those that it learned from, since a user's trials seldom
    cover the conditions that it guards against. The new calibrator is then fitted to the network's scores.
    """
    if scoring is None:
        raise EarwitnessError("gmm-ubm scores cannot be calibrated; choose a method that scores embeddings")
    gallery, embeddings, pairing, has_speech, _ = trials = data.enrolled(model, scoring)
    pairs, is_target = pairing.pairs, data.trials.is_target
    seconds = gallery.seconds[pairs.models], embeddings.seconds[pairing.tests][pairs.tests]
    speaker_pairs = number_speaker_pairs(*pairing.trial_rows(), is_target)[0]
    given = conditions_of(model, embeddings, pairing.rows[embeddings.seconds[pairing.rows] > 0])
    scores, earlier, narrow_band_share = trials.raw_scores(), model.calibration, float(given.is_narrow_band.mean())
    if isinstance(earlier, ConditionCalibration) and earlier.network and scoring == model.recipe.scoring:
        familiar, network = earlier.quality_range.widened(given.quality.scalars), earlier.network
        sides = gallery.conditions, conditions_of(model, embeddings, pairing.tests)
        scores = replace(earlier, quality_range=familiar).rescored(scores, pairs, *sides)
        narrow_band_share = max(narrow_band_share, earlier.narrow_band_share)
    else:
        familiar, network = QualityRange.of(given.quality.scalars), None
    labelled = LabelledScores(scores, is_target, *seconds, speaker_pairs).take(has_speech)
    try:
        calibrator = train_calibrator(labelled, model.recipe.calibration.prior)
    except DataError as error:
        raise DataError(f"{data.trials.origin}: {error}") from None
    calibration = ConditionCalibration(calibrator, familiar, network, narrow_band_share)
    facts = model.provenance.model_copy(update={"calibration": labelled.describe("given"), "ancestors": model.lineage})
    recipe = model.recipe.model_copy(update={"scoring": scoring})
    calibrated = replace(model, recipe=recipe, calibration=calibration, provenance=facts, sha256=None)
    note_low_bound(calibrated)
    return calibrated


def note_low_bound(model: Model) -> None:
    """Log the bounds of a new calibration, as a note if they keep it from accepting at the default threshold."""
    if model.calibration:
        can_accept = model.calibration.calibrator.bounds[1] > DEFAULT_COSTS.threshold
        for line in model.describe_bounds():
            log.log(logging.INFO if can_accept else logging.WARNING, line)
