"""Which runtime the engines are for, and how they are arranged for it."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import torch

from demo_pipeline.errors import BackendError, OptionError
from demo_pipeline.options import BAKED_REWRITES, CPU_REWRITES, REWRITES, Options
from demo_pipeline.runtime.library import library

ANY_GPU = "any"
FP8_CAPABILITY = (8, 9)


@dataclass(frozen=True)
class Target:
    backend: str
    device: torch.device
    options: Options
    in_fp32: bool = False  # the second try at a model that 16 bits get wrong

    @property
    def is_tensorrt(self) -> bool:
        return self.backend != "onnxruntime"

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_baked(self) -> bool:
        """Standard TensorRT defaults to the one arrangement that it is known to run."""
        if self.options.weights != "auto":
            return self.options.weights == "baked"
        options = self.options
        is_cut = options.placement == "pytorch" or options.fast or options.precisions
        return self.backend == "tensorrt" and not options.low_vram and not is_cut

    @property
    def rewrites(self) -> list[str]:
        if self.in_fp32:
            return ["full_precision"]
        wanted = CPU_REWRITES if not self.is_tensorrt else BAKED_REWRITES if self.is_baked else REWRITES
        return [name for name in wanted if name not in self.options.disable]

    @property
    def placement(self) -> str:
        options = self.options
        if self.is_baked or self.in_fp32 or (options.placement == "measured" and not self.has_gpu):
            return "engine"
        # Whether or not the graph is on, so that turning it on runs the very same engine.
        can_replay = options.build_static_batch and not options.build_dynamic_shape and not options.low_vram
        return "measured for replay" if options.placement == "measured" and can_replay else options.placement

    @property
    def builders(self) -> int | None:
        """Standard TensorRT times kernels as it builds, so builds side by side would mislead each other."""
        return 1 if self.backend == "tensorrt" else None

    def key(self) -> dict[str, Any]:
        key = {"backend": self.backend, "placement": self.placement, "rewrites": self.rewrites}
        if not self.is_tensorrt:
            return key | {
                "runtime": importlib.import_module("onnxruntime").__version__,
                "opset": self.options.onnx_opset,
            }
        return key | {
            "runtime": library(self.backend).trt.__version__,
            "gpu": torch.cuda.get_device_name(self.device) if self.has_gpu else ANY_GPU,
            "opset": self.options.onnx_opset,
            "optimization level": self.options.optimization_level,
            "all tactics": self.options.build_all_tactics and self.backend == "tensorrt",
        }


def choose_device(options: Options, current: torch.device) -> torch.device:
    """Where the user says; otherwise a GPU if there is one, as that is what engines are for."""
    device = torch.device("cpu" if options.backend == "onnxruntime" else options.device or current)
    if device.type == "cpu" and not options.device and options.backend != "onnxruntime" and torch.cuda.is_available():
        device = torch.device("cuda")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BackendError(f"--device {device}: PyTorch finds {torch.cuda.device_count()} NVIDIA GPUs")
    return indexed(device)


def indexed(device: torch.device) -> torch.device:
    return torch.empty(0, device=device).device


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= FP8_CAPABILITY


def choose_target(options: Options, device: torch.device) -> Target:
    backend, has_gpu = options.backend, device.type == "cuda"
    if device.type not in ("cpu", "cuda"):
        raise BackendError(f"the pipeline is on {device}: engines run on an NVIDIA GPU or the CPU")
    if backend == "auto" and (has_gpu or options.build_only):
        # The tested runtime, wherever it is installed.
        backend = "tensorrt" if has_gpu and not importlib.util.find_spec("tensorrt_rtx") else "tensorrt-rtx"
    elif backend == "auto":
        backend = "onnxruntime"
    if backend == "onnxruntime" and has_gpu:
        raise BackendError(f"--backend onnxruntime runs on the CPU, and the pipeline is on {device}")
    needs_gpu = not options.onnx_export_only and not (options.build_only and backend == "tensorrt-rtx")
    if backend != "onnxruntime" and needs_gpu and not has_gpu:
        cause = "the pipeline is on the CPU" if torch.cuda.is_available() else "PyTorch finds none"
        raise BackendError(f"--backend {backend} needs an NVIDIA GPU, and {cause}: try --backend onnxruntime")
    if "fp8" in options.precisions and not has_fp8(device):
        here = torch.cuda.get_device_name(device) if has_gpu else "the CPU"
        raise OptionError(f"--fp8 needs a GPU of compute capability 8.9 or more, and this runs on {here}: try --int8")
    return Target(backend, device, options)
