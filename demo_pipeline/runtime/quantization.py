"""Matrices in 8 bits, with a scale for each row: a token of the activations, or an output of the weights."""

import torch
from torch import Tensor

DTYPES = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}
TOPS = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}
LEAST = 1e-12  # keeps a row of zeros from dividing by zero


def blank(matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Room for a matrix's levels and scales."""
    return matrix.new_empty(matrix.shape, dtype=dtype), matrix.new_empty(len(matrix), dtype=torch.float32)


def quantize(matrix: Tensor, levels: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Fill `levels` and `scales`, and return them."""
    if matrix.is_cuda:
        from demo_pipeline.runtime.triton_kernels.quantize import quantize

        quantize(matrix.contiguous(), levels, scales, TOPS[levels.dtype], LEAST)
    else:
        scales.copy_(matrix.abs().amax(1).float().clamp(min=LEAST) / TOPS[levels.dtype])
        scaled = matrix / scales[:, None]
        levels.copy_(scaled if levels.is_floating_point() else scaled.round())
    return levels, scales


def _rows(tokens: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows = tokens.flatten(0, -2)
    return quantize(rows, *blank(rows, dtype))


def _rescaled(product: Tensor, tokens: Tensor, row_scales: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    result = product * row_scales[:, None] * scales
    return (result if bias is None else result + bias).to(tokens.dtype).unflatten(0, tokens.shape[:-1])


def simulated_linear(tokens: Tensor, levels: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """What an 8-bit matmul gives, worked out in fp32."""
    rows, row_scales = _rows(tokens, levels.dtype)
    return _rescaled(rows.float() @ levels.float().T, tokens, row_scales, scales, bias)


def linear(tokens: Tensor, levels: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    rows, row_scales = _rows(tokens, levels.dtype)
    if not levels.is_floating_point():
        return _rescaled(torch._int_mm(rows, levels.T), tokens, row_scales, scales, bias)
    product = torch._scaled_mm(
        rows, levels.T, row_scales[:, None], scales[None], bias, out_dtype=tokens.dtype, use_fast_accum=True
    )
    return product.unflatten(0, tokens.shape[:-1])
