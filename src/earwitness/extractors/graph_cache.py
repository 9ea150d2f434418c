"""The user's cache of quantised graphs. Without it everything works, and only starts more slowly."""

import hashlib
from contextlib import suppress
from pathlib import Path

from earwitness.extractors.encoder_files import encoder_cache
from earwitness.runtime.errors import EarwitnessError
from earwitness.runtime.files import atomic_write

_RULES = ("calibration_sounds", "graph_editing", "int8_graph", "quantisation", "segment_pooling")
_DIGEST_BYTES = 32


def graph_key(content: bytes, *settings: object) -> str:
    """Return a digest of what a quantised graph depends on: the original, its settings, the rules and the runtime."""
    import onnxruntime

    digest = hashlib.sha256(content)
    digest.update(repr((*settings, onnxruntime.__version__)).encode())
    for module in _RULES:
        digest.update(Path(__file__).with_name(f"{module}.py").read_bytes())
    return digest.hexdigest()


def cached_graph(key: str) -> bytes | None:
    """Return the graph that is kept under this key, unless it is missing or damaged."""
    with suppress(OSError):
        stored = _path(key).read_bytes()
        if hashlib.sha256(content := stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return content
    return None


def keep_graph(key: str, content: bytes) -> None:
    """Write a graph to the cache after its own digest, if the cache can be written."""
    with suppress(OSError, EarwitnessError):
        _path(key).parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(_path(key)) as file:
            file.write(hashlib.sha256(content).digest() + content)


def _path(key: str) -> Path:
    return encoder_cache() / f"{key}.int8"
