"""A run of nodes as an ONNX model of its own, named by its content."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from onnx_ir.tensor_adapters import TorchTensor, to_torch_dtype
from torch import Tensor

from demo_pipeline.errors import UnsupportedError
from demo_pipeline.export.editing import CHANNELS_LAST, dims, parameters
from demo_pipeline.files import digest

IR_VERSION = 10
NODE_PREFIX = "node"  # then its number, by which a profile finds it again
Shape = tuple[int, ...]


class Segment:
    def __init__(
        self,
        source: ir.Model,
        members: Sequence[ir.Node],
        taken: Sequence[ir.Value],
        made: Sequence[ir.Value],
        keep_names: bool,
    ) -> None:
        graph = ir.Graph([], [], nodes=[], opset_imports={"": source.opset_imports[""]}, name="segment")
        copies: dict[ir.Value, ir.Value] = {}

        for index, value in enumerate(taken):
            copies[value] = _port(ir.Value(), value, str(value.name) if keep_names else f"in{index}")
            graph.inputs.append(copies[value])
        for number, node in enumerate(members):
            for constant in node.inputs:
                if constant is not None and constant not in copies:
                    copies[constant] = ir.Value(name=f"constant{len(copies)}", const_value=_unnamed(constant))
                    graph.register_initializer(copies[constant])
            operands = [None if value is None else copies[value] for value in node.inputs]
            copy = ir.node(node.op_type, operands, node.attributes, num_outputs=len(node.outputs))
            copy.name = f"{NODE_PREFIX}{number}"
            graph.append(copy)
            copies.update(zip(node.outputs, copy.outputs, strict=True))
        for index, value in enumerate(made):
            graph.outputs.append(_port(copies[value], value, str(value.name) if keep_names else f"out{index}"))
        self.channels_last = [str(copies[value].name) for value in (*taken, *made) if value.meta.get(CHANNELS_LAST)]
        self.path: Path | None = None  # once it is too large to pass as bytes
        self.model = ir.Model(graph, ir_version=IR_VERSION, producer_name="demo_pipeline")

    @functools.cached_property
    def content(self) -> bytes:
        return ir.to_proto(self.model).SerializeToString(deterministic=True)

    @functools.cached_property
    def name(self) -> str:
        return digest([digest(self.content), self.channels_last])

    def save_baked(self, tensors: Mapping[str, Tensor], path: Path) -> None:
        """Write an uncut segment with its weights as constants, in a second file: one would stop at 2 GB."""
        graph = self.model.graph
        for value in list(graph.inputs):
            if names := parameters(value):
                graph.inputs.remove(value)
                value.const_value = TorchTensor(tensors[names[0]].detach(), name=value.name)
                graph.register_initializer(value)
        ir.save(self.model, path, external_data=path.name + ".data")
        self.path = path

    def profile(self, symbols: Sequence[Mapping[str, int]]) -> dict[str, list[Shape]]:
        """Each varying input's shape under each assignment of the graph's symbols."""
        varying = [value for value in self.model.graph.inputs if value.shape and value.shape.is_dynamic()]
        return {str(value.name): [shape_at(value, sizes) for sizes in symbols] for value in varying}


def _unnamed(constant: ir.Value) -> ir.TensorProtocol:
    assert constant.const_value is not None
    return ir.Tensor(constant.const_value.numpy(), constant.const_value.dtype)


def _port(port: ir.Value, like: ir.Value, name: str) -> ir.Value:
    if like.shape is None or like.type is None:
        raise UnsupportedError(f"the exporter left {like.name} without a shape")
    port.name, port.type, port.shape = name, like.type, ir.Shape(dims(like))
    return port


def torch_dtype(value: ir.Value) -> str:
    assert value.dtype
    return str(to_torch_dtype(value.dtype)).removeprefix("torch.")


def shape_at(value: ir.Value, symbols: Mapping[str, int]) -> Shape:
    shape = tuple(size if isinstance(size, int) else _evaluate(size.value, *symbols.items()) for size in dims(value))
    if not all(isinstance(size, int) for size in shape):
        raise UnsupportedError("the size of one of its tensors depends on the data")
    return shape  # type: ignore[return-value]


@functools.lru_cache(4096)
def _evaluate(expression: str | None, *symbols: tuple[str, int]) -> int | ir.SymbolicDim:
    return ir.SymbolicDim(expression).evaluate(dict(symbols))


def symbols_at(model: ir.Model, shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The values that the graph's own symbols take when its inputs have these shapes."""
    symbols = {}
    for value in model.graph.inputs:
        for size, actual in zip(dims(value), shapes.get(str(value.name), ()), strict=False):
            if not isinstance(size, int) and size.value.isidentifier():
                symbols[size.value] = actual
    return symbols
