"""An exported graph on its way to becoming plans: what the builder sees instead of ONNX."""

import json
from collections.abc import Collection, Mapping

import onnx
import onnx_ir as ir

from demo_pipeline.export import rewrites
from demo_pipeline.export.editing import CHANNELS_LAST, DOMAIN, attributes, inputs, nodes
from demo_pipeline.export.partition import partition
from demo_pipeline.export.segment import Segment, Shape, shape_at, symbols_at, torch_dtype
from demo_pipeline.export.shapes import Shapes
from demo_pipeline.runtime.program import Program


def serialize(model: ir.Model) -> bytes:
    return ir.to_proto(model).SerializeToString()


class Operation:
    """All the nodes that could run outside the engine and do the same work, at the recorded shapes."""

    def __init__(self, node: ir.Node, symbols: Mapping[str, int]) -> None:
        self.nodes, self.kind, self.attributes = [node], node.op_type, attributes(node)
        self.symbols = symbols
        self.inputs: list[tuple[Shape, str]] = []
        for value in inputs(node):
            shape = shape_at(value, symbols)
            shape = (shape[0], *shape[2:], shape[1]) if value.meta.get(CHANNELS_LAST) else shape
            self.inputs.append((shape, torch_dtype(value)))
        self.description = (
            f"{self.kind} {json.dumps([shape for shape, _ in self.inputs])} {json.dumps(self.attributes)}"
        )

    def alone(self, opset: int) -> Segment:
        """The operation as an engine would run it, with the layouts that a kernel would get."""
        [node, *_] = self.nodes
        copy = ir.node(self.kind, [ir.Value() for _ in node.inputs], node.attributes, domain=DOMAIN)
        for index, (port, like) in enumerate(
            zip([*inputs(copy), *copy.outputs], [*inputs(node), *node.outputs], strict=True)
        ):
            port.name, port.type, port.shape = f"port{index}", like.type, ir.Shape(shape_at(like, self.symbols))
            port.meta.update(like.meta)
        model = ir.Model(ir.Graph(inputs(copy), copy.outputs, nodes=[copy]), ir_version=10)
        rewrites.finish(model, (), (), opset)
        return Segment(model, list(model.graph), list(model.graph.inputs), list(model.graph.outputs), False)


class Graph:
    def __init__(self, content: bytes, shapes: Shapes, optimizations: Collection[str], opset: int) -> None:
        self.model = ir.from_proto(onnx.load_model_from_string(content))
        self.optimizations, self.opset = optimizations, opset
        self.symbols = [symbols_at(self.model, each) for each in shapes.profile()]
        rewrites.prepare(self.model, optimizations)

    def operations(self) -> list[Operation]:
        distinct: dict[str, Operation] = {}
        for node in nodes(self.model, domain=DOMAIN):
            operation = Operation(node, self.symbols[1])
            if distinct.setdefault(operation.description, operation) is not operation:
                distinct[operation.description].nodes.append(node)
        return list(distinct.values())

    def cut(self, kernels: Mapping[Operation, str]) -> tuple[Program, dict[str, Segment]]:
        cuts = {node: kernel for operation, kernel in kernels.items() for node in operation.nodes}
        rewrites.finish(self.model, cuts, self.optimizations, self.opset)
        return partition(self.model, cuts)
