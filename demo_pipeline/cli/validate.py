"""Refuses what can be refused without loading a model. Imports nothing slow."""

import dataclasses
import math
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from demo_pipeline.errors import OptionError
from demo_pipeline.files import nearest_existing
from demo_pipeline.options import Options, flag, is_valid_text, require_count, require_image_side

COUNTS = {
    "batch_size": (1, 1024),
    "batch_count": (1, 1_000_000),
    "denoising_steps": (1, 10_000),
    "prior_denoising_steps": (1, 10_000),
    "num_warmup_runs": (0, 1000),
    "max_sequence_length": (1, 8192),
    "num_frames": (1, 10_000),
    "fps": (1, 1000),
    "seed": (0, 2**63 - 1),
}
SIDES = ("height", "width", "min_image_size", "max_image_size")
MAX_SIDE = 16_384
FRACTIONS = ("image_strength", "boundary_ratio")
FILES = ("input_image", "mask_image", "control_image", "kontext_image", "input_video")
MAX_FILE_BYTES = 2**30
CACHES = (("onnx_dir", "engine_dir"), ("onnx_refiner_dir", "engine_refiner_dir"))
# One flag of each group is needed.
NEEDS: dict[str, list[tuple[str, ...]]] = {
    "img2img": [("input_image", "control_image", "kontext_image")],
    "inpaint": [("input_image",), ("mask_image",)],
    "controlnet": [("input_image", "control_image")],
    "img2vid": [("input_image", "input_video")],
}
ONLY_WITH = {
    "lora_weight": "lora_path",
    "model_config": "model",
    "refiner_model": "enable_refiner",
    "onnx_refiner_dir": "enable_refiner",
    "engine_refiner_dir": "enable_refiner",
}


def validate(args: Namespace) -> Options:
    _check_numbers(args)
    _check_combinations(args)
    _check_files(args)
    _check_folders(args)
    settings = {field.name: getattr(args, field.name) for field in dataclasses.fields(Options)}
    options = Options(**settings | {"batch_size": args.batch_size * max(1, len(args.prompt))})
    if options.use_cuda_graph:
        args.num_warmup_runs = max(1, args.num_warmup_runs)
    return options


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _check_numbers(args: Namespace) -> None:
    for name, given in vars(args).items():
        for value in _listed(given):
            if name in SIDES:
                require_image_side(name, value)
                require_count(name, value, 8, MAX_SIDE)
            elif name in COUNTS:
                require_count(name, value, *COUNTS[name])
            elif isinstance(value, float) and not math.isfinite(value):
                raise OptionError(f"{flag(name)} must be a finite number, not {value}")
            elif name in FRACTIONS and not 0 < value <= 1:
                raise OptionError(f"{flag(name)} must be above 0 and at most 1, not {value}")
            elif ("guidance" in name and value < 0) or (name == "shift" and value <= 0):
                raise OptionError(f"{flag(name)} cannot be {value}")
            elif "prompt" in name and not is_valid_text(value):
                raise OptionError(f"the prompt {value!a} holds bytes that are not valid text")


def _check_combinations(args: Namespace) -> None:
    for group in NEEDS.get(args.task, []):
        if not any(getattr(args, name) for name in group):
            raise OptionError(f"{args.task} needs {' or '.join(map(flag, group))}")
    for name, partner in ONLY_WITH.items():
        if getattr(args, name) and not getattr(args, partner):
            raise OptionError(f"{flag(name)} needs {flag(partner)}")
    if args.torch_inference and (args.build_only or args.onnx_export_only):
        raise OptionError("--torch-inference builds and exports nothing")
    if args.torch_inference and (args.fast or args.fp8 or args.int8):
        raise OptionError("--fast, --fp8 and --int8 need engines, and --torch-inference builds none")
    if args.input_image and (
        args.kontext_image or args.input_video or (args.control_image and args.task == "controlnet")
    ):
        raise OptionError("--input-image and the other input given would fill the same place: leave one out")

    controls = (args.control_image or args.input_image) if args.task == "controlnet" else None
    if controls:
        args.controlnet_type = args.controlnet_type or ["canny"]
    elif args.controlnet_type or args.controlnet_scale:
        raise OptionError("--controlnet-type and --controlnet-scale belong to controlnet.py")
    elif max(len(args.input_image or ()), len(args.control_image or ())) > 1:
        raise OptionError(f"{args.task} takes one --input-image or --control-image")
    prompts = {1, max(1, len(args.prompt))}
    lengths = {
        "negative_prompt": (prompts, "prompt"),
        "prompt2": (prompts, "prompt"),
        "lora_weight": ({len(args.lora_path)}, "--lora-path"),
        "controlnet_type": ({len(controls or ())}, "control image"),
        "controlnet_scale": ({len(controls or ())}, "control image"),
    }
    for name, (allowed, each) in lengths.items():
        if getattr(args, name) and len(getattr(args, name)) not in allowed:
            raise OptionError(f"{flag(name)} needs one value for each {each}")


def _check_files(args: Namespace) -> None:
    for name in FILES:
        for path in _listed(getattr(args, name)):
            if not path.is_file():
                raise OptionError(f"{flag(name)}: there is no file {path}")
            if path.stat().st_size > MAX_FILE_BYTES:
                raise OptionError(f"{flag(name)}: {path} is larger than {MAX_FILE_BYTES >> 30} GiB")
    if args.model and Path(args.model).is_file() and not args.model.endswith(".safetensors"):
        raise OptionError(f"--model {args.model}: a single file must be .safetensors, since other formats can run code")


def _check_folders(args: Namespace) -> None:
    folders = {} if args.build_only or args.onnx_export_only else {"output_dir": args.output_dir}
    for onnx, engine in () if args.torch_inference else CACHES:
        has_engines = getattr(args, engine) and any(Path(getattr(args, engine)).glob("*/manifest.json"))
        if args.onnx_export_only:
            names = [onnx]
        elif args.force_onnx_export or not has_engines:
            names = [onnx, engine]
        else:  # caches that already hold the engines may be read-only
            names = [engine] if args.force_engine_build else []
        folders |= {name: getattr(args, name) for name in names}
    for name, folder in folders.items():
        if folder is not None:
            _require_writable(name, Path(folder))


def _require_writable(name: str, path: Path) -> None:
    existing = nearest_existing(path)
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise OptionError(f"{flag(name)}: {existing} is not a folder that can be written: {error.strerror}") from error
