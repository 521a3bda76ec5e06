"""A recorded call: the tensors that an engine takes, and the constants that it is specialised on."""

import inspect
import operator
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from demo_pipeline.errors import UnsupportedError

CONSTANT_TYPES = (bool, int, float, str, torch.dtype, type(None))
Maker = Callable[[Mapping[str, Tensor]], Any]


class Call:
    def __init__(self, bound: inspect.BoundArguments) -> None:
        if len(bound.arguments) < len(bound.signature.parameters):
            bound.apply_defaults()
        self.signature = bound.signature
        self.tensors: dict[str, Tensor] = {}
        self.constants: dict[str, str] = {}
        self._layout: list[object] = []  # a result often takes the form of an argument, such as a list or a tuple
        self.arguments = {name: self._record(name, value) for name, value in bound.arguments.items()}

    def _record(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            self.tensors[name] = value
        elif value is None or isinstance(value, torch.Generator):
            return None  # a graph that draws random numbers is refused, so no engine needs a generator
        elif isinstance(value, float) or (name == "timestep" and isinstance(value, int)):
            # These change from step to step; as constants, each value would build an engine.
            value = self.tensors[name] = torch.tensor(value)
        elif isinstance(value, CONSTANT_TYPES):
            self.constants[name] = repr(value)
        elif _is_container(value):
            self._layout.append((name, type(value), len(value)))
            return _map_items(self._record, name, value)
        else:
            raise UnsupportedError(f"its argument {name} is a {type(value).__name__}")
        return value

    @property
    def key(self) -> Hashable:
        tensors = [(name, tensor.shape, tensor.dtype) for name, tensor in self.tensors.items()]
        return (*tensors, *self.constants.items(), *self._layout)

    def apply(self, function: Callable[..., Any], tensors: Mapping[str, Tensor]) -> Any:
        """Make the same call, with other tensors."""

        def substitute(name: str, value: Any) -> Any:
            return _map_items(substitute, name, value) if _is_container(value) else tensors.get(name, value)

        bound = self.signature.bind_partial()
        bound.arguments.update({name: substitute(name, value) for name, value in self.arguments.items()})
        return function(*bound.args, **bound.kwargs)


def _is_container(value: Any) -> bool:
    return type(value) in (list, tuple, dict, torch.Size) or (isinstance(value, tuple) and hasattr(value, "_make"))


def _map_items(function: Callable[[str, Any], Any], name: str, container: Any) -> Any:
    kind = type(container)
    if kind is dict:
        return {key: function(f"{name}.{key}", item) for key, item in container.items()}
    items = [function(f"{name}.{index}", item) for index, item in enumerate(container)]
    return kind(items) if kind in (list, tuple, torch.Size) else kind._make(items)


class Result:
    """The structure of a call's result, which turns an engine's outputs back into what the caller expects."""

    def __init__(self, example: Any) -> None:
        self.names: list[str] = []
        self.assemble = self._maker(example)

    def _maker(self, example: Any) -> Maker:
        """Worked out once, since PyTorch's own unflattening takes longer than launching a small graph."""
        if (kind := type(example)) in (list, tuple):
            makers = [self._maker(item) for item in example]
            return lambda outputs: kind([make(outputs) for make in makers])
        leaves, spec = pytree.tree_flatten(example)
        makers = [self._leaf_maker(leaf) for leaf in leaves]
        return makers[0] if spec.is_leaf() else lambda outputs: spec.unflatten([make(outputs) for make in makers])

    def _leaf_maker(self, leaf: Any) -> Maker:
        if isinstance(leaf, CONSTANT_TYPES):
            return lambda _: leaf
        name, kind = f"output_{len(self.names)}", type(leaf)
        self.names.append(name)
        if isinstance(leaf, Tensor):
            return operator.itemgetter(name)
        if isinstance(getattr(leaf, "parameters", None), Tensor):  # a VAE's posterior
            return lambda outputs: kind(outputs[name])
        raise UnsupportedError(f"it returns a {kind.__name__}")

    def tensors(self, result: Any) -> dict[str, Tensor]:
        leaves = [leaf for leaf in pytree.tree_leaves(result) if not isinstance(leaf, CONSTANT_TYPES)]
        return {name: getattr(leaf, "parameters", leaf) for name, leaf in zip(self.names, leaves, strict=True)}
