"""An ONNX graph in a form that rewriting rules can search, run and add to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from earwitness.extractors.sessions import cpu_session
from earwitness.runtime.arrays import Floats

type Node = onnx.NodeProto
SWAP = [0, 2, 1]  # the order of axes that exchanges channels and time
RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's operators, which the standard lacks


class Graph:
    """A graph with one input and one output, and a replacement for it that is built node by node.

    A rule walks `nodes`, and for every node either calls `keep` or calls `add` for others that give the same tensor.
    `rewritten` then drops whatever the output no longer needs.

    Attributes:
        nodes: The original nodes, in an order in which they can run.
        constants: The value of every tensor that is stored in the file.
        producers: The node that computes each tensor.
        consumers: The nodes that read each tensor.
    """

    def __init__(self, model: onnx.ModelProto, output: str) -> None:
        self._model, self.output, self._added = model, output, dict[str, Node]()
        self.constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._input = next(value for value in model.graph.input if value.name not in self.constants)
        self.nodes: list[Node] = []
        for node in model.graph.node:
            if is_a(node, "Constant") and node.attribute[0].name == "value":
                self.constants[node.output[0]] = numpy_helper.to_array(node.attribute[0].t)
            elif is_a(node, "Identity") and node.input[0] in self.constants:
                self.constants[node.output[0]] = self.constants[node.input[0]]
            else:
                self.nodes.append(node)
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers = defaultdict[str, list[Node]](list)
        for node in self.nodes:
            for name in tensors_read(node):
                self.consumers[name].append(node)
        self._names = {*self.constants, *self.producers, self._input.name}

    def only_consumer(self, name: str) -> Node | None:
        """Return the node that reads this tensor, if nothing else needs it."""
        return self.consumers[name][0] if len(self.consumers[name]) == 1 and name != self.output else None

    def origin(self, name: str, *skipped: str) -> Node | None:
        """Return the node that computes this tensor, going back through the first inputs of `skipped` operators."""
        node = self.producers.get(name)
        while node and is_a(node, *skipped):
            node = self.producers.get(node.input[0])
        return node

    def probe(self, names: Iterable[str]) -> Callable[[Floats], dict[str, NDArray[Any]]]:
        """Return a function from filter banks (frames, filters) to the values of these tensors in the original."""
        if not (names := list(dict.fromkeys(names))):
            return lambda frames: {}
        session = cpu_session(self._assemble(self.nodes, names).SerializeToString(), optimised=False)
        return lambda frames: dict(zip(names, session.run(names, {self._input.name: frames[None]}), strict=True))

    def keep(self, node: Node) -> None:
        """Put an original node in the replacement."""
        self._added[node.output[0]] = node

    def add(self, operator: str, *inputs: Any, output: str = "", domain: str = "", **attributes: Any) -> str:
        """Put a new node in the replacement, and return its output's name. Inputs are names, or else constants."""
        names = [value if isinstance(value, str) else self._new_name() for value in inputs]
        self.constants |= {
            name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if not isinstance(value, str)
        }
        output = output or self._new_name()
        self.keep(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def transposed(self, name: str, order: Sequence[int]) -> str:
        """Return the name of a tensor with its axes in this order, undoing a transposition if that gives it."""
        node = self._added.get(name)
        if node and is_a(node, "Transpose") and attributes_of(node).get("perm") == np.argsort(order).tolist():
            return node.input[0]
        return self.add("Transpose", name, perm=order)

    def rewritten(self) -> onnx.ModelProto:
        """Return the replacement."""
        return self._assemble(list(self._added.values()), [self.output])

    def _new_name(self) -> str:
        name = f"t{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _assemble(self, nodes: Sequence[Node], outputs: Sequence[str]) -> onnx.ModelProto:
        """Make a model of the nodes and constants that these outputs need."""
        needed, kept = set(outputs), []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                needed.update(tensors_read(node))
                kept.append(node)
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in needed]
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        versions = {RUNTIME_DOMAIN: 1} | {entry.domain: entry.version for entry in self._model.opset_import}
        model = helper.make_model(
            helper.make_graph(kept[::-1], "encoder", [self._input], results, constants),
            ir_version=max(self._model.ir_version, 4),  # before 4, constants had to be inputs too
            opset_imports=[helper.make_opsetid(*entry) for entry in versions.items()],
            functions=self._model.functions,
        )
        model.metadata_props.extend(self._model.metadata_props)
        return model


def is_a(node: Node | None, *operators: str) -> bool:
    """Return True if the node is one of these standard operators."""
    return node is not None and node.op_type in operators and node.domain in ("", "ai.onnx")


def attributes_of(node: Node) -> dict[str, Any]:
    """Return a node's attributes by name."""
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def tensors_read(node: Node) -> list[str]:
    """List the tensors that a node reads, including those that its branches or its loop's body read."""
    inner = [name for attribute in node.attribute for child in attribute.g.node for name in tensors_read(child)]
    return [*node.input, *inner]
