"""Arranges a module's own parameters in memory so that a plan can read them by address, with no second copy."""

from collections.abc import Mapping

import torch
from torch import Tensor

from demo_pipeline.runtime.program import Weight


def arrange(weight: Weight, tensors: Mapping[str, Tensor]) -> Tensor:
    """One view of the weight's parameters. Their memory may move; their shapes and values stay."""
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
