"""Made-up inputs for an operation's kernels, and their first run, in which Triton and cuDNN compile."""

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from demo_pipeline.export.operation import Operand, Operation
from demo_pipeline.runtime.kernels import CANDIDATES, TritonKernel

LARGE = 2**24  # bytes of an input. The allocator would keep a block for each size of result
MINOR = 0.1  # the scale of biases and residuals, so that they do not hide a product's error


def warm_up(operations: Sequence[Operation], device: torch.device) -> None:
    """Triton compiles on other threads. PyTorch's kernels run on this one, for which alone it keeps cuDNN's plans."""
    torch.cuda.empty_cache()
    size = max(_bytes(operand) for operation in operations for operand in operation.operands)
    zeros = torch.zeros(size + -size % 8, dtype=torch.uint8, device=device)  # one block stands for every input

    def run(in_triton: bool) -> None:
        for operation in operations:
            inputs = [_view(zeros, each) for each in operation.operands]
            for kernel in CANDIDATES[operation.kind].values():
                if isinstance(kernel, TritonKernel) == in_triton:
                    with contextlib.suppress(Exception):  # it comes again when the kernel is timed, and is recorded
                        kernel(*inputs, **operation.attributes)
            if inputs[0].nbytes > LARGE:
                torch.cuda.empty_cache()

    with contextlib.suppress(ImportError):  # without Triton, there is nothing to overlap
        from demo_pipeline.runtime.triton_kernels.launching import only_compiling

        with only_compiling(device) as start_compilers:
            run(in_triton=True)
            start_compilers()
            run(in_triton=False)


def _bytes(operand: Operand) -> int:
    return math.prod(operand.shape) * getattr(torch, operand.dtype).itemsize


def _view(zeros: Tensor, operand: Operand) -> Tensor:
    return zeros.view(getattr(torch, operand.dtype)).as_strided(operand.shape, _blank(operand, "meta").stride())


def _blank(operand: Operand, device: torch.device | str) -> Tensor:
    layout = torch.channels_last if operand.channels_last else torch.contiguous_format
    return torch.empty(operand.shape, dtype=getattr(torch, operand.dtype), device=device, memory_format=layout)


def random_inputs(operation: Operation, device: torch.device) -> list[Tensor]:
    generator = torch.Generator(device).manual_seed(0)  # the user's seed is not ours to advance
    return [_random(operand, generator, 1 if at < 2 else MINOR) for at, operand in enumerate(operation.operands)]


def _random(operand: Operand, generator: torch.Generator, scale: float) -> Tensor:
    dtype, device = getattr(torch, operand.dtype), generator.device
    if dtype == torch.bool:
        return torch.rand(operand.shape, generator=generator, device=device) > 0.05
    if dtype.itemsize == 1:  # the levels of a quantised weight
        return torch.randint(-4, 5, operand.shape, generator=generator, device=device, dtype=torch.int8).to(dtype)
    # At a trained layer's scale, a product stays within fp16's range.
    spread = math.prod(operand.shape[1:]) ** -0.5 if operand.is_weight else 1
    return _blank(operand, device).normal_(std=scale * spread, generator=generator)
