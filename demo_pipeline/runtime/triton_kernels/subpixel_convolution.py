# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""A 3x3 convolution of a doubled map, from the map itself: 2x2 taps for each pixel of the result."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from demo_pipeline.runtime.triton_kernels.convolution import TILES, tiled
from demo_pipeline.runtime.triton_kernels.launching import launch

TILE = 512


def subpixel_convolution(
    features: Tensor, weight: Tensor, *terms: Tensor, tile: str, offsets: Sequence[int] | None = None, **_: Any
) -> Tensor:
    """The taps are worked out at each call, so that they follow the weights."""
    outputs, inputs = weight.shape[:2]
    taps, weight = weight.new_empty(4, outputs, 2, 2, inputs), weight.contiguous(memory_format=torch.channels_last)
    launch(_sum_taps, triton.cdiv(outputs * inputs, TILE))(weight, taps, inputs, outputs, TILE, num_warps=2)
    return tiled(features, taps, terms, offsets, TILES[tile])


@triton.jit
def _sum_taps(weight, taps, inputs, outputs, tile: tl.constexpr):
    """Along each axis, neighbours that read the same pixel add up: a, b, c become a, b + c and a + b, c."""
    at = tl.program_id(0) * tile + tl.arange(0, tile)
    target, source, inside = at // inputs, at % inputs, at < outputs * inputs
    nine = [
        tl.load(weight + (target * 9 + tap) * inputs + source, inside).to(tl.float32)
        for tap in (0, 1, 2, 3, 4, 5, 6, 7, 8)
    ]
    for phase in tl.static_range(4):
        for tap in tl.static_range(4):
            total = tl.zeros((tile,), tl.float32)
            for old in tl.static_range(9):
                if (old // 3 + 1 - phase // 2) // 2 * 2 + (old % 3 + 1 - phase % 2) // 2 == tap:
                    total += nine[old]
            tl.store(taps + ((phase * outputs + target) * 4 + tap) * inputs + source, total, inside)
