"""The stream that engines run on, and CUDA graphs captured from it."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from demo_pipeline.errors import BackendError


def call(function: str, *arguments: object) -> Any:
    """Call the CUDA runtime, raise on any status but success, and return the first result."""
    from cuda.bindings import runtime  # absent on platforms without CUDA

    status, *results = getattr(runtime, function)(*arguments)
    if status != runtime.cudaError_t.cudaSuccess:
        raise BackendError(f"{function} failed: {status.name}")
    return next(iter(results), None)


class Lane:
    """One stream and one memory pool for all the engines on a GPU: they take turns, so they can share scratch."""

    _lanes: ClassVar["weakref.WeakValueDictionary[torch.device, Lane]"] = weakref.WeakValueDictionary()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        # TensorRT waits for the GPU on the default stream, and CUDA cannot capture that stream.
        self.stream = torch.cuda.Stream(device)
        with torch.cuda.device(device):
            self.pool = torch.cuda.MemPool()

    @classmethod
    def on(cls, device: torch.device) -> "Lane":
        return cls._lanes.get(device) or cls._lanes.setdefault(device, cls(device))

    @contextlib.contextmanager
    def after(self, stream: Any) -> Iterator[None]:
        """Order the body after the work on `stream`, and that stream's later work after the body. Never blocks."""
        if stream is None:
            stream = torch.cuda.current_stream(self.device)
        elif not isinstance(stream, torch.cuda.Stream):
            stream = torch.cuda.get_stream_from_external(int(stream), self.device)
        with self.lock, torch.cuda.stream(self.stream):
            self.stream.wait_stream(stream)
            try:
                yield
            finally:
                stream.wait_stream(self.stream)


class Graph:
    """A function of fixed input buffers. The first call warms it up, the second captures it, and later ones replay."""

    def __init__(self, lane: Lane, inputs: dict[str, Tensor], pool: "torch.cuda.MemPool | None" = None) -> None:
        self.lane, self.inputs, self.pool = lane, inputs, pool or lane.pool
        self.warm = False
        self.executable: Any = None
        self.outputs: list[Tensor] = []

    def __call__(self, function: Callable[[dict[str, Tensor]], list[Tensor]]) -> list[Tensor]:
        """The results lie in shared scratch memory: copy them before another engine runs."""
        if self.executable is None:
            # Replays write to the addresses seen now, so those come from a pool that nothing else draws on.
            with torch.cuda.use_mem_pool(self.pool, self.lane.device):
                if not self.warm:
                    outputs, self.warm = function(self.inputs), True
                    return outputs
                self._capture(function)
        call("cudaGraphLaunch", self.executable, self.lane.stream.cuda_stream)
        return self.outputs

    def _capture(self, function: Callable[[dict[str, Tensor]], list[Tensor]]) -> None:
        from cuda.bindings.runtime import cudaStreamCaptureMode

        stream = self.lane.stream.cuda_stream
        # Relaxed, so that the allocator may grow the pool and other threads may use the GPU.
        call("cudaStreamBeginCapture", stream, cudaStreamCaptureMode.cudaStreamCaptureModeRelaxed)
        try:
            self.outputs = function(self.inputs)
        finally:
            graph = call("cudaStreamEndCapture", stream)
        try:
            self.executable = call("cudaGraphInstantiate", graph, 0)
        finally:
            call("cudaGraphDestroy", graph)
        weakref.finalize(self, call, "cudaGraphExecDestroy", self.executable).atexit = False
