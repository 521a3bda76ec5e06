"""A recorded call: the tensors that an engine takes, and the constants that it is specialised on."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from demo_pipeline.errors import UnsupportedError

CONSTANT_TYPES = (bool, int, float, str, torch.dtype, type(None))


class Call:
    def __init__(self, bound: inspect.BoundArguments) -> None:
        bound.apply_defaults()
        self.signature = bound.signature
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, str] = {}
        self.arguments = {name: _map(self._record, value, name) for name, value in bound.arguments.items()}

    def _record(self, name: str, value: Any) -> Any:
        # These change from step to step; as constants, each value would build an engine.
        if isinstance(value, float) or (name == "timestep" and isinstance(value, int)):
            value = torch.tensor(value)
        if isinstance(value, Tensor):
            self.tensors[name] = value
        elif isinstance(value, torch.Generator):
            return None  # a graph that draws random numbers is refused, so no engine needs one
        elif not isinstance(value, CONSTANT_TYPES):
            raise UnsupportedError(f"its argument {name} is a {type(value).__name__}")
        elif value is not None:
            self.constants[name] = repr(value)
        return value

    @property
    def key(self) -> Hashable:
        return (*[(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()], *self.constants.items())

    def apply(self, function: Callable[..., Any], tensors: Mapping[str, Tensor]) -> Any:
        """Make the same call, with other tensors."""
        bound = self.signature.bind_partial()
        bound.arguments.update({name: _map(tensors.get, value, name) for name, value in self.arguments.items()})
        return function(*bound.args, **bound.kwargs)


def _map(function: Callable[[str, Any], Any], value: Any, name: str) -> Any:
    if type(value) in (list, tuple, torch.Size):
        items = [_map(function, item, f"{name}.{index}") for index, item in enumerate(value)]
        return type(value)(items)
    if type(value) is dict:
        return {key: _map(function, item, f"{name}.{key}") for key, item in value.items()}
    return function(name, value)


class Result:
    """The structure of a call's result, which turns an engine's outputs back into what the caller expects."""

    def __init__(self, example: Any) -> None:
        leaves, self.spec = pytree.tree_flatten(example)
        self.names: list[str] = []
        self.makers: list[Callable[[Mapping[str, Tensor]], Any]] = [self._maker(leaf) for leaf in leaves]

    def _maker(self, leaf: Any) -> Callable[[Mapping[str, Tensor]], Any]:
        if isinstance(leaf, CONSTANT_TYPES):
            return lambda _: leaf
        name, kind = f"output_{len(self.names)}", type(leaf)
        self.names.append(name)
        if isinstance(leaf, Tensor):
            return lambda outputs: outputs[name]
        if isinstance(getattr(leaf, "parameters", None), Tensor):  # a VAE's posterior
            return lambda outputs: kind(outputs[name])
        raise UnsupportedError(f"it returns a {kind.__name__}")

    def tensors(self, result: Any) -> dict[str, Tensor]:
        leaves = [leaf for leaf in pytree.tree_leaves(result) if not isinstance(leaf, CONSTANT_TYPES)]
        return {name: getattr(leaf, "parameters", leaf) for name, leaf in zip(self.names, leaves, strict=True)}

    def assemble(self, outputs: Mapping[str, Tensor]) -> Any:
        return pytree.tree_unflatten([make(outputs) for make in self.makers], self.spec)
