"""What a PNG records of how it was made. Pictures get shared, so no token or folder name goes in."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from demo_pipeline.build.target import Target
from demo_pipeline.cli.load import lora_strengths
from demo_pipeline.models import Preset

SHORT_BACKENDS = {"tensorrt": "trt", "tensorrt-rtx": "trt", "onnxruntime": "ort"}


def run_settings(args: Namespace, target: Target, preset: Preset, scheduler: Any, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "task": args.task,
        "model": _public_name(args.model or preset.model),
        "scheduler": type(scheduler).__name__,
        "loras": [_public_name(path) for path in args.lora_path],
        "lora_weights": lora_strengths(args),
        "controlnets": [_public_name(name) for name in args.controlnet_type or ()],
        "controlnet_scales": args.controlnet_scale,
        "refiner": args.enable_refiner,
        "fast": target.options.fast and asdict(target.options.fast),
        "quantization": next(iter(target.options.precisions), None),
        "dtype": str(dtype).removeprefix("torch."),
        "device": target.device.type,
        "backend": "torch" if args.torch_inference else SHORT_BACKENDS[target.backend],
        "use_cuda_graph": target.options.use_cuda_graph and target.has_gpu and not args.torch_inference,
    }


def image_settings(arguments: dict[str, Any], place: int, result: Any) -> dict[str, Any]:
    """Of the result at `place` in the batch that these arguments made."""
    texts = {name: value[place] for name, value in arguments.items() if "prompt" in name}
    numbers = {name: value for name, value in arguments.items() if isinstance(value, int | float)}
    size = {"width": result.width, "height": result.height} if isinstance(result, Image.Image) else {}
    return texts | numbers | size


def _public_name(source: str) -> str:
    return Path(source).resolve().name if Path(source).exists() else source
