"""Giving a recipe's subsystems the neural encoders that the caller or the recipe names."""

from collections.abc import Mapping

from earwitness.extractors.base import EncoderLike, Extractor
from earwitness.extractors.encoder import CALLABLE, Encoder
from earwitness.extractors.onnx_graph import open_graph
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.errors import RecipeError

type ExtractorLike = EncoderLike | Mapping[str, EncoderLike]


def encoders_by_subsystem(extractor: ExtractorLike | None, recipe: Recipe) -> dict[str, EncoderLike]:
    """Name what the caller gave. An unnamed encoder replaces the recipe's first, or else becomes a subsystem."""
    if extractor is None or isinstance(extractor, Mapping):
        return dict(extractor or {})
    return {next((key for key, part in recipe.by_subsystem().items() if part.encoder.source), "neural"): extractor}


def open_encoders(recipe: Recipe, extractor: ExtractorLike | None) -> tuple[Recipe, dict[str, Extractor]]:
    """Return the recipe with each encoder pinned to its file's hash, and the encoders by subsystem."""
    given, encoders = encoders_by_subsystem(extractor, recipe), dict[str, Extractor]()
    for key, source in given.items():
        changes: dict[str, object] = {"source": CALLABLE if callable(source) else str(source)}
        if (part := recipe.by_subsystem().get(key)) and not part.encoder.sha256:  # chosen by the user, and not pinned
            changes |= part.encoder.model_dump(include={"convention", "sample_rate"})
        changes |= {"precision": "float32"} if callable(source) else {}
        recipe = _with_encoder(recipe, key, changes | {"file": "", "revision": "", "sha256": ""})
    for key, part in recipe.by_subsystem().items():
        function, settings = given.get(key), part.encoder
        if settings.source == CALLABLE and not callable(function):
            raise RecipeError(f"the subsystem {key} takes a Python callable, so pass one to train as extractor=")
        if settings.source:
            if not callable(function):
                function, settings = open_graph(settings, part.features.sample_rate)
            encoders[key] = Encoder.of(function, settings, part.features)
            recipe = _with_encoder(recipe, key, settings.model_dump())
    return recipe, encoders


def _with_encoder(recipe: Recipe, key: str, settings: Mapping[str, object]) -> Recipe:
    return load_recipe(recipe, {"encoder" if key == "main" else f"streams.{key}.encoder": settings})
