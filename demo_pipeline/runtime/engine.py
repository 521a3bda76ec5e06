"""`Engine`: one component's plans and kernels, run as one function."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.errors import BackendError, PipelineError
from demo_pipeline.runtime import onnxruntime, tensorrt
from demo_pipeline.runtime.cuda import Graph, Lane
from demo_pipeline.runtime.kernels import KERNELS
from demo_pipeline.runtime.program import FORMAT_VERSION, MANIFEST, Program, Step
from demo_pipeline.runtime.weights import arrange


class Engine:
    """Loads one folder of the engine directory. Unless its weights are baked, `bind` them before `infer`."""

    def __init__(self, folder: str | os.PathLike[str], device: torch.device | str | None = None) -> None:
        self.folder = Path(folder)
        self.manifest = json.loads((self.folder / MANIFEST).read_bytes())
        if self.manifest["format"] > FORMAT_VERSION:
            raise PipelineError(f"{folder} was built by a newer release of demo_pipeline")
        self.backend: str = self.manifest["key"]["backend"]
        self.program = Program.from_json(self.manifest["program"])
        self.dtypes: dict[str, torch.dtype] = {name: getattr(torch, kind) for name, kind in self.program.inputs.items()}
        self.replays = 0
        self._weights: dict[str, Tensor] = {}
        self._addresses: list[int] = []
        self._graph: Graph | None = None

        paths = sorted({self.folder / step.plan for step in self.program.steps if step.plan})
        plans: Mapping[str, Callable[..., list[Tensor]]]
        if self.backend == "onnxruntime":
            self.device = torch.device("cpu")
            plans = {path.name: onnxruntime.Plan(path) for path in paths}
        elif torch.cuda.is_available():
            self.device = torch.empty(0, device=device or "cuda").device
            self._lane = Lane.on(self.device)
            self._plans = tensorrt.Plans(self.backend, paths, self.device, self.folder / tensorrt.KERNEL_CACHE)
            plans = self._plans.by_name
        else:
            raise BackendError(f"{folder} holds {self.backend} plans, and there is no NVIDIA GPU to run them")
        runners = [
            plans[step.plan] if step.plan else functools.partial(_run_kernel, step) for step in self.program.steps
        ]
        self._schedule = list(zip(self.program.steps, runners, self.program.last_reads(), strict=True))

    def bind(self, weights: torch.nn.Module | Mapping[str, Tensor]) -> "Engine":
        """Read these weights, by address, from now on. Edits in place are seen; after a move, bind again."""
        if isinstance(weights, torch.nn.Module):
            weights = dict(weights.named_parameters(remove_duplicate=False)) | dict(
                weights.named_buffers("", True, False)
            )
        views = {name: arrange(weight, weights) for name, weight in self.program.weights.items()}
        for name, view in views.items():
            if (view.device, view.dtype) != (self.device, getattr(torch, self.program.weights[name].dtype)):
                raise ValueError(f"{name} is {view.dtype} on {view.device}, which is not what the engine was built for")
        addresses = [view.data_ptr() for view in views.values()]
        if addresses != self._addresses:
            self._graph = None
        self._weights, self._addresses = views, addresses
        return self

    def unbind(self) -> None:
        """Let go of the weights, so that their memory can be freed."""
        self._weights = {}

    @property
    def is_bound(self) -> bool:
        return len(self._weights) == len(self.program.weights)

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
        if self.device.type == "cpu":
            outputs = self._run(self._placed(feed))
        else:
            with self._lane.after(stream):
                outputs = self._replay(feed) if use_cuda_graph else self._run(self._placed(feed))
                self._plans.save_kernels()
        return dict(zip(self.program.outputs, outputs, strict=True))

    def _placed(self, feed: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: tensor.to(self.dtypes[name])
            if tensor.device == self.device
            else _fill(self._buffer(name, tensor), tensor)
            for name, tensor in feed.items()
        }

    def _buffer(self, name: str, like: Tensor) -> Tensor:
        return torch.empty(like.shape, dtype=self.dtypes[name], device=self.device)

    def _replay(self, feed: dict[str, Tensor]) -> list[Tensor]:
        if self._graph is None:
            if any(plan.varying for plan in self._plans.by_name.values()):
                raise ValueError("use_cuda_graph requires static dimensions, and this engine takes a range of shapes")
            self._graph = Graph(self._lane, {name: self._buffer(name, tensor) for name, tensor in feed.items()})
        graph = self._graph
        for name, tensor in feed.items():
            _fill(graph.inputs[name], tensor)
        self.replays += graph.warm
        return [output.clone() for output in graph(self._run)]

    def _run(self, feed: dict[str, Tensor]) -> list[Tensor]:
        values = self._weights | feed
        for step, run, spent in self._schedule:
            values.update(zip(step.outputs, run(*[values[name] for name in step.inputs]), strict=True))
            for name in spent:
                del values[name]
        return [values[name] for name in self.program.outputs]


def _run_kernel(step: Step, *inputs: Tensor) -> list[Tensor]:
    return [KERNELS[str(step.kernel)](*inputs, **step.attributes)]


def _fill(buffer: Tensor, source: Tensor) -> Tensor:
    # A host scalar, such as a timestep, travels as a kernel argument: a copy could wait for the GPU.
    if source.is_cpu and source.numel() == 1:
        return buffer.fill_(source.item())
    return buffer.copy_(source, non_blocking=not source.is_cpu or not source.is_pinned())
