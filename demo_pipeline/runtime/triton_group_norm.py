# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""Group normalisation, with SiLU, of a channels-last feature map: one pass to sum, one to write.

Triton reads annotations as instructions, so its kernels annotate their constants alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096  # elements that a program loads at once
MAX_SLABS = 128


def group_norm(features: Tensor, weight: Tensor, bias: Tensor, *, groups: int, epsilon: float, silu: int) -> Tensor:
    """Each program takes a slab of pixels and a band of whole groups, wide enough to load in vectors."""
    features = features.contiguous()
    batch, channels = len(features), features.shape[-1]
    pixels, size = features.numel() // (batch * channels), channels // groups
    band = 1
    while groups % (2 * band) == 0 and (band * size < 64 or band * size % 8):
        band *= 2
    width = triton.next_power_of_2(band * size)
    rows = max(1, TILE // width)
    slab = rows * triton.cdiv(pixels, rows * MAX_SLABS)
    slabs = triton.cdiv(pixels, slab)

    sums = features.new_empty((batch, groups, 2, slabs), dtype=torch.float32)
    result = torch.empty_like(features)
    grid, shape = (groups // band, slabs, batch), (channels, size, band, width, rows)
    _sum[grid](features, sums, pixels, slab, *shape)
    _normalize[grid](features, sums, weight, bias, result, epsilon, pixels, slab, *shape, MAX_SLABS, silu)
    return result


@triton.jit
def _band(features, pixels, channels: tl.constexpr, size: tl.constexpr, band: tl.constexpr, width: tl.constexpr):
    lane = tl.arange(0, width)
    inside = lane < band * size
    channel = tl.program_id(0) * (band * size) + lane
    image = tl.program_id(2).to(tl.int64) * pixels * channels
    member = lane[None, :] // size == tl.arange(0, band)[:, None]
    group = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * band + tl.arange(0, band)
    # Sums are taken around each group's first value, so that a large mean does not cancel the variance.
    pivot = tl.load(features + image + channel // size * size, inside, other=0).to(tl.float32)
    return image, channel, inside, member, group * 2 * tl.num_programs(1), pivot


@triton.jit(do_not_specialize=["pixels", "slab"])
def _sum(
    features, sums, pixels, slab,
    channels: tl.constexpr, size: tl.constexpr, band: tl.constexpr, width: tl.constexpr, rows: tl.constexpr,
):  # fmt: skip
    image, channel, inside, member, slot, pivot = _band(features, pixels, channels, size, band, width)
    total = tl.zeros((rows, width), tl.float32)
    squares = tl.zeros((rows, width), tl.float32)
    for start in range(0, slab, rows):
        pixel = (tl.program_id(1) * slab + start + tl.arange(0, rows)).to(tl.int64)[:, None]
        mask = (pixel < pixels) & inside[None, :]
        tile = tl.load(features + image + pixel * channels + channel[None, :], mask).to(tl.float32)
        tile = tl.where(mask, tile - pivot[None, :], 0)
        total += tile
        squares += tile * tile
    target = sums + slot + tl.program_id(1)
    tl.store(target, tl.sum(tl.where(member, tl.sum(total, 0)[None, :], 0), 1))
    tl.store(target + tl.num_programs(1), tl.sum(tl.where(member, tl.sum(squares, 0)[None, :], 0), 1))


@triton.jit(do_not_specialize=["pixels", "slab"])
def _normalize(
    features, sums, weight, bias, result, epsilon, pixels, slab,
    channels: tl.constexpr, size: tl.constexpr, band: tl.constexpr, width: tl.constexpr, rows: tl.constexpr,
    max_slabs: tl.constexpr, silu: tl.constexpr,
):  # fmt: skip
    image, channel, inside, member, slot, pivot = _band(features, pixels, channels, size, band, width)
    slabs, part = tl.num_programs(1), tl.arange(0, max_slabs)[None, :]
    count = pixels.to(tl.float32) * size
    mean = tl.sum(tl.load(sums + slot[:, None] + part, part < slabs, other=0), 1) / count
    power = tl.sum(tl.load(sums + slot[:, None] + slabs + part, part < slabs, other=0), 1) / count
    spread = tl.rsqrt(tl.maximum(power - mean * mean, 0) + epsilon)
    centre = pivot + tl.sum(tl.where(member, mean[:, None], 0), 0)
    scale = tl.sum(tl.where(member, spread[:, None], 0), 0) * tl.load(weight + channel, inside).to(tl.float32)
    shift = tl.load(bias + channel, inside).to(tl.float32)
    for start in range(0, slab, rows):
        pixel = (tl.program_id(1) * slab + start + tl.arange(0, rows)).to(tl.int64)[:, None]
        mask = (pixel < pixels) & inside[None, :]
        at = image + pixel * channels + channel[None, :]
        tile = (tl.load(features + at, mask).to(tl.float32) - centre[None, :]) * scale[None, :] + shift[None, :]
        if silu:
            tile *= tl.sigmoid(tile)
        tl.store(result + at, tile, mask)
