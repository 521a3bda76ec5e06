"""Run diffusers pipelines on TensorRT engines and CUDA graphs."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from demo_pipeline.accelerate import accelerate, restore, status
from demo_pipeline.errors import BackendError, OptionError, PipelineError
from demo_pipeline.fast import Fast

if TYPE_CHECKING:
    from demo_pipeline.runtime.engine import Engine
    from demo_pipeline.tuning.tune import tune

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing ONNX Runtime starts an uploader of usage events

__all__ = ["BackendError", "Engine", "Fast", "OptionError", "PipelineError", "accelerate", "restore", "status", "tune"]
_NEEDING_TORCH = {"Engine": "runtime.engine", "tune": "tuning.tune"}


def __getattr__(name: str) -> Any:
    if name not in _NEEDING_TORCH:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_NEEDING_TORCH[name]}"), name)
