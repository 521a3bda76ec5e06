"""Times each layer of an engine, and traces it back to the operation and module that it came from."""

import copy
import functools
import json
from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from torch import Tensor

from demo_pipeline.build.stopwatch import microseconds
from demo_pipeline.build.writers import ORIGINS
from demo_pipeline.export.work import KINDS, OTHER, Origin
from demo_pipeline.profiling import backends
from demo_pipeline.profiling.backends import Timed
from demo_pipeline.runtime import tensorrt
from demo_pipeline.runtime.engine import Engine
from demo_pipeline.runtime.program import Step
from demo_pipeline.runtime.schedule import Runner

HEAVIEST_FIRST = [*KINDS, OTHER]


@dataclass
class Layer:
    name: str
    module: str
    kind: str
    runs_on: str  # the backend, or the kernel
    us: float
    flops: int
    bytes: int


def time_layers(engine: Engine, feed: Mapping[str, Tensor]) -> list[Layer]:
    """Each step is timed alone, and a plan's time is shared among its layers as the backend's profiler finds it."""
    stored = json.loads((engine.folder / ORIGINS).read_bytes())
    origins = [Origin(*fields) for fields in stored["origins"]]
    layers: list[tuple[Layer, Origin]] = []
    known: dict[Hashable, tuple[float, list[Timed]]] = {}

    def measure(step: Step, run: Runner, members: list[int], *inputs: Tensor) -> list[Tensor]:
        key = step.plan, step.kernel, str(step.attributes), *(tensor.shape for tensor in inputs)
        if key not in known:
            known[key] = microseconds(lambda: run(*inputs), engine.device), _parts(engine, step, run, inputs)
        us, parts = known[key]
        total = sum(part.weight for part in parts) or 1
        for part in parts:
            candidates = [origins[members[node]] for node in part.nodes] or [Origin("", OTHER)]
            origin = min(candidates, key=lambda each: (HEAVIEST_FIRST.index(each.kind), not each.module))
            runs_on, share = step.kernel or engine.backend, us * part.weight / total
            layers.append((Layer(part.name, origin.module, origin.kind, runs_on, share, 0, part.size), origin))
        return run(*inputs)

    probe = copy.copy(engine)
    probe.whole = schedule = copy.copy(engine.whole)
    steps = zip(schedule.steps, schedule.runners, stored["steps"], strict=True)
    schedule.runners = [functools.partial(measure, *each) for each in steps]
    Engine.run(probe, feed)  # not through any patch of the original
    # An operation's least work counts once, for the longest of its layers.
    longest = {origin: layer for layer, origin in sorted(layers, key=lambda each: each[0].us)}
    for layer, origin in layers:
        if origin.bytes:
            layer.flops, layer.bytes = (origin.flops, origin.bytes) if longest[origin] is layer else (0, 0)
    return [layer for layer, _ in layers]


def _parts(engine: Engine, step: Step, run: Runner, inputs: tuple[Tensor, ...]) -> list[Timed]:
    if step.plan is None:
        return [Timed(str(step.kernel), 1, [0], 0)]
    if isinstance(run, tensorrt.Plan):
        return backends.tensorrt_layers(run, inputs)
    return backends.onnxruntime_layers(engine.folder / step.plan, inputs)
