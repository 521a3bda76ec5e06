# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN202
"""Scales each row of a matrix into 8 bits, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from demo_pipeline.runtime.triton_kernels.launching import launch


def quantize(matrix: Tensor, levels: Tensor, scales: Tensor, top: float, least: float) -> None:
    width = triton.next_power_of_2(matrix.shape[1])
    rounds, warps = not levels.is_floating_point(), min(16, max(1, width // 1024))
    launch(_quantize, len(matrix))(matrix, levels, scales, top, least, matrix.shape[1], width, rounds, num_warps=warps)


@triton.jit
def _quantize(matrix, levels, scales, top, least, size, width: tl.constexpr, rounds: tl.constexpr):
    lane = tl.arange(0, width)
    at = tl.program_id(0).to(tl.int64) * size + lane
    row = tl.load(matrix + at, lane < size, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), least) / top
    row *= 1 / scale
    if rounds:
        row = tl.floor(row + 0.5)
    tl.store(levels + at, row.to(levels.dtype.element_ty), lane < size)
    tl.store(scales + tl.program_id(0), scale)
