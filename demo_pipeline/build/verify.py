"""Compares an engine's results with PyTorch's."""

from collections.abc import Iterable

import torch
from torch import Tensor

from demo_pipeline.errors import MismatchError, UnsupportedError

# Both sides round, each in its own way. fp32 leaves room for TF32, which both use on a GPU.
TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-2, torch.float16: 3e-2, torch.bfloat16: 1e-1}
QUANTIZED_TOLERANCE = 0.2


def relative_error(actual: Tensor, expected: Tensor) -> float:
    dtype = torch.promote_types(expected.dtype, torch.float32)
    difference, size = (torch.linalg.vector_norm(each, dtype=dtype) for each in (actual - expected, expected))
    return float(difference / size.clamp(min=1e-12))


def tolerance_of(dtypes: Iterable[torch.dtype]) -> float:
    """That of the coarsest."""
    return max(TOLERANCES.get(dtype, 0) for dtype in (*dtypes, torch.float32))


def verify(actual: Iterable[Tensor], expected: Iterable[Tensor], tolerance: float) -> float:
    """The largest relative L2 error, if it is within the tolerance."""
    worst = 0.0
    for ours, theirs in zip(actual, expected, strict=True):
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise UnsupportedError(
                f"the engine gave {ours.dtype} {[*ours.shape]}, not {theirs.dtype} {[*theirs.shape]}"
            )
        error = relative_error(ours, theirs) if ours.dtype in TOLERANCES else float(not ours.equal(theirs))
        if not error <= tolerance:  # NaN fails too
            raise MismatchError(f"the engine differs from PyTorch by {error:.2g}, and the limit is {tolerance:.2g}")
        worst = max(worst, error)
    return worst
