"""The one parser behind every generating script. Standard library only."""

import argparse
import functools
from collections.abc import Container
from pathlib import Path
from typing import Any

from demo_pipeline.models import PRESETS, SCHEDULERS
from demo_pipeline.options import CHOICES, OPTIMIZATIONS, Options

TASKS = {
    "txt2img": "Make images from text.",
    "img2img": "Redraw an image to follow a prompt.",
    "inpaint": "Redraw the white part of a mask.",
    "controlnet": "Make images that follow control images.",
    "img2vid": "Make a video from an image, or continue one.",
    "txt2vid": "Make videos from text.",
}
SCALED_AT_EACH_CALL = "--fp8 and --int8 scale each token as it comes, and find the sensitive layers on your first call"
OWN_FILES = "engines are built only from graphs exported here, since others cannot be checked against the checkpoint"
NO_STREAMING = "weight streaming is not built; try --low-vram"
REFUSED = {
    "--fp4": "4-bit quantisation is not built; try --fp8",
    **dict.fromkeys(["--calibration-size", "--calibration-dataset"], SCALED_AT_EACH_CALL),
    **{f"--quantization-{setting}": SCALED_AT_EACH_CALL for setting in ("level", "percentile", "alpha")},
    **dict.fromkeys(["--custom-onnx-paths", "--custom-engine-paths", "--download-onnx-models"], OWN_FILES),
    **dict.fromkeys(["--ws", "--t5-ws-percentage", "--transformer-ws-percentage"], NO_STREAMING),
    "--lite": "pass --model a Stable Cascade folder that holds the lite prior and decoder",
}


