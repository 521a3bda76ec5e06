"""Runs plans on TensorRT-RTX or standard TensorRT."""

import functools
import importlib
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from demo_pipeline.errors import BackendError, UnsupportedError
from demo_pipeline.files import write_atomically
from demo_pipeline.runtime import cuda

logger = logging.getLogger(__name__)
T = TypeVar("T")

ALIGNMENT = 256
KERNEL_CACHE = "kernels.cache"
DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


class Library:
    """One of the two TensorRT modules, and the errors that it has logged on each thread."""

    def __init__(self, backend: str) -> None:
        try:
            self.trt: Any = importlib.import_module(backend.replace("-", "_"))
        except ImportError as error:
            extra = "[tensorrt]" if backend == "tensorrt" else ""
            raise BackendError(f"{backend} is not installed ({error}): run pip install '.{extra}'") from error
        self.backend, self.is_rtx = backend, backend == "tensorrt-rtx"
        self._errors = errors = threading.local()
        base: Any = self.trt.ILogger

        class Log(base):
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.ERROR):
                    vars(errors).setdefault("first", message)
                if int(severity) <= int(base.WARNING):
                    logger.debug("%s: %s", backend, message)

        self.log = Log()

    def first_error(self) -> str:
        return vars(self._errors).pop("first", "it gave no reason")

    def check(self, result: T, action: str, error: type[Exception] = UnsupportedError) -> T:
        """TensorRT reports failure as False or None, and the cause in its log."""
        if result is None or result is False:
            raise error(f"{self.backend} could not {action}: {self.first_error()}")
        return result


library = functools.cache(Library)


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

    def __init__(
        self, backend: str, paths: Sequence[Path], device: torch.device, cache: Path, compiled: Sequence[bytes] = ()
    ) -> None:
        """`compiled` holds further kernel caches, to merge with the file."""
        self.library, self.cache_path = library(backend), cache
        self.saved = cache.read_bytes() if cache.exists() else b""
        self.kernels: Any = None
        with torch.cuda.device(device):
            cuda.call("cudaSetDevice", device.index)
            self.by_name = {path.name: Plan(self.library, path) for path in paths}
            for plan in self.by_name.values():
                plan.create_context(self._config(plan, compiled))

    def _config(self, plan: Plan, compiled: Sequence[bytes]) -> Any:
        trt, check = self.library.trt, self.library.check
        if not self.library.is_rtx:
            return trt.ExecutionContextAllocationStrategy.USER_MANAGED
        config = check(plan.engine.create_runtime_config(), "configure a plan")
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # Lazy specialisation swaps kernels in mid-run, which would change the image from one call to the next.
        config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        if self.kernels is None:
            self.kernels = check(config.create_runtime_cache(), "create a kernel cache")
            if self.saved and not self.kernels.deserialize(self.saved):
                logger.info("replacing %s: %s", self.cache_path, self.library.first_error())
                self.saved = b""
            for kernels in compiled:
                check(self.kernels.deserialize(kernels), "merge compiled kernels")
        check(config.set_runtime_cache(self.kernels), "attach a kernel cache")
        return config

    def save_kernels(self) -> None:
        """Call after a run: a dynamic plan compiles when it first meets a shape."""
        plans = self.by_name.values()
        if not (self.kernels and any(plan.has_new_kernels for plan in plans)):
            return
        for plan in plans:
            plan.has_new_kernels = False
        kernels = bytes(self.library.check(self.kernels.serialize(), "serialise its kernel cache"))
        if len(kernels) != len(self.saved):
            self.saved = kernels
            try:
                write_atomically(self.cache_path, kernels)
            except OSError as error:  # a read-only engine folder still runs
                logger.info("compiled kernels were not saved: %s", error)
