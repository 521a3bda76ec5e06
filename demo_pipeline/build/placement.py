"""Decides where each operation runs, by timing the candidates on this card."""

import contextlib
import functools
import logging
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.build.plans import build_plan
from demo_pipeline.build.precompile import load_compiled
from demo_pipeline.build.target import Target
from demo_pipeline.build.verify import tolerance_of, verify
from demo_pipeline.errors import UnsupportedError, root_cause
from demo_pipeline.export.operation import Operand, Operation
from demo_pipeline.runtime.cuda import Graph, Lane
from demo_pipeline.runtime.kernels import CANDIDATES
from demo_pipeline.runtime.tensorrt import KERNEL_CACHE

logger = logging.getLogger(__name__)

ENGINE = "engine"
CALLS = 8
REPLAYS = 5


class Placement:
    """Names the kernel for each operation to cut out, and keeps each measurement for the manifest."""

    def __init__(self, target: Target, folder: Path, makes_pixels: bool) -> None:
        self.target, self.folder, self.makes_pixels = target, folder, makes_pixels
        self.records: list[dict[str, Any]] = []

    def __call__(self, operations: list[Operation]) -> dict[Operation, str]:
        if self.target.placement == "engine" or not operations:
            return {}
        if self.target.placement == "pytorch":
            return {operation: next(iter(CANDIDATES[operation.kind])) for operation in operations}
        self.lane, started = Lane.on(self.target.device), time.perf_counter()
        # PyTorch explains at length why a kernel does not apply.
        with self.lane.after(None), warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as background:
            building = background.submit(self._build, operations)
            for operation in operations:
                self._compile_kernels(operation)
            plans, compiled = building.result(), time.perf_counter()
            choices = {operation: self._choose(operation, plans[operation]) for operation in operations}
        seconds = compiled - started, time.perf_counter() - compiled
        logger.info("placed %d operations: %.1f s to compile, %.1f s to time", len(operations), *seconds)
        return {operation: choice for operation, choice in choices.items() if choice != ENGINE}

    def _build(self, operations: list[Operation]) -> dict[Operation, Callable[..., list[Tensor]] | str]:
        """Each operation as a plan of its own, or the reason why it cannot be one."""
        with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(self.target.builders) as pool:

            def write(operation: Operation) -> Path | str:
                segment = operation.alone()
                try:
                    (path := Path(scratch, segment.name)).write_bytes(build_plan(segment, self.target))
                except UnsupportedError as error:
                    return str(error)
                return path

            built = dict(zip(operations, pool.map(write, operations), strict=True))
            paths = [path for path in built.values() if isinstance(path, Path)]
            # The engine will reuse the kernels that are compiled here.
            plans = load_compiled(paths, self.target, self.folder / KERNEL_CACHE)
        return {each: plans.by_name[path.name] if isinstance(path, Path) else path for each, path in built.items()}

    def _kernels(self, operation: Operation) -> tuple[list[Tensor], dict[str, Callable[[], Tensor]]]:
        """Random inputs, and each kernel's call on them."""
        torch.cuda.empty_cache()  # so that building takes no more memory than running
        generator = torch.Generator(self.lane.device).manual_seed(0)  # the user's seed is not ours to advance
        inputs = [_random(operand, generator) for operand in operation.operands]
        kernels = CANDIDATES[operation.kind].items()
        return inputs, {name: functools.partial(kernel, *inputs, **operation.attributes) for name, kernel in kernels}

    def _compile_kernels(self, operation: Operation) -> None:
        """Triton and cuDNN compile on first use, which can happen while the plans do."""
        for run in self._kernels(operation)[1].values():
            with contextlib.suppress(Exception):  # it will fail again when it is timed, and be recorded then
                run()

    def _choose(self, operation: Operation, plan: Callable[..., list[Tensor]] | str) -> str:
        inputs, runs = self._kernels(operation)
        expected = next(iter(runs.values()))()
        # TensorRT adds some fp16 products in fp16. A decoder's error goes straight to the pixels, and it runs once.
        is_strict = self.makes_pixels and expected.dtype == torch.float16
        tolerance = torch.finfo(torch.float16).eps if is_strict else tolerance_of([expected.dtype])
        failures, launch = {}, 0.0
        if isinstance(plan, str):
            failures[ENGINE] = plan
        else:
            runs = {ENGINE: lambda: plan(*inputs)[0]} | runs
        # A cut makes the neighbouring plans write and read a tensor that they might have fused away.
        copy, times = self._on_gpu(expected.clone), {}
        for name, run in runs.items():
            try:
                verify([run()], [expected], tolerance)
                times[name] = self._on_gpu(run)
            except Exception as error:  # each library has its own way to decline
                failures[name] = root_cause(error)
                continue
            if name == ENGINE:
                launch = _on_host(run)
            elif self.target.placement == "measured for replay":
                times[name] += copy
            else:  # the host launches the kernel and one more plan, and the GPU may have to wait for it
                times[name] = max(times[name] + copy, _on_host(run) + launch)
        choice = min(times, key=times.__getitem__, default=ENGINE)
        rounded = {name: round(microseconds, 1) for name, microseconds in times.items()}
        self.records.append({"operation": operation.description, "choice": choice, "us": rounded, "failed": failures})
        return choice

    def _on_gpu(self, run: Callable[[], Tensor]) -> float:
        """Microseconds a call. The best replay counts, since other programs may be using the card."""

        def repeat(_: object) -> list[Tensor]:
            for _ in range(CALLS):
                run()
            return []

        graph = Graph(self.lane, {}, torch.cuda.MemPool())  # the engines' pool would keep this memory
        events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 2)]
        for event in events:
            graph(repeat)
            event.record()
        self.lane.stream.synchronize()
        # The first two calls warm up and capture.
        return min(map(torch.cuda.Event.elapsed_time, events[1:], events[2:])) * 1e3 / CALLS


def _on_host(run: Callable[[], Tensor]) -> float:
    return min(timeit.repeat(run, number=1, repeat=CALLS)) * 1e6


def _random(operand: Operand, generator: torch.Generator) -> Tensor:
    if operand.dtype == "bool":
        return torch.rand(operand.shape, generator=generator, device=generator.device) > 0.05
    layout = torch.channels_last if operand.channels_last else torch.contiguous_format
    blank = torch.empty(
        operand.shape, dtype=getattr(torch, operand.dtype), device=generator.device, memory_format=layout
    )
    return blank.normal_(generator=generator)
