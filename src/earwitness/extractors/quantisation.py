"""Rewriting rules that run a graph's convolutions in 8-bit integers.

A quantised tensor holds bytes q with its channels last, and stands for

    x[c] = step[c] · (q[c] − zero)

The zero is 0 after a ReLU, whose work is then done by rounding to a byte, and 128 otherwise. ONNX Runtime has one step
for a whole tensor, so it is told 1, and each channel's step is folded into the weights on either side. Steps are fixed
beforehand from the ranges that calibration finds, so an embedding depends on no other recording.

Convolutions, batch normalisations, residual sums, masks and concatenations pass bytes to one another. Any other
operator gets the float32 tensor that it had before.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from earwitness.extractors.graph_editing import RUNTIME_DOMAIN, SWAP, Graph, Node, attributes_of, is_a
from earwitness.runtime.arrays import Floats

# A byte spans this many times a channel's peak in calibration, because clipping costs far more than rounding. Units
# that span all frequencies are selective, and speech drives them further than synthetic sounds do. Those of a
# time-frequency map see many more positions in calibration, and so come nearer to their true peak.
_HEADROOM_RECTIFIED, _HEADROOM_SIGNED, _HEADROOM_MAP = 4, 2, 1.25
_LEAST_PEAK = 0.8  # as a share of the tensor's upper decile, for channels that calibration left quiet
_STEPS_PER_OCTAVE = 8  # steps lie on this grid, so that another processor's rounding seldom moves one
_LEAST_CHANNELS = 8  # a convolution of fewer reads the filter banks themselves, and gains no speed
_LEAST_POSITIONS = 16  # a tensor with fewer for each channel has been pooled over time
_ONE = np.float32(1)


class _Range(NamedTuple):
    """What calibration saw of a tensor (1, C, ...): each channel's `peak` magnitude and `mean`, and its `shape`."""

    peak: Floats
    mean: Floats
    shape: tuple[int, ...]


class _Bytes(NamedTuple):
    """A quantised tensor: its `name` in the new graph, its `steps` (C,) and its `zero`."""

    name: str
    steps: Floats
    zero: np.uint8


def quantise(graph: Graph, calibration: Sequence[Floats]) -> None:
    """Build the graph's replacement, with steps that suit the `calibration` filter banks, all of one length."""
    _Quantiser(graph, _ranges(graph, calibration)).run()


def _ranges(graph: Graph, calibration: Sequence[Floats]) -> dict[str, _Range]:
    """Measure every float32 tensor that a rule may quantise."""
    nodes = [node for node in graph.nodes if is_a(node, "Conv", "BatchNormalization", "Add", "Mul", "Relu", "Concat")]
    probe = graph.probe(name for node in nodes for name in (*node.input, node.output[0]) if name in graph.producers)
    ranges: dict[str, _Range] = {}
    for frames in calibration:
        for name, value in probe(frames).items():
            if value.dtype == np.float32 and value.ndim >= 3 and np.prod(value.shape[2:]) >= _LEAST_POSITIONS:
                rows = np.moveaxis(value, 1, 0).reshape(value.shape[1], -1)
                peak, mean = np.abs(rows).max(axis=1), rows.mean(axis=1) / len(calibration)
                if earlier := ranges.get(name):
                    peak, mean = np.maximum(peak, earlier.peak), mean + earlier.mean
                ranges[name] = _Range(peak, mean, value.shape)
    return ranges


