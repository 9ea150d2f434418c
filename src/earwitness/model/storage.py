"""Saving a model as named arrays and a description, and loading it again."""

from pathlib import Path

import numpy as np

from earwitness.backend.back_end import Backend, Cohort
from earwitness.backend.calibration import Calibrator
from earwitness.backend.condition_calibration import Calibration, ConditionCalibration
from earwitness.backend.degradation import DegradationModel
from earwitness.backend.duration import Drift, DurationModel
from earwitness.backend.plda import Plda
from earwitness.backend.projection import Projection
from earwitness.backend.svm import Svm
from earwitness.data.destinations import check_destination
from earwitness.data.file_kinds import MODEL
from earwitness.extractors.registry import EXTRACTORS
from earwitness.model.encoders import ExtractorLike, encoders_by_subsystem
from earwitness.model.file_format import read_model, write_model
from earwitness.model.model import Model, Provenance, Subsystem, recipe_key
from earwitness.model.recipe import Recipe, validate_recipe
from earwitness.model.version1 import BandCalibration
from earwitness.runtime.errors import ModelError, first_few
from earwitness.runtime.files import PathLike, file_sha256
from earwitness.runtime.parts import NamedArrays, below, named_arrays, restore
from earwitness.spoofing.detector import Detector
from earwitness.spoofing.registry import COUNTERMEASURES

BUNDLED = Path(__file__).parents[1] / "models" / "default.safetensors"


def save_model(model: Model, path: PathLike, force: bool = False) -> None:
    """Write a model file, over a file of another kind only if `force` is set.

    A float32 array that float16 holds exactly is stored so, in half the room.
    """
    check_destination(path, kind=MODEL, force=force)
    arrays = model.arrays()
    with np.errstate(over="ignore"):
        halves = {name: array.astype(np.float16) for name, array in arrays.items() if array.dtype == np.float32}
    arrays |= {name: half for name, half in halves.items() if (half == arrays[name]).all()}
    write_model(path, arrays, model.description())


def load_model(path: PathLike | None = None, extractor: ExtractorLike | None = None) -> Model:
    """Read a model file, or with no path the bundled one. `extractor` supplies its encoders' functions or files."""
    path, origin = (BUNDLED, "the bundled model") if path is None else (Path(path), str(path))
    arrays, description = read_model(path)
    arrays = {name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in arrays.items()}
    try:
        recipe, subsystems = validate_recipe(description["recipe"], "its recipe"), {}
        recipes, given = recipe.by_subsystem(), encoders_by_subsystem(extractor, recipe)
        for name, kind in description["extractors"].items():
            parts, key = below(arrays, name), recipe_key(name)
            restored = EXTRACTORS[kind].restore(parts, recipes[key], given.get(key), path)
            backend = _backend(parts, recipes[key])
            if restored.size != len(backend.projection.centre):
                raise ValueError(f"the parts of its subsystem {name} do not fit one another")
            subsystems[name] = Subsystem(restored, backend, description.get("shares", {}).get(name))
        detector = _detector(parts, recipe, description["sum_scale"]) if (parts := below(arrays, "detector")) else None
        retired = named_arrays({"gate": restore(Svm, arrays, "gate")}) if below(arrays, "gate") else {}
        provenance = Provenance.model_validate(description["provenance"])
        calibration = _calibration(arrays, provenance)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise ModelError(f"{origin}: is not a model that this version can read ({cause})") from error
    encoders = [key for key in recipes if recipes[key].encoder.source]
    if unknown := first_few([key for key in given if key not in encoders]):
        raise ModelError(f"{origin}: has no encoder named {unknown}; its encoders: {first_few(encoders) or 'none'}")
    return Model(recipe, subsystems, calibration, provenance, detector, retired, origin, file_sha256(path))


def _calibration(arrays: NamedArrays, provenance: Provenance) -> Calibration | None:
    if below(arrays, "quality"):
        return ConditionCalibration.restore(arrays)
    return BandCalibration.restore(arrays, provenance.narrow_band) if below(arrays, "calibrator") else None


def _backend(arrays: NamedArrays, recipe: Recipe) -> Backend:
    return Backend(
        restore(Projection, arrays, "projection"),
        recipe.backend.length_normalise,
        restore(Plda, arrays, "plda"),
        restore(Plda, arrays, "residual"),
        restore(DurationModel, arrays, "duration"),
        restore(Cohort, arrays, "cohort"),
        restore(Drift, arrays, "drift") if below(arrays, "drift") else None,
        restore(DegradationModel, arrays, "degradation") if below(arrays, "degradation") else None,
    )


def _detector(arrays: NamedArrays, recipe: Recipe, sum_scale: float) -> Detector:
    countermeasure = COUNTERMEASURES[recipe.spoofing.detector].restore(arrays, recipe)
    names = ["calibrator0", *["calibrator1"] * bool(below(arrays, "calibrator1"))]
    calibrators = tuple(restore(Calibrator, arrays, name) for name in names)
    return Detector(countermeasure, calibrators, recipe.spoofing, float(sum_scale))
