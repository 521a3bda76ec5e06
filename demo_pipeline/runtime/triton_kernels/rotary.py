# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""Each head's RMS norm and rotary position embedding, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from demo_pipeline.runtime.triton_kernels.launching import launch

HEADS = 8  # in a tile


def rotary(tokens: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, *, epsilon: float) -> Tensor:
    tokens, size = tokens.contiguous(), len(weight)
    batch, length, heads = *tokens.shape[:2], tokens.shape[2] // size
    result, tables = torch.empty_like(tokens), (cos.contiguous(), sin.contiguous())
    launch(_rotary, length, triton.cdiv(heads, HEADS), batch)(
        tokens, weight, *tables, result, epsilon, heads, size, triton.next_power_of_2(size), HEADS
    )
    return result


@triton.jit
def _rotary(
    tokens, weight, cos, sin, result, epsilon, heads, size: tl.constexpr, width: tl.constexpr, tile: tl.constexpr
):
    position, lane = tl.program_id(0), tl.arange(0, width)[None, :]
    head, inside = tl.program_id(1) * tile + tl.arange(0, tile)[:, None], lane < size
    at = ((tl.program_id(2).to(tl.int64) * tl.num_programs(0) + position) * heads + head) * size + lane
    x = tl.load(tokens + at, inside & (head < heads), other=0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / size + epsilon) * tl.load(weight + lane, inside)
    real, imaginary = x.reshape(tile, width // 2, 2).split()
    turned = tl.join(-imaginary, real).reshape(tile, width)
    angle = position * size + lane
    x = x * tl.load(cos + angle, inside) + turned * tl.load(sin + angle, inside)
    tl.store(result + at, x, inside & (head < heads))
