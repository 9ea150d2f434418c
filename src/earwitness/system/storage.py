"""A system as named arrays and a description. Arrays are named ``stream/part/field``."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from earwitness.backend.back_end import Backend, Cohort
from earwitness.backend.calibration import Calibrator
from earwitness.backend.duration import Drift, DurationModel
from earwitness.backend.plda import Plda
from earwitness.backend.projection import Projection
from earwitness.backend.svm import OneClass, Svm
from earwitness.extractors.encoder import Encoder
from earwitness.extractors.gmm import DiagonalGmm, FullGmm, Gmm
from earwitness.extractors.ivector import IvectorExtractor
from earwitness.extractors.jfa import JointSubspace
from earwitness.extractors.subspace import Subspace
from earwitness.model.file_format import read_model, write_model
from earwitness.model.recipe import Recipe, validate_recipe
from earwitness.runtime.arrays import Fitted, Floats
from earwitness.runtime.errors import ModelError
from earwitness.runtime.files import PathLike, file_sha256
from earwitness.spoofing.detector import Detector, EmbeddingSvm, ExcitationExperts, Experts, GmmPair
from earwitness.system import encoders
from earwitness.system.model import Provenance, System
from earwitness.system.stream import Embedder, Stream, fingerprint, recipe_name

BUNDLED = Path(__file__).parents[1] / "models" / "default.safetensors"

_BACKEND_PARTS = ("projection", "plda", "residual", "duration", "cohort")
_CALIBRATORS = ("calibrator", "calibrator.one-narrow", "calibrator.both-narrow")

Part = TypeVar("Part", bound=Fitted)


def save(system: System, path: PathLike) -> None:
    arrays = {f"{name}/{key}": array for name, part in _parts(system).items() for key, array in part.arrays().items()}
    for name, stream in system.streams.items():
        if stream.factors and system.recipe.by_stream()[recipe_name(name)].extractor.half_precision:
            arrays[f"{name}/subspace/loadings"] = arrays[f"{name}/subspace/loadings"].astype(np.float16)
    write_model(path, arrays, _description(system))


def load(path: PathLike | None = None, extractor: encoders.ExtractorLike | None = None) -> System:
    """Open a model file, or with no path the bundled model.

    ``extractor`` is the callable that the model was trained with, or its ONNX file in another place.
    """
    path, origin = (BUNDLED, "the bundled model") if path is None else (path, str(path))
    arrays, description = read_model(path)
    try:
        recipe = validate_recipe(description["recipe"], "its recipe")
        recipes, given, streams = recipe.by_stream(), encoders.by_stream(extractor, recipe), {}
        for name in description["streams"]:
            own, signature = recipes[recipe_name(name)], arrays.get(f"{name}/encoder/vector")
            encoder = (
                None if signature is None else encoders.stored(own, signature, given.get(recipe_name(name)), Path(path))
            )
            streams[name] = _stream(arrays, name, own, encoder, description.get("shares", {}).get(name))
        calibrators = {
            sides: _part(arrays, name, Calibrator)
            for sides, name in enumerate(_CALIBRATORS)
            if f"{name}/slopes" in arrays
        }
        detector = _detector(arrays, recipe, description["sum_scale"]) if "sum_scale" in description else None
        gate = _part(arrays, "gate", Svm) if "gate/supports" in arrays else None
        provenance = Provenance.model_validate(description["provenance"])
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise ModelError(f"{origin}: is not a model that this version can read ({cause})") from error
    encoders.check_names(given, recipe, origin)
    return System(recipe, streams, calibrators, provenance, detector, gate, origin, file_sha256(path))


def extractor_fingerprint(streams: Mapping[str, Stream], detector: Detector | None) -> str:
    """Of everything that goes into stored embeddings."""
    models = [part for stream in streams.values() for part in _extractor_parts(stream).values()]
    return fingerprint(
        [stream.embedder.front_end for stream in streams.values() if stream.embedder],
        models=[*models, *_detector_parts(detector).values()],
    )


def system_fingerprint(system: System) -> str:
    """Of everything that goes into a score. The extractor's own stands for its large arrays."""
    parts = [part for name, part in _parts(system).items() if not name.endswith("/subspace")]
    scoring = system.recipe.scoring.model_dump(exclude_defaults=True)
    return fingerprint(system.provenance.extractor, scoring, *_shares(system).values(), models=parts)


def _shares(system: System) -> dict[str, float]:
    return {name: stream.share for name, stream in system.streams.items() if stream.share is not None}


