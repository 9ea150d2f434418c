"""Run ONNX encoders whose input is Kaldi's filter banks, as WeSpeaker and 3D-Speaker export them.

Both read (1, frames, 80) log mel energies of 25 ms windows every 10 ms at 16 kHz, from 20 Hz up, with no dither and
with their mean over time subtracted. They differ in the rest:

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
    """An ONNX graph turns samples into an embedding when it is called.

    It is built from the file's bytes, so the graph that runs is the one that was hashed.
    """

    def __init__(self, content: bytes, name: str, convention: str, rate: int) -> None:
        """Load the graph and work out its convention, or raise `ModelError` if it is not a usable encoder."""
        with needing_extra("onnx", "an ONNX encoder"):
            import onnxruntime

        self._arguments = content, name, convention, rate
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1  # recordings are already spread over threads
        options.log_severity_level = 4  # its errors are raised as well
        try:
            self._session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no other base
            raise ModelError(f"{name}: is not a whole ONNX graph ({' '.join(str(error).split()):.200})") from error
        inputs, outputs = self._session.get_inputs(), [output.name for output in self._session.get_outputs()]
        if len(inputs) != 1 or len(inputs[0].shape) != 3 or isinstance(inputs[0].shape[1], int):
            shapes = ", ".join(str(graph_input.shape) for graph_input in inputs)
            raise ModelError(f"{name}: takes {shapes}, not one input of (batch, any number of frames, filters)")
        self._input, filters = inputs[0].name, inputs[0].shape[2]
        self._output = next((output for output in outputs if output in ("embs", "embedding")), outputs[-1])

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
        """Return the graph's input, the mean-normalised log mel energies (frames, filters)."""
        logs = np.maximum(self._front_end.statics((samples * self._scale, self._front_end.sample_rate))[:, 1:], _FLOOR)
        return logs - logs.mean(axis=0, dtype=np.float64).astype(np.float32)

    def __call__(self, samples: Floats) -> Floats:
        """Return the embedding of the samples."""
        frames = self.filter_banks(samples)
        frames = np.resize(frames, (max(len(frames), _LEAST_FRAMES), frames.shape[1]))
        return self._session.run([self._output], {self._input: frames[None]})[0]


def open_graph(settings: EncoderSettings, rate: int, folders: Sequence[Path] = ()) -> tuple[OnnxGraph, EncoderSettings]:
    """Load the encoder's graph, and return it with settings that pin its source and SHA-256.

    A file with the same name and hash in one of the `folders` is preferred to the source.
    """
    source, is_local = settings.source, settings.source.lower().endswith(".onnx") or Path(settings.source).is_file()
    names = [folder / Path(source if is_local else settings.file).name for folder in folders]
    path = next((name for name in names if name.is_file() and _sha256(_read(name)) == settings.sha256), None)
    pins: dict[str, object] = {}
    if is_local:
        pins = {"source": str(Path(source).expanduser().absolute()), "file": "", "revision": ""}
        path = path or Path(str(pins["source"]))
    elif path is None:
        path, pins["file"] = _download(settings)
    if (digest := _sha256(content := _read(path))) != (settings.sha256 or digest):
        raise ModelError(f"{path}: has the SHA-256 {digest}, but the encoder is pinned to {settings.sha256}")
    graph = OnnxGraph(content, str(path) if is_local else source, settings.convention, rate)
    pins |= {"sha256": digest, "convention": graph.convention, "thread_safe": True}
    return graph, settings.model_copy(update=pins)


def _read(path: Path) -> bytes:
    """Return the bytes of an encoder file, or raise `ModelError` if it is missing or too large."""
    if not path.is_file():
        raise ModelError(f"{path}: no such encoder file; one of that name beside the model would serve too")
    if path.stat().st_size > MOST_BYTES:
        raise ModelError(f"{path}: is past the limit of {MOST_BYTES >> 30} GB for an encoder")
    return path.read_bytes()


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _download(settings: EncoderSettings) -> tuple[Path, str]:
    """Fetch the graph from Hugging Face, and return its path and its name in the repository.

    The client keeps it in its cache, and a pinned file that is already there needs no network.
    """
    with needing_extra("onnx", "an encoder from Hugging Face"):
        import huggingface_hub as hub

    source, file, revision = settings.source, settings.file, settings.revision or None
    try:
        cached = settings.sha256 and file and hub.try_to_load_from_cache(source, file, revision=revision)
        if cached and isinstance(cached, str) and _sha256(_read(Path(cached))) == settings.sha256:
            return Path(cached), file
        names = [] if file else hub.list_repo_files(source, revision=revision)
        graphs = [file] if file else [name for name in names if name.endswith(".onnx")]
        path = hub.hf_hub_download(source, graphs[0], revision=revision) if len(graphs) == 1 else None
    except Exception as error:  # its HTTP library's errors share no other base
        raise ModelError(
            f"{source}: is not an .onnx file, and {file or 'an encoder'} cannot be fetched from a Hugging Face "
            f"repository of that name ({' '.join(str(error).split()):.200}); encoder.source may name a local copy"
        ) from error
    if path is None:
        raise ModelError(f"{source}: has {len(graphs)} .onnx files, so set encoder.file to one: {first_few(graphs)}")
    return Path(path), graphs[0]
