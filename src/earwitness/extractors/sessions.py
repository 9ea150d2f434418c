"""ONNX Runtime's sessions, on the CPU and on a GPU."""

from typing import Any

import numpy as np

from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import ModelError

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TOLERANCE = 0.01  # of an embedding's length


def cpu_session(content: bytes, optimised: bool = True) -> Any:
    """Load a graph to run on the calling thread alone, as recordings are already spread over threads."""
    return _session(content, [_CPU], optimised)


def cuda_session(content: bytes, index: int, output: str, inputs: dict[str, Floats]) -> Any:
    """Load a graph onto the GPU of this index, or raise a `ModelError` that says why it cannot go there.

    It must give the CPU's `output` for the `inputs`, as providers have differed over operators that CAM++ uses.
    Every recording has another length, for which cuDNN's default search would time every algorithm anew. TF32 is
    turned off so that embeddings agree with the CPU's.
    """
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        raise ModelError("this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in place of onnxruntime")
    options = {"device_id": index, "cudnn_conv_algo_search": "HEURISTIC", "use_tf32": 0}
    try:
        session = _session(content, [(_CUDA, options), _CPU])
        actual = session.run([output], inputs)[0]
    except Exception as error:  # its errors share no other base
        raise ModelError(f"its CUDA provider failed ({' '.join(str(error).split()):.200})") from error
    if _CUDA not in session.get_providers():
        raise ModelError("ONNX Runtime cannot load the CUDA and cuDNN libraries that it was built for")
    expected = cpu_session(content).run([output], inputs)[0]
    if not np.linalg.norm(actual - expected) <= _TOLERANCE * np.linalg.norm(expected):
        raise ModelError("its embeddings there differ from the CPU's")
    return session


def _session(content: bytes, providers: list[Any], optimised: bool = True) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # its errors are raised as well
    options.enable_mem_pattern = False  # it would keep a plan for every length of input
    if not optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(content, options, providers, enable_fallback=0)  # which prints on stdout
