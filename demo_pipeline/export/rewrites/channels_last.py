"""Keeps convolution weights and feature maps channels-last wherever they enter or leave a plan.

Tensor cores convolve in that layout, so any other one costs a copy at each cut. The marks become TensorRT tensor
formats: it would run an explicit transpose as a copy too.
"""

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, dims, inputs, made_by, parameters

REORDERING = {"Transpose", "Reshape", "MatMul", "Attention"}
FROM_TOKENS = [0, 3, 1, 2]  # a map that is made like this is channels-last already
FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT)
VECTOR = 8  # TensorRT pads channels to a multiple of this, and PyTorch does not


def mark(model: ir.Model) -> None:
    for node in model.graph:
        if node.op_type == "Conv" and parameters(weight := inputs(node)[1]):
            weight.meta[CHANNELS_LAST] = _fits(weight)
        if node.op_type == "Conv" and made_by(features := inputs(node)[0], "Transpose", FROM_TOKENS):
            features.meta[CHANNELS_LAST] = _fits(features) and not features.is_graph_output()
        follows = node.op_type not in REORDERING and any(value.meta.get(CHANNELS_LAST) for value in inputs(node))
        if node.op_type == "Conv" or follows:
            for output in node.outputs:
                output.meta[CHANNELS_LAST] = _fits(output) and not output.is_graph_output()


def _fits(value: ir.Value) -> bool:
    shape = dims(value)
    return len(shape) == 4 and value.dtype in FLOATS and isinstance(shape[1], int) and shape[1] % VECTOR == 0
