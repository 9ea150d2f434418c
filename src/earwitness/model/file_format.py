"""The model file: named arrays and a JSON description, in one versioned safetensors file."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from earwitness.data.file_kinds import MODEL_FORMAT
from earwitness.model.version1 import migrate
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import ModelError
from earwitness.runtime.files import PathLike, atomic_write

FORMAT_VERSION = 2


def write_model(path: PathLike, arrays: Mapping[str, Floats], description: Mapping[str, Any]) -> None:
    """Write a model file, whole or not at all, with a checksum of its content."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    text = json.dumps(description)
    metadata = {"format": MODEL_FORMAT, "format_version": str(FORMAT_VERSION), "description": text}
    metadata["crc32"] = _checksum(contiguous, text)
    with atomic_write(path) as file:
        file.write(safetensors.numpy.save(contiguous, metadata))


def read_model(path: PathLike) -> tuple[dict[str, Floats], dict[str, Any]]:
    """Return a model file's arrays and its description, in today's format whichever it was written in."""
    if not Path(path).is_file():
        raise ModelError(f"{path}: no such model file")
    try:
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != MODEL_FORMAT:
                raise ModelError(f"{path}: is a safetensors file, but not an earwitness model")
            if (version := metadata.get("format_version")) not in ("1", str(FORMAT_VERSION)):
                raise ModelError(f"{path}: is in model format {version}, which needs a newer earwitness")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise ModelError(f"{path}: is not a model file, or is cut short ({error})") from error
    text = metadata.get("description", "")
    if metadata.get("crc32") != _checksum(arrays, text):
        raise ModelError(f"{path}: is damaged; its content does not match its checksum")
    description = json.loads(text)
    if version == "1":
        migrate(arrays, description)
    return arrays, description


def _checksum(arrays: Mapping[str, Floats], text: str) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, zlib.crc32(f"{name}{arrays[name].shape}".encode(), checksum))
    return f"{checksum:08x}"
