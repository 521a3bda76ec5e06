"""Operations that can run outside TensorRT, between two plans."""

import contextlib
import functools
import importlib
import threading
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


def convolution(
    features: Tensor, weight: Tensor, *terms: Tensor, offsets: Sequence[int] = (0,), **settings: Any
) -> Tensor:
    """The terms are a bias, and then a residual map or the columns that shift each image."""
    result = functional.conv2d(features, weight, next(iter(terms), None), **settings)
    for addend in terms[1:]:
        result += addend if addend.ndim > 2 else addend.narrow(1, offsets[-1], len(weight))[:, :, None, None]
    return result


def convolution_and_epilogue(
    features: Tensor, weight: Tensor, *terms: Tensor, offsets: Sequence[int], **settings: Any
) -> Tensor:
    """PyTorch would add each term in a slow pass of its own. A matmul adds its bias for free."""
    is_pointwise = {*weight.shape[2:], *settings["stride"], settings["groups"]} == {1} and not any(settings["padding"])
    if is_pointwise and len(terms) < 2:
        return functional.linear(features.permute(0, 2, 3, 1), weight.flatten(1), *terms).permute(0, 3, 1, 2)
    return _epilogue(functional.conv2d(features, weight, **settings), *terms, offsets=offsets)


def upsampled_convolution(features: Tensor, *operands: Tensor, **settings: Any) -> Tensor:
    return convolution(functional.interpolate(features, scale_factor=2.0), *operands, **settings)


class TritonKernel:
    """The function of a file in `triton_kernels`, which is imported when it is first called."""

    def __init__(self, name: str, **tuning: Any) -> None:
        self.name, self.tuning = name, tuning

    @functools.cached_property
    def _function(self) -> Callable[..., Tensor]:
        return getattr(importlib.import_module(f"{__package__}.triton_kernels.{self.name}"), self.name)

    def __call__(self, *inputs: Tensor, **attributes: Any) -> Tensor:
        return self._function(*inputs, **attributes, **self.tuning)


_epilogue = TritonKernel("epilogue")


@functools.cache
def start_triton() -> None:
    """Before its first launch it hashes its own library and builds its driver, which other work can overlap."""

    def start() -> None:
        with contextlib.suppress(Exception):  # it comes again at that launch
            importlib.import_module("triton.runtime.cache").triton_key()
            _ = importlib.import_module("triton.runtime").driver.active

    threading.Thread(target=start).start()


# The first kernel of each operation is the plainest, which the others are checked against.
CANDIDATES: dict[str, dict[str, Callable[..., Tensor]]] = {
    "Attention": {
        "pytorch attention": attention,
        "flash attention": flash_attention,
        **{f"triton attention, {keys} keys": TritonKernel("attention", keys=keys) for keys in (32, 64, 128)},
    },
    "Convolution": {
        "pytorch convolution": convolution,
        "pytorch convolution, one epilogue": convolution_and_epilogue,
        **{
            f"triton convolution, {tile}": TritonKernel("convolution", tile=tile)
            for tile in ("wide", "square", "shallow", "narrow")
        },
    },
    "GatedLinear": {
        "pytorch gated linear": gated_linear,
        "triton gated linear": TritonKernel("gated_linear", stages=3),
        "triton gated linear, shallow": TritonKernel("gated_linear", stages=2),
    },
    "GroupNorm": {
        "pytorch group norm": group_norm,
        "triton group norm": TritonKernel("group_norm"),
        "triton small group norm": TritonKernel("small_group_norm"),
    },
    "Linear": {"pytorch linear": functional.linear},
    "QuantizedLinear": {"simulated 8-bit linear": quantization.simulated_linear, "8-bit linear": quantization.linear},
    "Rotary": {"pytorch rotary": rotary, "triton rotary": TritonKernel("rotary")},
    "UpsampledConvolution": {
        "pytorch upsampled convolution": upsampled_convolution,
        "subpixel convolution": TritonKernel("subpixel_convolution", tile="shallow"),
        "subpixel convolution, wide": TritonKernel("subpixel_convolution", tile="wide"),
    },
    "Warp": {"pytorch grid sample": functools.partial(functional.grid_sample, align_corners=True)},
}
KERNELS = {name: kernel for kernels in CANDIDATES.values() for name, kernel in kernels.items()}
