"""Turns flags into the arguments of a pipeline's call. A flag that the pipeline has no place for is refused."""

import inspect
from argparse import Namespace
from typing import Any

from PIL import Image

from demo_pipeline.cli.pictures import read_image, read_mask, read_video
from demo_pipeline.errors import OptionError
from demo_pipeline.models import Preset
from demo_pipeline.options import flag

SAMPLE_PROMPT = "a red circle"
DEFAULT_STRENGTH = 0.75
# The argument that each flag becomes.
DESTINATIONS = {
    "prompt": "prompt",
    "negative_prompt": "negative_prompt",
    "prompt2": "prompt_2",
    "denoising_steps": "num_inference_steps",
    "guidance_scale": "guidance_scale",
    "image_strength": "strength",
    "input_image": "image",
    "kontext_image": "image",
    "control_image": "control_image",
    "mask_image": "mask_image",
    "input_video": "video",
    "controlnet_scale": "controlnet_conditioning_scale",
    "prior_denoising_steps": "prior_num_inference_steps",
} | {
    name: name
    for name in (
        *("height", "width", "max_sequence_length", "num_frames", "guidance_scale_2"),
        *(f"{kind}_guidance_scale" for kind in ("prior", "decoder", "min", "max")),
    )
}


def read_inputs(args: Namespace) -> dict[str, Any]:
    """Before the model loads, so that a bad file is refused at once."""
    inputs: dict[str, Any] = {}
    for name in ("input_image", "control_image"):
        inputs[name] = [read_image(path) for path in getattr(args, name) or ()]
    for name, read in (("kontext_image", read_image), ("mask_image", read_mask), ("input_video", read_video)):
        inputs[name] = getattr(args, name) and read(getattr(args, name))
    return {name: value for name, value in inputs.items() if value}


def call_arguments(pipe: Any, args: Namespace, preset: Preset, inputs: dict[str, Any]) -> dict[str, Any]:
    takes = inspect.signature(pipe.__call__).parameters
    is_video = "num_frames" in takes
    if is_video != args.task.endswith("vid"):
        raise OptionError(
            f"{type(pipe).__name__} makes {'videos' if is_video else 'images'}, so it cannot do {args.task}"
        )
    if args.fps and not is_video:
        raise OptionError("--fps applies to videos")
    size = _size(pipe, args, preset, takes)
    given = {name: getattr(args, name) for name in DESTINATIONS if getattr(args, name) not in (None, [])} | inputs
    if args.enable_refiner and "strength" not in takes:
        given.pop("image_strength", None)  # the refiner's alone
    if inputs:
        _place_pictures(given, args, takes, size)

    arguments = {}
    for name, value in given.items():
        if DESTINATIONS[name] not in takes:
            raise OptionError(f"{type(pipe).__name__} takes no {'prompt' if name == 'prompt' else flag(name)}")
        arguments[DESTINATIONS[name]] = value
    defaults = {
        "prompt": [SAMPLE_PROMPT],
        "num_inference_steps": preset.steps,
        "guidance_scale": preset.guidance,
        "strength": DEFAULT_STRENGTH if args.task == "img2img" else None,
        "fps": args.fps,
        "output_type": "pil",
        "max_area": size and size[0] * size[1],  # or Kontext picks its own size
        **dict(zip(("width", "height"), size or (), strict=False)),
    }
    arguments = {name: value for name, value in defaults.items() if name in takes and value is not None} | arguments
    if int(arguments["num_inference_steps"] * arguments.get("strength", 1)) < 1:
        raise OptionError("--image-strength times --denoising-steps leaves no step to run")
    return _batched(arguments, args, takes)


def _size(pipe: Any, args: Namespace, preset: Preset, takes: Any) -> tuple[int, int] | None:
    """Width and height: the flags', the preset's, the pipeline's default, or what the denoiser was trained at."""
    latent = getattr(pipe, "default_sample_size", None) or getattr(getattr(pipe, "unet", None), "config", {}).get(
        "sample_size"
    )
    trained = latent * getattr(pipe, "vae_scale_factor", 1) if isinstance(latent, int) else None
    width, height = (
        getattr(args, side) or preset.size or (takes[side].default if side in takes else None) or trained
        for side in ("width", "height")
    )
    return (width, height) if width and height else None


def _place_pictures(given: dict[str, Any], args: Namespace, takes: Any, size: tuple[int, int] | None) -> None:
    def fit(image: Image.Image) -> Image.Image:
        return image.resize(size or image.size, Image.Resampling.LANCZOS)

    if args.task == "controlnet":  # older pipelines call the control image `image`
        controls = given.pop("control_image", None) or given.pop("input_image")
        given["control_image" if "control_image" in takes else "input_image"] = controls
        if len(controls) == 1 and "controlnet_scale" in given:
            [given["controlnet_scale"]] = given["controlnet_scale"]
        elif len(controls) > 1:
            given.setdefault("controlnet_scale", [1.0] * len(controls))
    for name in ("input_image", "control_image"):
        if name in given:
            images = [fit(image) for image in given[name]]
            given[name] = images if len(images) > 1 else images[0]
            if "height" not in takes:  # then the image sets the size
                given.pop("height", None)
                given.pop("width", None)


def _batched(arguments: dict[str, Any], args: Namespace, takes: Any) -> dict[str, Any]:
    count = len(arguments.get("prompt", [""]))
    for name in arguments.keys() & {"prompt", "negative_prompt", "prompt_2"}:
        arguments[name] = arguments[name] * (count // len(arguments[name])) * args.batch_size
    if "batch_size" in takes:
        arguments["batch_size"] = args.batch_size
    elif "prompt" not in takes:
        arguments["image"] = [arguments["image"]] * args.batch_size
    return arguments
