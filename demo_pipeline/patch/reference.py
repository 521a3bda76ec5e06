"""What PyTorch makes of a call, for an engine to be held to."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from demo_pipeline.errors import UnsupportedError
from demo_pipeline.export.call import Call, Result
from demo_pipeline.export.shapes import Shapes


class Reference:
    def __init__(self, module: nn.Module, method: str, original: Callable[..., Any], call: Call, result: Any) -> None:
        self.original, self.call, self.device = original, call, next(module.parameters()).device
        self.result = Result(result)
        self.outputs = self.result.tensors(result)
        self.overflowed = not _is_finite(self.outputs)
        if self.overflowed and any(weight.dtype == torch.float16 for weight in module.parameters()):
            wide = {
                name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in call.tensors.items()
            }
            exact = self.run(wide, getattr(nn.Module.float(copy.deepcopy(module)), method))
            self.outputs = {name: exact[name].to(output.dtype) for name, output in self.outputs.items()}
        if not _is_finite(self.outputs):
            raise UnsupportedError("PyTorch's own result is not finite, so no engine can be checked against it")

    def run(self, tensors: Mapping[str, Tensor], method: Callable[..., Any] | None = None) -> dict[str, Tensor]:
        placed = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        return self.result.tensors(self.call.apply(method or self.original, placed))

    def at_odd_size(self, shapes: Shapes) -> tuple[dict[str, Tensor], dict[str, Tensor]] | None:
        """The recorded inputs, cropped or tiled to an odd size inside the range, and PyTorch's result for them."""
        sides = {name: bounds for name, bounds in shapes.ranges.items() if name in ("height", "width")}
        if not sides or self.overflowed:
            return None
        odd = {name: min((low + 2 * at + 1) | 1, high) for at, (name, (low, high)) in enumerate(sides.items())}
        feed = {name: _resized(self.call.tensors[name], shape) for name, shape in shapes.at(odd).items()}
        try:
            outputs = self.run(feed)
        except (RuntimeError, ValueError):  # the model itself takes no such size
            return None
        return (feed, outputs) if _is_finite(outputs) else None


def _is_finite(tensors: Mapping[str, Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in tensors.values())


def _resized(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return tensor
