"""Giving a recipe's streams their encoders, in training and when a model is loaded."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TypeAlias

from earwitness.extractors.encoder import CALLABLE, Encode, Encoder, EncoderSettings
from earwitness.model.recipe import Recipe, load_recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import ModelError, RecipeError, first_few
from earwitness.runtime.files import PathLike

ExtractorLike: TypeAlias = Encode | PathLike | Mapping[str, Encode | PathLike]


def by_stream(extractor: ExtractorLike | None, recipe: Recipe) -> dict[str, Encode | PathLike]:
    """One that has no name is for the recipe's first encoder, or else for a further stream."""
    if extractor is None or isinstance(extractor, Mapping):
        return dict(extractor or {})
    return {next((name for name, own in recipe.by_stream().items() if own.encoder.source), "neural"): extractor}


def opened(recipe: Recipe, extractor: ExtractorLike | None) -> tuple[Recipe, dict[str, Encoder]]:
    """The recipe with every encoder pinned, and those encoders by stream."""
    given, encoders = by_stream(extractor, recipe), {}
    for name, each in given.items():
        source = {"source": CALLABLE if callable(each) else str(each), "file": "", "revision": "", "sha256": ""}
        recipe = load_recipe(recipe, _in_stream(name, source))
    for name, own in recipe.by_stream().items():
        function, settings, rate = given.get(name), own.encoder, own.features.sample_rate
        if settings.source == CALLABLE and not callable(function):
            raise RecipeError(f"the stream {name} takes a Python callable, so pass one to train as extractor=")
        if settings.source:
            if not callable(function):
                from earwitness.extractors.onnx_graph import open_graph

                function, settings = open_graph(settings, rate)
            encoders[name] = Encoder.of(function, settings, rate)
            recipe = load_recipe(recipe, _in_stream(name, settings.model_dump()))
    return recipe, encoders


def stored(recipe: Recipe, signature: Floats, given: Encode | PathLike | None, model: Path) -> Encoder:
    """A model's encoder, from its stream's recipe. Stored embeddings can be scored without ever finding it."""
    settings, rate = recipe.encoder, recipe.features.sample_rate
    if callable(given) and settings.source != CALLABLE:
        settings = settings.model_copy(update={"thread_safe": False})
    return Encoder(partial(_find, settings, rate, given, model.absolute()), settings, rate, signature)


def check_names(given: Mapping[str, object], recipe: Recipe, origin: str) -> None:
    names = [name for name, own in recipe.by_stream().items() if own.encoder.source]
    if strange := [name for name in given if name not in names]:
        raise ModelError(
            f"{origin}: has no encoder named {first_few(strange)}; its encoders: {first_few(names) or 'none'}"
        )


def _find(settings: EncoderSettings, rate: int, given: Encode | PathLike | None, model: Path) -> Encode:
    from earwitness.extractors.onnx_graph import open_graph

    if callable(given):
        return given
    if settings.source == CALLABLE:
        raise ModelError(
            f"{model}: was trained with a Python callable, so it takes embeddings, "
            "or audio once loaded with ew.load(path, extractor=that_callable)"
        )
    return open_graph(settings.model_copy(update={"source": str(given or settings.source)}), rate, [model.parent])[0]


def _in_stream(name: str, settings: Mapping[str, object]) -> dict[str, object]:
    return {"encoder": settings} if name == "main" else {"streams": {name: {"encoder": settings}}}
