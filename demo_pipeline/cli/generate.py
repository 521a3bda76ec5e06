"""Runs a task from end to end: load, accelerate, warm up, generate, report, save."""

import dataclasses
import logging
import math
import random
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch.utils._pytree import tree_map_only

from demo_pipeline.build.target import Target, choose_device, choose_target
from demo_pipeline.cli.arguments import call_arguments, read_inputs
from demo_pipeline.cli.load import Loader, lora_strengths
from demo_pipeline.cli.save import save
from demo_pipeline.cli.timing import Stopwatch, table
from demo_pipeline.errors import OptionError, PipelineError, root_cause
from demo_pipeline.options import Options
from demo_pipeline.patch.pipeline import attach
from demo_pipeline.patch.roles import roles

logger = logging.getLogger(__name__)

WARM_UP_STEPS = 4
WARM_UP_SECONDS = 1  # for all the runs after the first
REFINER_STRENGTH = 0.3
SHORT_BACKENDS = {"tensorrt": "trt", "tensorrt-rtx": "trt", "onnxruntime": "ort"}


def generate(args: Namespace, options: Options) -> None:
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    target = choose_target(options, choose_device(options, torch.device("cpu")))
    if args.bf16 and not target.is_tensorrt:
        raise OptionError("--bf16 needs a GPU: the CPU runs in fp32")
    run = Run(args, target)
    if options.only_prepares:
        run.batch(0)
        return
    print(f"Seed: {run.seed}")
    run.warm_up()
    for batch in range(args.batch_count):
        run.report_and_save(batch * run.size)


class Run:
    def __init__(self, args: Namespace, target: Target) -> None:
        self.args, self.target = args, target
        self.seed = random.randrange(2**31) if args.seed is None else args.seed
        inputs, loader = read_inputs(args), Loader(args, in_16_bits=target.is_tensorrt)
        self.pipe, self.preset, self.dtype = loader.pipeline(), loader.preset, loader.dtype
        self.arguments = call_arguments(self.pipe, args, self.preset, inputs)
        self.size = target.options.batch_size
        self.refiner = loader.refiner() if args.enable_refiner else None
        self._prepare(self.pipe, target.options)
        if self.refiner:
            folders = {
                "onnx_dir": args.onnx_refiner_dir or args.onnx_dir,
                "engine_dir": args.engine_refiner_dir or args.engine_dir,
            }
            self._prepare(self.refiner, dataclasses.replace(target.options, **folders))

    def _prepare(self, pipe: Any, options: Options) -> None:
        pipe.set_progress_bar_config(disable=None, leave=False)
        mode = self.args.torch_inference
        if not mode:
            attach(pipe, options)
        elif options.low_vram and self.target.has_gpu:
            pipe.enable_model_cpu_offload(device=self.target.device)
        else:
            pipe.to(self.target.device)
        if mode not in (None, "eager"):
            for _, module, role in roles(pipe):
                if role.is_denoiser:
                    module.forward = _compiled(module.forward, mode)

    def warm_up(self) -> None:
        """A few steps are enough to build, load and capture, and each image has its own generator."""
        enough = max(WARM_UP_STEPS, math.ceil(1 / min(self.arguments.get("strength", 1), self._refiner_strength)))
        steps = {name: min(value, enough) for name, value in self.arguments.items() if name.endswith("inference_steps")}
        deadline = math.inf
        for _ in range(self.args.num_warmup_runs):
            if time.monotonic() < deadline:
                self.batch(0, **steps)
                deadline = min(deadline, time.monotonic() + WARM_UP_SECONDS)

    @property
    def _refiner_strength(self) -> float:
        return self.args.image_strength or REFINER_STRENGTH

    def batch(self, first: int, **changes: Any) -> tuple[Any, Stopwatch]:
        """The images from number `first` on, counted from 0."""
        device = self.target.device
        generators = [torch.Generator(device).manual_seed(self.seed + first + index) for index in range(self.size)]
        arguments, stopwatch = self.arguments | changes | {"generator": generators}, Stopwatch(device)
        try:
            with stopwatch.timing(self.pipe):
                output = self.pipe(**arguments | ({"output_type": "latent"} if self.refiner else {}))
            if self.refiner:
                shared = ("prompt", "negative_prompt", "prompt_2", "num_inference_steps", "guidance_scale", "generator")
                arguments = {name: arguments[name] for name in shared if name in arguments}
                latents = output.images if output else self._blank_latents()
                with stopwatch.timing(self.refiner, "refiner "):
                    output = self.refiner(image=latents, strength=self._refiner_strength, **arguments)
        except torch.OutOfMemoryError as error:
            raise PipelineError(
                "the GPU ran out of memory: lower --batch-size, --height or --width, or add --low-vram"
            ) from error
        except ValueError as error:  # how diffusers refuses a setting
            raise PipelineError(f"{type(self.pipe).__name__}: {root_cause(error)}") from error
        return output, stopwatch

    def _blank_latents(self) -> torch.Tensor:
        """A pipeline that only builds returns nothing for the refiner to start from."""
        sides = (self.arguments[side] // self.pipe.vae_scale_factor for side in ("height", "width"))
        return torch.zeros(self.size, self.pipe.vae.config.latent_channels, *sides)

    def report_and_save(self, first: int) -> None:
        output, stopwatch = self.batch(first)
        rows, results = stopwatch.rows(), output.frames if hasattr(output, "frames") else output.images
        print(table(rows))
        print(f"Throughput: {len(results) * 1000 / rows['Pipeline']:.2f} image/s")
        for offset, result in enumerate(results):
            settings = self._settings(first, offset, result) | {"latency_ms": rows}
            path = save(result, settings, self.args.output_dir, self.args.video_format)
            print(f"Saving image {first + offset + 1} / {self.size * self.args.batch_count} to: {path}")

    def _settings(self, first: int, offset: int, result: Any) -> dict[str, Any]:
        """What made one result. Pictures get shared, so no token or folder name goes in."""
        args, options = self.args, self.target.options
        texts = {name: value[offset] for name, value in self.arguments.items() if "prompt" in name}
        numbers = {name: value for name, value in self.arguments.items() if isinstance(value, int | float)}
        shape = (
            {"fps": args.fps or self.preset.fps}
            if isinstance(result, list)
            else {"width": result.width, "height": result.height}
        )
        return (
            texts
            | numbers
            | shape
            | {
                "task": args.task,
                "seed": self.seed + first + offset,
                "index": first + offset + 1,
                "model": _public_name(args.model or self.preset.model),
                "scheduler": type(self.pipe.scheduler).__name__,
                "loras": [_public_name(path) for path in args.lora_path],
                "lora_weights": lora_strengths(args),
                "controlnets": [_public_name(name) for name in args.controlnet_type or ()],
                "controlnet_scales": args.controlnet_scale,
                "refiner": bool(self.refiner),
                "dtype": str(self.dtype).removeprefix("torch."),
                "device": self.target.device.type,
                "backend": "torch" if args.torch_inference else SHORT_BACKENDS[self.target.backend],
                "use_cuda_graph": options.use_cuda_graph and self.target.has_gpu and not args.torch_inference,
            }
        )


def _compiled(forward: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """Schedulers keep earlier results, which a CUDA graph's next replay would overwrite."""
    compiled = torch.compile(forward, mode=mode)
    return lambda *args, **kwargs: tree_map_only(torch.Tensor, torch.clone, compiled(*args, **kwargs))


def _public_name(source: str) -> str:
    return Path(source).resolve().name if Path(source).exists() else source
