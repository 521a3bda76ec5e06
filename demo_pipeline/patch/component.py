"""One method of one module, served by engines wherever they have proved to match PyTorch."""

import contextlib
import inspect
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.models.embeddings import Timesteps
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from demo_pipeline.errors import BuildError, PipelineError, UnsupportedError
from demo_pipeline.export.call import Call
from demo_pipeline.options import Options
from demo_pipeline.patch import lora, request
from demo_pipeline.patch.methods import Patch, find_patch
from demo_pipeline.patch.reference import Reference
from demo_pipeline.patch.roles import Role
from demo_pipeline.patch.router import Route, Router
from demo_pipeline.patch.state import State
from demo_pipeline.patch.thrift import thrift
from demo_pipeline.runtime.engine import Engine

logger = logging.getLogger(__name__)


@dataclass
class Status:
    """Where a component's latest call ran, and how many calls have run where."""

    runs_on: str | None = None  # a backend or "pytorch"; None before the first call
    reason: str | None = None  # for running in PyTorch
    engine: Engine | None = None
    error: float | None = None  # the engine's, against PyTorch, in relative L2
    engine_calls: int = 0
    pytorch_calls: int = 0
    build_failed: bool = False  # as opposed to a call that no engine could serve


class Component:
    def __init__(self, module: nn.Module, role: Role, options: Options) -> None:
        self.module, self.role, self.options = module, role, options
        self.status = Status()
        self.router = Router(module, role, options)
        self._state: State | None = None
        self._lock = threading.RLock()
        self._route: Route | None = None  # of the latest call
        self._warned: set[str] = set()
        self.patch = Patch(module, role.method, self)
        self._mover = Patch(module, "_apply", self._move)

    def remove(self) -> None:
        self._forget()
        self._mover.remove()
        self.patch.remove()

    def _move(self, *args: Any, **kwargs: Any) -> Any:
        """Behind `.to()` and offloading: a bound engine would keep the old memory alive."""
        self._forget()
        return self._mover.original(*args, **kwargs)

    def _forget(self) -> None:
        if self._state:
            self._state.release()
        self._state = self._route = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hook = vars(self.module).get("_hf_hook")
        if hook and self.role.method != "forward":
            hook.pre_forward(self.module)  # offloading wraps only `forward`
        bound = self.patch.__signature__.bind(*args, **kwargs)
        with self._lock, self._nvtx_range():
            try:
                result = self._run_engine(bound)
            except UnsupportedError as error:
                if self.options.only_prepares:
                    raise PipelineError(f"{self.role.name}: {error}") from error
                self._note_fallback(error)
                result = self._run_pytorch(args, kwargs)
        if scope := request.current.get():
            scope.note(self.role.name, result)
        return result

    def _nvtx_range(self) -> Any:
        wanted = self.options.nvtx_profile and torch.cuda.is_available()
        return torch.cuda.nvtx.range(self.role.name) if wanted else contextlib.nullcontext()

    def _run_engine(self, bound: inspect.BoundArguments) -> Any:
        scope = request.current.get()
        state = self._state if self._state and self._is_reusing(scope) else self._current_state()
        given = inspect.BoundArguments(bound.signature, dict(bound.arguments))
        scale = lora.take_scale(bound)
        call = self._record(bound, state)
        with torch.inference_mode(False), torch.no_grad():
            weights = state.weights(scale, scope)
            if scope and self.options.only_prepares:
                return self.router.prepare(state, weights, call)
            route = self.router.find(state, call)
            if route is None:
                with thrift(state.device, self.role), ThreadPoolExecutor(1) as background:
                    # Held, but never asked for its result: any error comes again in `add`.
                    _loading = background.submit(self.router.load_ahead, state, weights, call)
                    torch.cuda.empty_cache()  # what earlier builds left in the allocator
                    expected = self._run_pytorch(given.args, given.kwargs)
                # Some modules set attributes when they first run.
                state = self._current_state()
                weights = state.weights(scale, scope)
                try:
                    reference = Reference(self.module, self.role.method, self.patch.original, call, expected)
                    route = self.router.add(state, weights, call, reference)
                except UnsupportedError as error:  # running it again could draw other random numbers
                    self._note_fallback(error)
                    return expected
            state.bind(engine := route.engine, weights)
            self._route = route

            def infer(kept: dict[str, Tensor]) -> dict[str, Tensor]:
                return engine.run(call.tensors | kept, use_cuda_graph=self.options.use_cuda_graph)

            reuse = scope.reuse if scope and engine.kept else None
            outputs = reuse.run(route, engine.kept, infer) if reuse else infer({})
        status = self.status
        status.runs_on, status.reason, status.build_failed = route.engine.backend, None, False
        status.engine, status.error = route.engine, route.error
        status.engine_calls += 1
        return route.result.assemble(outputs)

    def _is_reusing(self, scope: request.Request | None) -> bool:
        """Such a step is over sooner than the module can be inspected, and mostly repeats an earlier one anyway."""
        return bool(scope and scope.reuse and scope.reuse.is_reusing(self._route))

    def _current_state(self) -> State:
        if self._state is None or self._state.is_stale():
            previous = self._state
            self._forget()
            with torch.inference_mode(False):
                self._state = State(self.module, self.options, previous)
        if self._state.obstacle:
            raise UnsupportedError(self._state.obstacle)
        return self._state

    def _record(self, bound: inspect.BoundArguments, state: State) -> Call:
        if self.patch.previous:
            raise UnsupportedError(f"its {self.role.method} method had been replaced")
        if torch.is_autocast_enabled(state.device.type):
            raise UnsupportedError("autocast is on; load the pipeline in 16 bits instead")
        call = Call(bound)
        if torch.is_grad_enabled():
            tensors = [*call.tensors.values(), *self.module.parameters()]
            if any(tensor.requires_grad for tensor in tensors):
                raise UnsupportedError("the call records gradients; make it under torch.no_grad()")
        # This embedding starts by converting to fp32, so one engine can serve whole and fractional timesteps.
        if "timestep" in call.tensors and isinstance(getattr(self.module, "time_proj", None), Timesteps):
            call.tensors["timestep"] = call.tensors["timestep"].float()
        return call

    def _run_pytorch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # This also copies the containers, which some models empty.
        device = next(self.module.parameters()).device
        args, kwargs = pytree.tree_map_only(
            Tensor, lambda t: t.to(device) if device.type == "cuda" else t, (args, kwargs)
        )
        return self.patch.original(*args, **kwargs)

    def _note_fallback(self, cause: Exception) -> None:
        if (reason := str(cause)) not in self._warned:
            self._warned.add(reason)
            logger.warning("%s stays in PyTorch: %s", self.role.name, reason)
        status = self.status
        status.runs_on, status.reason, status.engine, status.error = "pytorch", reason, None, None
        status.build_failed = isinstance(cause, BuildError)
        status.pytorch_calls += 1


def find_component(module: nn.Module, method: str) -> Component | None:
    patch = find_patch(module, method)
    return patch.replacement if patch and isinstance(patch.replacement, Component) else None
