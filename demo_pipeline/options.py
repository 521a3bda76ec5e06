"""How engines are built and run. Standard library only, so that bad settings are refused before torch loads."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from demo_pipeline.errors import OptionError
from demo_pipeline.fast import PRECISIONS, read_fast

logger = logging.getLogger(__name__)

CHOICES: dict[str, Sequence[Any]] = {
    "backend": ("auto", "tensorrt", "tensorrt-rtx", "onnxruntime"),
    "weights": ("auto", "input", "baked"),
    "placement": ("measured", "engine", "pytorch"),
    "optimization_level": range(6),
    "onnx_opset": range(18, 24),
}
REWRITES = (
    "added_convolution",
    "channels_last",
    "fused_projections",
    "gated_linear",
    "rotary",
    "untransposed_weights",
    "upsampled_convolution",
)
BAKED_REWRITES = ("wide_gelu",)
CPU_REWRITES = ("subpixel_convolution",)
OPTIMIZATIONS = (*REWRITES, *BAKED_REWRITES, *CPU_REWRITES, "host_timesteps", "async_scheduler", "device_pixels")


@dataclass(frozen=True)
class Options:
    """Each field is also a command-line flag; docs/python.md describes them."""

    backend: str = "auto"
    device: str | None = None
    weights: str = "auto"
    placement: str = "measured"
    engine_dir: str | os.PathLike[str] = "engines"
    onnx_dir: str | os.PathLike[str] = "onnx"
    use_cuda_graph: bool = False
    build_static_batch: bool = False
    build_dynamic_shape: bool = False
    batch_size: int = 1
    min_image_size: int = 256
    max_image_size: int = 1360
    low_vram: bool = False
    torch_fallback: Sequence[str] = ()
    disable: Sequence[str] = ()
    optimization_level: int = 3
    build_all_tactics: bool = False
    build_enable_refit: bool = False
    timing_cache: str | os.PathLike[str] | None = None
    onnx_opset: int = 20
    force_onnx_export: bool = False
    force_engine_build: bool = False
    onnx_export_only: bool = False
    build_only: bool = False
    nvtx_profile: bool = False
    fast: Any = None  # anything that `read_fast` takes; a `Fast` or None from then on
    fp8: bool = False
    int8: bool = False

    def __post_init__(self) -> None:
        for name in ("torch_fallback", "disable"):
            names = getattr(self, name)
            self._set(name, tuple(re.findall(r"[^,\s]+", names) if isinstance(names, str) else names))
        self._set("fast", read_fast(self.fast))
        for name, choices in CHOICES.items():
            require_choice(name, getattr(self, name), choices)
        for optimization in self.disable:
            require_choice("disable", optimization, OPTIMIZATIONS)
        require_count("batch_size", self.batch_size)
        require_image_side("min_image_size", self.min_image_size)
        require_image_side("max_image_size", self.max_image_size)
        if self.device is not None:
            self._set("device", str(self.device))
            if not re.fullmatch(r"cpu|cuda(:\d+)?", self.device):
                raise OptionError(f"--device must be cpu, cuda or cuda:N, not {self.device!r}")
        if self.low_vram and self.use_cuda_graph:
            logger.warning("--low-vram moves the weights for each image, so it turns --use-cuda-graph off")
            self._set("use_cuda_graph", False)
        for applies, reason in CONFLICTS:
            if applies(self):
                raise OptionError(reason)
        if self.build_enable_refit:
            logger.warning("--build-enable-refit is not needed: engines follow the pipeline's weights")

    @property
    def only_prepares(self) -> bool:
        return self.build_only or self.onnx_export_only

    @property
    def is_forced(self) -> bool:
        """Whether engines are built again, whatever is cached."""
        return self.force_engine_build or self.force_onnx_export

    @property
    def precisions(self) -> set[str]:
        """The 8-bit formats asked for, of which there may be one."""
        asked = {name for name in PRECISIONS if getattr(self, name)}
        return asked | ({self.fast.precision} - {None} if self.fast else set())

    @property
    def reuse(self) -> float | None:
        """The share of the denoiser that a reusing step runs, if any steps reuse."""
        return self.fast.depth if self.fast and self.fast.whole < 1 else None

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


CONFLICTS: list[tuple[Callable[[Options], object], str]] = [
    (
        lambda o: o.use_cuda_graph and (o.build_dynamic_shape or not o.build_static_batch),
        "--use-cuda-graph requires static dimensions: add --build-static-batch and leave out --build-dynamic-shape",
    ),
    (lambda o: o.min_image_size > o.max_image_size, "--min-image-size is larger than --max-image-size"),
    (lambda o: o.build_only and o.onnx_export_only, "--build-only and --onnx-export-only exclude each other"),
    (lambda o: len(o.precisions) > 1, "--fp8 and --int8 exclude each other, also where --fast FILE names one"),
    (
        lambda o: o.precisions and o.only_prepares,
        "--fp8 and --int8 calibrate on a real run, which --build-only and --onnx-export-only do not make",
    ),
    (
        lambda o: (o.precisions or o.fast) and (o.weights == "baked" or o.onnx_export_only),
        "--fast, --fp8 and --int8 need a program of several plans, so not --weights baked or --onnx-export-only",
    ),
    (lambda o: o.low_vram and o.weights == "baked", "--low-vram cannot move weights that are baked into a plan"),
    (
        lambda o: o.weights == "baked" and o.placement == "pytorch",
        "--weights baked gives one self-contained plan, which --placement pytorch would cut",
    ),
    (
        lambda o: o.backend == "onnxruntime" and o.device not in (None, "cpu"),
        "--backend onnxruntime runs on the CPU: leave out --device",
    ),
    (
        lambda o: o.backend.startswith("tensorrt") and o.device == "cpu" and not o.only_prepares,
        "TensorRT cannot run on --device cpu: use --backend onnxruntime, or --build-only",
    ),
]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def is_valid_text(text: str) -> bool:
    """Bytes that could not be decoded arrive as surrogates."""
    return text == text.encode(errors="replace").decode()


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise OptionError(f"{flag(name)} must be one of {', '.join(map(str, choices))}, not {value!r}")


def require_count(name: str, value: int, least: int = 1, most: int = 1024) -> None:
    if not isinstance(value, int) or not least <= value <= most:
        raise OptionError(f"{flag(name)} must be a whole number from {least} to {most}, not {value!r}")


def require_image_side(name: str, value: int) -> None:
    if not isinstance(value, int) or value <= 0 or value % 8:
        raise OptionError(f"{flag(name)} must be positive and divisible by 8, not {value!r}")
