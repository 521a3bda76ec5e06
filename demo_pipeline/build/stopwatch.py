"""Times a small piece of work, in microseconds. The best run counts, since other programs may be using the machine."""

import timeit
from collections.abc import Callable

import torch
from torch import Tensor

from demo_pipeline.runtime.cuda import Graph, Lane

CALLS = 8
REPLAYS = 5


def microseconds(run: Callable[[], object], device: torch.device) -> float:
    if device.type == "cpu":
        return on_host(run)
    with (lane := Lane.on(device)).after(None):
        return on_gpu(run, lane)


def on_gpu(run: Callable[[], object], lane: Lane) -> float:
    """As a CUDA graph replays it. Call on the lane's stream."""

    def repeat(_: object) -> list[Tensor]:
        for _ in range(CALLS):
            run()
        return []

    graph = Graph(lane, {}, torch.cuda.MemPool())  # the engines' pool would keep this memory
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 2)]
    for event in events:
        graph(repeat)
        event.record()
    lane.stream.synchronize()
    # The first two calls warm up and capture.
    return min(map(torch.cuda.Event.elapsed_time, events[1:], events[2:])) * 1e3 / CALLS


def on_host(run: Callable[[], object]) -> float:
    return min(timeit.repeat(run, number=1, repeat=CALLS)) * 1e6
