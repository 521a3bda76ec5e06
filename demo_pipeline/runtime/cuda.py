"""The stream that engines run on, and CUDA graphs captured from it."""

import contextlib
import functools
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


@functools.cache
def _own_stream(device: torch.device) -> torch.cuda.Stream:
    """CUDA cannot capture the default stream, and PyTorch may hand one of its own to another thread as well."""
    from cuda.bindings.runtime import cudaStreamNonBlocking

    call("cudaSetDevice", device.index)
    return torch.cuda.get_stream_from_external(int(call("cudaStreamCreateWithFlags", cudaStreamNonBlocking)), device)


class Lane:
    """One stream and one memory pool for all the engines on a GPU: they take turns, so they can share scratch."""

    _lanes: ClassVar["weakref.WeakValueDictionary[torch.device, Lane]"] = weakref.WeakValueDictionary()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        with torch.cuda.device(device):
            self.stream = _own_stream(device)
            self.pool = torch.cuda.MemPool()
            self._event = torch.cuda.Event()
            self._event.record(self.stream)  # which creates it
        self._done = self._event.cuda_event

    @classmethod
    def on(cls, device: torch.device) -> "Lane":
        return cls._lanes.get(device) or cls._lanes.setdefault(device, cls(device))

    @classmethod
    def make_room(cls, device: torch.device) -> None:
        """Give back the graphs' scratch memory. Each is captured again when it is next needed."""
        if lane := cls._lanes.get(device):
            with lane.lock, torch.cuda.device(device):
                lane._event.synchronize()
                for graph in lane.graphs:
                    graph.drop()
                lane.pool = torch.cuda.MemPool()

    @contextlib.contextmanager
    def turn(self, stream: Any) -> Iterator[int]:
        """Run the body on `stream` (None for the current one), after the lane's earlier work. Never blocks."""
        if stream is not None and not isinstance(stream, torch.cuda.Stream):
            stream = torch.cuda.get_stream_from_external(int(stream), self.device)
        with self.lock, torch.cuda.device(self.device) if stream is None else torch.cuda.stream(stream):
            handle = torch._C._cuda_getCurrentRawStream(self.device.index)  # current_stream builds an object each time
            call("cudaStreamWaitEvent", handle, self._done, 0)
            try:
                yield handle
            finally:
                call("cudaEventRecord", self._done, handle)

    @contextlib.contextmanager
    def after(self, stream: Any) -> Iterator[None]:
        """As `turn`, with the body on the lane's own stream."""
        with self.turn(stream):
            caller = torch.cuda.current_stream()
            self.stream.wait_stream(caller)
            try:
                with torch.cuda.stream(self.stream):
                    yield
            finally:
                caller.wait_stream(self.stream)


class Graph:
    """A function of fixed input buffers. The first call warms it up, the second captures it, and later ones replay."""

    def __init__(self, lane: Lane, inputs: dict[str, Tensor], pool: "torch.cuda.MemPool | None" = None) -> None:
        self.lane, self.inputs, self.pool = lane, inputs, pool
        self.warm = False
        self.executable: Any = None
        self.outputs: list[Tensor] = []
        self._destroy: Callable[[], object] = lambda: None
        lane.graphs.add(self)

    def drop(self) -> None:
        self._destroy()
        self.executable, self.outputs = None, []

    def __call__(self, function: Callable[[dict[str, Tensor]], list[Tensor]]) -> list[Tensor]:
        """The results lie in shared scratch memory: copy them before another engine runs."""
        if self.executable is None:
            # Replays write to the addresses seen now, so those come from a pool that nothing else draws on.
            with torch.cuda.use_mem_pool(self.pool or self.lane.pool, self.lane.device):
                if not self.warm:
                    outputs, self.warm = function(self.inputs), True
                    return outputs
                self._capture(function)
        return self.launch(self.lane.stream.cuda_stream)

    def launch(self, stream: int) -> list[Tensor]:
        call("cudaGraphLaunch", self.executable, stream)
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
        self._destroy = destroy = weakref.finalize(self, call, "cudaGraphExecDestroy", self.executable)
        destroy.atexit = False
