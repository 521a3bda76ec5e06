"""A matmul by a transposed weight, as an einsum. At batch 1, TensorRT would copy the weight on every call."""

import string

import onnx_ir as ir

from demo_pipeline.export.editing import Before, dims, inputs, made_by, nodes, parameters


def rewrite(model: ir.Model) -> None:
    for node in nodes(model, "MatMul"):
        source, transposed = inputs(node)
        weight = made_by(transposed, "Transpose", [1, 0])
        if weight and parameters(weight[0]) and source.shape:
            op, lead = Before(node), string.ascii_lowercase[: len(dims(source)) - 1]
            op.replace(op.Einsum(source, *weight, equation=f"{lead}x,yx->{lead}y"))
