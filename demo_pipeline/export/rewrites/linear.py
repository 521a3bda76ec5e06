"""A matmul by a weight, together with its bias."""

import onnx_ir as ir

from demo_pipeline.export.editing import (
    DOMAIN,
    Before,
    attributes,
    dims,
    inputs,
    made_by,
    nodes,
    only_reader,
    parameters,
)

PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0, "transB": 1}


def gather(model: ir.Model) -> None:
    for node in nodes(model, "Gemm", "MatMul"):
        result, (source, *weights) = node.outputs[0], inputs(node)
        if node.op_type == "MatMul":
            weights = made_by(weights[0], "Transpose", [1, 0])
            reader = only_reader(result)
            if weights and reader and reader.op_type == "Add" and _is_bias(inputs(reader)[1], weights[0]):
                result, weights = reader.outputs[0], [*weights, inputs(reader)[1]]
        elif PLAIN_GEMM | {"transB": 0} | attributes(node) != PLAIN_GEMM:
            continue
        is_linear = weights and parameters(weights[0]) and all(_is_bias(bias, weights[0]) for bias in weights[1:])
        if is_linear and source.shape and result.shape:
            op = Before(node)
            op.replace(op.Linear(source, *weights, domain=DOMAIN), result)


def _is_bias(value: ir.Value, matrix: ir.Value) -> bool:
    return bool(parameters(value)) and dims(value) == dims(matrix)[:1]


def lower(node: ir.Node) -> None:
    op, (source, matrix, *bias) = Before(node), inputs(node)
    if len(dims(source)) == 2:
        op.replace(op.Gemm(source, matrix, *bias, transB=1))
    else:
        product = op.MatMul(source, op.Transpose(matrix, perm=[1, 0]))
        op.replace(op.Add(product, *bias) if bias else product)
