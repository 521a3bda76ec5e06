"""Everything in fp32 between the graph's own inputs and outputs: for a model that 16 bits get wrong."""

import numpy as np
import onnx_ir as ir

from demo_pipeline.export.editing import Before, attributes

FLOAT = ir.DataType.FLOAT
NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def rewrite(model: ir.Model) -> None:
    """Run on standard operators. Each reader widens an input for itself, so no whole copy of the weights is kept."""
    graph = model.graph
    narrow_outputs = {value: value.dtype for value in graph.outputs if value.dtype in NARROW}
    for value in graph.initializers.values():
        if value.const_value is not None and value.const_value.dtype in NARROW:
            value.const_value, value.type = _widened(value.const_value), ir.TensorType(FLOAT)
    for node in list(graph):
        for name, setting in attributes(node).items():
            if name == "to" and setting in NARROW:
                node.attributes.add(ir.AttrInt64(name, FLOAT))
            elif name == "value" and setting.dtype in NARROW:
                node.attributes.add(ir.AttrTensor(name, _widened(setting)))
        for slot, operand in enumerate(node.inputs):
            if operand is not None and operand.is_graph_input() and operand.dtype in NARROW:
                node.replace_input_with(slot, Before(node).Cast(operand, to=FLOAT))
        for output in node.outputs:
            if output.dtype in NARROW:
                output.type = ir.TensorType(FLOAT)
    for wide, dtype in narrow_outputs.items():
        graph.append(cast := ir.node("Cast", [wide], {"to": dtype}))
        narrow = cast.outputs[0]
        narrow.type, narrow.shape = ir.TensorType(dtype), wide.shape
        narrow.name, wide.name = wide.name, narrow.name
        graph.outputs[graph.outputs.index(wide)] = narrow


def _widened(tensor: ir.TensorProtocol) -> ir.Tensor:
    return ir.Tensor(np.asarray(tensor.numpy().astype(np.float32)), name=tensor.name)
