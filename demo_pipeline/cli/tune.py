"""Find the fastest --fast settings that keep your model's images close to its exact ones."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from demo_pipeline.cli.flags import TASKS, Parser, add_flags
from demo_pipeline.cli.main import parse, reporting
from demo_pipeline.cli.validate import validate
from demo_pipeline.errors import OptionError
from demo_pipeline.options import Options
from demo_pipeline.tuning.request import check_request

UNUSED_FLAGS = (
    *("--fast", "--fp8", "--int8", "--torch-inference", "--build-only", "--onnx-export-only"),
    *("--batch-count", "--num-warmup-runs", "--video-format", "--prompt2"),
    *("--enable-refiner", "--refiner-model", "--onnx-refiner-dir", "--engine-refiner-dir"),
)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(make_parser(), argv)
    given, args.prompt = args.prompt, []  # here they do not make a batch
    with reporting(args.verbose, secret=args.hf_token):
        options = validate(args)
        prompts = [*given, *(_lines(args.file) if args.file else ())]
        check_request(prompts, args.min_psnr, args.images, args.preset_only)
        _tune(args, prompts, options)


def make_parser() -> Parser:
    parser = Parser(description=__doc__, usage="%(prog)s [prompt ...] --min-psnr N [options]", allow_abbrev=False)
    add = parser.add_argument
    add("prompt", nargs="*", help="two or more: half to search on, and half to check on")
    add("--prompt-file", dest="file", type=Path, metavar="FILE", help="further prompts, one a line")
    add("--min-psnr", type=float, required=True, metavar="N", help="the least mean PSNR against the exact images")
    add("--images", type=int, default=8, metavar="N", help="drawn for each candidate (default: 8)")
    add("--preset-only", action="store_true", help="search nothing, and check bare --fast on all the prompts")
    add("--task", choices=TASKS, default="txt2img", help="the script to tune for (default: txt2img)")
    add_flags(parser, without=UNUSED_FLAGS)
    return parser


def _lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").split("\n") if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise OptionError(f"--prompt-file {path} cannot be read as UTF-8 text: {error}") from error


def _tune(args: Namespace, prompts: list[str], options: Options) -> None:
    from demo_pipeline.cli.generate import start  # torch takes seconds to load, so bad flags come first
    from demo_pipeline.tuning.result import PLOT, SETTINGS, SHEET
    from demo_pipeline.tuning.tune import tune

    run = start(args, options)
    request = {"min_psnr": args.min_psnr, "images": args.images, "seed": run.seed, "preset_only": args.preset_only}
    print(f"Seed: {run.seed}")
    tuning = tune(run.pipe, prompts, arguments=run.arguments, **request)
    print(f"On {len(tuning.samples)} unseen samples:", *tuning.checked, sep="\n  ")
    if tuning.winner is tuning.checked[0]:
        print(f"Nothing faster than the exact path reaches {args.min_psnr:g} dB, so the settings take no shortcut.")
    folder = tuning.save(args.output_dir)
    print(f"Chosen: {tuning.winner.name}\nPlot: {folder / PLOT}\nSheet: {folder / SHEET}")
    print(f"Use it with: --fast {folder / SETTINGS}")
