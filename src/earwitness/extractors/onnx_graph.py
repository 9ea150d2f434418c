"""Speaker encoders that are ONNX graphs, as WeSpeaker, 3D-Speaker and sherpa-onnx publish them.

They take Kaldi's log mel energies (1, frames, filters) of 25 ms every 10 ms, less their mean, and differ in the rest:

                  input     output      taper      samples
    WeSpeaker     feats     embs        Hamming    within ±32,768
    3D-Speaker    feature   embedding   Povey      within ±1

The files of sherpa-onnx may call their input anything, and name their maker and their sample rate in their metadata.
"""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from earwitness.extractors.calibration_sounds import calibration_sound
from earwitness.extractors.encoder_files import read_encoder
from earwitness.extractors.graph_cache import cached_graph, graph_key, keep_graph
from earwitness.extractors.sessions import cpu_session, cuda_session
from earwitness.extractors.settings import EncoderSettings, Precision
from earwitness.features.front_end import FrontEnd
from earwitness.features.spectrum import Taper
from earwitness.runtime.arrays import Floats
from earwitness.runtime.devices import current_device
from earwitness.runtime.errors import ModelError
from earwitness.runtime.progress import log

_USUAL_RATE = 16_000  # of every encoder that WeSpeaker and 3D-Speaker publish without metadata
_CONVENTIONS: dict[str, tuple[Taper, int]] = {"wespeaker": ("hamming", 1 << 15), "3d-speaker": ("povey", 1)}
_BY_INPUT = {"feats": "wespeaker", "feature": "3d-speaker"}
_FLOOR = np.log(np.finfo(np.float32).eps)
_LEAST_FRAMES = 50  # a pooled deviation of fewer is NaN in a deep network, so shorter input is repeated


