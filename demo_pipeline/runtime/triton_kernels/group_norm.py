# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""Group normalisation, with SiLU, of a channels-last feature map: one pass to sum, one to write."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from demo_pipeline.runtime.triton_kernels.common import fast_silu, multiprocessors
from demo_pipeline.runtime.triton_kernels.launching import launch

WIDTH = 128  # channels in a tile
ROWS = 32  # pixels in a tile
RESIDENTS = 2  # programs for each multiprocessor: a program's start and finish cost more than its tiles
MAX_SLABS = 256


def group_norm(features: Tensor, weight: Tensor, bias: Tensor, *, groups: int, epsilon: float, silu: int) -> Tensor:
    """Each program takes a band of whole groups and a slab of pixels."""
    features = features.contiguous(memory_format=torch.channels_last)
    batch, channels, height, width = features.shape
    pixels, size = height * width, channels // groups
    band = math.gcd(groups, 1 << max(1, WIDTH // size).bit_length() - 1)
    bands, vector = groups // band, math.gcd(band * size, 8)
    slabs = min(MAX_SLABS, -(-multiprocessors(features.device) * RESIDENTS // (batch * bands)))
    slab = -(-pixels // (slabs * ROWS)) * ROWS
    slabs = -(-pixels // slab)

    sums = features.new_empty((batch, groups, 2, slabs), dtype=torch.float32)
    result = torch.empty_like(features)
    arguments = features, sums, weight, bias, result, epsilon, silu, pixels, slab, size, band * size // vector
    tile = vector, band, max(WIDTH, 1 << (size - 1).bit_length()), ROWS, MAX_SLABS
    for writes in (False, True):
        launch(_group_norm, bands, slabs, batch)(*arguments, *tile, writes)
    return result


# Sizes are plain arguments, so that a model needs a handful of compilations and a new image size needs none.
@triton.jit(do_not_specialize=["silu", "pixels", "slab", "size", "vectors"])
def _group_norm(
    features, sums, weight, bias, result, epsilon, silu, pixels, slab, size, vectors,
    vector: tl.constexpr, band: tl.constexpr, width: tl.constexpr, rows: tl.constexpr, max_slabs: tl.constexpr,
    writes: tl.constexpr,
):  # fmt: skip
    span, slabs = vectors * vector, tl.num_programs(1)
    channels, lane = span * tl.num_programs(0), tl.arange(0, width)
    inside, channel = lane < span, tl.program_id(0) * span + lane
    member = lane[None, :] // size == tl.arange(0, band)[:, None]
    slot = sums + ((tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * band + tl.arange(0, band)) * 2 * slabs
    image = tl.program_id(2).to(tl.int64) * pixels * channels
    first = image + tl.program_id(1).to(tl.int64) * slab * channels
    row, end = tl.arange(0, rows)[:, None], tl.minimum(slab, pixels - tl.program_id(1) * slab)
    # Sums are taken around each group's first value, so that a large mean does not cancel the variance.
    pivot = tl.load(features + image + channel // size * size, inside, other=0).to(tl.float32)

    if not writes:
        totals, squares = tl.zeros((rows, width), tl.float32), tl.zeros((rows, width), tl.float32)
        for start in tl.range(0, end, rows, num_stages=4):
            at, mask = first + (start + row) * channels + channel[None, :], (start + row < end) & inside[None, :]
            tile = tl.where(mask, tl.load(features + at, mask).to(tl.float32) - pivot[None, :], 0)
            totals += tile
            squares += tile * tile
        tl.store(slot + tl.program_id(1), tl.sum(tl.where(member, tl.sum(totals, 0)[None, :], 0), 1))
        tl.store(slot + slabs + tl.program_id(1), tl.sum(tl.where(member, tl.sum(squares, 0)[None, :], 0), 1))
    else:
        part = tl.arange(0, max_slabs)[None, :]
        total = tl.sum(tl.load(slot[:, None] + part, part < slabs, other=0), 1)
        square = tl.sum(tl.load(slot[:, None] + slabs + part, part < slabs, other=0), 1)
        count = pixels.to(tl.float32) * size
        mean = total / count
        spread = tl.rsqrt(tl.maximum(square / count - mean * mean, 0) + epsilon)
        scale = tl.sum(tl.where(member, spread[:, None], 0), 0) * tl.load(weight + channel, inside).to(tl.float32)
        centre = pivot + tl.sum(tl.where(member, mean[:, None], 0), 0)
        shift = tl.load(bias + channel, inside).to(tl.float32) - centre * scale
        for start in tl.range(0, end, rows, num_stages=4):
            at, mask = first + (start + row) * channels + channel[None, :], (start + row < end) & inside[None, :]
            tile = tl.load(features + at, mask).to(tl.float32) * scale[None, :] + shift[None, :]
            if silu:
                tile = fast_silu(tile)
            tl.store(result + at, tile, mask)
