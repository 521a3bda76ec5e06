"""Loads the checkpoint that the flags name, as a pipeline for the task."""

import contextlib
import importlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_utils import fetch_diffusers_config
from safetensors.torch import load_file

from demo_pipeline.builtin import MODEL_DIR
from demo_pipeline.errors import OptionError, PipelineError, root_cause
from demo_pipeline.models import DEFAULT_VERSION, PRESETS, SCHEDULERS, Preset, preset_for


def lora_strengths(args: Namespace) -> list[float]:
    return [weight * args.lora_scale for weight in args.lora_weight or [1.0] * len(args.lora_path)]


class Loader:
    def __init__(self, args: Namespace, in_16_bits: bool) -> None:
        self.args = args
        self.hub = {"token": args.hf_token, "cache_dir": args.framework_model_dir}
        named = PRESETS[args.version or DEFAULT_VERSION]
        self.source = str(MODEL_DIR) if args.model == "builtin" else args.model or named.model
        self.is_single_file = self.source.endswith(".safetensors")
        with self._loading(self.source):
            self.config = args.model_config or self.source
            if self.is_single_file and not args.model_config:
                self.config = fetch_diffusers_config(load_file(self.source))["pretrained_model_name_or_path"]
            self.class_name = diffusers.DiffusionPipeline.load_config(self.config, **self.hub)["_class_name"]
        if not isinstance(self.class_name, str) or not hasattr(diffusers, self.class_name):
            raise PipelineError(f"{self.source} needs the pipeline {self.class_name}, and custom code is never run")
        self.preset: Preset = named if args.version or not args.model else preset_for(self.class_name)
        self.dtype = getattr(torch, "bfloat16" if args.bf16 else self.preset.dtype) if in_16_bits else torch.float32

    def pipeline(self) -> Any:
        with self._loading(self.source):
            if self.is_single_file:
                kind = getattr(diffusers, self.class_name)
                pipe = kind.from_single_file(self.source, config=self.config, dtype=self.dtype, **self.hub)
            else:
                pipe = self._pretrained(self.source)
        pipe = self._for_task(pipe)
        self._set_schedule(pipe)
        if self.args.lora_path:
            self._fuse_loras(pipe)
        return pipe

    def refiner(self) -> Any:
        source = self.args.refiner_model or self.preset.refiner
        if not source:
            raise OptionError("--enable-refiner: this model has no refiner")
        with self._loading(source):
            return diffusers.AutoPipelineForImage2Image.from_pipe(self._pretrained(source))

    def _pretrained(self, source: str) -> Any:
        if "Cascade" in self.class_name:  # its checkpoints name a module that diffusers has since moved
            diffusers.pipelines.wuerstchen = importlib.import_module("diffusers.pipelines.deprecated.wuerstchen")
        dtypes = {"default": self.dtype} | dict.fromkeys(self.preset.in_fp32, torch.float32)
        files = [path.name for path in Path(source).glob("*/*.safetensors")]
        variant = "fp16" if files and all(".fp16" in name for name in files) else None
        # A Stable Cascade checkpoint is a decoder that names its prior, and only this loader fetches both.
        is_half = self.class_name.endswith("DecoderPipeline")
        kind = diffusers.AutoPipelineForText2Image if is_half else diffusers.DiffusionPipeline
        return kind.from_pretrained(source, dtype=dtypes, variant=variant, **self.hub)

    def _for_task(self, pipe: Any) -> Any:
        task, extra = self.args.task, {}
        if task == "controlnet":
            nets = [self._controlnet(name) for name in self.args.controlnet_type]
            kind, extra = diffusers.AutoPipelineForText2Image, {"controlnet": nets if len(nets) > 1 else nets[0]}
        elif task == "inpaint":
            kind = diffusers.AutoPipelineForInpainting
        elif task == "img2img" and self.args.input_image:
            kind = diffusers.AutoPipelineForImage2Image
        else:
            return pipe
        try:
            return kind.from_pipe(pipe, **extra)
        except ValueError as error:
            raise OptionError(f"{self.class_name} has no {task} form: {root_cause(error)}") from error

    def _controlnet(self, name: str) -> Any:
        source = self.preset.controlnets.get(name, name)
        if "/" not in source and not Path(source).exists():
            known = ", ".join(self.preset.controlnets) or "none"
            raise OptionError(f"--controlnet-type {name} is no folder or hub id; this model's names are: {known}")
        with self._loading(source):
            if source.endswith(".safetensors"):
                return diffusers.ControlNetModel.from_single_file(source, dtype=self.dtype, **self.hub)
            return diffusers.AutoModel.from_pretrained(source, dtype=self.dtype, **self.hub)

    def _set_schedule(self, pipe: Any) -> None:
        args, config = self.args, pipe.scheduler.config
        if args.scheduler:
            kind = getattr(diffusers, SCHEDULERS[args.scheduler])
            if kind not in (type(pipe.scheduler), *pipe.scheduler.compatibles):
                raise OptionError(f"--scheduler {args.scheduler} cannot stand in for {type(pipe.scheduler).__name__}")
            pipe.scheduler = kind.from_config(config)
        if args.shift is not None:
            name = "flow_shift" if config.get("use_flow_sigmas") else "shift"
            if name not in config or config.get("use_dynamic_shifting"):
                raise OptionError("--shift: this model's schedule has no fixed shift")
            pipe.scheduler = type(pipe.scheduler).from_config(config, **{name: args.shift})
        if args.boundary_ratio is not None:
            if getattr(pipe, "transformer_2", None) is None:
                raise OptionError("--boundary-ratio: this model has one denoiser")
            pipe.register_to_config(boundary_ratio=args.boundary_ratio)

    def _fuse_loras(self, pipe: Any) -> None:
        """A command never swaps them, so fusing costs nothing and saves a merged copy of the weights."""
        args = self.args
        if not hasattr(pipe, "load_lora_weights"):
            raise OptionError(f"--lora-path: {type(pipe).__name__} takes no LoRA")
        names = [f"lora{index}" for index in range(len(args.lora_path))]
        for name, source in zip(names, args.lora_path, strict=True):
            file = {"weight_name": Path(source).name} if Path(source).is_file() else {}
            with self._loading(source):
                pipe.load_lora_weights(
                    str(Path(source).parent) if file else source, adapter_name=name, **file, **self.hub
                )
            if not any(name in loaded for loaded in pipe.get_list_adapters().values()):
                raise PipelineError(f"{source} holds no LoRA weights for this model")
        pipe.set_adapters(names, lora_strengths(args))
        pipe.fuse_lora(components=list(pipe.get_list_adapters()), adapter_names=names)
        pipe.unload_lora_weights()

    @contextlib.contextmanager
    def _loading(self, source: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # hubs, parsers and models each raise their own
            is_remote = source == self.source and not Path(source).exists()
            advice = "\nTo try the pipeline with no download, use --model builtin." if is_remote else ""
            raise PipelineError(f"could not load {source}: {root_cause(error)}{advice}") from error
