"""A module without its weights and adapters: as a digest for the cache, and as a hollow copy to trace."""

import copy
import enum
import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from demo_pipeline.files import digest

LIBRARIES = ("torch", "diffusers", "transformers", "builtins", "abc", "typing", "collections")
# What we, diffusers and its offloading attach to a component.
ATTACHMENTS = {"forward", "encode", "decode", "_apply", "_old_forward", "_hf_hook", "_diffusers_hook"}
# Where a checkpoint came from and what has been done to it, none of which changes what it computes.
BOOKKEEPING = (vars(nn.Module()).keys() - {"training"}) | {
    "_class_name",
    "_commit_hash",
    "_diffusers_version",
    "_flat_weight_refs",
    "_flat_weights",
    "_hf_peft_config_loaded",
    "_is_hf_initialized",
    "_name_or_path",
    "_output_capturing_hooks_installed",
    "_safe_fusing",
    "_use_default_values",
    "_use_kernels",
    "_weight_conversions",
    "architectures",
    "hf_device_map",
    "lora_scale",
    "name_or_path",
    "peft_config",
    "transformers_version",
}


def layers(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module, Any]]:
    """Each submodule under the name it has without adapters, and the adapter that wraps it, if any."""
    adapter: Any = module if isinstance(module, BaseTunerLayer) else None
    module = adapter.get_base_layer() if adapter else module
    yield name, module, adapter
    for child_name, child in module._modules.items():
        if child is not None:
            yield from layers(child, f"{name}{child_name}.")


def base_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {prefix + name: tensor for prefix, layer, _ in layers(module) for name, tensor in _own_tensors(layer)}


def _own_tensors(layer: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in (layer._parameters | layer._buffers).items() if tensor is not None]


def skeleton(module: nn.Module) -> nn.Module:
    """A copy on the CPU whose weights are never written, so that they take address space and no memory."""
    memo: dict[int, Any] = {}
    for _, layer, _ in layers(module):
        for _, tensor in _own_tensors(layer):
            hollow = torch.empty(tensor.shape, dtype=tensor.dtype)
            memo[id(tensor)] = nn.Parameter(hollow, False) if isinstance(tensor, nn.Parameter) else hollow
        memo |= {id(value): value.detach().cpu() for value in vars(layer).values() if isinstance(value, Tensor)}
    for _, layer, adapter in layers(module):
        if adapter:
            memo[id(adapter)] = copy.deepcopy(layer, memo)
    bare = object.__new__(type(module))
    vars(bare).update({name: value for name, value in vars(module).items() if name not in ATTACHMENTS})
    vars(bare).update({name: value for name, value in vars(nn.Module()).items() if "hooks" in name})
    return copy.deepcopy(bare, memo)


def architecture(module: nn.Module) -> str:
    """Equal for two modules that compute the same function of their weights."""
    first_names: dict[int, str] = {}  # tied weights are one input
    return digest(
        [
            [
                prefix,
                _describe(type(layer)),
                _describe({name: value for name, value in vars(layer).items() if name not in ATTACHMENTS}),
                [
                    [name, str(tensor.dtype), tensor.shape, first_names.setdefault(id(tensor), prefix + name)]
                    for name, tensor in sorted(_own_tensors(layer), key=lambda entry: entry[0])
                ],
            ]
            for prefix, layer, _ in layers(module)
        ]
    )


def tensor_digest(tensor: Tensor) -> str:
    return digest(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _describe(value: Any, depth: int = 8) -> Any:
    describe = functools.partial(_describe, depth=depth - 1)
    if isinstance(value, enum.Enum | torch.dtype | bytes):
        return str(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        return [value.shape, tensor_digest(value)]
    if isinstance(value, np.ndarray | np.generic):
        return [value.shape, str(value.dtype), digest(value.tobytes())]
    if isinstance(value, type):
        return _describe_class(value)  # type: ignore[arg-type]
    if isinstance(value, nn.Module | types.ModuleType) or not depth:
        return type(value).__name__
    if isinstance(value, dict):
        return {str(name): describe(item) for name, item in value.items() if name not in BOOKKEEPING}
    if isinstance(value, list | tuple | deque):
        return [describe(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, types.CodeType):
        return describe([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, types.FunctionType):
        return describe([value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]])
    if isinstance(value, functools.partial):
        return describe([value.func, value.args, value.keywords])
    return [_describe(type(value)), getattr(value, "__name__", None), describe(getattr(value, "__dict__", None))]


@functools.lru_cache(1024)
def _describe_class(kind: Any) -> Any:
    """The cache key holds the libraries' versions. Other classes can be edited, so their code counts."""
    custom = [base for base in kind.__mro__ if base.__module__.partition(".")[0] not in LIBRARIES]
    methods = [getattr(member, "__code__", None) for base in custom for member in vars(base).values()]
    return [kind.__module__, kind.__qualname__, _describe([code for code in methods if code])]
