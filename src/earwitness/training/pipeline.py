"""The one training pipeline, which audio and stored embeddings both go through."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from earwitness import __version__
from earwitness.backend.calibration import LabelledScores
from earwitness.backend.condition_calibration import train_calibration
from earwitness.model.model import Model, Provenance, Subsystem, subsystem_name
from earwitness.model.recipe import Recipe
from earwitness.runtime.errors import DataError
from earwitness.runtime.parts import fingerprint
from earwitness.runtime.progress import log
from earwitness.spoofing.base import SpoofTrainingSet
from earwitness.spoofing.detector import Detector, calibrate_detector
from earwitness.spoofing.registry import COUNTERMEASURES
from earwitness.training.back_ends import Extract, train_group
from earwitness.training.calibration import note_low_bound
from earwitness.training.shared_conditions import CalibrationSpeech


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Training data that have been checked, whether they began as audio or as embeddings.

    Attributes:
        recipe: The recipe, as it has been suited to the data.
        origin: What to call the data in messages.
        groups: For each group of subsystems, the function that trains its extractors and embeds its examples.
        facts: The fields of the model's `Provenance` that describe the data.
        attacks: The attacks that a spoof detector is to learn, or none if there is to be no detector.
        needs_detector: Whether it is an error if that detector cannot be trained.
        spoofs: The audio for that detector, to which the pipeline adds the verifier's examples.
        narrow_band_share: The share of narrow-band recordings in the verifier's speech, with its augmentations.
        speech: The audio that calibration may put through shared conditions, and the corpora that it came from.
    """

    recipe: Recipe
    origin: str
    groups: Mapping[str, Extract]
    facts: Mapping[str, Any]
    attacks: Sequence[str]
    needs_detector: bool
    spoofs: SpoofTrainingSet
    narrow_band_share: float
    speech: CalibrationSpeech = field(default_factory=CalibrationSpeech)


def train_model(data: TrainingData) -> Model:
    """Train each group of subsystems, then the spoof detector, and calibrate the verifier."""
    recipe, subsystems, verifier, folds = data.recipe, dict[str, Subsystem](), list[Any](), []
    for name, extract in data.groups.items():
        group = train_group(extract, recipe, data.speech)
        subsystems |= zip((subsystem_name(name, key) for key in recipe.by_subsystem()), group.subsystems, strict=True)
        verifier += zip(group.examples, (subsystem.backend for subsystem in group.subsystems), strict=True)
        folds += group.folds
    trials = LabelledScores.joined(folds) if folds else None
    detector = _train_detector(data, data.spoofs._replace(verifier=verifier), trials) if data.attacks else None

    calibration, by_condition = None, bool(recipe.calibration.conditions and data.speech.recordings)
    if trials:
        with suppress(DataError):
            calibration = train_calibration(trials, recipe.calibration.prior, by_condition)
            calibration = replace(calibration, narrow_band_share=data.narrow_band_share)
    if subsystems and recipe.calibration.folds and not calibration:
        log.warning("these speakers are too few to calibrate on; scores will be raw until you run calibrate")
    facts = dict(data.facts)
    if (skipped := data.spoofs.skipped) is not None:  # the count is complete only once the detector is trained
        facts |= {"skipped": len(skipped), "recordings": facts["recordings"] - (0 if subsystems else len(skipped))}
    provenance = Provenance(
        version=__version__,
        calibration=trials.describe("cross-validated") if trials and calibration else None,
        attacks=list(data.attacks) if detector else [],
        **{"extractor": _extractor_fingerprint(recipe, subsystems, detector), **facts},
    )
    note_low_bound(model := Model(recipe, subsystems, calibration, provenance, detector))
    return model


def do_without_detector(cause: DataError, needs_detector: bool, where: str) -> None:
    """Note that there will be no spoof detector, or raise `DataError` if the recipe has no point without one."""
    if needs_detector:
        raise DataError(f"{where}: {cause}") from None
    log.warning(f"{where}: {cause}, so this model has no spoof check")


def _train_detector(data: TrainingData, spoofs: SpoofTrainingSet, trials: LabelledScores | None) -> Detector | None:
    try:
        trained = COUNTERMEASURES[data.recipe.spoofing.detector].train(spoofs, data.recipe)
        return calibrate_detector(trained, data.recipe.spoofing, float(trials.scores.std()) if trials else None)
    except DataError as error:
        do_without_detector(error, data.needs_detector, data.origin)
        return None


def _extractor_fingerprint(recipe: Recipe, subsystems: Mapping[str, Subsystem], detector: Detector | None) -> str:
    """Return a digest of everything that goes into stored embeddings."""
    extractors = [subsystem.extractor for subsystem in subsystems.values()]
    arrays = [array for part in (*extractors, detector) if part for array in part.arrays().values()]
    settings = [
        (part.ubm.pruning, part.encoder.seconds, part.encoder.pause_seconds, part.encoder.precision)
        for part in recipe.by_subsystem().values()
    ]
    front_ends = [extractor.front_end for extractor in extractors]
    return fingerprint(front_ends, settings, detector and detector.shares, arrays=arrays)
