"""Importing a Kaldi PLDA model, with the steps that Kaldi's recipes put before it, to score embeddings."""

from pathlib import Path

import numpy as np

from earwitness import __version__
from earwitness.backend.back_end import Backend, Cohort
from earwitness.backend.duration import DurationModel
from earwitness.backend.plda import Plda
from earwitness.backend.projection import Projection
from earwitness.data.kaldi.archives import Entry, opened
from earwitness.data.kaldi.matrices import is_binary, read_array, read_token
from earwitness.extractors.external import ExternalExtractor
from earwitness.model.model import Model, Provenance, Subsystem
from earwitness.model.recipe import load_recipe
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import FormatError, ModelError
from earwitness.runtime.files import PathLike

MOST_DIMENSIONS = 4096


def model_from_kaldi(
    plda: PathLike, mean: PathLike | None, transform: PathLike | None, normalise_length: bool | None
) -> Model:
    """Build the model that `earwitness.import_plda` describes."""
    centre, whitener, spread = _read_plda(plda)
    size, normalises = len(centre), bool(mean or transform) if normalise_length is None else normalise_length
    offset = None if mean is None else _read(mean, 1)
    matrix = np.eye(size) if transform is None else _read(transform, 2)
    # Kaldi's LDA has a last column of offsets. With no mean to show the vectors' size, it is taken to be there.
    inputs = len(offset) if offset is not None else matrix.shape[1] - (matrix.shape[1] > size)
    if len(matrix) != size or matrix.shape[1] - inputs not in (0, 1):
        raise ModelError(f"{transform or mean}: does not lead from the vectors to the {size} dimensions of {plda}")
    shift = np.linalg.lstsq(matrix[:, :inputs], matrix[:, inputs:].sum(axis=1))[0]
    projection = Projection((0 if offset is None else offset) - shift, matrix[:, :inputs].T)

    # Kaldi's u = A (x − μ) has W = I and B = diag(ψ). Its vectors are √size long where ours are 1.
    scale = size**-0.5 if normalises else 1
    colouring = np.linalg.inv(whitener) * scale
    model = Plda(centre * scale, colouring * np.sqrt(spread), colouring @ colouring.T)
    no_cohort = Cohort(np.empty((0, inputs)), np.empty(0))
    backend = Backend(projection, normalises, model, model, DurationModel.none(inputs), no_cohort)
    settings = {"backend.length_normalise": normalises, "scoring.method": "plda-kaldi", "scoring.cohort_top": 0}
    provenance = Provenance(version=__version__, speakers=0, recordings=0, skipped=0, speech_seconds=0, extractor=None)
    recipe = load_recipe("baseline", settings)
    return Model(recipe, {"main": Subsystem(ExternalExtractor(recipe.features, inputs), backend)}, None, provenance)


def _read_plda(path: PathLike) -> tuple[Floats, Floats, Floats]:
    with opened(path) as file:
        binary = is_binary(file)
        if read_token(file) != b"<Plda>":
            raise FormatError("is not a Kaldi PLDA model")
        centre, whitener, spread = (read_array(file, binary).astype(np.float64) for _ in range(3))
    size = centre.size
    shaped = 0 < size <= MOST_DIMENSIONS and centre.shape == spread.shape == (size,) and whitener.shape == (size, size)
    finite = all(np.abs(part).max(initial=0) < 1e30 for part in (centre, whitener, spread))
    if not (shaped and finite and spread.min() >= 0 and np.linalg.cond(whitener) < 1e7):
        raise ModelError(f"{path}: is not a sound PLDA model of up to {MOST_DIMENSIONS:,} dimensions")
    return centre, whitener, spread


def _read(path: PathLike, dimensions: int) -> Floats:
    array = Entry(Path(path)).read()
    if array.ndim != dimensions or not array.size or not np.abs(array).max() < 1e30:
        raise ModelError(f"{path}: is not a Kaldi {'vector' if dimensions == 1 else 'matrix'} of finite numbers")
    return array.astype(np.float64)
