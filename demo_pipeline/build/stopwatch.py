"""Times a small piece of work, in microseconds. The best run counts, since other programs may be using the machine."""

import math
import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from demo_pipeline.runtime.cuda import Graph, Lane

CALLS = 8
REPLAYS = 5
LONG = 2000  # microseconds of a replay that needs no more calls in it


def microseconds(run: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        return on_host(run)
    with (lane := Lane.on(device)).after(None):
        return on_gpu(run, lane)


def on_gpu(run: Callable[[], object], lane: Lane) -> float:
    """As a CUDA graph replays it. Call on the lane's stream."""
    calls = min(CALLS, math.ceil(LONG / max(1, _best(run, 1))))

    def repeat(_: object) -> list[Tensor]:
        for _ in range(calls):
            run()
        return []

    graph = Graph(lane, {}, torch.cuda.MemPool())  # the engines' pool would keep this memory
    graph(repeat)  # which warms it up
    return _best(lambda: graph(repeat), REPLAYS) / calls


def _best(run: Callable[[], object], count: int) -> float:
    """After one more run, which keeps the GPU busy while the host queues the next."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    for event in events:
        run()
        event.record()
    events[-1].synchronize()
    return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) * 1e3


def on_host(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=CALLS)) * 1e6
