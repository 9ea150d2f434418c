"""Keep the models that earlier releases bundled, for the stores and the embeddings that were made with them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from earwitness.model.model import Model
from earwitness.model.storage import BUNDLED, load_model
from earwitness.runtime.errors import ModelError
from earwitness.runtime.progress import log

_LOADING = threading.Lock()


@dataclass(eq=False)
class EarlierModel:
    """This is a model that an earlier release bundled. Its file is read only when something made with it turns up.

    Attributes:
        release: The version of earwitness that bundled it.
        path: A model file with its extractor. The back end and the calibration may have been fitted again since.
        extractor: The fingerprint of that extractor, which embeddings carry.
        fingerprint: The model's fingerprint as it was released, which is all that a version 1 store records.
    """

    release: str
    path: Path
    extractor: str
    fingerprint: str
    _model: Model | None = field(default=None, init=False, repr=False)

    def load(self, needed_by: str) -> Model:
        """Return the model. The first call reads it, and notes that `needed_by` is the reason."""
        with _LOADING:
            if self._model is None:
                self._model = replace(load_model(self.path), origin=f"the bundled model of release {self.release}")
                log.warning(
                    f"{needed_by}: was made with {self._model.origin}, so that model is used; embedding the audio "
                    "again, or enrolling it again into a new store, gives today's better model"
                )
            return self._model


def earlier_bundled_models() -> tuple[EarlierModel, ...]:
    """List the models that were bundled before today's, without reading any of them."""
    path = BUNDLED.with_name("release-0.1.safetensors")
    return (EarlierModel("0.1", path, "bbdecd5fc172a600e238cb3477c26aeb", "bf6c607f549e36d54186ce0ac563d86f"),)


def released_extractor(fingerprint: str, earlier: Sequence[EarlierModel]) -> str | None:
    """Return the extractor of the model with this fingerprint, if it was once bundled or is among `earlier`."""
    known = (*earlier, *earlier_bundled_models())
    return next((model.extractor for model in known if model.fingerprint == fingerprint), None)


def choose_model(current: Model, earlier: Sequence[EarlierModel], inputs: Sequence[tuple[str, str | None]]) -> Model:
    """Return the earlier model whose extractor made the inputs, or else the current one.

    Each input is its name in messages, and its extractor's fingerprint if that is known. `ModelError` is raised if an
    earlier model made some of the inputs but not all.
    """
    origins = {extractor: origin for origin, extractor in inputs if extractor}
    for model in earlier:
        if model.extractor != current.provenance.extractor and model.extractor in origins:
            origin = origins.pop(model.extractor)
            if origins:
                raise ModelError(
                    f"{origin}: was made with the bundled model of release {model.release}, but "
                    f"{origins.popitem()[1]} with another extractor, and the two cannot be mixed; embed or enrol the "
                    "audio again with one model"
                )
            return model.load(origin)
    return current
