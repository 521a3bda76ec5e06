# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""Group normalisation, with SiLU, in one launch: a program for each group. On small maps, launches are the cost."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from demo_pipeline.runtime.triton_kernels.common import fast_silu
from demo_pipeline.runtime.triton_kernels.launching import launch

TILE = 8192
WARPS = 16


def small_group_norm(
    features: Tensor, weight: Tensor, bias: Tensor, *, groups: int, epsilon: float, silu: int
) -> Tensor:
    features = features.contiguous(memory_format=torch.channels_last)
    batch, channels, height, width = features.shape
    size, result = channels // groups, torch.empty_like(features)
    vector, lanes = math.gcd(size, 8), triton.next_power_of_2(size)
    arguments = features, weight, bias, result, epsilon, silu, height * width, size // vector
    launch(_small_group_norm, groups, batch)(*arguments, vector, lanes, max(1, TILE // lanes), num_warps=WARPS)
    return result


@triton.jit(do_not_specialize=["silu", "pixels", "vectors"])
def _small_group_norm(
    features, weight, bias, result, epsilon, silu, pixels, vectors,
    vector: tl.constexpr, lanes: tl.constexpr, rows: tl.constexpr,
):  # fmt: skip
    size, lane, row = vectors * vector, tl.arange(0, lanes)[None, :], tl.arange(0, rows)[:, None]
    channels, inside = size * tl.num_programs(0), lane < size
    first = tl.program_id(1).to(tl.int64) * pixels * channels + tl.program_id(0) * size
    # Sums are taken around the first value, so that a large mean does not cancel the variance.
    pivot = tl.load(features + first).to(tl.float32)
    scale = tl.load(weight + tl.program_id(0) * size + lane, inside).to(tl.float32)
    shift = tl.load(bias + tl.program_id(0) * size + lane, inside).to(tl.float32)
    totals, squares = tl.zeros((rows, lanes), tl.float32), tl.zeros((rows, lanes), tl.float32)
    for start in range(0, pixels, rows):
        at, mask = first + (start + row) * channels + lane, (start + row < pixels) & inside
        tile = tl.where(mask, tl.load(features + at, mask).to(tl.float32) - pivot, 0)
        totals += tile
        squares += tile * tile
    count = pixels.to(tl.float32) * size
    mean = tl.sum(totals) / count
    scale *= tl.rsqrt(tl.maximum(tl.sum(squares) / count - mean * mean, 0) + epsilon)
    shift -= (pivot + mean) * scale
    for start in range(0, pixels, rows):
        at, mask = first + (start + row) * channels + lane, (start + row < pixels) & inside
        tile = tl.load(features + at, mask).to(tl.float32) * scale + shift
        if silu:
            tile = fast_silu(tile)
        tl.store(result + at, tile, mask)