class _Quantiser:
    """One pass over a graph, which knows the tensors that it has quantised so far.

    Each rule takes a node and the name of its `result`, which is that of the ReLU after it if there is one. It returns
    the quantised result, or None if it does not fit the node.
    """

    def __init__(self, graph: Graph, ranges: dict[str, _Range]) -> None:
        self.graph, self.ranges = graph, ranges
        self.quantised: dict[str, _Bytes] = {}
        self.unscaled: dict[str, str] = {}

    def run(self) -> None:
        """Replace every node that a rule fits, and keep the rest."""
        rules = {
            "Conv": self.convolution,
            "BatchNormalization": self.batch_normalisation,
            "Add": self.residual_sum,
            "Mul": self.masking,
            "Concat": self.concatenation,
        }
        for node in self.graph.nodes:
            if node.output[0] in self.quantised or self.replace_summary(node):
                continue
            follower = self.graph.only_consumer(node.output[0])
            result = (follower if follower and is_a(follower, "Relu") and not is_a(node, "Concat") else node).output[0]
            if is_a(node, *rules) and result in self.ranges and (made := rules[node.op_type](node, result)):
                self.quantised[result] = made
                values = self.graph.add("Mul", self.in_steps(made), made.steps)
                self.graph.add("Transpose", values, perm=self.channels_first(result), output=result)
            else:
                self.graph.keep(node)

    def replace_summary(self, node: Node) -> bool:
        """Replace a node that takes the shape of bytes or pools them with a matrix, and return True if this is one.

        The steps are applied after the pooling, when there are far fewer numbers.
        """
        graph, output = self.graph, node.output[0]
        if is_a(node, "Shape") and not node.attribute and (given := self.quantised.get(node.input[0])):
            order = np.array(self.channels_first(node.input[0]), np.int64)
            graph.add("Gather", graph.add("Shape", given.name), order, output=output)
            return True
        if is_a(node, "MatMul") and (given := self.quantised.get(self.before_swap(node.input[1]))):
            graph.add("Mul", graph.add("MatMul", node.input[0], self.in_steps(given)), given.steps, output=output)
            return True
        return False

    def convolution(self, node: Node, result: str) -> _Bytes | None:
        """Quantise a convolution, and move its bias to cancel the mean error of its rounded weights."""
        source, parameters = node.input[0], [self.graph.constants.get(name) for name in node.input[1:] if name]
        settings = attributes_of(node)
        if source not in self.ranges or any(value is None for value in parameters) or settings.get("group", 1) != 1:
            return None
        weights, bias = np.asarray(parameters[0], np.float64), np.asarray([*parameters, 0][1], np.float64)
        if weights.shape[1] < _LEAST_CHANNELS:
            return None
        given = self.bytes_of(source)
        steps, means = (_along(values, 1, weights) for values in (given.steps, self.ranges[source].mean))
        integers, units = _rounded(weights * steps, bias)
        errors = integers * _along(units, 0, weights) / steps - weights
        bias = bias - (errors * means).reshape(len(weights), -1).sum(axis=1)
        return self.add_convolution(given, integers, units, bias, result, settings)

    def batch_normalisation(self, node: Node, result: str) -> _Bytes | None:
        """Turn a batch normalisation of bytes into a convolution of each channel with one weight."""
        given = self.quantised.get(node.input[0])
        if given is None or len(node.output) > 1 or not all(name in self.graph.constants for name in node.input[1:]):
            return None
        scale, shift, mean, variance = (self.graph.constants[name].astype(np.float64) for name in node.input[1:])
        gain = scale / np.sqrt(variance + attributes_of(node).get("epsilon", 1e-5))
        weights = (gain * given.steps).reshape(-1, *[1] * (len(self.ranges[result].shape) - 1))
        bias = shift - gain * mean
        return self.add_convolution(given, *_rounded(weights, bias), bias, result, {"group": len(gain)})

    def residual_sum(self, node: Node, result: str) -> _Bytes | None:
        """Add two tensors of one shape, if either is quantised. Each has one step for all its channels."""
        if not self.can_combine(node) or any(
            self.ranges[name].shape != self.ranges[result].shape for name in node.input
        ):
            return None
        terms, (steps, zero) = [self.bytes_of(name) for name in node.input], self.steps_of(result)
        if any(np.ptp(term.steps) for term in terms):
            return None
        inputs = [part for term in terms for part in (term.name, term.steps[0], term.zero)]
        return _Bytes(self.graph.add("QLinearAdd", *inputs, steps[0], zero, domain=RUNTIME_DOMAIN), steps, zero)

    def masking(self, node: Node, result: str) -> _Bytes | None:
        """Multiply bytes by a mask whose rows are repeated over time. Its few rows take in the change of steps."""
        graph, given = self.graph, self.quantised.get(node.input[0])
        rows = graph.producers.get(self.before_swap(node.input[1]))
        if not (given and rows and is_a(rows, "Gather") and attributes_of(rows).get("axis", 0) == 0):
            return None
        steps, zero = self.steps_of(result)
        mask = graph.add("Gather", graph.add("Mul", rows.input[0], given.steps / steps), rows.input[1])
        return _Bytes(
            graph.add("QuantizeLinear", graph.add("Mul", self.in_steps(given), mask), _ONE, zero), steps, zero
        )

    def concatenation(self, node: Node, result: str) -> _Bytes | None:
        """Concatenate channels as bytes with one zero, if some of them are bytes already."""
        if attributes_of(node)["axis"] != 1 or not self.can_combine(node):
            return None
        parts = [self.bytes_of(name) for name in node.input]
        if len({part.zero for part in parts}) > 1:
            parts = [
                self.quantised[name] if self.quantised[name].zero else self.add_bytes(name, True) for name in node.input
            ]
        name = self.graph.add("Concat", *(part.name for part in parts), axis=len(self.ranges[result].shape) - 1)
        return _Bytes(name, np.concatenate([part.steps for part in parts]), parts[0].zero)

    def can_combine(self, node: Node) -> bool:
        """Return True if some of a node's inputs are quantised, and the rest could be."""
        return any(name in self.quantised for name in node.input) and all(name in self.ranges for name in node.input)

    def steps_of(self, name: str, signed: bool = False) -> tuple[Floats, np.uint8]:
        """Choose a tensor's steps and zero. The terms and the result of a sum get one step for all their channels."""
        (peak, _, shape), origin = self.ranges[name], self.graph.origin(name, "Relu")
        signed = signed or not is_a(self.graph.producers[name], "Relu")
        if any(is_a(node, "Add") for node in (origin, *self.graph.consumers[name])):
            peak = np.full_like(peak, peak.max())
        peak = np.maximum(peak, max(_LEAST_PEAK * np.quantile(peak, 0.9), 1e-3 * peak.max()) or 1)
        headroom = _HEADROOM_MAP if len(shape) > 3 else _HEADROOM_SIGNED if signed else _HEADROOM_RECTIFIED
        span = 2 ** (np.ceil(_STEPS_PER_OCTAVE * np.log2(headroom * peak)) / _STEPS_PER_OCTAVE)
        return (span / (127 if signed else 255)).astype(np.float32), np.uint8(128 * signed)

    def bytes_of(self, name: str) -> _Bytes:
        """Return a tensor's quantised form, adding the nodes that make it if there is none yet."""
        if name not in self.quantised:
            self.quantised[name] = self.add_bytes(name)
        return self.quantised[name]

    def add_bytes(self, name: str, signed: bool = False) -> _Bytes:
        """Add the nodes that quantise a float32 tensor. A map, being large, gets one step and no pass to scale it."""
        graph, (steps, zero) = self.graph, self.steps_of(name, signed)
        moved = graph.transposed(name, np.argsort(self.channels_first(name)).tolist())
        if len(self.ranges[name].shape) > 3:
            return _Bytes(graph.add("QuantizeLinear", moved, steps.max(), zero), np.full_like(steps, steps.max()), zero)
        return _Bytes(graph.add("QuantizeLinear", graph.add("Mul", moved, 1 / steps), _ONE, zero), steps, zero)

    def add_convolution(
        self,
        given: _Bytes,
        integers: NDArray[np.int8],
        units: Floats,
        bias: Floats,
        result: str,
        settings: dict[str, Any],
    ) -> _Bytes:
        """Add a convolution whose weights, on the input's bytes, are `integers` times each output's `units`."""
        steps, zero = self.steps_of(result)
        weights = integers, (units / steps).astype(np.float32), np.int8(0)
        inputs = given.name, _ONE, given.zero, *weights, _ONE, zero, np.rint(bias / units).astype(np.int32)
        name = self.graph.add("QLinearConv", *inputs, domain=RUNTIME_DOMAIN, channels_last=1, **settings)
        return _Bytes(name, steps, zero)

    def in_steps(self, given: _Bytes) -> str:
        """Return the name of q − zero in float32."""
        if given.name not in self.unscaled:
            self.unscaled[given.name] = self.graph.add("DequantizeLinear", given.name, _ONE, given.zero)
        return self.unscaled[given.name]

    def before_swap(self, name: str) -> str:
        """Return the tensor from which this one comes by exchanging channels and time, or else an empty name."""
        node = self.graph.producers.get(name)
        return node.input[0] if node and is_a(node, "Transpose") and attributes_of(node).get("perm") == SWAP else ""

    def channels_first(self, name: str) -> list[int]:
        """Return the order of axes that takes a tensor from channels last to channels first."""
        last = len(self.ranges[name].shape) - 1
        return [0, last, *range(1, last)]


def _rounded(weights: Floats, bias: Floats) -> tuple[NDArray[np.int8], Floats]:
    """Round weights (outputs, inputs, ...) to integers, and return them with the unit of each output.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, which saturate. So the unit is the least
    for which no such pair of weights sums past 128, as 128 · 255 < 2¹⁵. That keeps most of the bit that 7-bit weights
    would lose. The bias is counted in the same unit, and must fit in 32 bits.
    """
    rows = np.moveaxis(weights, 1, -1).reshape(len(weights), -1)
    pairs = np.pad(rows, ((0, 0), (0, rows.shape[1] % 2))).reshape(len(rows), -1, 2).sum(axis=2)
    units = np.maximum(np.abs(np.hstack([rows, pairs])).max(axis=1) / 127, np.abs(bias) / 2**30 + 1e-20)
    return np.rint(weights / _along(units, 0, weights)).astype(np.int8), units


def _along(values: Floats, axis: int, weights: Floats) -> Floats:
    """Shape a vector to broadcast along this axis of the weights."""
    return values.reshape(-1, *[1] * (weights.ndim - axis - 1))
