"""Rewriting an encoder's graph to run in 8-bit integers, and checking the result against the original."""

from collections.abc import Callable

import numpy as np
import onnx

from earwitness.extractors.calibration_sounds import calibration_sound
from earwitness.extractors.graph_editing import Graph
from earwitness.extractors.quantisation import quantise
from earwitness.extractors.segment_pooling import pool_once_per_segment
from earwitness.extractors.sessions import cpu_session
from earwitness.runtime.arrays import Floats
from earwitness.runtime.errors import ModelError

MOST_ERROR = 0.2  # the squared error of embeddings, as a share of their variance over the sounds of the check
_CALIBRATION_SOUNDS = 16
_CHECKED_SECONDS = (0.6, 4.5, 1, 1.5, 2.3, 1.2)  # they fill less than one of CAM++'s segments, and several


def int8_graph(content: bytes, output: str, filter_banks: Callable[[Floats, int], Floats], rate: int) -> bytes:
    """Return a graph whose convolutions run in int8, and whose `output` is nearly the original's.

    Args:
        content: The original graph.
        output: The name of the embedding.
        filter_banks: Gives the graph's input for some samples and their rate.
        rate: The sample rate that the graph expects.

    Raises:
        ModelError: No rule fits the graph, or the result is too far from it. The message is a clause that says so.
    """
    lengths = (*[2] * _CALIBRATION_SOUNDS, *_CHECKED_SECONDS)
    inputs = [filter_banks(calibration_sound(seed, rate, seconds), rate) for seed, seconds in enumerate(lengths)]
    calibration, checked = inputs[:_CALIBRATION_SOUNDS], inputs[_CALIBRATION_SOUNDS:]
    try:
        pool_once_per_segment(graph := Graph(onnx.load_from_string(content), output), checked[:2])
        quantise(graph := Graph(graph.rewritten(), output), calibration)
        model = graph.rewritten()
        quantised = model.SerializeToString()
        expected, actual = (_embeddings(candidate, output, checked) for candidate in (content, quantised))
    except Exception as error:  # those of ONNX Runtime share no other base
        raise ModelError(f"it cannot be rewritten ({' '.join(str(error).split()):.200})") from error
    if not any(node.op_type == "QLinearConv" for node in model.graph.node):
        raise ModelError("it has no convolutions to quantise")
    error_power, variance = np.square(actual - expected).mean(), expected.var(axis=0, ddof=1).mean()
    if not error_power <= MOST_ERROR * variance:
        raise ModelError(f"that would change its embeddings by more than {MOST_ERROR:.0%} of their variance")
    return quantised


def _embeddings(content: bytes, output: str, inputs: list[Floats]) -> Floats:
    session = cpu_session(content)
    name = session.get_inputs()[0].name
    return np.stack([session.run([output], {name: frames[None]})[0].ravel() for frames in inputs])
