"""Notices when a module changes. Cheap enough to ask at every step, since callbacks can change one in mid-run."""

import operator
import types
from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

from diffusers.hooks import HookRegistry
from numpy import ndarray
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from demo_pipeline.patch.methods import Patch

HOOKS = ("_forward_hooks", "_forward_pre_hooks")
ADAPTER_SETTINGS = {"_active_adapter", "merged_adapters", "scaling", *HOOKS}
CONTENTS = {"_modules", "_parameters", "_buffers", *HOOKS}
# An offloaded module's `forward` carries a copy of our patch's attributes, call counts included.
UNWATCHED = {name for name in vars(nn.Module()) if name not in CONTENTS} | {"_hf_hook", "forward"}

_version = operator.attrgetter("_version")


class Watch:
    """Remembers every object that the module refers to, down to processors' and adapters' settings."""

    def __init__(self, module: object) -> None:
        self.collections: list[Any] = []
        self.tensors: list[Tensor] = []
        self.arrays: list[ndarray] = []
        buffers: set[int] = set()
        seen: set[int] = set()
        pending: list[Any] = [module]
        while pending:
            item = pending.pop()
            if id(item) in seen or isinstance(item, str | int | float):
                continue
            seen.add(id(item))
            if isinstance(item, nn.Module):
                buffers.update(map(id, item._buffers.values()))
            if isinstance(item, Tensor):
                self.tensors.append(item)
            elif isinstance(item, ndarray):
                self.arrays.append(item)
            elif isinstance(item, dict):
                self.collections.append(item.values() if item else item)  # so many views would set off the collector
                pending += (value for name, value in item.items() if name not in UNWATCHED)
            elif isinstance(item, list | set | tuple | deque):
                if not isinstance(item, tuple):
                    self.collections.append(item)
                pending += item
            elif isinstance(item, BaseTunerLayer):  # its matrices are read afresh at each merge
                self.collections.append(vars(item).values())
                pending += (value for name, value in vars(item).items() if name in ADAPTER_SETTINGS)
                pending.append(item.get_base_layer())
            elif isinstance(item, HookRegistry):  # what its hooks remember changes at every step
                self.collections.append(item.hooks.values())
            elif _holds_settings(item):
                pending.append(vars(item))
        # Most are empty tables of hooks, which are quicker to check apart.
        self.empty = [collection for collection in self.collections if not collection]
        self.collections = [collection for collection in self.collections if collection]
        self.lengths = list(map(len, self.collections))
        self.items = list(chain.from_iterable(self.collections))
        # An engine reads parameters and buffers by address. It holds a copy of any other tensor, so edits count.
        self.constants = [
            tensor
            for tensor in self.tensors
            if not (isinstance(tensor, nn.Parameter) or id(tensor) in buffers or tensor.is_inference())
        ]
        self.edits = self._edits()

    def _edits(self) -> list[object]:
        return [*map(_version, self.constants), *map(ndarray.tobytes, self.arrays)]

    def has_changed(self) -> bool:
        if any(self.empty) or list(map(len, self.collections)) != self.lengths or self._edits() != self.edits:
            return True
        return not all(map(operator.is_, chain.from_iterable(self.collections), self.items))


def _holds_settings(item: Any) -> bool:
    return hasattr(item, "__dict__") and not isinstance(item, type | types.ModuleType | types.FunctionType | Patch)


def addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
