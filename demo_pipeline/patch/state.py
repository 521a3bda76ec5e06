"""A module as it stands at one moment: its architecture, and the weights that its engines should read."""

import operator
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from demo_pipeline.build.target import choose_target
from demo_pipeline.errors import UnsupportedError
from demo_pipeline.export.architecture import architecture, base_tensors, layers
from demo_pipeline.options import Options
from demo_pipeline.patch.lora import Adapters
from demo_pipeline.patch.watch import HOOKS, Watch, addresses
from demo_pipeline.runtime.engine import Engine

_version = operator.attrgetter("_version")


class State:
    def __init__(self, module: nn.Module, options: Options, previous: "State | None") -> None:
        self.tensors = base_tensors(module)
        self.adapters: Adapters
        self.obstacle: str | None = None
        self.identity: tuple[object, ...] = ()
        try:
            _check_supported(module, self.tensors)
            self.adapters = Adapters(module, previous.adapters.merged if previous and not previous.obstacle else {})
            self.architecture = architecture(module)
            self.target = choose_target(options, self.device)
            self.identity = (self.architecture, self.adapters.names, self.device)
        except UnsupportedError as error:
            self.obstacle = str(error)
        self.watch = Watch(module)
        self._addresses = addresses(self.tensors.values())
        self._counted = [tensor for tensor in self.tensors.values() if not tensor.is_inference()]
        self._bound: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._merged_for: object = None
        self._weights = self.tensors if self.obstacle else self.tensors | self.adapters.merged
        self.edition: Hashable = None  # changes when the weights have to be checked, or baked, again

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    def is_stale(self) -> bool:
        return self.watch.has_changed() or addresses(self.tensors.values()) != self._addresses

    def weights(self, scale: float, request: object) -> dict[str, Tensor]:
        """Edits through `.data` leave no trace, so adapters are merged afresh for each request, or call outside one."""
        if request is None or self._merged_for != (scale, request):
            self.adapters.merge(scale)
            for engine in self._bound:
                engine.requantize()
            self._merged_for = (scale, request)
            # A baked plan keeps the weights that it was built with, so any edit has to be noticed.
            is_baked = self.target.is_baked
            self.edition = fingerprint(self._weights) if is_baked else sum(map(_version, self._counted))
        return self._weights

    def bind(self, engine: Engine, weights: dict[str, Tensor]) -> None:
        if engine in self._bound:
            return
        before = addresses(weights.values())
        engine.bind(weights)
        if addresses(weights.values()) != before:  # arranged for this engine, away from the others
            self.release()
            self._addresses = addresses(self.tensors.values())
        self._bound.add(engine)

    def release(self) -> None:
        for engine in self._bound:
            engine.unbind()
        self._bound.clear()


def fingerprint(weights: dict[str, Tensor]) -> tuple[float, ...]:
    """Far cheaper than the cache's hash, which needs the weights on the host."""
    return tuple(torch.stack([tensor.sum(dtype=torch.float32) for tensor in weights.values()]).tolist())


def _check_supported(module: nn.Module, tensors: dict[str, Tensor]) -> None:
    if len({tensor.device for tensor in tensors.values()}) != 1 or any(tensor.is_meta for tensor in tensors.values()):
        raise UnsupportedError("its weights are not all on one device")
    if any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors.values()):
        raise UnsupportedError("another library has quantised or wrapped its weights")
    for prefix, layer, adapter in layers(module):
        registry = vars(layer).get("_diffusers_hook")
        if registry and registry.hooks:
            raise UnsupportedError(f"it has the diffusers hook {next(iter(registry.hooks))}")
        if layer is module:
            continue
        # transformers collects hidden states through hooks, which a trace does follow.
        hooks = [hook for each in (layer, adapter or layer) for kind in HOOKS for hook in vars(each)[kind].values()]
        foreign = [hook for hook in hooks if not getattr(hook, "__module__", "").startswith("transformers.")]
        forward = vars(layer).get("forward")
        if foreign or (forward and getattr(forward, "__func__", None) is not type(layer).forward):
            raise UnsupportedError(f"{prefix[:-1]} has a hook or a replaced forward, which an engine would skip")
    if getattr(module, "use_tiling", False):
        raise UnsupportedError("tiling is on")
