"""Recipes: every setting of a system, read from TOML and validated."""

import difflib
import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import reduce
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from earwitness.augmentation.corpus import AugmentationSettings
from earwitness.backend.back_end import ScoringSettings
from earwitness.backend.calibration import CalibrationSettings
from earwitness.backend.training import BackendSettings
from earwitness.extractors.registry import EXTRACTORS
from earwitness.extractors.settings import CropSettings
from earwitness.runtime.errors import RecipeError
from earwitness.runtime.files import PathLike
from earwitness.runtime.progress import log
from earwitness.runtime.settings import Settings
from earwitness.spoofing.base import CountermeasureRecipe
from earwitness.spoofing.registry import COUNTERMEASURES

MOST_TRIANGLE_BYTES = 4 << 30
SYNTHETIC, SOME_SIGN, NO_SIGN = "likely synthetic", "some sign of synthesis", "no sign of synthesis"
_NAMED = Path(__file__).with_name("recipes")
_SUBSYSTEM_KEY = r"streams\.([a-z][a-z0-9_-]*)\.((?:features|ubm|extractor|encoder|backend)\.\w+)"

# When one of these settings of an encoder changes, those beside it go back to their defaults.
_DESCRIBED_BY: dict[str, tuple[str, ...]] = {
    "source": ("file", "revision", "sha256", "convention", "sample_rate"),
    "file": ("sha256", "convention", "sample_rate"),
}

# Subsystems share these, so that they find the same speech and their examples match row for row.
_SHARED = {"ubm.per_gender"} | {
    f"features.{key}"
    for key in (
        "sample_rate",
        "window_ms",
        "hop_ms",
        "detect_speech",
        "speech_detector",
        "speech_range_db",
        "speech_margin_ms",
    )
}


class DecisionPolicy(Settings):
    """How much speech and evidence a verdict needs: a recipe's `[decision]` group.

    Attributes:
        least_seconds: The speech that each side needs for any decision.
        least_seconds_to_accept: The speech that each side needs for an accept. With less, two people sound alike
            just by saying the same words.
        ample_seconds: The speech from which weak evidence is no longer put down to having too little.
        clearly_against: The log-likelihood ratio below which evidence counts as clearly against.
        synthetic_below: The spoof detector's ratio below which speech is likely synthetic. It vetoes an accept,
            whatever the voice, the threshold and the spoof share. The default of 0 suits a detector that is sure of
            real speech: `clearly_against` then takes its place, and any ratio below 0 rejects a matching voice that
            is not accepted.
        repeats: Whether embeddings leave out loops and keep hashes, by which `score` withholds evidence in favour from
            trials whose sides share audio. Verdicts on audio look for repeats either way.
    """

    least_seconds: float = Field(default=1, gt=0)
    least_seconds_to_accept: float = Field(default=2, gt=0)
    ample_seconds: float = Field(default=4, gt=0)
    clearly_against: float = Field(default=-math.log(3), le=0)
    synthetic_below: float = Field(default=0, le=0)
    repeats: bool = False

    @property
    def veto(self) -> float:
        """The detector's ratio below which verdicts, enrolment and `detect` call speech likely synthetic."""
        return self.synthetic_below or self.clearly_against

    def conclusion(self, llr: float) -> str:
        """Put a spoof detector's ratio into words. None says that speech is real, since a fake may leave no sign."""
        if llr < self.veto:
            return SYNTHETIC
        return SOME_SIGN if llr < (self.clearly_against if self.synthetic_below else 0) else NO_SIGN


class Recipe(CountermeasureRecipe):
    """Every setting of a system, in the groups that the page on recipes explains.

    Make one with `load_recipe`. It is immutable, and each group is an attribute, as in `recipe.ubm.components`.
    `streams` names further subsystems, each by what it changes from the features to the back end.
    """

    augmentation: AugmentationSettings = Field(default_factory=AugmentationSettings)
    copies: CropSettings = Field(default_factory=CropSettings)
    backend: BackendSettings = Field(default_factory=BackendSettings)
    scoring: ScoringSettings = Field(default_factory=ScoringSettings)
    calibration: CalibrationSettings = Field(default_factory=CalibrationSettings)
    decision: DecisionPolicy = Field(default_factory=DecisionPolicy)
    streams: dict[str, dict[str, dict[str, Any]]] = Field(default_factory=dict)

    @field_validator("streams")
    @classmethod
    def _may_differ(cls, streams: dict[str, Any]) -> dict[str, Any]:
        for key, _ in _flat(streams, "streams."):
            if not (match := re.fullmatch(_SUBSYSTEM_KEY, key)) or match[1] == "main" or match[2] in _SHARED:
                raise ValueError(f"{key} is not a setting in which a further subsystem may differ")
        return streams

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        if 2 * self.ubm.components * sum(self.extractor.ranks) ** 2 > MOST_TRIANGLE_BYTES:
            limit = MOST_TRIANGLE_BYTES // 2
            raise ValueError(f"ubm.components × extractor.rank² must be at most {limit:,}")
        if self.extractor.kind not in EXTRACTORS:
            raise ValueError(f"extractor.kind must be one of {', '.join(EXTRACTORS)}, not {self.extractor.kind}")
        if (detector := self.spoofing.detector) not in ("none", *COUNTERMEASURES):
            raise ValueError(f"spoofing.detector must be one of none, {', '.join(COUNTERMEASURES)}, not {detector}")
        if detector == self.spoofing.verifier == "none":
            raise ValueError("a model needs a verifier or a detector")
        if detector != "none" and COUNTERMEASURES[detector].reads_embeddings:
            if self.spoofing.verifier not in ("shared", "joint"):
                raise ValueError(f"the {detector} detector takes embeddings, so verifier must be shared or joint")
            if self.ubm.per_gender:
                raise ValueError(f"the {detector} detector needs one extractor, so ubm.per_gender must be false")
        subsystems = self.by_subsystem().values()
        if self.ubm.per_gender and all(subsystem.encoder.source for subsystem in subsystems):
            raise ValueError("a gender is picked by its UBM, which an encoder lacks, so ubm.per_gender must be false")
        if self.encoder.source and self.features.columns:
            raise ValueError("an encoder takes audio, and not stored features")
        return self

    def by_subsystem(self) -> dict[str, Recipe]:
        """Return each subsystem's whole recipe, with this one as `main`. Further ones do not inherit its encoder."""
        recipes, shared = {"main": self}, self.model_dump(exclude={"streams"}) if self.streams else {}
        shared["encoder"] = {}
        for name, changes in self.streams.items():
            changed = shared | {group: shared[group] | values for group, values in changes.items()}
            recipes[name] = validate_recipe(changed, f"subsystem {name}")
        return recipes

    def toml(self) -> str:
        """Return the recipe as the text of a file that `load_recipe` reads."""
        import tomli_w

        return tomli_w.dumps(self.model_dump() | ({} if self.streams else {"streams": "none"}))