class _Refuse(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: Any, values: Any, flag: str | None = None) -> None:
        parser.error(f"{flag} is not supported: {REFUSED[str(flag)]}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> Any:
        """Without the usage, which would bury the message."""
        self.exit(2, f"{self.prog}: error: {message}\n")


def make_parser(task: str) -> Parser:
    parser = Parser(description=TASKS[task], usage="%(prog)s [prompt ...] [options]", allow_abbrev=False)
    parser.set_defaults(task=task)
    parser.add_argument("prompt", nargs="*", help="several prompts make a batch")
    add_flags(parser)
    return parser


def add_flags(parser: Parser, without: Container[str] = ()) -> None:
    """The flags in `without` cannot be given, and keep their defaults."""

    def add(group: Any, *flags: str, **settings: Any) -> None:
        if flags[0] in without:
            action = Parser().add_argument(*flags, **settings)
            parser.set_defaults(**{action.dest: action.default})
        else:
            group.add_argument(*flags, **settings)

    for title, add_group in GROUPS.items():
        add_group(functools.partial(add, parser.add_argument_group(title)))
    for flag in REFUSED:
        parser.add_argument(flag, nargs="?", action=_Refuse, help=argparse.SUPPRESS)


def _model(add: Any) -> None:
    add("--version", choices=PRESETS, metavar="NAME", help=f"a preset: {', '.join(PRESETS)} (default: 1.4)")
    add("--model", help="builtin, a hub id, a diffusers folder or one .safetensors file")
    add("--model-config", help="a hub id or folder with the configuration of a .safetensors --model")
    add("--lora-path", nargs="+", default=[], help="files, folders or hub ids")
    add("--lora-weight", nargs="+", type=float, help="one for each LoRA (default: 1)")
    add("--lora-scale", type=float, default=1.0, help="multiplies all of them")
    add("--bf16", action="store_true", help="instead of fp16, on a GPU")
    add("--framework-model-dir", help="where downloads are kept (default: the Hugging Face cache)")
    add("--hf-token", help="for gated models (default: HF_TOKEN, or your login)")


def _sampling(add: Any) -> None:
    add("--negative-prompt", nargs="+", help="one, or one for each prompt")
    add("--height", type=int, help="a multiple of 8 (default: the model's)")
    add("--width", type=int, help="likewise")
    add("--batch-size", type=int, default=1, help="images made at once: of each prompt, or of a file's rows")
    add("--batch-count", type=int, default=1, help="batches to make")
    add("--denoising-steps", "--decoder-denoising-steps", type=int, help="default: 30, or the preset's")
    add("--guidance-scale", "--cfg-scale", "--cfg_scale", type=float, help="off at 1 and below (default: the preset's)")
    add("--scheduler", choices=SCHEDULERS, metavar="NAME", help=f"{', '.join(SCHEDULERS)} (default: the checkpoint's)")
    add("--seed", type=int, help="image i uses seed + i (default: random, and printed)")


def _images(add: Any) -> None:
    add("--input-image", nargs="+", type=Path, help="the image to start from; for controlnet, the control images")
    add("--image-strength", "--denoising-percentage", "--denoising_percentage", type=float, help="from 0 to 1")
    add("--mask-image", type=Path, help="white where inpaint redraws")
    add("--control-image", nargs="+", type=Path, help="edges, depth and so on, already extracted")
    add("--controlnet-type", nargs="+", help="a name such as canny, a hub id or a folder, for each control image")
    add("--controlnet-scale", nargs="+", type=float, help="one for each ControlNet (default: 1)")
    add("--kontext-image", type=Path, help="the image that FLUX Kontext edits")
    add("--input-video", type=Path, help="the video that Cosmos continues")


def _families(add: Any) -> None:
    add("--enable-refiner", action="store_true", help="SDXL: finish with the refiner, at --image-strength")
    add("--refiner-model", help="instead of the preset's")
    add("--onnx-refiner-dir", help="default: --onnx-dir")
    add("--engine-refiner-dir", help="default: --engine-dir")
    add("--prompt2", nargs="+", help="for the second text encoder")
    add("--shift", type=float, help="of a flow-matching schedule")
    add("--max-sequence-length", "--max_sequence_length", type=int, help="T5 tokens")
    add("--prior-denoising-steps", type=int, help="Stable Cascade")
    for name in ("prior", "decoder"):
        add(f"--{name}-guidance-scale", type=float, help="Stable Cascade")
    for name in ("min", "max"):
        add(f"--{name}-guidance-scale", type=float, help="Stable Video Diffusion")
    add("--guidance-scale-2", type=float, help="Wan 2.2: for the low-noise expert")
    add("--boundary-ratio", type=float, help="Wan 2.2: where that expert takes over")
    add("--num-frames", type=int, help="of a video")
    add("--fps", type=int, help="of a video")


def _engines(add: Any) -> None:
    def option(flag: str, help: str, **settings: Any) -> None:
        name = flag[2:].replace("-", "_")
        default = getattr(Options, name)
        if isinstance(default, bool):
            add(flag, action="store_true", help=help)
        else:
            kind = int if isinstance(default, int) else str
            shown = f" (default: {default})" if default else ""
            add(flag, type=kind, choices=CHOICES.get(name), default=default, help=help + shown, **settings)

    option("--backend", "auto takes TensorRT-RTX on a GPU and ONNX Runtime elsewhere")
    option("--device", "cpu, cuda or cuda:N (default: a GPU if there is one)")
    option("--use-cuda-graph", "replay each step as a CUDA graph; needs --build-static-batch")
    option("--build-static-batch", "build for this batch size alone, rather than 1 to 4")
    option("--build-dynamic-shape", "build one engine for a range of image sizes")
    option("--min-image-size", "of that range")
    option("--max-image-size", "of that range")
    option("--low-vram", "hold one component on the GPU at a time")
    option("--weights", "input reads PyTorch's own; baked gives self-contained plans")
    option("--placement", "where operations with a kernel outside TensorRT run")
    option("--disable", f"optimisations to turn off, from {','.join(OPTIMIZATIONS)}", metavar="A,B")
    option("--torch-fallback", "components to leave in PyTorch, such as clip,vae", metavar="A,B")
    add("--torch-inference", choices=["eager", "default", "reduce-overhead", "max-autotune"], help="build no engines")
    option("--onnx-dir", "cache of exported graphs")
    option("--engine-dir", "cache of engines")
    option("--onnx-export-only", "write ONNX files, weights included, and stop")
    option("--build-only", "build the engines, even with no GPU, and stop")
    option("--force-onnx-export", "export and build again")
    option("--force-engine-build", "build again")
    option("--onnx-opset", "of the files and segments")
    option("--optimization-level", "TensorRT's")
    option("--timing-cache", "standard TensorRT's")
    option("--build-all-tactics", "standard TensorRT: try every tactic source")
    option("--build-enable-refit", "not needed")
    option("--nvtx-profile", "mark each component's calls for Nsight")


def _shortcuts(add: Any) -> None:
    add("--fast", nargs="?", const=True, metavar="FILE", help="reuse work between steps: the preset, or tune.py's FILE")
    add("--fp8", action="store_true", help="run the denoiser's matmuls in 8 bits; needs compute capability 8.9")
    add("--int8", action="store_true", help="likewise, as integers")


def _output(add: Any) -> None:
    add("--output-dir", type=Path, default=Path("output"), help="default: output")
    add("--video-format", choices=["mp4", "gif"], default="mp4")
    add("--num-warmup-runs", type=int, default=5, help="short runs ahead of the timed ones, at most (default: 5)")
    add("-v", "--verbose", action="store_true")


GROUPS = {
    "model": _model,
    "sampling": _sampling,
    "input images": _images,
    "flags of one family": _families,
    "engines": _engines,
    "speed that changes the image": _shortcuts,
    "output": _output,
}
