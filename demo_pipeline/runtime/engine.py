"""`Engine`: one component's plans and kernels, run as one function."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.errors import BackendError, PipelineError
from demo_pipeline.runtime import tensorrt
from demo_pipeline.runtime.cuda import Graph, Lane
from demo_pipeline.runtime.kernel_cache import KERNEL_CACHE
from demo_pipeline.runtime.manifest import FORMAT_VERSION, MANIFEST, damaged_files, read_manifest
from demo_pipeline.runtime.program import Program
from demo_pipeline.runtime.schedule import Runner, Schedule, clones, fill
from demo_pipeline.runtime.weights import QuantizedCopy, arrange


class Engine:
    """Loads one folder of the engine directory. Unless its weights are baked, `bind` them before `infer`."""

    def __init__(self, folder: str | os.PathLike[str], device: torch.device | str | None = None) -> None:
        self.folder = Path(folder)
        self.manifest = _checked_manifest(self.folder)
        self.backend: str = self.manifest["key"]["backend"]
        self.program = Program.from_json(self.manifest["program"])
        self.dtypes: dict[str, torch.dtype] = {name: getattr(torch, kind) for name, kind in self.program.inputs.items()}
        self.replays = 0
        self._weights: dict[str, Tensor] = {}
        self._addresses: list[int] = []
        self._quantized: list[QuantizedCopy] = []

        paths = sorted({self.folder / step.plan for step in self.program.steps if step.plan})
        plans: Mapping[str, Runner]
        if self.backend == "onnxruntime":
            from demo_pipeline.runtime import onnxruntime

            self.device = torch.device("cpu")
            plans = {path.name: onnxruntime.Plan(path) for path in paths}
        elif torch.cuda.is_available():
            self.device = torch.empty(0, device=device or "cuda").device
            self._lane = Lane.on(self.device)
            self._plans = tensorrt.Plans(self.backend, paths, self.device, self.folder / KERNEL_CACHE)
            plans = self._plans.by_name
        else:
            raise BackendError(f"{folder} holds {self.backend} plans, and there is no NVIDIA GPU to run them")
        self.kept = self.program.kept
        self.whole = Schedule(self.program, plans, [*self.dtypes])
        self._resumed = Schedule(self.program.resumed(), plans, [*self.dtypes, *self.kept]) if self.kept else self.whole

    def bind(self, weights: torch.nn.Module | Mapping[str, Tensor]) -> "Engine":
        """Read these weights, by address, from now on. Edits in place are seen; after a move, bind again."""
        if isinstance(weights, torch.nn.Module):
            weights = dict(weights.named_parameters(remove_duplicate=False)) | dict(
                weights.named_buffers("", True, False)
            )
        views, self._quantized = arrange(self.program.weights, weights)
        for name, view in views.items():
            if (view.device, view.dtype) != (self.device, getattr(torch, self.program.weights[name].dtype)):
                raise ValueError(f"{name} is {view.dtype} on {view.device}, which is not what the engine was built for")
        addresses = [view.data_ptr() for view in views.values()]
        for graph in (self.whole.graph, self._resumed.graph):
            if graph and addresses != self._addresses:
                graph.drop()
        self._weights, self._addresses = views, addresses
        self.requantize()
        return self

    def requantize(self) -> None:
        """Bring the 8-bit copies of the weights, if it has any, up to date after an edit."""
        for copy in self._quantized:
            copy.refresh()

    def unbind(self) -> None:
        """Let go of the weights, so that their memory can be freed."""
        self._weights, self._quantized = {}, []

    @property
    def is_bound(self) -> bool:
        return len(self._weights) == len(self.program.weights)

    @property
    def can_replay(self) -> bool:
        """As a CUDA graph."""
        return self.device.type == "cuda" and not any(plan.varying for plan in self._plans.by_name.values())

    @torch.inference_mode(False)
    @torch.no_grad()
    def infer(
        self, feed_dict: Mapping[str, Any], stream: Any = None, use_cuda_graph: bool = False
    ) -> dict[str, Tensor]:
        """Queue one run behind the work on `stream` (default: the current one) and return without waiting.

        The caller owns the results. `use_cuda_graph` needs static shapes: the first call warms up, the second
        captures, and from then on each call replays. The CPU backend has neither streams nor graphs.
        """
        if missing := self.dtypes.keys() - feed_dict.keys():
            raise ValueError(f"the feed lacks {', '.join(sorted(missing))}")
        if not self.is_bound:
            raise ValueError("this engine takes its weights as inputs: call bind(module) first")
        feed = {name: torch.as_tensor(feed_dict[name]).detach() for name in self.dtypes}
        for name, shape in self.program.shapes.items():  # a copy into a graph's buffer would broadcast a wrong one
            given = list(feed[name].shape)
            if len(given) != len(shape) or any(size not in (None, at) for size, at in zip(shape, given, strict=True)):
                raise ValueError(f"{name} has the shape {given}, and the engine takes {shape}")
        return self.run(feed, stream, use_cuda_graph)

    def run(self, feed: Mapping[str, Tensor], stream: Any = None, use_cuda_graph: bool = False) -> dict[str, Tensor]:
        """`infer` without its checks. A feed that holds an earlier run's kept values skips the steps that made them."""
        schedule = self._resumed if self.kept and self.kept[0] in feed else self.whole
        if self.device.type == "cpu":
            outputs = schedule.run(self._weights, self._placed(schedule, feed))
        else:
            with self._lane.lock:
                outputs = self._run_on_gpu(schedule, feed, stream, use_cuda_graph)
        return dict(zip(schedule.outputs, outputs, strict=True))

    def _run_on_gpu(self, schedule: Schedule, feed: Mapping[str, Tensor], stream: Any, graphed: bool) -> list[Tensor]:
        if graphed and schedule.graph and schedule.graph.executable is not None:
            self.replays += 1
            with self._lane.turn(stream) as handle:
                fill(schedule.graph.inputs, feed)
                return clones(schedule.graph.launch(handle))
        with self._lane.after(stream):
            outputs = (
                self._capture(schedule, feed) if graphed else schedule.run(self._weights, self._placed(schedule, feed))
            )
            self._plans.save_kernels()
        return outputs

    def _placed(self, schedule: Schedule, feed: Mapping[str, Tensor]) -> dict[str, Tensor]:
        here = {name: feed[name] for name in schedule.inputs if feed[name].device == self.device}
        buffers = {name: self._buffer(name, feed[name]) for name in schedule.inputs if name not in here}
        fill(buffers, feed)
        return {name: tensor.to(self.dtypes.get(name, tensor.dtype)) for name, tensor in here.items()} | buffers

    def _buffer(self, name: str, like: Tensor) -> Tensor:
        if name in self.kept:
            return torch.empty_like(like)
        return torch.empty(like.shape, dtype=self.dtypes[name], device=self.device)

    def _capture(self, schedule: Schedule, feed: Mapping[str, Tensor]) -> list[Tensor]:
        if schedule.graph is None:
            if not self.can_replay:
                raise ValueError("use_cuda_graph requires static dimensions, and this engine takes a range of shapes")
            schedule.graph = Graph(self._lane, {name: self._buffer(name, feed[name]) for name in schedule.inputs})
        fill(schedule.graph.inputs, feed)
        self.replays += schedule.graph.warm
        return clones(schedule.graph(functools.partial(schedule.run, self._weights)))


def _checked_manifest(folder: Path) -> dict[str, Any]:
    if not (manifest := read_manifest(folder)):
        raise PipelineError(f"{folder} holds no engine: its {MANIFEST} is missing or damaged")
    if manifest["format"] > FORMAT_VERSION:
        raise PipelineError(f"{folder} was built by a newer release of demo_pipeline")
    if "program" not in manifest:
        raise PipelineError(f"{folder} holds no engine, but a graph or a calibration")
    if damaged := damaged_files(folder, manifest):
        raise PipelineError(f"{folder} is damaged: {', '.join(damaged)} is not as it was written")
    return manifest
