"""Time each layer of one component, and say what limits it."""

import json
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from demo_pipeline.benchmark.cases import CASES
from demo_pipeline.cli.flags import TASKS, Parser, make_parser
from demo_pipeline.cli.main import parse, reporting
from demo_pipeline.cli.validate import validate
from demo_pipeline.errors import OptionError
from demo_pipeline.options import Options


def main(argv: Sequence[str] | None = None) -> None:
    early = Parser(add_help=False, allow_abbrev=False)
    early.add_argument("--task", choices=TASKS, default="txt2img")
    parser = make_parser(early.parse_known_args(argv)[0].task)
    parser.description = __doc__
    add = parser.add_argument_group("profile").add_argument
    add("--task", choices=TASKS, default="txt2img", help="whose flags to take (default: txt2img)")
    add("--component", help="such as unet, vae or clip (default: the one that is called most)")
    add("--case", choices=CASES, metavar="NAME", help="a benchmark case, with seeded weights, instead of a model")
    add("--rows", type=int, default=15, help="slowest layers to list (default: 15)")
    args = parse(parser, argv)
    with reporting(args.verbose, secret=args.hf_token):
        options = validate(args)
        if options.only_prepares or args.torch_inference:
            raise OptionError(
                "a profile is of engines that run: not --build-only, --onnx-export-only or --torch-inference"
            )
        report = _profile(args, options)
        from demo_pipeline.cli.save import write_new
        from demo_pipeline.profiling.chart import chart

        print(summary(report, args.rows))
        name = f"profile-{report['component']}-"
        print("Saved", write_new(json.dumps(report, indent=1).encode(), args.output_dir, name, ".json"))
        print("Saved", write_new(chart(report), args.output_dir, name, ".png"))


def _profile(args: Namespace, options: Options) -> dict[str, Any]:
    from demo_pipeline.cli.generate import start
    from demo_pipeline.profiling.report import profile

    if not args.case:
        run = start(args, options)
        return profile(run.pipe, lambda: run.draw(run.arguments, range(run.seed, run.seed + run.size)), args.component)
    from demo_pipeline.benchmark.architectures import seeded_pipeline
    from demo_pipeline.benchmark.race import require_gpu
    from demo_pipeline.patch.pipeline import attach

    require_gpu()
    attach(pipe := seeded_pipeline(CASES[args.case]), options)
    return profile(pipe, lambda: pipe(**CASES[args.case].arguments()), args.component)


def summary(report: dict[str, Any], rows: int) -> str:
    slowest = sorted(report["layers"], key=lambda layer: -layer["us"])[:rows]
    first, limits = report["kinds"][0], report["limits"]
    lines = [
        f"{report['component']} on {report['device']}",
        f"Measured limits: {limits['tflops']:g} TFLOP/s and {limits['gigabytes_a_second']:g} GB/s",
        *_table("Kind", [(f"{row['name']} ({row['layers']})", row) for row in report["kinds"]]),
        *_table("Layer", [(f"{row['module']}: {row['kind']}, {row['runs_on']}", row) for row in slowest]),
        "",
        f"Dominant: {first['name']}, with {first['share']:.0%} of the step.",
        f"{report['backend']} runs {report['engine_share']:.0%} of the layers' {report['layers_ms']} ms.",
        _graph_verdict(report),
    ]
    if report["idle_share"] is not None:
        lines.append(
            f"A call ends every {report['period_ms']} ms, so the GPU idles for {report['idle_share']:.1%} at most."
        )
    return "\n".join(lines)


def _table(title: str, rows: list[tuple[str, dict[str, Any]]]) -> list[str]:
    width = max(len(name) for name, _ in [(title, None), *rows])
    lines = ["", f"{title:{width}}  {'us':>9}  {'share':>6}  of its limit"]
    for name, row in rows:
        reached = f"{row['floor_us'] / row['us']:4.0%} {row['limit']}" if row["us"] and row["floor_us"] else ""
        lines.append(f"{name:{width}}  {row['us']:9.1f}  {row['share']:6.1%}  {reached}")
    return lines


def _graph_verdict(report: dict[str, Any]) -> str:
    if report["device"] == "cpu":
        return f"A step takes {report['no_graph_ms']} ms. The CPU has no CUDA graphs."
    graphed = f"{report['graph_ms']} ms" if report["graph_ms"] else f"about {report['layers_ms']} ms, at fixed shapes,"
    verdict = "helps" if report["graph_helps"] else "gains little"
    return f"A CUDA graph {verdict}: a step takes {graphed} with one and {report['no_graph_ms']} ms without."
