# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201
"""What the kernels share: the card's size, and small functions."""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


@triton.jit
def at_least_once(count):
    """For a loop of products: if it might not run at all, the assembler makes each one wait for the last."""
    return tl.maximum(count, 1)


@triton.jit
def fast_silu(x):
    """By tanh, which is one instruction."""
    half = 0.5 * x
    return half + half * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