type RecipeLike = Recipe | PathLike


def recipe_names() -> list[str]:
    """List the built-in recipes."""
    return sorted(path.stem for path in _NAMED.glob("*.toml"))


def load_recipe(recipe: RecipeLike = "default", settings: Mapping[str, object] | None = None) -> Recipe:
    """Read a recipe, and apply changes to it.

    Args:
        recipe: The name of a built-in recipe, a TOML file, or a `Recipe`. A file need only hold what differs from
            the built-in recipe that its `base` key names, which is `default` if it has none.
        settings: Changes, such as `{"ubm.components": 256}`.

    Returns:
        The validated recipe.

    Raises:
        RecipeError: The recipe cannot be found or read, or a setting is unknown or invalid.
    """
    where = "the recipe" if isinstance(recipe, Recipe) else f"recipe {recipe}"
    values = dict(_flat(recipe.model_dump())) if isinstance(recipe, Recipe) else _read(recipe)
    values = _changed(values, dict(_flat(settings or {})))
    if values.pop("augmentation.sounds", 0) not in (0, "0"):  # recipes written for 0.1.0 have it
        log.warning(f"{where}: augmentation.sounds is ignored; set features.speech_detector to keep music out")

    known = [key for key, _ in _flat(Recipe().model_dump())]
    tree: dict[str, Any] = {}
    for key, value in values.items():
        if (match[2] if (match := re.fullmatch(_SUBSYSTEM_KEY, key)) else key) not in known:
            close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1)
            raise RecipeError(f"{where}: there is no setting {key}" + (f"; did you mean {close[0]}?" if close else ""))
        *groups, name = key.split(".")
        reduce(lambda branch, group: branch.setdefault(group, {}), groups, tree)[name] = value
    return validate_recipe(tree, where)


def validate_recipe(tree: Mapping[str, object], where: str) -> Recipe:
    """Make a recipe from nested settings, or raise a `RecipeError` that names `where` and the first fault."""
    try:
        return Recipe.model_validate(tree)
    except ValidationError as error:
        fault = error.errors()[0]
        key, cause = ".".join(map(str, fault["loc"])), fault["msg"].removeprefix("Value error, ")
        value = "" if isinstance(fault["input"], Mapping) else f" = {fault['input']!r}"
        raise RecipeError(": ".join(filter(None, [where, key + value, cause[0].lower() + cause[1:]]))) from None


def _read(recipe: PathLike) -> dict[str, object]:
    named, names = recipe in recipe_names(), ", ".join(recipe_names())
    try:
        text = (_NAMED / f"{recipe}.toml" if named else Path(recipe)).read_text(encoding="utf-8-sig")
        values = dict(_flat(tomllib.loads(text)))
    except FileNotFoundError:
        raise RecipeError(f"recipe {recipe}: is neither a file nor one of {names}") from None
    except (OSError, ValueError) as error:
        raise RecipeError(f"recipe {recipe}: is not readable TOML in UTF-8 ({error})") from None
    if not values:
        raise RecipeError(f"recipe {recipe}: is empty")
    base = values.pop("base", None if named else "default")
    if base is not None and base not in recipe_names():
        raise RecipeError(f"recipe {recipe}: its base {base!r} is not one of {names}")
    return values if base is None else _changed(_read(str(base)), values)


def _changed(values: dict[str, object], changes: dict[str, object]) -> dict[str, object]:
    """Apply changes to flat settings.

    `streams = "none"` drops the further subsystems that came before, and naming another encoder drops the settings
    that described the last one.
    """
    stale = {key for changed, value in changes.items() for key in _outdated_by(changed, value, values)}
    values = {key: value for key, value in values.items() if key not in stale}
    if changes.get("streams") == "none":
        values = {key: value for key, value in values.items() if not key.startswith("streams.")}
        changes = {key: value for key, value in changes.items() if key != "streams"}
    return values | changes


def _outdated_by(key: str, value: object, values: Mapping[str, object]) -> list[str]:
    """List the settings that describe an encoder's file, if giving `key` this value makes it another file."""
    group, _, name = key.rpartition(".")
    if not group.endswith("encoder") or str(values.get(key) or value) == str(value):
        return []
    names = _DESCRIBED_BY.get(name, ())
    if name == "source" and values.get(f"{group}.sha256"):
        names = (*names, "thread_safe")  # pinning the graph set it, and a callable must not inherit it
    return [f"{group}.{described}" for described in names]


def _flat(tree: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
