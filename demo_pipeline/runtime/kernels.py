"""Operations that can run outside TensorRT, between two plans."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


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


def triton_group_norm(*inputs: Tensor, **attributes: Any) -> Tensor:
    from demo_pipeline.runtime.triton_group_norm import group_norm  # only CUDA builds of torch bring Triton

    return group_norm(*inputs, **attributes)


# The first kernel of each operation is PyTorch's own, which the others are checked against.
CANDIDATES: dict[str, dict[str, Callable[..., Tensor]]] = {
    "Attention": {"pytorch attention": attention, "flash attention": flash_attention},
    "GroupNorm": {"pytorch group norm": group_norm, "triton group norm": triton_group_norm},
    "Convolution": {"pytorch convolution": functional.conv2d},
    "Linear": {"pytorch linear": functional.linear},
}
KERNELS = {name: kernel for kernels in CANDIDATES.values() for name, kernel in kernels.items()}
