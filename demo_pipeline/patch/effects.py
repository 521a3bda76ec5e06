"""Finds out whether a call does anything besides returning its result, since an engine would not."""

import pickle
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from demo_pipeline.patch.watch import Watch


class Writes(TorchDispatchMode):
    """The memory that operations write to. Unlike version counters, this sees through `.data` and inference mode."""

    def __init__(self) -> None:
        super().__init__()
        self.storages: set[int] = set()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        parameters = function._schema.arguments
        given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | (kwargs or {})
        for parameter in parameters:
            if parameter.alias_info and parameter.alias_info.is_write:
                self.storages.update(_storages(tree_leaves(given.get(parameter.name))))
        return function(*args, **kwargs or {})


class Snapshot:
    """Everything that an object refers to, as it is now."""

    def __init__(self, subject: object) -> None:
        self.watch = Watch(subject)
        self.storages = _storages(self.watch.tensors)

    def has_changed(self, writes: Writes) -> bool:
        is_written = not writes.storages.isdisjoint(self.storages)
        return is_written or self.watch.has_changed() or _storages(self.watch.tensors) != self.storages


def host_random_state() -> bytes:
    """An export sees PyTorch's random numbers, but would take Python's and NumPy's for constants."""
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _storages(values: Iterable[object]) -> list[int]:
    dense = [value for value in values if isinstance(value, Tensor) and value.layout == torch.strided]
    return [tensor.untyped_storage().data_ptr() for tensor in dense if tensor.numel()]
