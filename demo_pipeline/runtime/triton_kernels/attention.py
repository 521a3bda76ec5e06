# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""Attention in one launch. cuDNN's clears a buffer first, which on short sequences costs as much as the work."""

import math
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from demo_pipeline.runtime.triton_kernels.common import at_least_once
from demo_pipeline.runtime.triton_kernels.launching import launch

ROWS = 64  # queries in a tile
MAX_HEAD_SIZE = 256


def attention(
    *inputs: Tensor, heads: int, widths: Sequence[int], offsets: Sequence[int], causal: int, scale: float, keys: int
) -> Tensor:
    """`keys` are taken at a time. A head is read in two parts, since Triton's tiles are powers of two."""
    size = widths[0] // heads
    if len(inputs) > 3 or causal or len(set(widths)) > 1 or size > MAX_HEAD_SIZE:
        raise ValueError(f"it takes no mask, and heads of one size up to {MAX_HEAD_SIZE}")
    if inputs[0].itemsize != 2 or scale <= 0:
        raise ValueError("it takes 16 bits and a positive scale")
    if max(each[0].numel() for each in inputs) >= 2**31:
        raise ValueError("it counts one image's elements in 32 bits")
    batch, length = inputs[0].shape[:2]
    columns = [
        tokens.contiguous().expand(batch, -1, -1).narrow(-1, offset, widths[0])
        for tokens, offset in zip(inputs, offsets, strict=True)
    ]
    result, count = columns[0].new_empty(columns[0].shape), inputs[1].shape[1]
    main = max(16, 1 << size.bit_length() - 1)
    rest = max(16, triton.next_power_of_2(size - main)) if size > main else 0
    launch(_attention, triton.cdiv(length, ROWS), heads, batch)(
        *(argument for each in columns for argument in (each, *each.stride()[:2])),
        *(result, scale * math.log2(math.e), length, count, size, main, rest, ROWS, keys, count % keys == 0),
        num_stages=2 if keys > ROWS else 3,
    )
    return result


@triton.jit(do_not_specialize=["length", "count"])
def _attention(
    query, query_batch, query_step, key, key_batch, key_step, value, value_batch, value_step,
    result, scale, length, count,
    size: tl.constexpr, main: tl.constexpr, rest: tl.constexpr, rows: tl.constexpr, keys: tl.constexpr,
    is_even: tl.constexpr,
):  # fmt: skip
    head, heads, image = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    row = tl.program_id(0) * rows + tl.arange(0, rows)[:, None]
    query += image * query_batch + row * query_step + head * size
    key += image * key_batch + head * size
    value += image * value_batch + head * size
    result += ((image * length + row) * heads + head) * size
    front = tl.arange(0, main)[None, :]
    asked, mixed = tl.load(query + front, (row < length) & (front < size), other=0), tl.zeros((rows, main), tl.float32)
    if rest:
        back = main + tl.arange(0, rest)[None, :]
        asked_back = tl.load(query + back, (row < length) & (back < size), other=0)
        mixed_back = tl.zeros((rows, rest), tl.float32)
    top, total = tl.full((rows,), -float("inf"), tl.float32), tl.zeros((rows,), tl.float32)
    for tile in range(at_least_once(tl.cdiv(count, keys))):
        at = tile * keys + tl.arange(0, keys)[:, None]
        inside = (at < count) | is_even
        scores = tl.dot(asked, tl.load(key + at * key_step + front, inside & (front < size), other=0).T)
        if rest:
            scores = tl.dot(asked_back, tl.load(key + at * key_step + back, inside & (back < size), other=0).T, scores)
        if not is_even:
            scores = tl.where(tile * keys + tl.arange(0, keys)[None, :] < count, scores, -float("inf"))
        before, top = top, tl.maximum(top, tl.max(scores, 1) * scale)
        weights, fade = tl.exp2(scores * scale - top[:, None]), tl.exp2(before - top)
        total = total * fade + tl.sum(weights, 1)
        weights = weights.to(asked.dtype)
        values = tl.load(value + at * value_step + front, inside & (front < size), other=0)
        mixed = tl.dot(weights, values, mixed * fade[:, None])
        if rest:
            values_back = tl.load(value + at * value_step + back, inside & (back < size), other=0)
            mixed_back = tl.dot(weights, values_back, mixed_back * fade[:, None])
    share = (1 / total)[:, None]
    tl.store(result + front, mixed * share, (row < length) & (front < size))
    if rest:
        tl.store(result + back, mixed_back * share, (row < length) & (back < size))
