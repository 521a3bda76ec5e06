"""The layers that each backend runs for one plan, from that backend's own profiler."""

import copy
import json
import math
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from demo_pipeline.export.segment import NODE_PREFIX
from demo_pipeline.runtime import onnxruntime, tensorrt

RUNS = 3
CYCLES_A_LAYER = 100_000  # for the host to queue one
ITEM_SIZES = {"Half": 2, "FP16": 2, "BF": 2, "Int8": 1, "FP8": 1, "Bool": 1, "Int64": 8}
SIZES = ("activation_size", "parameter_size", "output_size")


class Timed(NamedTuple):
    name: str
    weight: float  # its time, relative to the plan's other layers
    nodes: list[int]  # of the segment, that it stands for
    size: int  # bytes read and written


def tensorrt_layers(plan: tensorrt.Plan, inputs: Sequence[Tensor]) -> list[Timed]:
    inspector, times = plan.engine.create_engine_inspector(), dict[str, float]()
    details = json.loads(inspector.get_engine_information(plan.trt.LayerInformationFormat.JSON))["Layers"]
    base: Any = plan.trt.IProfiler

    class Profiler(base):
        def report_layer_time(self, name: str, milliseconds: float) -> None:
            times[name] = min(milliseconds, times.get(name, math.inf))

    probe = copy.copy(plan)  # a context with a profiler waits for the GPU after each run
    probe.create_context(plan.config)
    probe.shapes, probe.context.profiler = None, (profiler := Profiler())  # noqa: F841  (the context does not keep it)
    for _ in range(RUNS):
        torch.cuda._sleep(CYCLES_A_LAYER * (len(details) + 10))  # or a layer's time would include its launch
        probe(*inputs)
        torch.cuda.synchronize()
    described = {layer["Name"]: layer for layer in details}
    return [
        Timed(name, ms, _nodes_in(layer.get("Metadata", "") + name), _bytes_of(layer))
        for name, ms in times.items()
        if (layer := described.get(name, {})).get("LayerType") not in ("NoOp", "signal", "wait", "shape_call")
    ]


def _bytes_of(layer: dict[str, Any]) -> int:
    def size(port: dict[str, Any]) -> int:
        kind = port.get("Datatype") or port.get("Format/Datatype", "")
        item = next((size for word, size in ITEM_SIZES.items() if word in kind), 4)
        return item * math.prod(max(1, side) for side in port["Dimensions"])

    return sum(map(size, layer.get("Inputs", []) + layer.get("Outputs", [])))


def onnxruntime_layers(path: Path, inputs: Sequence[Tensor]) -> list[Timed]:
    with tempfile.TemporaryDirectory() as scratch:
        plan = onnxruntime.Plan(path, Path(scratch, "profile"))
        for _ in range(RUNS):
            plan(*inputs)
        events = json.loads(Path(plan.session.end_profiling()).read_bytes())
    fastest = {event["name"]: event for event in sorted(events, key=lambda event: -event["dur"])}
    return [
        Timed(event["args"]["op_name"], event["dur"], _nodes_in(name), sum(int(event["args"][part]) for part in SIZES))
        for name, event in fastest.items()
        if name.endswith("_kernel_time")
    ]


def _nodes_in(text: str) -> list[int]:
    return list(map(int, re.findall(NODE_PREFIX + r"(\d+)", text)))
