"""Runs a task from end to end: load, accelerate, warm up, generate, report, save."""

import contextlib
import dataclasses
import functools
import math
import random
import time
from argparse import Namespace
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch.utils._pytree import tree_map_only

from demo_pipeline.build.target import Target, choose_device, choose_target
from demo_pipeline.cli.arguments import call_arguments, read_inputs
from demo_pipeline.cli.load import Loader
from demo_pipeline.cli.save import save
from demo_pipeline.cli.settings import image_settings, run_settings
from demo_pipeline.cli.timing import Stopwatch, table
from demo_pipeline.errors import OptionError, PipelineError, root_cause
from demo_pipeline.options import Options
from demo_pipeline.patch.pipeline import OUT_OF_MEMORY, attach, statuses
from demo_pipeline.patch.roles import roles

WARM_UP_STEPS = 4
WARM_UP_SECONDS = 1  # for all the runs after the first
REFINER_STRENGTH = 0.3


def generate(args: Namespace, options: Options) -> None:
    run = start(args, options)
    if options.only_prepares:
        run.batch(0)
        return
    print(f"Seed: {run.seed}")
    run.warm_up()
    for batch in range(args.batch_count):
        run.report_and_save(batch * run.size)
    run.require_engines()


def start(args: Namespace, options: Options) -> "Run":
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    target = choose_target(options, choose_device(options, torch.device("cpu")))
    if args.bf16 and not target.is_tensorrt:
        raise OptionError("--bf16 needs a GPU: the CPU runs in fp32")
    return Run(args, target)


def _untimed(*_: Any) -> Any:
    return contextlib.nullcontext()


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
        stopwatch, seeds = Stopwatch(self.target.device), range(self.seed + first, self.seed + first + self.size)
        return self.draw(self.arguments | changes, seeds, stopwatch.timing), stopwatch

    def draw(self, arguments: dict[str, Any], seeds: Iterable[int], timing: Callable[..., Any] = _untimed) -> Any:
        """The pipeline's output, with one image for each seed."""
        arguments = arguments | {"generator": [torch.Generator(self.target.device).manual_seed(seed) for seed in seeds]}
        try:
            with timing(self.pipe):
                output = self.pipe(**arguments | ({"output_type": "latent"} if self.refiner else {}))
            if self.refiner:
                shared = ("prompt", "negative_prompt", "prompt_2", "num_inference_steps", "guidance_scale", "generator")
                arguments = {name: arguments[name] for name in shared if name in arguments}
                latents = output.images if output else self._blank_latents()
                with timing(self.refiner, "refiner "):
                    output = self.refiner(image=latents, strength=self._refiner_strength, **arguments)
        except torch.OutOfMemoryError as error:  # of a pipeline that runs in PyTorch
            raise PipelineError(OUT_OF_MEMORY) from error
        except ValueError as error:  # how diffusers refuses a setting
            raise PipelineError(f"{type(self.pipe).__name__}: {root_cause(error)}") from error
        return output

    def _blank_latents(self) -> torch.Tensor:
        """A pipeline that only builds returns nothing for the refiner to start from."""
        sides = (self.arguments[side] // self.pipe.vae_scale_factor for side in ("height", "width"))
        return torch.zeros(self.size, self.pipe.vae.config.latent_channels, *sides)

    def report_and_save(self, first: int) -> None:
        output, stopwatch = self.batch(first)
        rows, results = stopwatch.rows(), output.frames if hasattr(output, "frames") else output.images
        numbers = range(first, first + len(results))
        # Ctrl-C stops only this thread, which then waits for the other to save the whole batch.
        with ThreadPoolExecutor(1) as saver:
            saving = saver.submit(list, map(functools.partial(self._save, latency=rows), results, numbers))
            paths: list[Path] = saving.result()
        print(table(rows))
        print(f"Throughput: {len(results) * 1000 / rows['Pipeline']:.2f} image/s")
        for number, path in enumerate(paths, first + 1):
            print(f"Saving image {number} / {self.size * self.args.batch_count} to: {path}")

    def _save(self, result: Any, number: int, latency: dict[str, float]) -> Path:
        own = {"seed": self.seed + number, "index": number + 1, "latency_ms": latency}
        settings = self.settings | image_settings(self.arguments, number % self.size, result) | own
        if isinstance(result, list):
            settings["fps"] = self.args.fps or self.preset.fps
        return save(result, settings, self.args.output_dir, self.args.video_format)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return run_settings(self.args, self.target, self.preset, self.pipe.scheduler, self.dtype)

    def require_engines(self) -> None:
        """PyTorch stands in for an engine that could not be made, which gives right images but is no success."""
        for pipe in filter(None, (self.pipe, self.refiner)):
            for name, status in statuses(pipe).items():
                if status.build_failed:
                    raise PipelineError(f"{name}: {status.reason}\nTo run it in PyTorch, add --torch-fallback {name}.")


def _compiled(forward: Callable[..., Any], mode: str) -> Callable[..., Any]:
    """Schedulers keep earlier results, which a CUDA graph's next replay would overwrite."""
    compiled = torch.compile(forward, mode=mode)
    return lambda *args, **kwargs: tree_map_only(torch.Tensor, torch.clone, compiled(*args, **kwargs))
