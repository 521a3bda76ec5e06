"""Each contender prepares a loaded pipeline, and may adjust it again after the first image."""

import functools
import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from diffusers import TaylorSeerCacheConfig

from demo_pipeline import accelerate, status
from demo_pipeline.benchmark.cases import Case
from demo_pipeline.build import verify
from demo_pipeline.fast import Fast
from demo_pipeline.patch.methods import Patch

logger = logging.getLogger(__name__)

CACHE_INTERVAL = 3


def _eager(pipe: Any, case: Case, _: Path) -> None:
    if case.low_vram:
        pipe.enable_model_cpu_offload()


def _torch_compile(pipe: Any, case: Case, _: Path, is_cached: bool = False) -> None:
    """diffusers' own recipe for speed."""
    denoiser: Any = getattr(pipe, "unet", None) or pipe.transformer
    for module in (denoiser, pipe.vae):
        module.to(memory_format=torch.channels_last)
        module.fuse_qkv_projections()
    if hasattr(pipe, "unet"):
        denoiser.compile(mode="reduce-overhead", fullgraph=True)
    elif is_cached:  # inside the cache's hooks, so that they break no graph
        for block in (*denoiser.transformer_blocks, *denoiser.single_transformer_blocks):
            block.forward = torch.compile(block.forward, fullgraph=True)
    else:
        denoiser.compile_repeated_blocks(fullgraph=True)
    pipe.vae.decode = torch.compile(pipe.vae.decode, mode="reduce-overhead")


def _torch_compile_with_cache(pipe: Any, case: Case, scratch: Path) -> None:
    """diffusers' TaylorSeer, which skips every block of a step that it predicts, at no more work than the preset."""
    preset, steps = Fast(), range(case.steps)
    whole = len(preset.whole_steps(case.steps))
    work = int(whole + (case.steps - whole) * preset.depth)

    def computed(warm_up: int) -> int:
        return sum(step < warm_up or (step - warm_up - 1) % CACHE_INTERVAL == 0 for step in steps)

    warm_up = max(count for count in steps if computed(count) <= work)
    logger.info("%d steps are computed", computed(warm_up))
    _torch_compile(pipe, case, scratch, is_cached=True)
    pipe.transformer.enable_cache(TaylorSeerCacheConfig(CACHE_INTERVAL, warm_up, use_lite_mode=True))


def _ours(pipe: Any, case: Case, scratch: Path, **options: Any) -> None:
    accelerate(pipe, engine_dir=scratch / "engines", onnx_dir=scratch / "onnx", **case.options, **options)


def _plain_tensorrt(pipe: Any, case: Case, scratch: Path) -> None:
    verify.TOLERANCES.update(dict.fromkeys(verify.TOLERANCES, math.inf))  # the recipe checks nothing, so it always runs
    _ours(pipe, case, scratch, weights="baked", disable=["host_timesteps", "async_scheduler", "wide_gelu"])


def strip_to_plain_recipe(pipe: Any) -> None:
    """Launch each graph and wait, as demoDiffusion does, with none of our checks to slow it down."""
    engines = {name: each.engine for name, each in status(pipe).items()}

    def serve(module: Any, method: str, name: str, *inputs: str) -> None:
        engine = engines[name]
        assert engine, f"{name} did not become an engine"

        def run(_: object, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
            outputs = engine.run(dict(zip(inputs, args, strict=True)) | kwargs, use_cuda_graph=True)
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
    "torch.compile+cache": _torch_compile_with_cache,
    "ours-fast": functools.partial(_ours, fast=True),
    "ours-fp8": functools.partial(_ours, fp8=True),
}
