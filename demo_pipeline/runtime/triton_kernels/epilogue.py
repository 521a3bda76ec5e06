# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201, ANN202
"""Finishes a convolution in one pass: its partial sums, its bias, and a residual or each image's shift."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from demo_pipeline.runtime.triton_kernels.launching import launch

TILE = 1024


def epilogue(
    result: Tensor, *terms: Tensor, offsets: Sequence[int] | None = None, parts: Tensor | None = None
) -> Tensor:
    """Adds the terms to a channels-last map in place, or overwrites it with their sum and that of `parts`."""
    if not terms and parts is None:
        return result
    result = result.contiguous(memory_format=torch.channels_last)
    batch, channels = result.shape[:2]
    size, count = result.numel() // batch, 1 if parts is None else len(parts)
    tile = TILE if count == 1 else TILE // 2
    launch(_epilogue, triton.cdiv(size, tile), batch)(
        result if parts is None else parts, count, result, *addends(terms, offsets), size, channels, tile
    )
    return result


def addends(terms: Sequence[Tensor], offsets: Sequence[int] | None) -> tuple[Any, ...]:
    """The bias and the addend, then the addend's steps between images and between pixels."""
    bias, addend = (*terms, None, None)[:2]
    if addend is None:
        return bias, None, 0, 0
    if addend.ndim == 2:
        return bias, addend.contiguous()[:, offsets[-1] if offsets else 0 :], addend.shape[1], 0
    return bias, addend.contiguous(memory_format=torch.channels_last), addend.numel() // len(addend), addend.shape[1]


@triton.jit
def with_terms(total, bias, addend, image_step, pixel_step, image, pixel, channel, channels, inside):
    if bias is not None:
        total += tl.load(bias + channel, channel < channels)
    if addend is not None:
        total += tl.load(addend + image * image_step + pixel.to(tl.int64) * pixel_step + channel, inside)
    return total


@triton.jit(do_not_specialize=["count"])
def _epilogue(parts, count, result, bias, addend, image_step, pixel_step, size, channels, tile: tl.constexpr):
    image, place = tl.program_id(1).to(tl.int64), tl.program_id(0).to(size.dtype) * tile + tl.arange(0, tile)
    at, inside = image * size + place, place < size
    pixel, channel = place // channels, place % channels
    total = tl.load(parts + at, inside).to(tl.float32)
    total = with_terms(total, bias, addend, image_step, pixel_step, image, pixel, channel, channels, inside)
    for first in range(1, count, 4):
        for part in tl.static_range(4):  # so that the loads overlap
            total += tl.load(
                parts + (first + part) * tl.num_programs(1) * size + at, inside & (first + part < count), 0
            )
    tl.store(result + at, total, inside)
