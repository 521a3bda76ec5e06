"""Keeps the run in PyTorch that an engine is checked against from costing seconds, or the peak of GPU memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from demo_pipeline.patch.roles import Role
from demo_pipeline.runtime.cuda import Lane

LARGE = 2**26  # bytes of a convolution's input
# cuDNN's attention compiles for half a second at each new shape.
PRECOMPILED = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Thrifty(TorchFunctionMode):
    def __init__(self, lane: Lane) -> None:
        self.lane = lane

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            with self.lane.lock, sdpa_kernel(PRECOMPILED):  # which another thread's engine would see too
                return function(*args, **kwargs or {})
        if function is torch.conv2d and args and args[0].nbytes >= LARGE:
            torch.cuda.empty_cache()  # each level's maps outgrow the last one's blocks, which the allocator would keep
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def thrift(device: torch.device, role: Role) -> Iterator[None]:
    """Only for denoisers and decoders: under any mode, some of PyTorch's own layers take another path."""
    if is_decoder := role.method == "decode":
        Lane.make_room(device)
    applies = device.type == "cuda" and (is_decoder or role.is_denoiser)
    with _Thrifty(Lane.on(device)) if applies else contextlib.nullcontext():
        yield
