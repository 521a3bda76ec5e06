"""A matmul in 8 bits. Not exact, so only `--fp8` and `--int8` ask for it."""

from collections.abc import Collection

import onnx_ir as ir
from onnx_ir.tensor_adapters import from_torch_dtype, to_torch_dtype

from demo_pipeline.export.editing import DOMAIN, PARAMETERS, QUANTIZED, Before, dims, inputs, nodes, parameters
from demo_pipeline.runtime.quantization import DTYPES, LEAST, TOPS

FLOAT = ir.DataType.FLOAT


def propose(model: ir.Model, precision: str, allowed: Collection[str]) -> dict[ir.Node, ir.Node]:
    """Beside each matmul by `allowed` parameters, one in 8 bits that nothing reads yet."""
    twins, derived = {}, {}
    for node in nodes(model, "Linear", domain=DOMAIN):
        tokens, matrix, *bias = inputs(node)
        if all(name in allowed for name in parameters(matrix)):
            if matrix not in derived:
                levels = _derived(model, matrix, "levels", from_torch_dtype(DTYPES[precision]), dims(matrix))
                derived[matrix] = levels, _derived(model, matrix, "scales", FLOAT, dims(matrix)[:1])
            twin = Before(node).QuantizedLinear(tokens, *derived[matrix], *bias, domain=DOMAIN)
            twin.type, twin.shape = node.outputs[0].type, node.outputs[0].shape
            twins[node] = twin.producer()
    return twins


def _derived(model: ir.Model, matrix: ir.Value, part: str, dtype: ir.DataType, shape: list[int]) -> ir.Value:
    value = ir.Value(name=f"{matrix.name}:{part}", type=ir.TensorType(dtype), shape=ir.Shape(shape))
    value.meta.update({PARAMETERS: parameters(matrix), QUANTIZED: part})
    model.graph.inputs.append(value)
    return value


def lower(node: ir.Node) -> None:
    """TensorRT wants constant scales in Q and DQ, so those are 1 and the real ones are applied around them."""
    op, (tokens, levels, scales, *bias) = Before(node), inputs(node)
    assert levels.dtype
    wide, one, zero = op.Cast(tokens, to=FLOAT), op.constant(1, FLOAT), op.constant(0, levels.dtype)
    peaks = op.Max(op.ReduceMax(op.Abs(wide), [-1]), op.constant(LEAST, FLOAT))
    row_scales = op.Div(peaks, op.constant(TOPS[to_torch_dtype(levels.dtype)], FLOAT))
    rows = op.DequantizeLinear(op.QuantizeLinear(op.Div(wide, row_scales), one, zero), one, zero)
    product = op.MatMul(rows, op.Transpose(op.DequantizeLinear(levels, one, zero), perm=[1, 0]))
    result = op.Cast(op.Mul(op.Mul(product, row_scales), scales), to=tokens.dtype)
    op.replace(op.Add(result, *bias) if bias else result)
