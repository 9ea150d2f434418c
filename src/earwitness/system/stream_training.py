"""From streams' examples to their back ends, the shares in which their scores add, and their calibration."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from earwitness.backend.back_end import Backend
from earwitness.backend.calibration import Calibrator, LabelledScores, subsystem_shares, train_calibrator
from earwitness.backend.cross_validation import held_out_trials, out_of_domain_clusters, speaker_folds
from earwitness.backend.training import train_backend
from earwitness.model.recipe import Recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import DataError
from earwitness.runtime.progress import captured_notes, log, stage
from earwitness.system.extractor_training import Embedded

_LEAST_BAND_TRIALS = 30  # of each kind, for narrow-band speech to be calibrated on its own
# Two people on one kind of telephone line that training never heard can match as no trial here shows.
_NARROW_LOOKALIKES = 0.04


class Validated(NamedTuple):
    """Each stream's back end and share, and each fold's trials under the streams' joint score."""

    backends: list[Backend]
    shares: Floats
    folds: list[LabelledScores]


def train_and_validate(
    streams: Sequence[Embedded], recipe: Recipe, retrain: Callable[[Collection[str]], list[Embedded]] | None = None
) -> Validated:
    """``retrain`` embeds again without some people. A fold that leaves too little to train on is passed over."""
    settings = [own.backend for own in recipe.by_stream().values()]
    with stage("Back end", 1):
        backends = [
            train_backend(examples := each.for_back_end(recipe).examples, own, bool(examples.traces.any()))
            for each, own in zip(streams, settings, strict=True)
        ]
    dealt, folds = speaker_folds(streams[0].examples, recipe.calibration.folds, recipe.seed), []
    strangers = (
        out_of_domain_clusters(streams[0].examples, dealt, recipe.seed)
        if dealt and recipe.calibration.strangers
        else []
    )
    for number, fold in enumerate(dealt, 1):
        with captured_notes(), suppress(DataError):
            crowds = [fold, *strangers[number - 1 :: len(dealt)]]
            unacquainted = retrain(set(np.concatenate(crowds))) if retrain else streams
            with stage(f"Trials for calibration, fold {number}", 1):
                trials = [
                    held_out_trials(
                        *each.for_back_end(recipe)[:2],
                        crowds,
                        own,
                        recipe.scoring,
                        recipe.seed,
                        bool(each.examples.traces.any()),
                    )
                    for each, own in zip(unacquainted, settings, strict=True)
                ]
            folds.append(trials[0]._replace(scores=np.column_stack([each.scores for each in trials])))
    shares = np.full(len(streams), 1 / len(streams))
    if folds and len(streams) > 1 and recipe.calibration.weigh_streams:
        shares = subsystem_shares(LabelledScores.joined(folds))
    return Validated(backends, shares, [fold._replace(scores=fold.scores @ shares) for fold in folds])


def calibrators_from(
    trials: LabelledScores | None, recipe: Recipe, narrow_band: bool
) -> tuple[dict[int, Calibrator], str | None]:
    """One for each number of narrow-band sides that has trials enough. The first serves the rest."""
    if trials is not None:
        sides = (
            np.zeros(len(trials.scores))
            if narrow_band or trials.narrow_band_sides is None
            else trials.narrow_band_sides
        )
        calibrators = {}
        for count in range(3):
            own = trials.take(sides == count)
            if not count or min(own.is_target.sum(), (~own.is_target).sum()) >= _LEAST_BAND_TRIALS:
                with suppress(DataError):
                    calibrators[count] = train_calibrator(
                        own, recipe.calibration.prior, _NARROW_LOOKALIKES * (count == 2)
                    )
        if 0 in calibrators:
            return calibrators, trials.describe("cross-validated")
    if recipe.calibration.folds:
        log.warning("these speakers are too few to calibrate on; scores will be raw until you run calibrate")
    return {}, None
