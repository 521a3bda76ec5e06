"""Decides where each operation runs, by timing the candidates on this card."""

import functools
import statistics
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.build.plans import build_plan
from demo_pipeline.build.target import Target
from demo_pipeline.build.verify import verify
from demo_pipeline.errors import UnsupportedError, root_cause
from demo_pipeline.export.graph import Operation
from demo_pipeline.runtime.cuda import Graph, Lane
from demo_pipeline.runtime.kernels import CANDIDATES
from demo_pipeline.runtime.tensorrt import Plans

ENGINE = "engine"
CALLS_A_REPLAY = 8
REPLAYS = 5


def place(operations: list[Operation], target: Target) -> tuple[dict[Operation, str], list[dict[str, Any]]]:
    """The kernel for each operation to cut out, and a record of each measurement for the manifest."""
    if target.placement == "engine":
        return {}, []
    if target.placement == "pytorch":
        return {operation: next(iter(CANDIDATES[operation.kind])) for operation in operations}, []

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(_load, each.alone(target.options.onnx_opset).content, target) for each in operations]
    lane, kernels, records = Lane.on(target.device), {}, []
    for operation, load in zip(operations, loads, strict=True):
        with lane.after(None):
            times, failures = _measure(operation, lambda *inputs, load=load: load.result()(*inputs)[0], lane)  # type: ignore[misc]
        choice = min(times, key=times.__getitem__, default=ENGINE)
        if choice != ENGINE:
            kernels[operation] = choice
        uses, description = len(operation.nodes), operation.description
        records.append({"operation": description, "uses": uses, "choice": choice, "us": times, "failed": failures})
    return kernels, records


def _load(onnx: bytes, target: Target) -> Callable[..., list[Tensor]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan")
        path.write_bytes(build_plan(onnx, {}, target))
        return Plans(target.backend, [path], target.device, cache=None).by_name[path.name]


def _measure(operation: Operation, plan: Callable[..., Tensor], lane: Lane) -> tuple[dict[str, float], dict[str, str]]:
    generator = torch.Generator(lane.device).manual_seed(0)  # the user's seed is not ours to advance
    inputs = [_random(shape, getattr(torch, dtype), generator) for shape, dtype in operation.inputs]
    kernels = {name: functools.partial(run, **operation.attributes) for name, run in CANDIDATES[operation.kind].items()}
    try:
        expected = next(iter(kernels.values()))(*inputs)
    except RuntimeError as error:
        raise UnsupportedError(f"PyTorch could not run {operation.description}: {root_cause(error)}") from error
    # A cut makes the neighbouring plans write and read a tensor that they might have fused away.
    cut_cost = _microseconds(expected.clone, lane)
    times, failures = {}, {}
    candidates: dict[str, Callable[..., Tensor]] = {ENGINE: plan, **kernels}
    for name, run in candidates.items():
        try:
            verify([run(*inputs)], [expected], [expected.dtype])
            times[name] = round(_microseconds(functools.partial(run, *inputs), lane) + cut_cost * (name != ENGINE), 1)
        except Exception as error:  # each library has its own way to decline
            failures[name] = root_cause(error)
    return times, failures


def _random(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=generator, device=generator.device)
    return noise > -2 if dtype == torch.bool else noise.to(dtype)


def _microseconds(run: Callable[[], Tensor], lane: Lane) -> float:
    """Timed as a graph, since launching such small work takes longer than doing it."""

    def repeat(_: object) -> list[Tensor]:
        for _ in range(CALLS_A_REPLAY):
            run()
        return []

    graph = Graph(lane, {})
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 2)]
    for event in events:
        graph(repeat)
        event.record()
    lane.stream.synchronize()
    replays = map(torch.cuda.Event.elapsed_time, events[1:], events[2:])  # after the warm-up and the capture
    return statistics.median(replays) * 1000 / CALLS_A_REPLAY
