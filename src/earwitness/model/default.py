"""Find the user's default model, and keep the models that `setup` fitted.

    FOLDER/default                                   the name of the default model's folder, if there is one
    FOLDER/EXTRACTOR-FINGERPRINT/model.safetensors   a model, with its encoder's file beside it

A folder's name says which stores and embeddings its model serves, so no model is read until it is needed.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from earwitness.model.bundled import EarlierModel, earlier_bundled_models, todays_bundled_model
from earwitness.model.encoders import ExtractorLike
from earwitness.model.model import Model
from earwitness.model.storage import load_model
from earwitness.runtime.errors import ModelError, WriteError
from earwitness.runtime.files import PathLike, atomic_write

MODEL_VARIABLE = "EARWITNESS_MODEL"
_FOLDER_VARIABLE = "EARWITNESS_MODEL_FOLDER"
_BUNDLED_NAME = "bundled"
_MODEL_FILE, _DEFAULT_FILE = "model.safetensors", "default"
_FOLDER_NAME = re.compile(r"([0-9a-f]+)-([0-9a-f]+)")
_SETUP_REMEDY = "run `earwitness setup` again, or `earwitness setup --undo` to use the bundled model"


class DefaultModel(NamedTuple):
    """The default model serves when none is named.

    Attributes:
        model: The model.
        reason: A sentence that says which model it is, and why.
        earlier: The models that may have been the default before.
    """

    model: Model
    reason: str
    earlier: tuple[EarlierModel, ...]


def load_named(name: PathLike, extractor: ExtractorLike | None = None) -> Model:
    """Read a model file. The name `bundled` means the bundled model, unless there is a file of that name."""
    is_bundled = os.fspath(name) == _BUNDLED_NAME and not Path(name).is_file()
    return load_model(None if is_bundled else name, extractor)


def load_default(extractor: ExtractorLike | None = None) -> DefaultModel:
    """Read the model that `EARWITNESS_MODEL` names, or else the one that `setup` fitted, or else the bundled one.

    No model takes the place of one that is missing or damaged: `ModelError` is raised.
    """
    if name := os.environ.get(MODEL_VARIABLE):
        cause, remedy = f"{MODEL_VARIABLE} names it", "correct that variable, or unset it"
    elif name := str(default_file() or ""):
        cause, remedy = "`earwitness setup` made it this user's default", _SETUP_REMEDY
    else:
        cause, remedy = "this user has no default from `earwitness setup`", ""
    try:
        model = load_named(name, extractor) if name else load_model(None, extractor)
    except ModelError as error:
        if not name:
            raise
        raise ModelError(f"{error}; it is in use because {cause}; {remedy}") from error
    earlier = (*_kept_models(), todays_bundled_model(), *earlier_bundled_models())
    return DefaultModel(model, f"In use: {model.origin}, because {cause}", earlier)


def model_folder() -> Path:
    """Return the folder of the models that `setup` fitted, which need not exist."""
    if folder := os.environ.get(_FOLDER_VARIABLE):
        return Path(folder).expanduser().absolute()
    from platformdirs import user_data_path

    return user_data_path("earwitness", appauthor=False) / "models"


def kept_file(model: Model) -> Path:
    """Return the file in which to keep a model that `setup` fitted."""
    return model_folder() / f"{model.provenance.extractor}-{model.lineage[0]}" / _MODEL_FILE


def default_file() -> Path | None:
    """Return the file of the model that `setup` made the default, or None if there is no such default."""
    if not os.path.lexists(record := model_folder() / _DEFAULT_FILE):
        return None
    try:
        name = record.read_text("ascii", "replace").strip()
    except OSError as error:
        raise ModelError(f"{record}: cannot be read ({error.strerror}); {_SETUP_REMEDY}") from error
    if not _FOLDER_NAME.fullmatch(name):
        raise ModelError(f"{record}: should name the default model, but is damaged; {_SETUP_REMEDY}")
    return record.with_name(name) / _MODEL_FILE


def set_default(path: Path) -> None:
    """Make the model in this `kept_file` the default, in one step."""
    with atomic_write(model_folder() / _DEFAULT_FILE) as file:
        file.write(f"{path.parent.name}\n".encode())


def clear_default() -> bool:
    """Make the bundled model the default, and return True if another was. No model is deleted."""
    if not os.path.lexists(record := model_folder() / _DEFAULT_FILE):
        return False
    try:
        record.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"{record}: cannot be deleted ({error.strerror})") from error
    return True


def _kept_models() -> list[EarlierModel]:
    """List the models that `setup` fitted, newest first."""
    found = []
    with suppress(OSError):
        for folder in model_folder().iterdir():
            if match := _FOLDER_NAME.fullmatch(folder.name):
                with suppress(OSError):
                    path = folder / _MODEL_FILE
                    model = EarlierModel(None, path, match[1], match[2], renews_detector=True)
                    found.append((path.stat().st_mtime_ns, model))
    return [model for _, model in sorted(found, key=lambda pair: -pair[0])]
