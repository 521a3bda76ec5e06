"""LoRA as a change of weights: the engine reads a merged copy of each weight that an active adapter touches.

The base weights are never written, so taking an adapter off restores them exactly.
"""

import inspect
from collections.abc import Mapping
from typing import Any, cast

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from demo_pipeline.errors import UnsupportedError
from demo_pipeline.export.architecture import layers


def take_scale(bound: inspect.BoundArguments) -> float:
    """Remove the strength that diffusers passes along with the attention arguments; it belongs to the weights."""
    for name, value in bound.arguments.items():
        if name.endswith("attention_kwargs") and isinstance(value, dict):
            bound.arguments[name] = {key: item for key, item in value.items() if key != "scale"} or None
            return float(value.get("scale", 1.0))
    return 1.0


class Adapters:
    def __init__(self, module: nn.Module, spare: Mapping[str, Tensor]) -> None:
        """`spare` holds the last adapters' copies. Merging into the same memory keeps the captured graphs."""
        self.active: dict[str, tuple[Any, list[str]]] = {}
        self.merged: dict[str, Tensor] = {}
        for prefix, base, layer in layers(module):
            if layer and (names := _active_names(layer)):
                name, weight = prefix + "weight", cast(Tensor, base.weight)
                self.active[name] = layer, names
                fits = name in spare and _layout(spare[name]) == _layout(weight)
                self.merged[name] = spare[name] if fits else torch.empty_like(weight)
        self.names = frozenset(name for _, names in self.active.values() for name in names)

    def merge(self, scale: float) -> dict[str, Tensor]:
        """In place, so that captured graphs stay valid."""
        for name, (layer, names) in self.active.items():
            delta = sum(map(layer.get_delta_weight, names[1:]), layer.get_delta_weight(names[0]))
            torch.add(layer.get_base_layer().weight, delta, alpha=scale, out=self.merged[name])
        return self.merged


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _active_names(layer: Any) -> list[str]:
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as its own forward would
    if layer.disable_adapters or layer.merged:
        return []
    if not isinstance(layer, LoraLayer):
        raise UnsupportedError(f"it has a {type(layer).__module__} adapter: fuse that into the weights")
    names = [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]
    if any(name in layer.lora_variant or layer.lora_bias.get(name) for name in names):
        raise UnsupportedError("it has a DoRA adapter, or a LoRA with a bias: call fuse_lora() first")
    return names