class OnnxGraph:
    """An ONNX graph turns samples into an embedding when it is called.

    It is built from the file's bytes, so the graph that runs is the one that was hashed.

    Attributes:
        convention: Whose filter banks it is given.
        trained_rate: The sample rate that its metadata state, or else 16 kHz.
        graph_rate: The sample rate of its filter banks, to which samples are converted.
        precision: The arithmetic in which it runs on the CPU.
    """

    def __init__(
        self,
        content: bytes,
        name: str,
        convention: str,
        rate: int,
        graph_rate: int = 0,
        precision: Precision = "float32",
    ) -> None:
        """Load the graph to take samples at `rate`, or raise `ModelError` if it is not a usable encoder.

        A `graph_rate` of 0 stands for the rate that it was trained on. A graph that int8 does not suit stays float32.
        """
        self._arguments = content, name, convention, rate, graph_rate, precision
        self._content, self._name, self._rate, self.precision = content, name, rate, precision
        self._gpu_sessions, self._lock = dict[str, Any](), threading.Lock()
        is_settled = precision == "int8" and convention != "auto" and graph_rate  # so the original need not be loaded
        quantised = cached_graph(graph_key(content, convention, graph_rate)) if is_settled else None
        try:
            self._session = cpu_session(quantised or content)
        except Exception as error:  # its errors share no other base
            raise ModelError(f"{name}: is not a whole ONNX graph ({' '.join(str(error).split()):.200})") from error
        self._read_interface(convention, graph_rate)
        if precision == "int8" and not quantised:
            self._quantise()

    def __reduce__(self) -> tuple[object, ...]:
        return OnnxGraph, self._arguments

    def filter_banks(self, samples: Floats, rate: int = 0) -> Floats:
        """Return the graph's input, the mean-normalised log mel energies (frames, filters).

        The samples are at the rate given to the constructor, unless `rate` names another.
        """
        logs = np.maximum(self._front_end.statics((samples * self._scale, rate or self._rate))[:, 1:], _FLOOR)
        return logs - logs.mean(axis=0, dtype=np.float64).astype(np.float32)

    def __call__(self, samples: Floats) -> Floats:
        """Return the embedding of the samples."""
        frames = self.filter_banks(samples)
        if len(frames) < _LEAST_FRAMES:
            frames = np.resize(frames, (_LEAST_FRAMES, frames.shape[1]))
        return self._session_on(current_device()).run([self._output], {self._input: frames[None]})[0]

    def _read_interface(self, convention: str, graph_rate: int) -> None:
        """Find the graph's input and output, and make the front end that feeds it."""
        name, metadata = self._name, self._session.get_modelmeta().custom_metadata_map
        inputs, outputs = self._session.get_inputs(), [output.name for output in self._session.get_outputs()]
        stated = _stated_convention(metadata, name) if convention == "auto" else convention
        if len(inputs) != 1 or len(inputs[0].shape) != 3 or isinstance(inputs[0].shape[1], int):
            shapes = ", ".join(str(graph_input.shape) for graph_input in inputs)
            raise ModelError(f"{name}: takes {shapes}, not one input of (batch, any number of frames, filters)")
        self._input, filters = inputs[0].name, inputs[0].shape[2]
        self._output = next((output for output in outputs if output in ("embs", "embedding")), outputs[-1])

        self.convention = stated or _BY_INPUT.get(self._input, "")
        if not self.convention:
            raise ModelError(
                f"{name}: neither its metadata nor its input {self._input!r} show who exported it; "
                "set encoder.convention to wespeaker or 3d-speaker"
            )
        taper, self._scale = _CONVENTIONS[self.convention]
        filters, stated_rate = (
            filters if isinstance(filters, int) else 80,
            metadata.get("sample_rate", str(_USUAL_RATE)),
        )
        self.trained_rate = int(stated_rate) if stated_rate.isdecimal() else 0
        self.graph_rate = rate = graph_rate or self.trained_rate
        try:
            self._front_end = FrontEnd(sample_rate=rate, kind="logmel", taper=taper, filters=filters, high_hz=rate / 2)
        except ValueError as error:
            raise ModelError(
                f"{name}: its {filters} filters cannot be computed at a sample rate of {graph_rate or stated_rate!r}; "
                "set encoder.sample_rate to the rate that it was trained on"
            ) from error

    def _quantise(self) -> None:
        """Run in int8 from now on and cache that graph, or else say why the graph stays as it is."""
        if not (quantised := cached_graph(key := graph_key(self._content, self.convention, self.graph_rate))):
            from earwitness.extractors.int8_graph import int8_graph

            try:
                quantised = int8_graph(self._content, self._output, self.filter_banks, self.graph_rate)
            except ModelError as error:
                log.warning(f"{self._name}: runs in float32 and not int8, because {error}")
                self.precision = "float32"
                return
            keep_graph(key, quantised)
        self._session = cpu_session(quantised)

    def _session_on(self, device: str) -> Any:
        """Return the session for a device. A GPU runs the original graph, and if it cannot, the CPU stands in."""
        if not device.startswith("cuda"):
            return self._session
        with self._lock:
            if device not in self._gpu_sessions:
                index, sound = int(device.partition(":")[2] or 0), calibration_sound(0, self.graph_rate, 2.5)
                inputs = {self._input: self.filter_banks(sound, self.graph_rate)[None]}
                try:
                    self._gpu_sessions[device] = cuda_session(self._content, index, self._output, inputs)
                except ModelError as error:
                    log.warning(f"{self._name}: runs on the CPU and not {device}, because {error}")
                    self._gpu_sessions[device] = self._session
            return self._gpu_sessions[device]


def _stated_convention(metadata: Mapping[str, str], name: str) -> str:
    """Return the convention that sherpa-onnx's metadata name, if any, or raise `ModelError` if it is not one of ours.

    Its WeSpeaker files state no normalisation, but WeSpeaker trains on mean-normalised energies, so they get those.
    """
    framework = metadata.get("framework", "")
    if framework not in (*_CONVENTIONS, "nemo") and "normalize_samples" not in metadata:
        return ""
    within_one = str(int(framework == "3d-speaker"))
    allowed = {
        "framework": _CONVENTIONS,
        "normalize_samples": [within_one],
        "feature_normalize_type": ["", "global-mean"],
    }
    for key, values in allowed.items():
        if (value := metadata.get(key, within_one if key == "normalize_samples" else "")) not in values:
            raise ModelError(
                f"{name}: its metadata say {key} = {value!r}, so it needs features other than WeSpeaker's or "
                "3D-Speaker's; pass a Python callable that computes them"
            )
    return framework


def open_graph(settings: EncoderSettings, rate: int, folders: Sequence[Path] = ()) -> tuple[OnnxGraph, EncoderSettings]:
    """Load the encoder's graph to take samples at `rate`, and return it with settings that pin all that was found out.

    A file with the same name and hash in one of the `folders` is preferred to the source.
    """
    content, settings = read_encoder(settings, folders)
    graph = OnnxGraph(content, settings.source, settings.convention, rate, settings.sample_rate, settings.precision)
    pins = {"convention": graph.convention, "sample_rate": graph.graph_rate, "precision": graph.precision}
    return graph, settings.model_copy(update=pins | {"thread_safe": True})
