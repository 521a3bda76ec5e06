"""Run diffusers pipelines on TensorRT engines and CUDA graphs."""

import os
from typing import TYPE_CHECKING, Any

from demo_pipeline.accelerate import accelerate, restore, status
from demo_pipeline.errors import BackendError, OptionError, PipelineError

if TYPE_CHECKING:
    from demo_pipeline.runtime.engine import Engine

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing ONNX Runtime starts an uploader of usage events

__all__ = ["BackendError", "Engine", "OptionError", "PipelineError", "accelerate", "restore", "status"]


def __getattr__(name: str) -> Any:
    if name != "Engine":  # the one name that needs torch
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from demo_pipeline.runtime.engine import Engine

    return Engine
