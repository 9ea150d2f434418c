"""Put one model's spoof detector into another, whose stores and embeddings go on working."""

from dataclasses import replace

from earwitness.extractors.settings import ExtractorRecipe
from earwitness.model.model import Model
from earwitness.runtime.errors import ModelError
from earwitness.runtime.parts import fingerprint
from earwitness.runtime.progress import log
from earwitness.spoofing.base import CountermeasureRecipe

_DETECTOR_GROUPS = CountermeasureRecipe.model_fields.keys() - ExtractorRecipe.model_fields.keys()


def with_detector_of(donor: Model, model: Model) -> Model:
    """Return the model with the donor's detector, its settings, its veto and its list of attacks.

    The extractor's fingerprint stays, since the vectors do. The detector gets a fingerprint of its own, by which the
    scores in stored embeddings are known to be another's.
    """
    _check_fits(donor, model)
    groups = {name: getattr(donor.recipe, name) for name in _DETECTOR_GROUPS}
    groups["spoofing"] = donor.recipe.spoofing.model_copy(update={"verifier": model.recipe.spoofing.verifier})
    groups["decision"] = model.recipe.decision.model_copy(
        update={"synthetic_below": donor.recipe.decision.synthetic_below}
    )
    recipe = model.recipe.model_copy(update=groups)
    facts: dict[str, object] = {"attacks": donor.provenance.attacks}
    if (name := _detector_fingerprint(donor)) != _detector_fingerprint(model):
        facts |= {"detector": name, "ancestors": model.lineage}
    elif recipe == model.recipe:
        return model
    if recipe.spoofing.fusion == "none":
        log.warning(f"{donor.origin}: has spoofing.fusion=none, so only detect will use its detector")
    provenance = model.provenance.model_copy(update=facts)
    return replace(model, recipe=recipe, provenance=provenance, detector=donor.detector, sha256=None)


def _detector_fingerprint(model: Model) -> str | None:
    if model.detector is None:
        return None
    return fingerprint(model.recipe.spoofing.detector, model.detector.shares, arrays=model.detector.arrays().values())


def _check_fits(donor: Model, model: Model) -> None:
    """Raise `ModelError` unless the donor has a detector that scores the model's audio as it does its own."""
    model.check_verifies()
    if donor.detector is None:
        raise ModelError(f"{donor.origin}: has no spoof detector")
    countermeasure, theirs, ours = donor.detector.countermeasure, donor.recipe.features, model.recipe.features
    if countermeasure.reads_embeddings:
        cause = "it reads its own model's embeddings"
    elif donor.recipe.spoofing.fusion == "sum":
        cause = "its scores are scaled to be added to its own verifier's"
    elif ours.columns or not all(extractor.takes_audio for extractor in model.extractors):
        cause = "it reads audio, which that model does not take"
    elif theirs.sample_rate != ours.sample_rate:
        cause = f"it reads audio at {theirs.sample_rate:,} Hz, and that model at {ours.sample_rate:,} Hz"
    elif theirs != ours and theirs in (countermeasure.analysers or [theirs]):
        cause = "it reads the frames of its recipe's [features], and that model's differ"
    else:
        return
    raise ModelError(f"{donor.origin}: its detector cannot go into {model.origin}, since {cause}")
