# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""A 3x3 convolution of a doubled map, as a transposed one of the map itself: 2x2 taps for each pixel of the result."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

TILE = 64


def subpixel_convolution(features: Tensor, weight: Tensor, **_: Any) -> Tensor:
    """The taps are worked out at each call, so that they follow the weights."""
    outputs, inputs = weight.shape[:2]
    taps, tiles = weight.new_empty(inputs, 4, 4, outputs), (triton.cdiv(inputs, TILE), triton.cdiv(outputs, TILE))
    _sum_taps[16, *tiles](weight.contiguous(memory_format=torch.channels_last), taps, inputs, outputs, TILE)
    return functional.conv_transpose2d(features, taps.permute(0, 3, 1, 2), stride=2, padding=1)


@triton.jit
def _sum_taps(weight, taps, inputs, outputs, tile: tl.constexpr):
    """Along each axis, neighbours that read the same pixel add up: a, b, c become c, b + c, a + b, a."""
    tap = tl.program_id(0)
    source = tl.program_id(1) * tile + tl.arange(0, tile)[:, None]
    target = tl.program_id(2) * tile + tl.arange(0, tile)[None, :]
    inside, total = (source < inputs) & (target < outputs), tl.zeros((tile, tile), tl.float32)
    for corner in tl.static_range(4):
        row, column = 2 - tap // 4 + corner // 2, 2 - tap % 4 + corner % 2
        exists = (row >= 0) & (row < 3) & (column >= 0) & (column < 3)
        total += tl.load(weight + (target * 9 + row * 3 + column) * inputs + source, inside & exists, other=0)
    tl.store(taps + (source * 16 + tap) * outputs + target, total, inside)
