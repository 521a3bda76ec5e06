# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""GEGLU inside its matmul, so that the product, which is twice the size of the result, never reaches memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from demo_pipeline.runtime.triton_kernels.launching import launch

ROWS, COLUMNS, DEPTH = 128, 64, 64  # of a tile of the result


def gated_linear(tokens: Tensor, weight: Tensor, bias: Tensor, stages: int) -> Tensor:
    """With 3 stages two programs fit a multiprocessor, and with 2, three: some multiply while others gate."""
    rows, width = tokens.flatten(0, -2).contiguous(), len(weight) // 2
    result = rows.new_empty(len(rows), width)
    tiles = triton.cdiv(len(rows), ROWS), triton.cdiv(width, COLUMNS)
    launch(_gated_linear, *tiles)(
        TensorDescriptor.from_tensor(rows, [ROWS, DEPTH]),
        TensorDescriptor.from_tensor(weight.view(2, width, -1), [2, COLUMNS, DEPTH]),
        TensorDescriptor.from_tensor(result, [ROWS, COLUMNS]),
        *(bias, width, rows.shape[1], ROWS, COLUMNS, DEPTH),
        num_stages=stages,
    )
    return result.unflatten(0, tokens.shape[:-1])


@triton.jit
def _gated_linear(
    tokens, weight, result, bias, width, features, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr
):
    row, column = tl.program_id(0) * rows, tl.program_id(1) * columns
    product = tl.zeros((rows, 2 * columns), tl.float32)
    for start in range(0, features, depth):
        halves = weight.load([0, column, start]).reshape(2 * columns, depth)
        product = tl.dot(tokens.load([row, start]), halves.T, product)
    value, gate = product.reshape(rows, 2, columns).permute(0, 2, 1).split()
    at = column + tl.arange(0, columns)
    value += tl.load(bias + at, at < width)[None, :]
    gate += tl.load(bias + width + at, at < width)[None, :]
    result.store([row, column], (value * _gelu(gate)).to(result.dtype))


@triton.jit
def _gelu(x):
    """With Abramowitz and Stegun's erf, 7.1.26, which is within 1.5e-7 and has no branch."""
    divisor = 1 + 0.3275911 * 0.70710678 * tl.abs(x)
    t = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], tl.float32, True, 1)
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return tl.maximum(x, 0) - 0.5 * tl.abs(x) * series * tl.exp2(-0.72134752 * x * x)