def _description(system: System) -> dict[str, Any]:
    return {
        "streams": list(system.streams),
        "shares": _shares(system),
        "recipe": system.recipe.model_dump(),
        "provenance": system.provenance.model_dump(),
    } | ({"sum_scale": system.detector.sum_scale} if system.detector else {})


def _parts(system: System) -> dict[str, Fitted]:
    parts: dict[str, Fitted] = {_CALIBRATORS[sides]: each for sides, each in sorted(system.calibrators.items())}
    for name, stream in system.streams.items():
        parts |= {f"{name}/{label}": getattr(stream.backend, label) for label in _BACKEND_PARTS}
        parts |= {f"{name}/drift": stream.backend.drift} if stream.backend.drift else {}
        parts |= {f"{name}/{label}": part for label, part in _extractor_parts(stream).items()}
    return parts | _detector_parts(system.detector) | ({"gate": system.gate} if system.gate else {})


@dataclass(frozen=True, eq=False)
class _Signature(Fitted):
    vector: Floats


def _extractor_parts(stream: Stream) -> dict[str, Fitted]:
    if stream.embedder is None:
        return {}
    if isinstance(extractor := stream.embedder.extractor, Encoder):
        return {"encoder": _Signature(extractor.signature)}
    return {"ubm": extractor.ubm, "subspace": extractor.subspace}


def _detector_parts(detector: Detector | None) -> dict[str, Fitted]:
    if detector is None:
        return {}
    parts = {name: part for name, part in vars(detector.experts).items() if isinstance(part, Fitted)}
    parts |= {f"calibrator{number}": each for number, each in enumerate(detector.calibrators)}
    return {f"detector/{name}": part for name, part in parts.items()}


def _part(arrays: Mapping[str, Floats], prefix: str, kind: type[Part]) -> Part:
    stored = (arrays[f"{prefix}/{field.name}"] for field in fields(kind))
    return kind(*(array.astype(np.float32) if array.dtype == np.float16 else array for array in stored))


def _gmm(arrays: Mapping[str, Floats], prefix: str, recipe: Recipe) -> Gmm:
    return _part(arrays, prefix, FullGmm) if recipe.ubm.covariance == "full" else _part(arrays, prefix, DiagonalGmm)


def _stream(
    arrays: Mapping[str, Floats], name: str, recipe: Recipe, encoder: Encoder | None, share: float | None
) -> Stream:
    def part(kind: type[Part], label: str) -> Part:
        return _part(arrays, f"{name}/{label}", kind)

    backend = Backend(
        part(Projection, "projection"),
        recipe.backend.length_normalise,
        part(Plda, "plda"),
        part(Plda, "residual"),
        part(DurationModel, "duration"),
        part(Cohort, "cohort"),
        part(Drift, "drift") if f"{name}/drift/direction" in arrays else None,
    )
    if f"{name}/ubm/means" not in arrays:
        return Stream(Embedder(recipe.features, encoder) if encoder else None, backend, share)
    ubm = _gmm(arrays, f"{name}/ubm", recipe)
    subspace = part(JointSubspace if recipe.extractor.session_rank else Subspace, "subspace")
    expected = (len(ubm.weights), recipe.features.size, subspace.blocks[-1].stop, len(backend.projection.centre))
    if (*subspace.loadings.shape, subspace.size) != expected or subspace.loadings.dtype != np.float32:
        raise ValueError(f"the parts of its stream {name} do not fit one another")
    return Stream(Embedder(recipe.features, IvectorExtractor(ubm, subspace, recipe.ubm.pruning)), backend, share)


def _detector(arrays: Mapping[str, Floats], recipe: Recipe, sum_scale: float) -> Detector:
    experts: Experts
    if recipe.spoofing.detector == "gmm":
        experts = GmmPair(
            recipe.features, *(_gmm(arrays, f"detector/{name}", recipe) for name in ("bona_fide", "spoof"))
        )
    elif recipe.spoofing.detector == "svm":
        experts = EmbeddingSvm(_part(arrays, "detector/projection", Projection), _part(arrays, "detector/svm", Svm))
    else:
        experts = ExcitationExperts(_part(arrays, "detector/svm", Svm), _part(arrays, "detector/one_class", OneClass))
    names = ["detector/calibrator0", *["detector/calibrator1"] * ("detector/calibrator1/slopes" in arrays)]
    calibrators = tuple(_part(arrays, name, Calibrator) for name in names)
    return Detector(experts, calibrators, recipe.spoofing.unseen_share, float(sum_scale))
