"""Keeps convolution weights and feature maps channels-last wherever they enter or leave a plan.

Tensor cores convolve in that layout, so any other one costs a copy at each cut.
"""

import onnx_ir as ir

from demo_pipeline.export.editing import CHANNELS_LAST, dims, inputs, parameters

REORDERING = {"Transpose", "Reshape", "MatMul", "Attention"}


def mark(model: ir.Model) -> None:
    for node in model.graph:
        if node.op_type == "Conv":
            weight = inputs(node)[1]
            if parameters(weight) and len(dims(weight)) >= 4:
                weight.meta[CHANNELS_LAST] = True
        for output in node.outputs:
            rank = len(dims(output))
            follows = any(value.meta.get(CHANNELS_LAST) and len(dims(value)) == rank for value in inputs(node))
            if rank >= 4 and (node.op_type == "Conv" or (follows and node.op_type not in REORDERING)):
                output.meta[CHANNELS_LAST] = not output.is_graph_output()
