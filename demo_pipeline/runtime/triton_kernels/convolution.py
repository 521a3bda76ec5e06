# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""Convolution as a matmul that ends with its epilogue. On small maps, programs share out the sum to fill the card."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from demo_pipeline.runtime.triton_kernels.common import at_least_once, multiprocessors
from demo_pipeline.runtime.triton_kernels.epilogue import addends, epilogue, with_terms
from demo_pipeline.runtime.triton_kernels.launching import launch

STEP_BYTES = 128  # of each pixel's channels
SIDE = 8  # of the square of pixels that tiles are made of
MIN_STEPS = 4  # of a program


class Tile(NamedTuple):
    pixels: int
    outputs: int
    more_outputs: int  # since Triton's tiles are powers of two
    stages: int
    residents: int  # programs that fit a multiprocessor


TILES = {
    "wide": Tile(64, 256, 64, 4, 1),
    "square": Tile(128, 128, 0, 6, 1),
    "shallow": Tile(128, 128, 0, 3, 2),
    "narrow": Tile(128, 64, 0, 8, 1),
}


def convolution(
    features: Tensor,
    weight: Tensor,
    *terms: Tensor,
    tile: str,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    offsets: Sequence[int] | None = None,
) -> Tensor:
    side = weight.shape[2]
    if {*stride, *dilation, groups} != {1} or {side, weight.shape[3], *(2 * each + 1 for each in padding)} != {side}:
        raise ValueError("it takes a plain square kernel that keeps the map's size")
    return tiled(features, weight.permute(0, 2, 3, 1).contiguous()[None], terms, offsets, TILES[tile])


def tiled(features: Tensor, taps: Tensor, terms: Sequence[Tensor], offsets: Sequence[int] | None, tile: Tile) -> Tensor:
    """`taps` is [phases, outputs, side, side, channels]. Four phases fill the corners of a map of twice the size."""
    (batch, channels, height, width), (phases, outputs, side) = features.shape, taps.shape[:3]
    scale, depth = 2 if phases > 1 else 1, STEP_BYTES // features.itemsize
    result = features.new_empty(batch, scale * height, scale * width, outputs).permute(0, 3, 1, 2)
    rows = SIDE if height <= SIDE else tile.pixels // SIDE
    images = tile.pixels // (rows * SIDE)
    areas = triton.cdiv(batch, images) * triton.cdiv(height, rows) * triton.cdiv(width, SIDE)
    bands, steps = triton.cdiv(outputs, tile.outputs + tile.more_outputs), side**2 * triton.cdiv(channels, depth)
    room = multiprocessors(features.device) * tile.residents // (areas * bands * phases)
    share = triton.cdiv(steps, max(1, min(room, steps // MIN_STEPS)))
    splits = triton.cdiv(steps, share)
    parts = result.new_empty(splits, result.numel(), dtype=torch.float32) if splits > 1 else None
    # Flattened first, since an axis of size 1 may have any stride and a descriptor takes only whole ones.
    maps = features.permute(0, 2, 3, 1).contiguous().flatten().view(batch, height, width, channels)
    matrix = taps.flatten().view(phases * outputs, -1)
    launch(_convolution, areas * bands, phases, splits)(
        TensorDescriptor.from_tensor(maps, [images, rows, SIDE, depth]),
        *(TensorDescriptor.from_tensor(matrix, [size or 16, depth]) for size in (tile.outputs, tile.more_outputs)),
        *((result, *addends(terms, offsets)) if parts is None else (parts, *addends((), None))),
        *(batch, height, width, channels, outputs, side, scale, share),
        *(images, rows, SIDE, depth, tile.outputs, tile.more_outputs),
        num_stages=tile.stages,
    )
    return result if parts is None else epilogue(result, *terms, offsets=offsets, parts=parts)


@triton.jit(do_not_specialize=["batch", "height", "width", "side", "scale", "share"])
def _convolution(
    features, taps, more_taps, result, bias, addend, image_step, pixel_step,
    batch, height, width, channels, outputs, side, scale, share,
    images: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr, depth: tl.constexpr,
    band: tl.constexpr, more: tl.constexpr,
):  # fmt: skip
    pixels: tl.constexpr = images * rows * columns
    across, down, bands = tl.cdiv(width, columns), tl.cdiv(height, rows), tl.cdiv(outputs, band + more)
    area, output, phase = tl.program_id(0) // bands, tl.program_id(0) % bands * (band + more), tl.program_id(1)
    first_image, top, left = area // across // down * images, area // across % down * rows, area % across * columns
    chunks, first = tl.cdiv(channels, depth), tl.program_id(2) * share
    chunk, x, y = first % chunks, first // chunks % side, first // chunks // side
    # The taps come first in the product: as the second operand, a box of pixels stays in shared memory.
    total = tl.zeros((band, pixels), tl.float32)
    if more:
        more_total = tl.zeros((more, pixels), tl.float32)
    for _ in range(at_least_once(tl.minimum(share, side * side * chunks - first))):
        corner = [first_image, top + y + phase // 2 - side // 2, left + x + phase % 2 - side // 2, chunk * depth]
        box = features.load(corner).reshape(pixels, depth).T  # zeros beyond the edges
        row, column = phase * outputs + output, (y * side + x) * channels + chunk * depth
        total = tl.dot(taps.load([row, column]), box, total)
        if more:
            more_total = tl.dot(more_taps.load([row + band, column]), box, more_total)
        chunk += 1
        x, chunk = tl.where(chunk == chunks, x + 1, x), tl.where(chunk == chunks, 0, chunk)
        y, x = tl.where(x == side, y + 1, y), tl.where(x == side, 0, x)

    place = tl.arange(0, pixels)[:, None]
    image = (first_image + place // (rows * columns)).to(tl.int64)
    line, spot = top + place // columns % rows, left + place % columns
    exists = (image < batch) & (line < height) & (spot < width)
    pixel = (line * scale + phase // 2) * width * scale + spot * scale + phase % 2
    result += ((tl.program_id(2) * batch + image) * height * width * scale * scale + pixel) * outputs
    terms = bias, addend, image_step, pixel_step, image, pixel
    _store(total.T, result, terms, output + tl.arange(0, band)[None, :], outputs, exists)
    if more:
        _store(more_total.T, result, terms, output + band + tl.arange(0, more)[None, :], outputs, exists)


@triton.jit
def _store(total, result, terms, channel, channels, exists):
    inside = exists & (channel < channels)
    tl.store(result + channel, with_terms(total.to(result.dtype.element_ty), *terms, channel, channels, inside), inside)
