"""Each contender prepares a loaded pipeline, and may adjust it again after the first image."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from demo_pipeline import accelerate, status
from demo_pipeline.patch.methods import Patch

GRAPHED = {"build_static_batch": True, "use_cuda_graph": True}


def _torch_compile(pipe: Any, _: Path) -> None:
    """diffusers' own recipe for speed."""
    denoiser: Any = getattr(pipe, "unet", None) or pipe.transformer
    for module in (denoiser, pipe.vae):
        module.to(memory_format=torch.channels_last)
        module.fuse_qkv_projections()
    if hasattr(pipe, "unet"):
        denoiser.compile(mode="reduce-overhead", fullgraph=True)
    else:
        denoiser.compile_repeated_blocks(fullgraph=True)
    pipe.vae.decode = torch.compile(pipe.vae.decode, mode="reduce-overhead", fullgraph=True)


def _ours(pipe: Any, scratch: Path, **options: Any) -> None:
    accelerate(pipe, engine_dir=scratch / "engines", onnx_dir=scratch / "onnx", **GRAPHED, **options)


def _plain_tensorrt(pipe: Any, scratch: Path) -> None:
    _ours(pipe, scratch, weights="baked", disable=["host_timesteps"])


def strip_to_plain_recipe(pipe: Any) -> None:
    """Launch each graph and wait, as demoDiffusion does, with none of our checks to slow it down."""
    engines = {name: each.engine for name, each in status(pipe).items()}

    def serve(module: Any, method: str, name: str, *inputs: str) -> None:
        engine = engines[name]
        assert engine, f"{name} did not become an engine"

        def run(*args: Any, **kwargs: Any) -> list[torch.Tensor]:
            outputs = engine.infer(dict(zip(inputs, args, strict=True)) | kwargs, use_cuda_graph=True)
            torch.cuda.synchronize()
            return list(outputs.values())

        patch: Patch = vars(module)[method]
        patch.replacement = run

    serve(pipe.text_encoder, "forward", "clip", "input_ids")
    serve(pipe.unet, "forward", "unet", "sample", "timestep")
    serve(pipe.vae, "decode", "vae", "z")


PREPARE: dict[str, Callable[[Any, Path], None]] = {
    "eager": lambda pipe, scratch: None,
    "torch.compile": _torch_compile,
    "plain-tensorrt": _plain_tensorrt,
    "ours": _ours,
}
