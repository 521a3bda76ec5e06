"""A program's steps, run in order: one by one, or captured as a CUDA graph."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from demo_pipeline.runtime.cuda import Graph
from demo_pipeline.runtime.kernels import KERNELS
from demo_pipeline.runtime.program import Program, Step

Runner = Callable[..., list[Tensor]]


class Schedule:
    def __init__(self, program: Program, plans: Mapping[str, Runner], inputs: list[str]) -> None:
        self.steps, self.inputs, self.outputs = program.steps, inputs, program.outputs
        self.runners = [plans[step.plan] if step.plan else functools.partial(_run_kernel, step) for step in self.steps]
        self.graph: Graph | None = None
        self._last_reads = program.last_reads()

    def run(self, weights: dict[str, Tensor], feed: dict[str, Tensor]) -> list[Tensor]:
        values = weights | feed
        for step, run, spent in zip(self.steps, self.runners, self._last_reads, strict=True):
            values.update(zip(step.outputs, run(*[values[name] for name in step.inputs]), strict=True))
            for name in spent:
                del values[name]
        return [values[name] for name in self.outputs]


def _run_kernel(step: Step, *inputs: Tensor) -> list[Tensor]:
    return [KERNELS[str(step.kernel)](*inputs, **step.attributes)]


def fill(buffers: Mapping[str, Tensor], feed: Mapping[str, Tensor]) -> None:
    """Copy onto the GPU without waiting for it, in one launch where the tensors allow."""
    targets, sources = [], []
    for name, buffer in buffers.items():
        if (source := feed[name]).is_cuda and source.dtype == buffer.dtype:
            targets.append(buffer)
            sources.append(source)
        elif source.is_cpu and source.numel() == 1:  # such as a timestep: it travels as a kernel's argument
            buffer.fill_(source.item())
        else:
            buffer.copy_(source, non_blocking=not source.is_pinned())
    _copy_all(targets, sources)


def clones(tensors: list[Tensor]) -> list[Tensor]:
    _copy_all(copies := list(map(torch.empty_like, tensors)), tensors)
    return copies


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    if len(targets) > 1 and len({target.dtype for target in targets}) == 1:
        torch._foreach_copy_(targets, sources)
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
