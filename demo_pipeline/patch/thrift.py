"""Keeps a decoder's run in PyTorch from setting the request's peak of GPU memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from demo_pipeline.runtime.cuda import Lane

LARGE = 2**26  # bytes of a convolution's input


class _GivesBack(TorchFunctionMode):
    """Each level's maps outgrow the last one's blocks, which the allocator would keep."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and args and args[0].nbytes >= LARGE:
            torch.cuda.empty_cache()
        return function(*args, **kwargs or {})


@contextlib.contextmanager
def thrift(device: torch.device) -> Iterator[None]:
    Lane.make_room(device)
    with _GivesBack():
        yield
