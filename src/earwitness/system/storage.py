"""A system as named arrays and a description. Arrays are named ``stream/part/field``."""

from collections.abc import Mapping
from dataclasses import fields
from typing import TypeVar

import numpy as np

from earwitness.arrays import Fitted, Floats
from earwitness.backend.calibration import Calibrator
from earwitness.backend.chain import Backend, Cohort
from earwitness.backend.duration import DurationModel
from earwitness.backend.plda import Plda
from earwitness.backend.projection import Projection
from earwitness.errors import ModelError
from earwitness.extractors.gmm import DiagonalGmm, FullGmm, Gmm
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.extractors.subspace import Subspace
from earwitness.io.atomic import PathLike
from earwitness.io.model_file import read_model, write_model
from earwitness.recipe import Recipe, validate_recipe
from earwitness.system.model import Provenance, System
from earwitness.system.stream import Embedder, Stream

_BACKEND_PARTS = ("projection", "plda", "residual", "duration", "cohort")

Part = TypeVar("Part", bound=Fitted)


def save(system: System, path: PathLike) -> None:
    arrays: dict[str, Floats] = {}
    for name, stream in system.streams.items():
        parts: dict[str, Fitted] = {label: getattr(stream.backend, label) for label in _BACKEND_PARTS}
        if stream.embedder:
            parts |= {"ubm": stream.embedder.extractor.ubm, "subspace": stream.embedder.extractor.subspace}
        arrays |= {f"{name}/{part}/{key}": array for part in parts for key, array in parts[part].arrays().items()}
    if system.calibrator:
        arrays |= {f"calibrator/{key}": array for key, array in system.calibrator.arrays().items()}
    description = {
        "streams": list(system.streams),
        "recipe": system.recipe.model_dump(),
        "provenance": system.provenance.model_dump(),
    }
    write_model(path, arrays, description)


def load(path: PathLike) -> System:
    """Open a model file."""
    arrays, description = read_model(path)
    try:
        recipe = validate_recipe(description["recipe"], "its recipe")
        streams = {name: _stream(arrays, name, recipe) for name in description["streams"]}
        calibrator = _part(arrays, "calibrator", Calibrator) if "calibrator/slopes" in arrays else None
        return System(recipe, streams, calibrator, Provenance.model_validate(description["provenance"]), str(path))
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise ModelError(f"{path}: is not a model that this version can read ({cause})") from error


def _part(arrays: Mapping[str, Floats], prefix: str, kind: type[Part]) -> Part:
    return kind(*(arrays[f"{prefix}/{field.name}"] for field in fields(kind)))


def _stream(arrays: Mapping[str, Floats], name: str, recipe: Recipe) -> Stream:
    def part(kind: type[Part], label: str) -> Part:
        return _part(arrays, f"{name}/{label}", kind)

    backend = Backend(
        part(Projection, "projection"),
        recipe.backend.length_normalise,
        part(Plda, "plda"),
        part(Plda, "residual"),
        part(DurationModel, "duration"),
        part(Cohort, "cohort"),
    )
    if f"{name}/ubm/means" not in arrays:
        return Stream(None, backend)
    ubm: Gmm = part(FullGmm, "ubm") if recipe.ubm.covariance == "full" else part(DiagonalGmm, "ubm")
    subspace = part(Subspace, "subspace")
    expected = (len(ubm.weights), recipe.features.size, len(backend.projection.centre))
    if subspace.loadings.shape != expected or subspace.loadings.dtype != np.float32:
        raise ValueError(f"the parts of its stream {name} do not fit one another")
    return Stream(Embedder(recipe.features, IvectorExtractor(ubm, subspace, recipe.ubm.pruning)), backend)
