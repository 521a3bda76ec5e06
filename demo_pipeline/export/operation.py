"""A node that could run outside the engine, at the recorded shapes. Nodes that do the same work are equal."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, DOMAIN, attributes, inputs, nodes, parameters, sweep
from demo_pipeline.export.rewrites import ENGINE, LOWERINGS
from demo_pipeline.export.segment import IR_VERSION, Segment, Shape, shape_at, torch_dtype

UNTIMED = {"epsilon", "scale", "offsets", "widths"}  # these cost nothing, or follow from the shapes
FUSING = {"Add", "Sub", "Mul", "Div", "Gelu", "Sigmoid", "Relu", "Cast"}  # an engine does these as it writes a result


class Operand(NamedTuple):
    shape: Shape
    dtype: str
    channels_last: bool
    is_weight: bool


class Operation:
    def __init__(self, node: ir.Node, symbols: Mapping[str, int], finish: Callable[[ir.Model], None]) -> None:
        self._node, self._symbols, self._finish = node, symbols, finish
        self.kind, self.attributes = node.op_type, attributes(node)
        self.operands = [
            Operand(
                shape_at(value, symbols),
                torch_dtype(value),
                bool(value.meta.get(CHANNELS_LAST)),
                bool(parameters(value)),
            )
            for value in inputs(node)
        ]
        self.forms = list(LOWERINGS[self.kind])
        self.could_fuse = any(reader.op_type in FUSING for reader in node.outputs[0].consumers())
        shapes = ", ".join("x".join(map(str, operand.shape)) for operand in self.operands)
        settings = "".join(f", {name} {value}" for name, value in self.attributes.items() if name not in UNTIMED)
        self.description = f"{self.kind} of {self.operands[0].dtype} {shapes}{settings}"

    def __hash__(self) -> int:
        return hash(self.description)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and (self.description, self.operands) == (other.description, other.operands)

    def alone(self, form: str) -> Segment:
        """As an engine would run it, with the layouts that a kernel would get."""
        node = self._node
        copy = ir.node(self.kind, [ir.Value() for _ in node.inputs], node.attributes, domain=DOMAIN)
        for port, like in zip([*inputs(copy), *copy.outputs], [*inputs(node), *node.outputs], strict=True):
            port.name = like.name if parameters(like) else None
            port.type, port.shape = like.type, ir.Shape(shape_at(like, self._symbols))
            port.meta[CHANNELS_LAST] = like.meta.get(CHANNELS_LAST)
        graph = ir.Graph(inputs(copy), copy.outputs, nodes=[copy])
        model = ir.Model(graph, ir_version=IR_VERSION)
        LOWERINGS[self.kind][form](copy)
        sweep(model)
        for part in nodes(model, domain=DOMAIN):
            LOWERINGS[part.op_type][ENGINE](part)
        self._finish(model)
        return Segment(model, list(graph), graph.inputs, graph.outputs, keep_names=False)
