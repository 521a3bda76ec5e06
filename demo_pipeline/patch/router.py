"""Finds, builds and proves the engine for each kind of call that a component receives."""

import copy
import functools
import logging
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from demo_pipeline.build.cache import Entry
from demo_pipeline.build.calibration import quantizable
from demo_pipeline.build.job import Job
from demo_pipeline.build.verify import QUANTIZED_TOLERANCE, tolerance_of, verify
from demo_pipeline.errors import BackendError, MismatchError, UnsupportedError
from demo_pipeline.export.call import Call, Result
from demo_pipeline.export.shapes import infer_shapes
from demo_pipeline.export.shortcuts import Shortcuts
from demo_pipeline.files import digest
from demo_pipeline.options import Options
from demo_pipeline.patch.reference import Reference
from demo_pipeline.patch.roles import Role
from demo_pipeline.patch.state import State, fingerprint
from demo_pipeline.recent import Recent
from demo_pipeline.runtime.engine import Engine

logger = logging.getLogger(__name__)
T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Route:
    engine: Engine
    result: Result
    error: float


class Router:
    def __init__(self, module: nn.Module, role: Role, options: Options) -> None:
        self.module, self.role, self.options = module, role, options
        self._routes: Recent[Hashable, Route | UnsupportedError] = Recent()
        self._blanks: Recent[Hashable, Any] = Recent()
        self._engines: weakref.WeakValueDictionary[tuple[Path, torch.device], Engine] = weakref.WeakValueDictionary()

    def find(self, state: State, call: Call) -> Route | None:
        route = self._routes.get(self._key(state, call))
        if isinstance(route, UnsupportedError):
            raise copy.copy(route)
        return route

    def load_ahead(self, state: State, weights: dict[str, Tensor], call: Call) -> Engine | None:
        """The cached engine that `add` will try first, and will find loaded for as long as the caller holds it."""
        if self.options.precisions or state.target.is_baked:  # their keys take a pass over the weights
            return None
        job = next(self._job(state, weights, call).alternatives())
        return self._load(job, state.device) if job.is_cached else None

    def add(self, state: State, weights: dict[str, Tensor], call: Call, reference: Reference) -> Route:
        """Take the first engine that gives PyTorch's result for this very call."""
        key, job = self._key(state, call), self._job(state, weights, call, reference)
        prove = functools.partial(self._prove, state, reference)
        try:
            try:
                if reference.overflowed:
                    raise MismatchError("it overflows fp16 in PyTorch too")
                route = self._first_success(prove, job)
            except MismatchError as error:
                if all(weight.dtype.itemsize != 2 for weight in weights.values()):
                    raise
                logger.warning("%s: %s; trying an engine that computes in fp32", job.name, error)
                route = self._first_success(prove, job.in_fp32())
        except UnsupportedError as error:
            self._routes.put(key, copy.copy(error))  # without its traceback, which holds the tensors
            raise
        self._routes.put(key, route)
        return route

    def _prove(self, state: State, reference: Reference, job: Job) -> Route:
        engine = self._load(job, state.device)
        state.bind(engine, job.weights)
        torch.cuda.empty_cache()  # so that PyTorch's scratch and the weights' old layout do not add to the engine's
        is_new, trials = "error" not in engine.manifest, [(job.call.tensors, reference.outputs)]
        # Every shape is checked when it is first seen. This one vouches for the range, to those who use `Engine`.
        if is_new and not state.adapters.names and (odd := reference.at_odd_size(job.shapes)):
            trials.insert(0, odd)
        limit = (
            QUANTIZED_TOLERANCE
            if job.shortcuts.precision
            else tolerance_of({each.dtype for each in job.weights.values()})
        )
        errors = []
        for feed, expected in trials:
            outputs = engine.run(feed, use_cuda_graph=self.options.use_cuda_graph)
            errors.append(verify([outputs[name] for name in expected], expected.values(), limit))
        if is_new:
            job.entry.amend(error=engine.manifest.setdefault("error", max(errors)))
        return Route(engine, reference.result, errors[-1])

    def prepare(self, state: State, weights: dict[str, Tensor], call: Call) -> Any:
        """Export or build, run nothing, and return zeros."""
        from demo_pipeline.export.trace import blank_result

        key = state.identity, call.key
        if self._blanks.get(key) is None:
            job = self._job(state, weights, call)
            self._first_success(Job.export if self.options.onnx_export_only else Job.build, job)
            self._blanks.put(key, blank_result(self.module, self.role.method, call))
        return self._blanks.get(key)

    def _key(self, state: State, call: Call) -> Hashable:
        return state.identity, state.edition, call.key

    def _job(self, state: State, weights: dict[str, Tensor], call: Call, reference: Reference | None = None) -> Job:
        role, options = self.role, self.options
        shapes = infer_shapes(call.tensors, options, role.pixels, role.is_denoiser)
        job = Job(role.name, self.module, role.method, state.architecture, weights, call, shapes, state.target)
        if not role.takes_shortcuts:
            return job
        if not (options.precisions and reference):
            return replace(job, shortcuts=Shortcuts(options.reuse))
        [precision] = options.precisions
        key = {"architecture": state.architecture, "precision": precision, "weights": digest(fingerprint(weights))}
        entry = Entry(Path(options.engine_dir), f"{role.name}_calibration", key)
        layers = quantizable(entry, self.module, precision, lambda: reference.run(call.tensors))
        return replace(job, shortcuts=Shortcuts(options.reuse, precision, layers))

    def _first_success(self, attempt: Callable[[Job], T], widest: Job) -> T:
        failure = None
        for job in widest.alternatives():
            if failure:
                logger.info("%s: %s; trying another engine", job.name, failure)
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
