"""Finds, builds and proves the engine for each kind of call that a component receives."""

import logging
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from demo_pipeline.build.builder import Job
from demo_pipeline.build.target import choose_target
from demo_pipeline.build.verify import tolerance_of, verify
from demo_pipeline.errors import BackendError, UnsupportedError
from demo_pipeline.export.call import Call, Result
from demo_pipeline.export.shapes import infer_shapes
from demo_pipeline.export.trace import blank_result
from demo_pipeline.options import Options
from demo_pipeline.patch.roles import Role
from demo_pipeline.patch.state import State
from demo_pipeline.recent import Recent
from demo_pipeline.runtime.engine import Engine

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True)
class Route:
    engine: Engine
    result: Result
    error: float


class Router:
    def __init__(self, module: nn.Module, role: Role, options: Options) -> None:
        self.module, self.role, self.options = module, role, options
        self._routes: Recent[Hashable, Route | str] = Recent()  # a string is the reason for having none
        self._blanks: Recent[Hashable, Any] = Recent()
        self._engines: weakref.WeakValueDictionary[tuple[Path, torch.device], Engine] = weakref.WeakValueDictionary()
        self._sums: tuple[object, Hashable] = (None, None)

    def find(self, state: State, weights: dict[str, Tensor], call: Call) -> Route | None:
        route = self._routes.get(self._key(state, weights, call))
        if isinstance(route, str):
            raise UnsupportedError(route)
        return route

    def add(self, state: State, weights: dict[str, Tensor], call: Call, expected: Any) -> Route:
        """Take the first engine that gives `expected`, PyTorch's result for this very call."""
        result = Result(expected)
        references = result.tensors(expected)
        if not all(tensor.isfinite().all() for tensor in references.values()):
            raise UnsupportedError("PyTorch's own result is not finite, so no engine can be checked against it")

        def prove(job: Job) -> Route:
            engine = self._load(job, state.device)
            state.bind(engine, weights)
            torch.cuda.empty_cache()  # so that PyTorch's scratch and the weights' old layout do not add to the engine's
            outputs = engine.infer(call.tensors, use_cuda_graph=self.options.use_cuda_graph)
            limit = tolerance_of({tensor.dtype for tensor in weights.values()})
            return Route(engine, result, verify([outputs[name] for name in references], references.values(), limit))

        key = self._key(state, weights, call)
        try:
            route = self._first_success(prove, state, weights, call)
        except UnsupportedError as error:
            self._routes.put(key, str(error))
            raise
        self._routes.put(key, route)
        return route

    def prepare(self, state: State, weights: dict[str, Tensor], call: Call) -> Any:
        """Export or build, run nothing, and return zeros."""
        key = state.identity, call.key
        if self._blanks.get(key) is None:
            self._first_success(Job.export if self.options.onnx_export_only else Job.build, state, weights, call)
            self._blanks.put(key, blank_result(self.module, self.role.method, call))
        return self._blanks.get(key)

    def _key(self, state: State, weights: dict[str, Tensor], call: Call) -> Hashable:
        if state.merged_for is not self._sums[0]:
            # A baked plan keeps the weights that it was built with, so an edit has to be noticed.
            is_baked = choose_target(self.options, state.device).is_baked
            self._sums = state.merged_for, _fingerprint(weights) if is_baked else None
        return state.identity, self._sums[1], call.key

    def _first_success(self, attempt: Callable[[Job], T], state: State, weights: dict[str, Tensor], call: Call) -> T:
        role, target = self.role, choose_target(self.options, state.device)
        shapes = infer_shapes(call.tensors, self.options, role.pixels, role.is_denoiser)
        widest = Job(role.name, self.module, role.method, state.architecture, weights, call, shapes, target)
        failure = None
        for job in widest.alternatives():
            if failure:
                logger.info("%s: %s; trying another engine", role.name, failure)
            try:
                return attempt(job)
            except UnsupportedError as error:
                failure = error
        assert failure
        raise failure

    def _load(self, job: Job, device: torch.device) -> Engine:
        place = job.entry.folder, device
        try:
            return self._engines.get(place) or self._engines.setdefault(place, Engine(job.build(), device))
        except BackendError as error:
            if job.target.device == device:
                raise
            raise UnsupportedError(f"a plan that was built with no GPU does not suit this one: {error}") from error


def _fingerprint(weights: dict[str, Tensor]) -> Hashable:
    """Far cheaper than the cache's hash, which needs the weights on the host."""
    return tuple(torch.stack([tensor.sum(dtype=torch.float32) for tensor in weights.values()]).tolist())
