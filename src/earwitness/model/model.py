"""A trained model as plain, immutable data."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

from pydantic import Field

from earwitness.backend.back_end import Backend
from earwitness.backend.condition_calibration import Calibration
from earwitness.evaluation.metrics import DEFAULT_COSTS
from earwitness.extractors.base import Extractor
from earwitness.model.recipe import Recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import EarwitnessError, ModelError, first_few
from earwitness.runtime.parts import NamedArrays, fingerprint, named_arrays
from earwitness.runtime.settings import Settings
from earwitness.spoofing.detector import Detector

BOUND_MARGIN = 1.5  # by which the upper bound must pass a threshold for ratios to reach that easily
_BACKEND_PARTS = ("projection", "plda", "residual", "duration", "cohort", "drift", "degradation")
# The fingerprint covers every setting and fact but these. They only make training data, whose effect is in the arrays,
# or say where an encoder is, or are history. Further subsystems' settings are covered by their whole recipes.
_UNSCORED_SETTINGS: dict[str, Any] = {
    "seed": True,
    "augmentation": True,
    "copies": True,
    "streams": True,
    "encoder": {"source", "file", "revision", "thread_safe"},
}
_UNSCORED_FACTS = {"version", "speakers", "skipped", "calibration", "attacks", "adaptations", "ancestors"}


class Provenance(Settings):
    """What a model was trained on.

    Attributes:
        version: The version of earwitness that trained it.
        speakers: The number of training speakers.
        recordings: The number of training recordings.
        skipped: The number of further recordings that could not be read or had no speech.
        speech_seconds: The total duration of the training speech, or 0 if that is unknown.
        extractor: The fingerprint that its embeddings carry.
        detector: The fingerprint that the spoof scores of its embeddings carry, if its detector came from another
            model. Otherwise it is None, and `extractor` covers the detector.
        calibration: The trials on which it was calibrated, in words.
        narrow_band: Whether it was calibrated mostly on narrow-band speech. Only format version 1 recorded this.
        variance: The median total variance of the training embeddings, if they had variances and no durations.
        attacks: The attacks that its spoof detector has seen.
        adaptations: The data to which it has since been adapted, in words.
        ancestors: The parameter fingerprints of the models from which it was recalibrated, adapted or given another
            detector, oldest first.
    """

    version: str
    speakers: int
    recordings: int
    skipped: int
    speech_seconds: float
    extractor: str | None
    detector: str | None = None
    calibration: str | None = None
    narrow_band: bool = False
    variance: float = 0
    attacks: list[str] = Field(default_factory=list)
    adaptations: list[str] = Field(default_factory=list)
    ancestors: list[str] = Field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Subsystem:
    """One path from audio to scores. `share` is the weight of its score within its group, unless all weigh the same."""

    extractor: Extractor
    backend: Backend
    share: float | None = None


@dataclass(frozen=True, eq=False)
class Model:
    """A recipe, and everything that was fitted under it.

    Attributes:
        recipe: Every setting, the decision policy included.
        subsystems: The verifier's subsystems. They form one group, `main`, or one group for each gender. The first
            of a group has the group's name, and the others are named as in `main.linear`.
        calibration: What turns raw scores into log-likelihood ratios, if the model is calibrated.
        provenance: What it was trained on.
        detector: The spoof detector, if it has one.
        retired: Arrays of an earlier format that nothing uses any longer. The parameter fingerprint covers them.
        origin: What to call it in messages.
        sha256: The hash of the file that it was loaded from, if any.
    """

    recipe: Recipe = field(repr=False)
    subsystems: Mapping[str, Subsystem] = field(repr=False)
    calibration: Calibration | None = field(repr=False)
    provenance: Provenance
    detector: Detector | None = field(default=None, repr=False)
    retired: NamedArrays = field(default_factory=dict, repr=False)
    origin: str = "the model"
    sha256: str | None = field(default=None, repr=False)

    @property
    def extractors(self) -> list[Extractor]:
        return [subsystem.extractor for subsystem in self.subsystems.values()]

    @property
    def groups(self) -> list[str]:
        """The name of each subsystem's group."""
        return [name.partition(".")[0] for name in self.subsystems]

    @property
    def shares(self) -> dict[str, float]:
        return {name: subsystem.share for name, subsystem in self.subsystems.items() if subsystem.share is not None}

    @property
    def checks_spoofs(self) -> bool:
        """Whether its scores include the spoof countermeasure."""
        return self.detector is not None and self.recipe.spoofing.fusion != "none"

    def check_verifies(self) -> None:
        """Raise `ModelError` if the model is a spoof detector alone."""
        if not self.subsystems:
            raise ModelError(f"{self.origin}: only detects spoofs, since its recipe has no verifier")

    def checked_detector(self) -> Detector:
        """Return the spoof detector, or raise `ModelError` if there is none."""
        if self.detector is None:
            raise ModelError(f"{self.origin}: has no spoof detector; train it on data with an attack column")
        return self.detector

    def spoof_share(self, given: float | None, spoof_check: bool) -> float:
        """Return the share of spoofs that a caller gave, or else the recipe's. A given one must be able to count."""
        if given is None:
            return self.recipe.spoofing.spoof_share
        if not (isinstance(given, Real) and 0 < given < 1):
            raise EarwitnessError(f"the spoof share must lie between 0 and 1, as 0.05 does, and not be {given!r}")
        if not spoof_check:
            raise EarwitnessError("give a spoof share, or do without the spoof check, but not both")
        if not self.checks_spoofs:
            raise ModelError(f"{self.origin}: has no spoof check, so a spoof share would guard against nothing")
        return float(given)

    def arrays(self) -> dict[str, Floats]:
        """Return every fitted array under its name in the model file. The fingerprints depend on their order."""
        arrays = dict(self.calibration.arrays()) if self.calibration else {}
        for name, subsystem in self.subsystems.items():
            arrays |= named_arrays({f"{name}/{part}": getattr(subsystem.backend, part) for part in _BACKEND_PARTS})
            arrays |= {f"{name}/{key}": array for key, array in subsystem.extractor.arrays().items()}
        if self.detector:
            arrays |= {f"detector/{key}": array for key, array in self.detector.arrays().items()}
        return {**arrays, **self.retired}

    def description(self) -> dict[str, Any]:
        """Return everything but the arrays that the model file holds, as data for JSON."""
        return {
            "extractors": {name: subsystem.extractor.kind for name, subsystem in self.subsystems.items()},
            "shares": self.shares,
            "recipe": self.recipe.model_dump(),
            "provenance": self.provenance.model_dump(),
        } | ({"sum_scale": float(self.detector.sum_scale)} if self.detector else {})

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that a score or a verdict depends on.

        It covers whatever the model file holds, except what is listed as having no effect, so a new setting is covered
        without a change here. Values at their defaults are left out, so that adding a setting changes no fingerprint.
        """
        recipes = {
            name: recipe.model_dump(exclude=_UNSCORED_SETTINGS, exclude_defaults=True)
            for name, recipe in self.recipe.by_subsystem().items()
        }
        facts = self.provenance.model_dump(exclude=_UNSCORED_FACTS, exclude_defaults=True)
        description = self.description() | {"recipe": recipes, "provenance": facts}
        return fingerprint(self.parameter_fingerprint, json.dumps(description, sort_keys=True))

    @cached_property
    def parameter_fingerprint(self) -> str:
        """A digest of the fitted arrays and the scoring method, by which stores and descendants name this model.

        Files hold it, so its definition must never change. The extractor's fingerprint stands in for the large
        subspaces.
        """
        arrays = [array for name, array in self.arrays().items() if "/subspace/" not in name]
        scoring = self.recipe.scoring.model_dump(exclude_defaults=True)
        return fingerprint(self.provenance.extractor, scoring, *self.shares.values(), arrays=arrays)

    def describe_bounds(self) -> list[str]:
        """Say between which bounds the ratios lie, whether an accept is within reach, and what would lift them."""
        if self.calibration is None:
            return []
        low, high = self.calibration.calibrator.bounds
        lines = [f"Ratios are bounded between {low:+.1f} and {high:+.1f}"]
        if high < DEFAULT_COSTS.threshold + BOUND_MARGIN:
            chance = "never" if high <= DEFAULT_COSTS.threshold else "seldom"
            lines.append(f"  so at the default threshold of {DEFAULT_COSTS.threshold:+.1f} it can {chance} accept")
        wanted = max(high, DEFAULT_COSTS.threshold) + BOUND_MARGIN
        targets, speakers = math.ceil(math.exp(wanted)), math.ceil(math.exp(wanted / 2))
        return [
            *lines,
            "  The upper bound is at most about ln(target trials) and ln(pairs of speakers in the non-target trials),",
            f"  and is lower if some scored as targets do. {wanted:+.1f} would take {targets:,} target trials,",
            f"  and {speakers:,} speakers or more, each tried against the rest.",
            "  The lower bound is likewise at least −ln(target trials).",
            *self._describe_spoof_bound(),
        ]

    def _describe_spoof_bound(self) -> list[str]:
        """Say what the spoof check must give for an accept, however well the voice matches."""
        if not self.checks_spoofs:
            return []
        share, threshold, veto = self.recipe.spoofing.spoof_share, DEFAULT_COSTS.threshold, self.recipe.decision.veto
        least = max(threshold + math.log(share), veto)
        return [
            f"At a spoof share of {share:g}, the joint ratio is at most {-math.log(share):.1f} over the spoof check's,",
            f"  so an accept at the default threshold needs a spoof check above {least:+.1f}.",
            f"  Below {veto:+.1f}, speech is likely synthetic.",
        ]

    @property
    def lineage(self) -> list[str]:
        """The parameter fingerprints of its ancestors, oldest first, and then of this model."""
        return [*self.provenance.ancestors, self.parameter_fingerprint]

    def describe(self) -> str:
        """Return the recipe as TOML, under comments that give the sizes and the training data."""
        facts = self.provenance
        speech = f", {facts.speech_seconds / 3600:.2f} h of speech" if facts.speech_seconds else ""
        detector = f"Spoof detector: {self.recipe.spoofing.detector}, trained on {first_few(facts.attacks, 20)!r}"
        lines = [
            f"Trained by earwitness {facts.version}",
            f"on {facts.recordings:,} recordings of {facts.speakers:,} speakers{speech}",
            f"Recordings skipped: {facts.skipped:,}",
            f"Model fingerprint: {self.fingerprint}",
            f"Parameter fingerprint: {self.parameter_fingerprint}",
            f"Extractor fingerprint: {facts.extractor or 'unknown'}",
            f"Calibrated on {facts.calibration}" if self.calibration else "Not calibrated: its scores are raw",
            *self.describe_bounds(),
            detector if self.detector else "No spoof detector",
            *([f"Detector fingerprint: {facts.detector}"] if facts.detector else []),
            *(f"Adapted on {data}" for data in facts.adaptations),
        ]
        for name, subsystem in self.subsystems.items():
            size, rank = subsystem.backend.plda.loadings.shape
            share = "" if subsystem.share is None else f", and {subsystem.share:.0%} of the score"
            lines.append(f"Subsystem {name}: {subsystem.extractor.describe()}, PLDA of rank {rank} in {size}")
            lines.append(f"  with a cohort of {len(subsystem.backend.cohort.vectors)} embeddings{share}")
        return "".join(f"# {line}\n" for line in lines) + "\n" + self.recipe.toml()


def subsystem_name(group: str, recipe_key: str) -> str:
    """Name a group's subsystem after its key in `Recipe.by_subsystem`."""
    return group if recipe_key == "main" else f"{group}.{recipe_key}"


def recipe_key(subsystem: str) -> str:
    """Return the key in `Recipe.by_subsystem` of the subsystem with this name."""
    return subsystem.partition(".")[2] or "main"
