"""Keep the models that were once the default, for the stores and the embeddings that were made with them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from earwitness.model.detectors import with_detector_of
from earwitness.model.model import Model
from earwitness.model.storage import BUNDLED, load_model
from earwitness.runtime.errors import ModelError
from earwitness.runtime.progress import log

_LOADING = threading.Lock()


@dataclass(eq=False)
class EarlierModel:
    """This is a model that was once the default. Its file is read only when something made with it turns up.

    Attributes:
        release: The earlier version of earwitness that bundled it. It is None for today's bundled model, and for one
            that `setup` fitted.
        path: A model file with its extractor. The back end and the calibration may have been fitted again since.
        extractor: The fingerprint of that extractor, which embeddings carry.
        fingerprint: The model's fingerprint as stores record it. A version 1 store records nothing else.
        renews_detector: Whether its spoof detector is a bundled one, whose place today's takes for audio.
    """

    release: str | None
    path: Path
    extractor: str
    fingerprint: str
    renews_detector: bool = False
    _model: Model | None = field(default=None, init=False, repr=False)
    _renewed: Model | None = field(default=None, init=False, repr=False)

    @property
    def origin(self) -> str:
        """What to call it in messages."""
        if self.release:
            return f"the bundled model of release {self.release}"
        return "the bundled model" if self.path == BUNDLED else str(self.path)

    def load(self, needed_by: str, for_audio: bool = False) -> Model:
        """Return the model. The first call reads it, and notes that `needed_by` is the reason.

        Audio gets today's bundled detector. Stored embeddings alone keep the detector whose scores they hold.
        """
        with _LOADING:
            if self._model is None:
                self._model = replace(load_model(self.path), origin=self.origin)
                log.warning(
                    f"{needed_by}: was made with {self.origin}, so that model is used; to change to your default "
                    "model, run `earwitness migrate` on a store, or embed the audio again"
                )
            if not (for_audio and self.renews_detector and self._model.detector):
                return self._model
            if self._renewed is None:
                self._renewed = replace(with_detector_of(load_model(), self._model), sha256=self._model.sha256)
            return self._renewed


def todays_bundled_model() -> EarlierModel:
    """Describe the bundled model without reading it, for when another model is the default."""
    return EarlierModel(None, BUNDLED, "556bacd9e47421a32284eb4b7f23b022", "23c563d635124a7778b0a477b4cdd774")


def earlier_bundled_models() -> tuple[EarlierModel, ...]:
    """List the models that were bundled before today's, without reading any of them."""
    path = BUNDLED.with_name("release-0.1.safetensors")
    fingerprints = "bbdecd5fc172a600e238cb3477c26aeb", "bf6c607f549e36d54186ce0ac563d86f"
    return (EarlierModel("0.1", path, *fingerprints, renews_detector=True),)


def released_extractor(fingerprint: str, earlier: Sequence[EarlierModel]) -> str | None:
    """Return the extractor of the model with this fingerprint, if it was once bundled or is among `earlier`."""
    known = (*earlier, todays_bundled_model(), *earlier_bundled_models())
    return next((model.extractor for model in known if model.fingerprint == fingerprint), None)


def choose_model(
    current: Model,
    earlier: Sequence[EarlierModel],
    inputs: Sequence[tuple[str, str | None]],
    store_model: str | None = None,
    for_audio: bool = False,
) -> Model:
    """Return the earlier model that made the inputs, or else the current one.

    Each input is its name in messages, and its extractor's fingerprint if that is known. Models that share an extractor
    can score the same inputs, so the current one is preferred, and then the first. But if an input is a store,
    `store_model` is the fingerprint of the model that made it, and only a descendant takes that model's place.
    `for_audio` says that there is audio besides, to be checked for spoofs.

    `ModelError` is raised if an earlier model made some of the inputs but not all.
    """
    origins = {extractor: origin for origin, extractor in inputs if extractor}
    able = [model for model in earlier if model.extractor in origins]
    makers = [model for model in able if model.fingerprint == store_model and store_model not in current.lineage]
    for model in makers or [model for model in able if model.extractor != current.provenance.extractor]:
        origin = origins.pop(model.extractor)
        if origins:
            raise ModelError(
                f"{origin}: was made with {model.origin}, but {origins.popitem()[1]} with another extractor, and the "
                "two cannot be mixed; embed or enrol the audio again with one model"
            )
        return model.load(origin, for_audio)
    return current
