# mypy: disable-error-code="no-untyped-def"
# ruff: noqa: ANN001, ANN201
"""What the kernels share: the card's size, a start that overlaps the kernel before, and small functions."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq


class Card(NamedTuple):
    multiprocessors: int
    overlaps: bool  # for `launch_pdl`, in a kernel that calls `take_turn`


@functools.cache
def card(device: torch.device) -> Card:
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.major >= 9)


@triton.jit
def take_turn():
    """Call before touching memory: wait for the kernel before, and let the one after get ready."""
    if cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def at_least_once(count):
    """For a loop of products: if it might not run at all, the assembler makes each one wait for the last."""
    return tl.maximum(count, 1)


@triton.jit
def fast_silu(x):
    """By tanh, which is one instruction."""
    half = 0.5 * x
    return half + half * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [half], tl.float32, True, 1)
