"""A component for code that we know nothing about, which may keep state or change what it is given."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from demo_pipeline.errors import UnsupportedError
from demo_pipeline.options import Options
from demo_pipeline.patch import request
from demo_pipeline.patch.component import Component
from demo_pipeline.patch.effects import Snapshot, Writes, host_random_state
from demo_pipeline.patch.roles import Role

# Calls in a row that find no engine ready. A loop that gets this far would go on building for ever.
PATIENCE = 16
NEVER_REPEATS = (
    f"{PATIENCE} calls in a row each needed a new engine; keep shapes fixed, and pass changing integers as tensors"
)


class _Refusal(Exception):
    """Carries PyTorch's result past the building of an engine. Making the call again would repeat its effects."""

    def __init__(self, reason: str, result: Any) -> None:
        super().__init__(reason)
        self.result = result


class WaryComponent(Component):
    """Each new kind of call runs in PyTorch first, which is the time to see whether an engine could stand in."""

    def __init__(self, module: nn.Module, role: Role, options: Options) -> None:
        super().__init__(module, role, options)
        self._misses = 0
        self._cause = NEVER_REPEATS  # of the latest miss
        self._is_inference = False
        self._is_observing = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.options.only_prepares:
            return self._prepare(args, kwargs)
        bound = self.patch.__signature__.bind(*args, **kwargs)
        with self._lock, self._nvtx_range():
            if self._is_observing:  # forward has called itself, as some do to supply a first state
                return self.patch.original(*args, **kwargs)
            misses, self._is_inference = self._misses, torch.is_inference_mode_enabled()
            try:
                if misses >= PATIENCE:
                    raise UnsupportedError(self._cause)
                result = self._run_engine(bound)
            except _Refusal as refusal:
                self._note_fallback(refusal)
                return refusal.result
            except UnsupportedError as error:
                self._note_fallback(error)
                args, kwargs = self._placed(args, kwargs)
                return self.patch.original(*args, **kwargs)
            if self._misses == misses:
                self._misses = 0
            return result

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = request.current.set(request.Request())
        try:
            with torch.no_grad():
                return super().__call__(*args, **kwargs)
        finally:
            request.current.reset(token)

    def _run_pytorch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The run that an engine is checked against."""
        args, kwargs = self._placed(args, kwargs)
        module, arguments = Snapshot(self.module), Snapshot((args, kwargs))
        generators, self._is_observing = host_random_state(), True
        try:
            with torch.inference_mode(self._is_inference), torch.no_grad(), Writes() as writes:
                result = self.patch.original(*args, **kwargs)
        finally:
            self._is_observing = False
        self._misses += 1
        if module.has_changed(writes):
            self._cause = "the call changes the module; pass state in and return it instead, and call eval()"
        elif arguments.has_changed(writes):
            self._cause = "the call changes its arguments; return new ones instead"
        elif host_random_state() != generators:
            self._cause = "it draws random numbers"
        elif _holds((args, kwargs), float) and _holds(result, float | int):
            self._cause = "it takes a float and returns a Python number, which an engine would freeze"
        else:
            self._cause = NEVER_REPEATS
            return result
        raise _Refusal(self._cause, result)

    def _placed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """On the module's GPU, as an engine would put them. An argument that is already there is not copied."""
        device = next(self.module.parameters()).device

        def place(value: Any) -> Any:
            if device.type == "cuda" and pytree.tree_any_only(Tensor, lambda tensor: tensor.device != device, value):
                return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
            return value

        return tuple(map(place, args)), {name: place(value) for name, value in kwargs.items()}


def _holds(tree: Any, kind: Any) -> bool:
    return any(isinstance(leaf, kind) for leaf in pytree.tree_leaves(tree))
