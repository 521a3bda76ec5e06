"""Arranges a module's own parameters in memory so that a plan can read them by address, with no second copy."""

import weakref
from collections.abc import Hashable, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from demo_pipeline.runtime import quantization
from demo_pipeline.runtime.program import Weight


class QuantizedCopy:
    """A matrix in 8 bits, shared by all the engines that read it."""

    _copies: ClassVar["weakref.WeakValueDictionary[Hashable, QuantizedCopy]"] = weakref.WeakValueDictionary()

    def __init__(self, matrix: Tensor, dtype: torch.dtype) -> None:
        self.matrix = matrix
        self.levels, self.scales = quantization.blank(matrix, dtype)

    @classmethod
    def of(cls, matrix: Tensor, dtype: torch.dtype) -> "QuantizedCopy":
        key = matrix.data_ptr(), matrix.shape, dtype
        return cls._copies.get(key) or cls._copies.setdefault(key, cls(matrix, dtype))

    def refresh(self) -> None:
        quantization.quantize(self.matrix, self.levels, self.scales)


def arrange(
    weights: Mapping[str, Weight], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], list[QuantizedCopy]]:
    """One view for each weight. The parameters' memory may move; their shapes and values stay."""
    views = {name: _view(weight, tensors) for name, weight in weights.items()}
    copies = {
        views[name].data_ptr(): QuantizedCopy.of(views[name], getattr(torch, weight.dtype))
        for name, weight in weights.items()
        if weight.quantized == "levels"
    }
    for name, weight in weights.items():
        if weight.quantized:
            views[name] = getattr(copies[views[name].data_ptr()], weight.quantized)
    return views, list(copies.values())


def _view(weight: Weight, tensors: Mapping[str, Tensor]) -> Tensor:
    parts = [tensors[name] for name in weight.parameters]
    if len(parts) > 1:
        return _stack(parts)
    [part] = parts
    part.data = part.data.contiguous(
        memory_format=torch.channels_last if weight.channels_last else torch.contiguous_format
    )
    return part.data


def _stack(parts: list[Tensor]) -> Tensor:
    first, rows = parts[0].data, [len(part) for part in parts]
    end = first.data_ptr()
    for part in parts:
        shares_storage = part.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not (shares_storage and part.data_ptr() == end and part.is_contiguous()):
            break
        end += part.nbytes
    else:
        return first.as_strided((sum(rows), *first.shape[1:]), first.stride())
    stacked = torch.cat([part.data for part in parts])
    for part, view in zip(parts, stacked.split(rows), strict=True):
        part.data = view
    return stacked
