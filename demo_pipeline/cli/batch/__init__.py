"""Make an image for each row of a text, CSV or JSON Lines file. Run it again to resume."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from demo_pipeline.cli.flags import Parser, add_flags
from demo_pipeline.cli.main import reporting
from demo_pipeline.cli.validate import validate
from demo_pipeline.errors import OptionError
from demo_pipeline.options import require_count

UNUSED_FLAGS = (
    *("--batch-count", "--num-warmup-runs", "--build-only", "--onnx-export-only"),
    *("--input-image", "--mask-image", "--control-image", "--controlnet-type", "--controlnet-scale", "--kontext-image"),
    *("--input-video", "--video-format", "--num-frames", "--fps", "--boundary-ratio"),
    *("--min-guidance-scale", "--max-guidance-scale", "--guidance-scale-2"),
)


def main(argv: Sequence[str] | None = None) -> None:
    args = make_parser().parse_args(argv)
    with reporting(args.verbose, secret=args.hf_token):
        options = validate(args)
        _check_ray_flags(args)
        from demo_pipeline.cli.batch.job import run_job

        run_job(args, options)


def make_parser() -> Parser:
    parser = Parser(description=__doc__, usage="%(prog)s PROMPTS [options]", allow_abbrev=False)
    parser.set_defaults(task="txt2img", prompt=[])
    parser.add_argument("file", type=Path, metavar="PROMPTS", help="a .txt, .csv, .tsv or .jsonl file")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file, such as cp1252 (default: UTF-8)")
    add = parser.add_argument_group("several GPUs").add_argument
    add("--ray", nargs="?", const="local", metavar="ADDRESS", help="run on this Ray cluster, or on a new local one")
    add("--ray-workers", type=int, metavar="N", help="default: one for each GPU, or one if there is none")
    add_flags(parser, without=UNUSED_FLAGS)
    return parser


def _check_ray_flags(args: Namespace) -> None:
    if args.ray == "":
        raise OptionError("--ray: the address is empty")
    if args.ray_workers is not None:
        require_count("ray_workers", args.ray_workers)
        if not args.ray:
            raise OptionError("--ray-workers needs --ray")
    if args.ray and args.device not in (None, "cpu", "cuda"):
        raise OptionError("--ray gives each worker its own GPU: choose them with CUDA_VISIBLE_DEVICES, not --device")
