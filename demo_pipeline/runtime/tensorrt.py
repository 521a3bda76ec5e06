"""Runs plans on TensorRT-RTX or standard TensorRT."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from demo_pipeline.errors import BackendError
from demo_pipeline.runtime import cuda
from demo_pipeline.runtime.kernel_cache import KernelCache
from demo_pipeline.runtime.library import Library, library

ALIGNMENT = 256
DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "FP8": torch.float8_e4m3fn,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


class Plan:
    """One loaded plan. A single context serves every step that uses it."""

    def __init__(self, library: Library, path: Path) -> None:
        self.check, self.trt = library.check, library.trt
        self.runtime = self.check(self.trt.Runtime(library.log), "start", BackendError)
        engine = self.runtime.deserialize_cuda_engine(path.read_bytes())
        self.engine = self.check(engine, f"load {path} on {torch.cuda.get_device_name()}", BackendError)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.dtypes = {name: DTYPES[engine.get_tensor_dtype(name).name] for name in names}
        self.inputs = [name for name in names if engine.get_tensor_mode(name) == self.trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.ports = self.inputs + self.outputs
        is_linear = [engine.get_tensor_format(name) == self.trt.TensorFormat.LINEAR for name in self.ports]
        self.layouts = [torch.contiguous_format if linear else torch.channels_last for linear in is_linear]
        self.declared = [tuple(engine.get_tensor_shape(name)) for name in self.inputs]
        self.varying = [name for name, shape in zip(self.inputs, self.declared, strict=True) if -1 in shape]
        self.shapes: list[torch.Size] | None = None
        self.scratch_size: int | None = None
        self.has_new_kernels = True

    def create_context(self, config: Any) -> None:
        self.config = config  # the context does not keep it alive
        self.context = self.check(self.engine.create_execution_context(config), "compile a plan's kernels")

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        inputs = tuple(map(_addressable, inputs, self.layouts))
        if (shapes := [tensor.shape for tensor in inputs]) != self.shapes:
            self._resize(shapes)
        outputs = [
            torch.empty(shape, dtype=dtype, device="cuda", memory_format=layout)
            for shape, dtype, layout in self.results
        ]
        addresses = map(Tensor.data_ptr, (*inputs, *outputs))
        self.check(all(map(self.context.set_tensor_address, self.ports, addresses)), "bind a tensor")
        if self.scratch_size is None:
            self.scratch_size = self._measure_scratch()
        # PyTorch's allocator hands the same blocks to each plan in turn, which is how scratch memory is shared.
        scratch = torch.empty(self.scratch_size, dtype=torch.uint8, device="cuda")
        self.context.set_device_memory(scratch.data_ptr(), self.scratch_size)
        stream = torch._C._cuda_getCurrentRawStream(scratch.get_device())  # current_stream builds an object each time
        self.check(self.context.execute_async_v3(stream), "run a plan")
        return outputs

    def _resize(self, shapes: list[torch.Size]) -> None:
        self.shapes = None
        if self.engine.num_optimization_profiles > 1:  # the first is tuned for one shape, the second takes the range
            usual = [tuple(self.engine.get_tensor_profile_shape(name, 0)[0]) for name in self.varying]
            profile = int(usual != [shapes[self.inputs.index(name)] for name in self.varying])
            stream = torch.cuda.current_stream().cuda_stream
            self.check(self.context.set_optimization_profile_async(profile, stream), "change its profile")
        for name, declared, shape in zip(self.inputs, self.declared, shapes, strict=True):
            if declared != shape:
                self.check(self.context.set_input_shape(name, tuple(shape)), f"take {name} as {tuple(shape)}")
        try:
            fits = not self.context.infer_shapes()
        except RuntimeError:
            fits = False
        self.check(fits, "run a plan at these shapes")
        self.results = [
            (tuple(self.context.get_tensor_shape(name)), self.dtypes[name], layout)
            for name, layout in zip(self.outputs, self.layouts[len(self.inputs) :], strict=True)
        ]
        self.check(all(size >= 0 for shape, _, _ in self.results for size in shape), "size an output in advance")
        self.scratch_size = None
        self.shapes, self.has_new_kernels = shapes, True

    def _measure_scratch(self) -> int:
        largest = self.engine.device_memory_size_v2
        needed = self.context.update_device_memory_size_for_shapes() if self.varying else largest
        return max(ALIGNMENT, needed or largest)


def _addressable(tensor: Tensor, layout: torch.memory_format) -> Tensor:
    if tensor.is_contiguous(memory_format=layout) and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=layout)


class Plans:
    """An engine's plans, and the kernels that TensorRT-RTX has compiled for them."""

    def __init__(self, backend: str, paths: Sequence[Path], device: torch.device, cache: Path) -> None:
        tensorrt = library(backend)
        self.kernels = KernelCache(tensorrt, cache) if tensorrt.is_rtx else None
        user_managed = tensorrt.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        with torch.cuda.device(device):
            cuda.call("cudaSetDevice", device.index)
            self.by_name = {path.name: Plan(tensorrt, path) for path in paths}
            for plan in self.by_name.values():
                plan.create_context(self.kernels.config_for(plan.engine) if self.kernels else user_managed)

    def save_kernels(self) -> None:
        """Call after a run: a dynamic plan compiles when it first meets a shape."""
        plans = self.by_name.values()
        if self.kernels and any(plan.has_new_kernels for plan in plans):
            for plan in plans:
                plan.has_new_kernels = False
            self.kernels.save()
