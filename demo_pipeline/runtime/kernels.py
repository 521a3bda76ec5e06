"""Operations that can run outside TensorRT, between two plans."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from demo_pipeline.runtime import quantization


def attention(
    *inputs: Tensor, heads: int, widths: Sequence[int], offsets: Sequence[int], causal: int, scale: float
) -> Tensor:
    """Query, key and value are column ranges of [batch, tokens, features] tensors; a fourth input is the mask."""
    query, key, value = (
        tokens.narrow(-1, offset, width).unflatten(-1, (heads, -1)).transpose(1, 2)
        for tokens, offset, width in zip(inputs, offsets, widths, strict=False)
    )
    mask = inputs[3] if len(inputs) > 3 else None
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, is_causal=bool(causal), scale=scale)
    return mixed.transpose(1, 2).flatten(2)


def flash_attention(*inputs: Tensor, **attributes: Any) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return attention(*inputs, **attributes)


def group_norm(features: Tensor, weight: Tensor, bias: Tensor, *, groups: int, epsilon: float, silu: int) -> Tensor:
    normalized = functional.group_norm(features, groups, weight, bias, epsilon)
    return functional.silu(normalized) if silu else normalized


def gated_linear(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    value, gate = functional.linear(tokens, weight, bias).chunk(2, -1)
    return value * functional.gelu(gate)


def rotary(tokens: Tensor, weight: Tensor, cos: Tensor, sin: Tensor, *, epsilon: float) -> Tensor:
    heads = functional.rms_norm(tokens.unflatten(-1, (-1, len(weight))), weight.shape, weight, epsilon)
    real, imaginary = heads.unflatten(-1, (-1, 2)).unbind(-1)
    return (heads * cos + torch.stack([-imaginary, real], -1).flatten(3) * sin).to(tokens.dtype).flatten(2)


def upsampled_convolution(features: Tensor, weight: Tensor, **settings: Any) -> Tensor:
    return functional.conv2d(functional.interpolate(features, scale_factor=2.0), weight, **settings)


def _triton(name: str) -> Callable[..., Tensor]:
    load = functools.cache(lambda: getattr(importlib.import_module(f"{__package__}.triton_kernels.{name}"), name))
    return lambda *inputs, **attributes: load()(*inputs, **attributes)


# The first kernel of each operation is the plainest, which the others are checked against.
CANDIDATES: dict[str, dict[str, Callable[..., Tensor]]] = {
    "Attention": {"pytorch attention": attention, "flash attention": flash_attention},
    "Convolution": {"pytorch convolution": functional.conv2d},
    "GatedLinear": {
        "pytorch gated linear": gated_linear,
        "triton gated linear": functools.partial(_triton("gated_linear"), stages=3),
        "triton gated linear, shallow": functools.partial(_triton("gated_linear"), stages=2),
    },
    "GroupNorm": {
        "pytorch group norm": group_norm,
        "triton group norm": _triton("group_norm"),
        "triton small group norm": _triton("small_group_norm"),
    },
    "Linear": {"pytorch linear": functional.linear},
    "QuantizedLinear": {"simulated 8-bit linear": quantization.simulated_linear, "8-bit linear": quantization.linear},
    "Rotary": {"pytorch rotary": rotary, "triton rotary": _triton("rotary")},
    "UpsampledConvolution": {
        "pytorch upsampled convolution": upsampled_convolution,
        "subpixel convolution": _triton("subpixel_convolution"),
    },
    "Warp": {"pytorch grid sample": functools.partial(functional.grid_sample, align_corners=True)},
}
KERNELS = {name: kernel for kernels in CANDIDATES.values() for name, kernel in kernels.items()}
