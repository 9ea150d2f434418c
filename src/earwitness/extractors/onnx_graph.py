"""ONNX encoders that take Kaldi's filter banks, as WeSpeaker and 3D-Speaker export them.

Both take (1, frames, 80) log mel energies of 25 ms windows every 10 ms at 16 kHz, from 20 Hz up, with no dither and
with their mean over time taken away. They differ in the rest:

                  input     output      taper      samples
    WeSpeaker     feats     embs        Hamming    within ±32,768
    3D-Speaker    feature   embedding   Povey      within ±1
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from earwitness.extractors.settings import EncoderSettings
from earwitness.features.front_end import FrontEnd
from earwitness.features.spectrum import Taper
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import ModelError, first_few, needing_extra

MOST_BYTES = 2 << 30  # ONNX's own limit for one file
_CONVENTIONS: dict[str, tuple[Taper, int]] = {"wespeaker": ("hamming", 1 << 15), "3d-speaker": ("povey", 1)}
_BY_INPUT = {"feats": "wespeaker", "feature": "3d-speaker"}
_FLOOR = np.log(np.finfo(np.float32).eps)
_LEAST_FRAMES = 50  # a pooled deviation of fewer is NaN in a deep network, so shorter input is repeated


class OnnxGraph:
    """Call it on samples. It is made from the file's bytes, so what runs is what was hashed."""

    def __init__(self, content: bytes, name: str, convention: str, rate: int) -> None:
        with needing_extra("onnx", "an ONNX encoder"):
            import onnxruntime

        self._arguments = content, name, convention, rate
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # our threads each take a recording
        options.log_severity_level = 4  # its errors are raised as well
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no other base
            raise ModelError(f"{name}: is not a whole ONNX graph ({' '.join(str(error).split()):.200})") from error
        inputs, outputs = self._session.get_inputs(), [each.name for each in self._session.get_outputs()]
        if len(inputs) != 1 or len(inputs[0].shape) != 3 or isinstance(inputs[0].shape[1], int):
            shapes = ", ".join(str(each.shape) for each in inputs)
            raise ModelError(f"{name}: takes {shapes}, not one input of (batch, any number of frames, filters)")
        self._input, filters = inputs[0].name, inputs[0].shape[2]
        self._output = next((each for each in outputs if each in ("embs", "embedding")), outputs[-1])

        self.convention = _BY_INPUT.get(self._input, "") if convention == "auto" else convention
        if not self.convention:
            raise ModelError(
                f"{name}: its input {self._input!r} does not show who exported it; "
                "set encoder.convention to wespeaker or 3d-speaker"
            )
        taper, self._scale = _CONVENTIONS[self.convention]
        filters = filters if isinstance(filters, int) else 80
        self._front_end = FrontEnd(sample_rate=rate, kind="logmel", taper=taper, filters=filters, high_hz=rate / 2)

    def __reduce__(self) -> tuple[object, ...]:
        return OnnxGraph, self._arguments

    def filter_banks(self, samples: Floats) -> Floats:
        """(frames, filters)."""
        logs = np.maximum(self._front_end.statics((samples * self._scale, self._front_end.sample_rate))[:, 1:], _FLOOR)
        return logs - logs.mean(axis=0, dtype=np.float64).astype(np.float32)

    def __call__(self, samples: Floats) -> Floats:
        frames = self.filter_banks(samples)
        frames = np.resize(frames, (max(len(frames), _LEAST_FRAMES), frames.shape[1]))
        return self._session.run([self._output], {self._input: frames[None]})[0]


def open_graph(settings: EncoderSettings, rate: int, folders: Sequence[Path] = ()) -> tuple[OnnxGraph, EncoderSettings]:
    """The graph, and settings that pin it. A file of its name in one of the ``folders`` is taken first."""
    source, is_local = settings.source, settings.source.lower().endswith(".onnx") or Path(settings.source).is_file()
    names = [folder / Path(source if is_local else settings.file).name for folder in folders]
    path = next((each for each in names if each.is_file() and _sha256(_read(each)) == settings.sha256), None)
    pins: dict[str, object] = {}
    if is_local:
        pins = {"source": str(Path(source).expanduser().absolute()), "file": "", "revision": ""}
        path = path or Path(str(pins["source"]))
    elif path is None:
        path, pins["file"] = _download(settings)
    if (digest := _sha256(content := _read(path))) != (settings.sha256 or digest):
        raise ModelError(f"{path}: has the SHA-256 {digest}, but the encoder is pinned to {settings.sha256}")
    graph = OnnxGraph(content, str(path) if is_local else source, settings.convention, rate)
    return graph, settings.model_copy(
        update=pins | {"sha256": digest, "convention": graph.convention, "thread_safe": True}
    )


def _read(path: Path) -> bytes:
    if not path.is_file():
        raise ModelError(f"{path}: no such encoder file; one of that name beside the model would serve too")
    if path.stat().st_size > MOST_BYTES:
        raise ModelError(f"{path}: is past the limit of {MOST_BYTES >> 30} GB for an encoder")
    return path.read_bytes()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _download(settings: EncoderSettings) -> tuple[Path, str]:
    """Hugging Face's client keeps it in its own cache, and a pinned copy there needs no network."""
    with needing_extra("onnx", "an encoder from Hugging Face"):
        import huggingface_hub as hub

    source, file, revision = settings.source, settings.file, settings.revision or None
    try:
        cached = settings.sha256 and file and hub.try_to_load_from_cache(source, file, revision=revision)
        if cached and isinstance(cached, str) and _sha256(_read(Path(cached))) == settings.sha256:
            return Path(cached), file
        graphs = (
            [file]
            if file
            else [each for each in hub.list_repo_files(source, revision=revision) if each.endswith(".onnx")]
        )
        path = hub.hf_hub_download(source, graphs[0], revision=revision) if len(graphs) == 1 else None
    except Exception as error:  # its HTTP library's errors share no other base
        raise ModelError(
            f"{source}: is not an .onnx file, and {file or 'an encoder'} cannot be fetched from a Hugging Face "
            f"repository of that name ({' '.join(str(error).split()):.200}); encoder.source may name a local copy"
        ) from error
    if path is None:
        raise ModelError(f"{source}: has {len(graphs)} .onnx files, so set encoder.file to one: {first_few(graphs)}")
    return Path(path), graphs[0]
