"""A rewriting rule that computes CAM++'s context masks once for each segment, and not once for each frame.

Each of its layers averages x (1, C, T) over segments of K frames, repeats every average K times, adds the mean of all
frames, and passes this context through a small network f that treats all frames alike. So f commutes with repetition:

    f(mean(x) + repeat(pool(x))) = repeat(f(x Aᵀ))        A (⌈T / K⌉, T), A[s, t] = 1 / T + [t in s] / |s|

Exporters spell the context in different ways, so a candidate is found by its operators and confirmed by its values.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from earwitness.extractors.graph_editing import SWAP, Graph, Node, attributes_of, is_a
from earwitness.runtime.arrays import Floats


class _Context(NamedTuple):
    """The tensor x that is averaged, and the number of frames K in a segment."""

    source: str
    frames: int


def pool_once_per_segment(graph: Graph, inputs: list[Floats]) -> None:
    """Build the graph's replacement. Every match is confirmed on the `inputs`, filter banks of several lengths."""
    contexts = {node.output[0]: found for node in graph.nodes if (found := _candidate(graph, node))}
    probe = graph.probe([*contexts, *(context.source for context in contexts.values())])
    lengths = dict.fromkeys(contexts, tuple[int, ...]())
    for values in map(probe, inputs):
        contexts = {
            name: found for name, found in contexts.items() if _is_context(values[name], values[found.source], found)
        }
        lengths = {name: (*lengths[name], values[name].shape[2]) for name in contexts}
    # Contexts that were equally long for every input share their matrix.
    first_alike = {(lengths[name], found.frames): found for name, found in reversed(contexts.items())}

    segmentation = cache(partial(_add_segmentation, graph))
    per_segment: dict[str, tuple[str, str]] = {}  # of a tensor: its rows (segments, C), and each frame's segment
    for node in graph.nodes:
        if context := contexts.get(name := node.output[0]):
            segment_of, averaging = segmentation(first_alike[lengths[name], context.frames])
            rows = graph.add("Flatten", graph.add("MatMul", averaging, graph.transposed(context.source, SWAP)), axis=2)
        elif _treats_frames_alike(graph, node) and node.input[0] in per_segment:
            rows, segment_of = per_segment[node.input[0]]
            if is_a(node, "Conv"):
                rows = graph.add("Gemm", rows, graph.constants[node.input[1]][:, :, 0].T, *node.input[2:])
            else:
                rows = graph.add(node.op_type, rows)
        else:
            graph.keep(node)
            continue
        per_segment[name] = rows, segment_of
        graph.add("Transpose", graph.add("Gather", rows, segment_of), perm=SWAP, output=name)


def _candidate(graph: Graph, node: Node) -> _Context | None:
    """Return the context that this node may give, if it adds a mean to a reshaped and expanded average."""
    for term in node.input if is_a(node, "Add") else ():
        pooling = graph.origin(term, "Slice", "Reshape", "Expand", "Unsqueeze", "Tile")
        means = [other for name in node.input if (other := graph.producers.get(name)) and is_a(other, "ReduceMean")]
        if pooling and is_a(pooling, "AveragePool") and means:
            return _Context(means[0].input[0], attributes_of(pooling)["kernel_shape"][0])
    return None


def _is_context(values: Floats, source: Floats, context: _Context) -> bool:
    """Return True if every frame of `values` is the mean of `source` plus the mean of that frame's segment of it."""
    if source.ndim != 3 or source.shape != values.shape or source.dtype != np.float32:
        return False
    starts = np.arange(0, source.shape[2], context.frames)
    counts = np.diff(starts, append=source.shape[2])
    means = source.mean(axis=2, keepdims=True) + np.add.reduceat(source, starts, axis=2) / counts
    return bool(np.abs(values - np.repeat(means, counts, axis=2)).max() <= 1e-4 * np.abs(source).max())


def _add_segmentation(graph: Graph, context: _Context) -> tuple[str, str]:
    """Add the nodes that give each frame's segment (1, T), and the matrix A."""
    zero, one, size, column = np.int64(0), np.int64(1), np.int64(context.frames), np.array([-1, 1], np.int64)
    as_float = partial(graph.add, "Cast", to=1)
    length = graph.add("Gather", graph.add("Shape", context.source), np.int64(2))
    segment_of = graph.add("Div", graph.add("Reshape", graph.add("Range", zero, length, one), column[::-1]), size)
    starts = graph.add("Reshape", graph.add("Range", zero, length, size), column)
    members = as_float(graph.add("Equal", graph.add("Div", starts, size), segment_of))
    counts = graph.add("Min", as_float(graph.add("Sub", length, starts)), np.float32(size))
    return segment_of, graph.add("Add", graph.add("Div", members, counts), graph.add("Reciprocal", as_float(length)))


def _treats_frames_alike(graph: Graph, node: Node) -> bool:
    """Return True if each frame of the node's output is one and the same function of that frame of its input."""
    if is_a(node, "Conv"):
        weights, settings = graph.constants.get(node.input[1]), attributes_of(node)
        is_plain = (
            not any(settings.get("pads", [])) and settings.get("strides", [1]) == [1] and settings.get("group", 1) == 1
        )
        return weights is not None and weights.shape[2:] == (1,) and is_plain
    return is_a(node, "Relu", "Sigmoid", "Tanh")
