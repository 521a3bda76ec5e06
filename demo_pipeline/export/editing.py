"""Small tools for reading and editing ONNX graphs."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

WEIGHT_PREFIX = "weights."
# Operations that a kernel outside TensorRT can run. Each is either cut out or lowered to standard ONNX.
DOMAIN = "demo_pipeline"
# Marks, in `Value.meta`.
CHANNELS_LAST = "channels_last"
PARAMETERS = "parameters"
QUANTIZED = "quantized"
# In `Node.meta`: the operation of the model that the node is a part of.
ORIGIN = "origin"
# In `Node.metadata_props`: the PyTorch module that the node came from.
MODULE = "module"


class Before:
    """Adds nodes ahead of `anchor`: `Before(node).Mul(a, b)` is the new node's output."""

    def __init__(self, anchor: ir.Node) -> None:
        assert anchor.graph
        self.anchor, self.graph = anchor, anchor.graph

    def __getattr__(self, op_type: str) -> Any:
        def add(*inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
            values = [value if isinstance(value, ir.Value | None) else self.constant(value) for value in inputs]
            node = ir.node(op_type, values, attributes, domain=domain, metadata_props=dict(self.anchor.metadata_props))
            node.meta.update(self.anchor.meta)
            self.graph.insert_before(self.anchor, node)
            return node.outputs[0]

        return add

    def constant(self, value: Any, dtype: ir.DataType | None = ir.DataType.INT64) -> ir.Value:
        assert dtype
        return self.Constant(value=ir.tensor(np.array(value).astype(dtype.numpy())))

    def replace(self, new: ir.Value, old: ir.Value | None = None) -> None:
        """Put `new` in the place of `old`, which defaults to the anchor's output."""
        old = self.anchor.outputs[0] if old is None else old
        new.type, new.shape = old.type, old.shape
        new.meta.update(old.meta)
        new.name, old.name = old.name, new.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def attributes(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def dims(value: ir.Value) -> list[Any]:
    return list(value.shape or ())


def constant(value: ir.Value) -> Any:
    """As Python numbers; None if it is not known."""
    return None if value.const_value is None else value.const_value.numpy().tolist()


def ancestors(values: Iterable[ir.Value], excluded: Collection[ir.Node | None]) -> set[ir.Node]:
    """The nodes that lead to `values`, as far back as the excluded ones."""
    found: set[ir.Node] = set()
    pending = list(values)
    while pending:
        node = pending.pop().producer()
        if node is not None and node not in excluded and node not in found:
            found.add(node)
            pending += inputs(node)
    return found


def made_by(value: ir.Value, op_type: str, perm: Sequence[int] | None = None) -> list[ir.Value]:
    """The inputs of the node that makes `value`, or none if that node is of another kind."""
    node = value.producer()
    if node is None or node.op_type != op_type or (perm and list(attributes(node)["perm"]) != list(perm)):
        return []
    return inputs(node)


def only_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


def parameters(value: ir.Value) -> list[str]:
    """The names of the parameters behind a weight input; none for any other value."""
    if value.is_graph_input() and str(value.name).startswith(WEIGHT_PREFIX):
        return value.meta.get(PARAMETERS) or [str(value.name).removeprefix(WEIGHT_PREFIX)]
    return []


def nodes(model: ir.Model, *op_types: str, domain: str = "") -> list[ir.Node]:
    return [node for node in model.graph if node.domain == domain and (node.op_type in op_types or not op_types)]


def compute_in_fp32(node: ir.Node) -> None:
    op = Before(node)
    wide = [op.Cast(value, to=ir.DataType.FLOAT) for value in inputs(node)]
    for value in wide:
        value.dtype = ir.DataType.FLOAT
    op.replace(op.Cast(getattr(op, node.op_type)(*wide, **attributes(node)), to=node.outputs[0].dtype))


def sweep(model: ir.Model) -> None:
    RemoveUnusedNodesPass()(model)
