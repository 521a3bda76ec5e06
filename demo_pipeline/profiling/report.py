"""Profiles one component of an accelerated pipeline, or an accelerated module, while it does real work."""

import collections
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.accelerate import status
from demo_pipeline.errors import OptionError, PipelineError
from demo_pipeline.patch.methods import observed
from demo_pipeline.profiling.layers import Layer, time_layers
from demo_pipeline.profiling.limits import Limits, measure_limits
from demo_pipeline.runtime.engine import Engine

STEPS = 5
GRAPH_GAIN = 1.05  # the least that is worth fixing the shapes for
Report = dict[str, Any]


def profile(model: Any, run: Callable[[], object], component: str | None = None) -> Report:
    """`run` uses the model as you would. The default component is the one that it calls most."""
    run()
    statuses = status(model)
    name = component or max(statuses, key=lambda each: statuses[each].engine_calls + statuses[each].pytorch_calls)
    if name not in statuses:
        raise OptionError(f"--component: there is no {name}; try {', '.join(statuses)}")
    if not (engine := statuses[name].engine):
        raise PipelineError(f"{name} has no engine to profile: {statuses[name].reason or 'it was never called'}")
    report: Report = {}

    def measure(method: Callable[..., Any], feed: Mapping[str, Tensor], **settings: Any) -> Any:
        if not report:  # during the run, when even an offloaded component has its weights
            report.update(_profile_step(engine, method, feed))
        return method(feed, **settings)

    with observed(engine, "run", measure):
        run()
    period = _period_ms(engine, run)
    busy = report["graph_ms"] or min(report["layers_ms"], report["no_graph_ms"])
    idle = None if period is None or engine.device.type == "cpu" else round(max(0, 1 - busy / period), 4)
    return {"component": name, "period_ms": period, "idle_share": idle} | report


def _profile_step(engine: Engine, run: Callable[..., Any], feed: Mapping[str, Tensor]) -> Report:
    device = engine.device
    no_graph = _step_ms(lambda: run(feed), device)
    graph = _step_ms(lambda: run(feed, use_cuda_graph=True), device) if engine.can_replay else None
    layers = time_layers(engine, feed)
    floats = [dtype for dtype in engine.dtypes.values() if dtype.is_floating_point]
    weights = [getattr(torch, weight.dtype) for weight in engine.program.weights.values() if not weight.quantized]
    limits = measure_limits(device, statistics.mode(weights or floats or [torch.float32]))
    total = sum(layer.us for layer in layers)
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "backend": engine.backend,
        "limits": asdict(limits),
        "graph_ms": graph,
        "no_graph_ms": no_graph,
        "layers_ms": round(total / 1e3, 3),
        "graph_helps": device.type == "cuda" and no_graph > GRAPH_GAIN * (graph or total / 1e3),
        "engine_share": round(sum(layer.us for layer in layers if layer.runs_on == engine.backend) / total, 4),
        "kinds": _grouped(layers, lambda layer: layer.kind, limits),
        "modules": _grouped(layers, lambda layer: layer.module, limits),
        "layers": [asdict(layer) | _cost([layer], total, limits) for layer in layers],
        "placement": engine.manifest["placement"],
    }


def _grouped(layers: list[Layer], key: Callable[[Layer], str], limits: Limits) -> list[Report]:
    groups, total = collections.defaultdict(list), sum(layer.us for layer in layers)
    for layer in layers:
        groups[key(layer)].append(layer)
    rows = [{"name": name, "layers": len(group)} | _cost(group, total, limits) for name, group in groups.items()]
    return sorted(rows, key=lambda row: -row["us"])


def _cost(layers: list[Layer], total: float, limits: Limits) -> Report:
    us, floor = sum(layer.us for layer in layers), sum(limits.floor_us(layer.flops, layer.bytes) for layer in layers)
    arithmetic = sum(limits.floor_us(layer.flops, 0) for layer in layers)
    limit = "compute" if arithmetic > floor / 2 else "bandwidth"
    return {"us": round(us, 1), "share": round(us / total, 4), "floor_us": round(floor, 1), "limit": limit}


def _step_ms(step: Callable[[], object], device: torch.device) -> float:
    """Back to back, so that the host's work overlaps the GPU's as it does in a loop."""
    wait, count, rounds = torch.get_device_module(device).synchronize, STEPS if device.type == "cuda" else 1, []
    for _ in range(3):
        wait(device)
        started = time.perf_counter()
        for _ in range(count):
            step()
        wait(device)
        rounds.append((time.perf_counter() - started) / count)
    return round(min(rounds) * 1e3, 3)


def _period_ms(engine: Engine, run: Callable[[], object]) -> float | None:
    """From the end of one call to the end of the next, on the GPU's clock."""
    events: list[torch.cuda.Event] = []

    def stamp(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = method(*args, **kwargs)
        events.append(torch.cuda.current_stream(engine.device).record_event(torch.cuda.Event(enable_timing=True)))
        return outputs

    if engine.device.type == "cuda":
        with observed(engine, "run", stamp):
            run()
        torch.cuda.synchronize(engine.device)
    return round(events[0].elapsed_time(events[-1]) / (len(events) - 1), 3) if len(events) > 1 else None
