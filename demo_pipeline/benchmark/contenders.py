"""Each contender prepares a loaded pipeline, and may adjust it again after the first image."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from demo_pipeline import accelerate, status
from demo_pipeline.benchmark.cases import Case
from demo_pipeline.build import verify
from demo_pipeline.patch.methods import Patch


def _eager(pipe: Any, case: Case, _: Path) -> None:
    if case.low_vram:
        pipe.enable_model_cpu_offload()


def _torch_compile(pipe: Any, case: Case, _: Path) -> None:
    """diffusers' own recipe for speed."""
    denoiser: Any = getattr(pipe, "unet", None) or pipe.transformer
    for module in (denoiser, pipe.vae):
        module.to(memory_format=torch.channels_last)
        module.fuse_qkv_projections()
    if hasattr(pipe, "unet"):
        denoiser.compile(mode="reduce-overhead", fullgraph=True)
    else:
        denoiser.compile_repeated_blocks(fullgraph=True)
    pipe.vae.decode = torch.compile(pipe.vae.decode, mode="reduce-overhead")


def _ours(pipe: Any, case: Case, scratch: Path, **options: Any) -> None:
    options |= {"build_static_batch": True, "use_cuda_graph": not case.low_vram, "low_vram": case.low_vram}
    accelerate(pipe, engine_dir=scratch / "engines", onnx_dir=scratch / "onnx", **options)


def _plain_tensorrt(pipe: Any, case: Case, scratch: Path) -> None:
    verify.TOLERANCES.update(dict.fromkeys(verify.TOLERANCES, math.inf))  # the recipe checks nothing, so it always runs
    _ours(pipe, case, scratch, weights="baked", disable=["host_timesteps", "wide_gelu"])


def strip_to_plain_recipe(pipe: Any) -> None:
    """Launch each graph and wait, as demoDiffusion does, with none of our checks to slow it down."""
    engines = {name: each.engine for name, each in status(pipe).items()}

    def serve(module: Any, method: str, name: str, *inputs: str) -> None:
        engine = engines[name]
        assert engine, f"{name} did not become an engine"

        def run(_: object, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
            outputs = engine.infer(dict(zip(inputs, args, strict=True)) | kwargs, use_cuda_graph=True)
            torch.cuda.synchronize()
            return list(outputs.values())

        patch: Patch = vars(module)[method]
        patch.observer = run

    serve(pipe.text_encoder, "forward", "clip", "input_ids")
    serve(pipe.unet, "forward", "unet", "sample", "timestep")
    serve(pipe.vae, "decode", "vae", "z")


PREPARE: dict[str, Callable[[Any, Case, Path], None]] = {
    "eager": _eager,
    "torch.compile": _torch_compile,
    "plain-tensorrt": _plain_tensorrt,
    "ours": _ours,
}
