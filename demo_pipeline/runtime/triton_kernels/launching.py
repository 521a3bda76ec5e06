"""Launches kernels, or only compiles them: side by side, and each variant once."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
import triton

_only_compiles = contextvars.ContextVar("only_compiles", default=False)


def launch(kernel: Any, *grid: int) -> Callable[..., object]:
    """Use it in place of `kernel[grid]`."""
    return functools.partial(kernel.run, grid=grid, warmup=_only_compiles.get())


class _Loaders(ThreadPoolExecutor):
    """Loading a kernel runs the C compiler, so that too is done on the threads."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(max(1, torch.get_num_threads() // 2))
        self.device, self.may_start = device, threading.Event()

    def submit(self, compile_kernel: Callable[..., Any], /, *_: Any, **__: Any) -> Future[Any]:
        def load() -> Any:
            self.may_start.wait()
            with torch.cuda.device(self.device):
                (kernel := compile_kernel())[1, 1, 1]
            return kernel

        return super().submit(load)


@contextlib.contextmanager
def only_compiling(device: torch.device) -> Iterator[Callable[[], None]]:
    """Nothing is launched within it. Yields what starts the compilers, which slow every other thread by the GIL."""
    with _Loaders(device) as loaders, triton.AsyncCompileMode(loaders, ignore_errors=True):
        token = _only_compiles.set(True)
        try:
            yield loaders.may_start.set
        finally:
            _only_compiles.reset(token)
            loaders.may_start.set()
