"""Decides where each operation runs, by timing the candidates on this card."""

import contextvars
import functools
import logging
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.build import stopwatch
from demo_pipeline.build.compilers import compilers
from demo_pipeline.build.rehearsal import random_inputs, warm_up
from demo_pipeline.build.target import Target
from demo_pipeline.build.verify import tolerance_of, verify
from demo_pipeline.errors import root_cause
from demo_pipeline.export.graph import Choice
from demo_pipeline.export.operation import Operation
from demo_pipeline.export.rewrites import ENGINE
from demo_pipeline.files import digest
from demo_pipeline.runtime.cuda import Lane
from demo_pipeline.runtime.kernel_cache import KERNEL_CACHE
from demo_pipeline.runtime.kernels import CANDIDATES
from demo_pipeline.runtime.tensorrt import Plans

logger = logging.getLogger(__name__)

# For each form that an operation can take in an engine, a plan or the reason why there is none.
Forms = dict[str, Callable[..., list[Tensor]] | str]

_measured: dict[Hashable, dict[str, Any]] = {}  # engines of one process have many operations in common


class Placement:
    """Chooses a kernel or a form for each operation, and keeps each measurement for the manifest."""

    def __init__(self, target: Target, makes_pixels: bool) -> None:
        self.target, self.makes_pixels = target, makes_pixels
        self.setting = digest(target.key())
        self.records: list[dict[str, Any]] = []

    def __call__(self, operations: list[Operation]) -> dict[Operation, Choice]:
        if self.target.placement == "engine" or not operations:
            return {}
        if self.target.placement == "pytorch":
            return {operation: Choice(next(iter(CANDIDATES[operation.kind]))) for operation in operations}
        is_forced = self.target.options.is_forced
        if new := [operation for operation in operations if is_forced or self._key(operation) not in _measured]:
            self._measure(new)
        records = [_measured[self._key(operation)] for operation in operations]
        self.records += records
        return {
            operation: Choice(record["choice"], record["us"].get(record["choice"], math.inf))
            for operation, record in zip(operations, records, strict=True)
        }

    def _key(self, operation: Operation) -> Hashable:
        return self.setting, self.makes_pixels, operation.description, *operation.operands, operation.could_fuse

    def _measure(self, operations: list[Operation]) -> None:
        self.lane, started = Lane.on(self.target.device), time.perf_counter()
        # PyTorch explains at length why a kernel does not apply.
        with self.lane.after(None), warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(1) as background:
            building = background.submit(contextvars.copy_context().run, self._build, operations)
            warm_up(operations, self.lane.device)
            forms, compiled = building.result(), time.perf_counter()
            for operation in operations:
                _measured[self._key(operation)] = self._race(operation, forms[operation])
        seconds = compiled - started, time.perf_counter() - compiled
        logger.info("placed %d operations: %.1f s to compile, %.1f s to time", len(operations), *seconds)

    def _build(self, operations: list[Operation]) -> dict[Operation, Forms]:
        """Each form of each operation as a plan of its own."""
        target = self.target
        segments = {(operation, form): operation.alone(form) for operation in operations for form in operation.forms}
        with tempfile.TemporaryDirectory() as scratch, compilers() as pool:
            cache = Path(scratch, KERNEL_CACHE)  # not the engine's, which would carry the losers for ever
            paths = {Path(scratch, segment.name): segment for segment in segments.values()}
            failures = {path.name: str(error) for path, error in pool.build(paths, target, cache) if error}
            plans = Plans(target.backend, [path for path in paths if path.name not in failures], target.device, cache)
        built: Forms = {**plans.by_name, **failures}
        return {each: {form: built[segments[each, form].name] for form in each.forms} for each in operations}

    def _race(self, operation: Operation, forms: Forms) -> dict[str, Any]:
        torch.cuda.empty_cache()  # so that building takes no more memory than running
        inputs = random_inputs(operation, self.lane.device)
        kernels = {
            name: functools.partial(kernel, *inputs, **operation.attributes)
            for name, kernel in CANDIDATES[operation.kind].items()
        }
        expected = next(iter(kernels.values()))()
        # TensorRT adds some fp16 products in fp16. A decoder's error goes straight to the pixels, and it runs once.
        is_strict = self.makes_pixels and expected.dtype == torch.float16
        tolerance = torch.finfo(torch.float16).eps if is_strict else tolerance_of([expected.dtype])
        failures = {form: reason for form, reason in forms.items() if isinstance(reason, str)}
        plans = {form: functools.partial(_only_result, plan, inputs) for form, plan in forms.items() if callable(plan)}
        # A cut makes the next plan read and write a tensor that the engine might have fused away.
        copy = stopwatch.on_gpu(expected.clone, self.lane) if operation.could_fuse else 0
        times, launch = dict[str, float](), 0.0
        for name, run in (plans | kernels).items():
            try:
                verify([run()], [expected], tolerance)
                times[name] = stopwatch.on_gpu(run, self.lane)
            except Exception as error:  # each library has its own way to decline
                failures[name] = root_cause(error)
                continue
            if name in plans:
                launch = stopwatch.on_host(run)
            elif self.target.placement == "measured for replay":
                times[name] += copy
            else:  # the host launches the kernel and one more plan, and the GPU may have to wait for it
                times[name] = max(times[name] + copy, stopwatch.on_host(run) + launch)
        choice = min(times, key=times.__getitem__, default=ENGINE)
        rounded = {name: round(microseconds, 1) for name, microseconds in times.items()}
        return {"operation": operation.description, "choice": choice, "us": rounded, "failed": failures}


def _only_result(plan: Callable[..., list[Tensor]], inputs: list[Tensor]) -> Tensor:
    return plan(*inputs)[0]
